//! Lists of GPU architectures, in the spellings of nvcc, CMake, torch and Horovod.

use crate::plan::Architecture;

const VALID: &str = "List compute capabilities, such as 80,90 or '8.0;9.0+PTX' or sm_90.";

/// The architectures in `text`, sorted, each once.
pub(super) fn parse(text: &str) -> Result<Vec<Architecture>, String> {
    let mut list: Vec<Architecture> = Vec::new();
    let words = text.split([',', ';', ' ']).filter(|word| !word.is_empty());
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
