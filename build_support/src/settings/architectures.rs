//! Lists of GPU architectures, in the spellings of nvcc, CMake, torch and Horovod.

use crate::plan::Architecture;

const VALID: &str = "List compute capabilities, such as 80,90 or '8.0;9.0+PTX' or sm_90.";

const SEPARATORS: [char; 3] = [',', ';', ' '];

/// torch's names for generations of GPUs. Machine code also runs on later minor versions.
const GENERATIONS: [(&str, &str); 14] = [
    ("kepler", "3.5+ptx"),
    ("kepler+tesla", "3.7"),
    ("maxwell", "5.0+ptx"),
    ("maxwell+tegra", "5.3"),
    ("pascal", "6.0+ptx"),
    ("volta", "7.0+ptx"),
    ("volta+tegra", "7.2"),
    ("turing", "7.5+ptx"),
    ("ampere", "8.0 8.6+ptx"),
    ("ampere+tegra", "8.7"),
    ("ada", "8.9+ptx"),
    ("hopper", "9.0+ptx"),
    ("blackwell", "10.0 12.0+ptx"),
    ("blackwell+tegra", "11.0"),
];

/// CMake's and torch's words for a choice that the tool makes. The default set covers each.
const ANY: [&str; 7] = ["all", "all-major", "native", "off", "common", "auto", ""];

/// The list in a variable that is meant for other tools too, unless it leaves the choice to us.
pub(super) fn parse_foreign(
    variable: &str,
    text: &str,
) -> Result<Option<Vec<Architecture>>, String> {
    let text = text.trim().to_ascii_lowercase();
    if ANY.contains(&text.as_str()) {
        return Ok(None);
    }
    let spelled = text.split(SEPARATORS).map(|word| {
        let generation = GENERATIONS.iter().find(|(name, _)| *name == word);
        // To CMake, a bare number means both forms of code.
        let is_bare = !word.is_empty() && !word.contains(['-', '+']);
        match generation {
            Some((_, list)) => (*list).to_owned(),
            None if is_bare && variable == "CUDAARCHS" => format!("{word}+ptx"),
            None => word.to_owned(),
        }
    });
    parse(&Vec::from_iter(spelled).join(" ")).map(Some)
}

/// The architectures in `text`, sorted, each once.
pub(super) fn parse(text: &str) -> Result<Vec<Architecture>, String> {
    let mut list: Vec<Architecture> = Vec::new();
    let words = text.split(SEPARATORS).filter(|word| !word.is_empty());
    for word in words {
        let new = parse_one(&word.to_ascii_lowercase())
            .ok_or_else(|| format!("{word:?} is not an architecture. {VALID}"))?;
        let same = |old: &&mut Architecture| old.number == new.number && old.suffix == new.suffix;
        match list.iter_mut().find(same) {
            Some(old) => {
                old.sass |= new.sass;
                old.ptx |= new.ptx;
            }
            None => list.push(new),
        }
    }
    if list.is_empty() {
        return Err(VALID.to_owned());
    }
    list.sort();
    Ok(list)
}

fn parse_one(word: &str) -> Option<Architecture> {
    let (name, sass, ptx) = if let Some(name) = word.strip_suffix("+ptx") {
        (name, true, true)
    } else if let Some(name) = (word.strip_prefix("compute_")).or(word.strip_suffix("-virtual")) {
        (name, false, true)
    } else {
        (word.strip_suffix("-real").unwrap_or(word), true, false)
    };
    let name = name.strip_prefix("sm_").unwrap_or(name);
    let digits = name.strip_suffix(['a', 'f']).unwrap_or(name);
    let number = match digits.split_once('.') {
        Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}").parse(),
        _ => digits.parse(),
    };
    Some(Architecture {
        number: number.ok().filter(|number| (30..1000).contains(number))?,
        suffix: name[digits.len()..].to_owned(),
        sass,
        ptx,
    })
}
