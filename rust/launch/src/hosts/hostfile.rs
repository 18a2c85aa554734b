//! Hostfiles in the forms of Open MPI, Hydra, PBS and Slurm, and lists such as `a:2,b:2`.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{HostError, Hosts, Slots, names, number, quote, refuse};

/// Room for a million long lines, and an end to a path such as /dev/zero.
const LARGEST_FILE: u64 = 128 << 20;

const FORMS: &str = "Write one host on each line, as node1, node1:4 or node1 slots=4.";

impl Hosts {
    /// Reads a hostfile.
    pub fn from_file(path: &Path) -> Result<Self, HostError> {
        let origin = format!("hostfile {}", path.display());
        let mut bytes = Vec::new();
        let read = |file: File| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes);
        match File::open(path).and_then(read) {
            Err(error) => refuse!("cannot read {origin}: {error}"),
            Ok(len) if len as u64 > LARGEST_FILE => refuse!("{origin} is larger than 128 MiB"),
            Ok(_) => Self::from_bytes(&origin, &bytes),
        }
    }

    pub(crate) fn from_bytes(origin: &str, bytes: &[u8]) -> Result<Self, HostError> {
        Self::from_lines(origin, bytes, None)
    }

    /// With `default_slots`, a bare name has so many, and a line that is repeated counts once.
    pub(crate) fn from_lines(
        origin: &str,
        bytes: &[u8],
        default_slots: Option<usize>,
    ) -> Result<Self, HostError> {
        let mut hosts = Self::new(origin);
        let (text, mut seen) = (decode(bytes), HashSet::new());
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            // Files that were joined with cat have a byte order mark on a later line too.
            let line = line.trim_start_matches('\u{feff}');
            let content = line.split_once('#').map_or(line, |(content, _)| content);
            if default_slots.is_some() && !seen.insert(content.trim()) {
                continue;
            }
            (hosts.add_list(content, default_slots))
                .map_err(|error| error.at(format!("{origin}, line {number}")))?;
        }
        hosts.finish()
    }

    /// Reads the argument of `-H`.
    pub fn from_list(list: &str) -> Result<Self, HostError> {
        let mut hosts = Self::new("the list of hosts");
        (list.lines().try_for_each(|line| hosts.add_list(line, None)))
            .map_err(|error| error.at("-H"))?;
        hosts.finish()
    }

    fn add_list(&mut self, list: &str, default_slots: Option<usize>) -> Result<(), HostError> {
        names::items(list).try_for_each(|item| {
            let (pattern, mut slots) = entry(item)?;
            slots.count = slots.count.or(default_slots);
            self.add_all(pattern, slots)
        })
    }
}

/// Bytes that are not text may stand in a comment. In a name, their replacement is refused.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes),
    };
    let (pairs, odd) = bytes.as_chunks();
    let mut units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    units.extend(odd.iter().map(|_| char::REPLACEMENT_CHARACTER as u16));
    String::from_utf16_lossy(&units).into()
}

/// Splits `node[1-4]:2` or `node1 slots=4 max_slots=8` into the pattern and its slots.
fn entry(item: &str) -> Result<(&str, Slots), HostError> {
    let end = |test: fn(char) -> bool| item.find(names::outside_brackets(test));
    let word = &item[..end(char::is_whitespace).unwrap_or(item.len())];
    let (pattern, mut rest) = item.split_at(match names::ipv6(word) {
        Some(_) => word.len(),
        None => end(|c| c == ':' || c.is_whitespace()).unwrap_or(item.len()),
    });

    let mut slots = Slots::default();
    rest = rest.trim_start();
    if let Some(after) = rest.strip_prefix(':') {
        slots.count = Some(take_count(after, &mut rest)?);
    }
    while !rest.is_empty() {
        let (key, after) = rest.split_once('=').unwrap_or(("", ""));
        let field = match key.trim_end().to_ascii_lowercase().as_str() {
            "slots" | "slot" | "cpu" | "count" => &mut slots.count,
            "max_slots" | "max-slots" => &mut slots.most,
            _ => refuse!("unexpected {} after the host\n{FORMS}", quote(rest)),
        };
        if field.replace(take_count(after, &mut rest)?).is_some() {
            refuse!("{} gives the number of slots twice", quote(item));
        }
    }
    slots.count = slots.count.or(slots.most);
    if slots.most.is_some() && slots.most < slots.count {
        refuse!("{} has more slots than max_slots", quote(item));
    }
    Ok((pattern, slots))
}

/// Reads the first word of `text`, and leaves what follows in `rest`.
fn take_count<'a>(text: &'a str, rest: &mut &'a str) -> Result<usize, HostError> {
    let text = text.trim_start();
    let (word, after) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    *rest = after.trim_start();
    match number(word) {
        Some(count @ 1..) => Ok(count),
        _ => refuse!(
            "the number of slots must be a whole number from 1 up, not {}",
            quote(word)
        ),
    }
}
