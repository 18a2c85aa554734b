//! The GPUs that a toolkit generates code for.

use crate::Settings;
use crate::plan::Architecture;
use crate::probe::Toolkit;

/// Machine code also runs on later GPUs of the same major version, so these cover every GPU that a
/// framework for CUDA 12 or 13 runs on.
const BROAD_SET: [u32; 9] = [50, 60, 70, 75, 80, 86, 90, 100, 120];

/// The error is one that our own setting asks for, and that the compiler lacks.
pub(super) fn choose(toolkit: &Toolkit, settings: &Settings) -> Result<Vec<Architecture>, u32> {
    if let Some(setting) = &settings.architectures {
        return match setting.value.iter().find(|it| !knows(toolkit, it)) {
            Some(unknown) => Err(unknown.number),
            None => Ok(setting.value.clone()),
        };
    }
    let foreign = settings.foreign_architectures.iter();
    let listed: Vec<_> = foreign.flat_map(|setting| &setting.value).collect();
    let mut known: Vec<Architecture> = (listed.iter().copied())
        .filter(|it| knows(toolkit, it))
        .cloned()
        .collect();
    // The driver can compile this PTX for the later GPUs that were asked for.
    let newest_listed = listed.last().map_or(0, |it| it.number);
    let loses_ptx = listed.iter().any(|it| it.ptx && !knows(toolkit, it));
    match known.last_mut() {
        Some(newest) => newest.ptx |= loses_ptx || newest.number < newest_listed,
        None => return Ok(broad_set(toolkit)),
    }
    Ok(known)
}

/// The flaw of a toolkit that compiles for none of the GPUs in CMake's or torch's variable.
pub(super) fn none_known(toolkit: &Toolkit, settings: &Settings) -> Option<String> {
    let setting = settings.foreign_architectures.as_ref()?;
    let knows_one = setting.value.iter().any(|it| knows(toolkit, it));
    (!knows_one).then(|| format!("it cannot compile for {setting}"))
}

/// The warning for what CMake's or torch's variable asks for in vain.
pub(super) fn left_out(toolkit: &Toolkit, settings: &Settings) -> Option<String> {
    let setting = settings.foreign_architectures.as_ref()?;
    let unknown = setting.value.iter().filter(|it| !knows(toolkit, it));
    let names: Vec<String> = unknown.map(|it| format!("sm_{}", it.number)).collect();
    (!names.is_empty()).then(|| {
        format!(
            "{} asks for {}, which {} {} cannot compile for. That is left out.",
            setting.variable,
            names.join(", "),
            toolkit.compiler.name(),
            toolkit.version
        )
    })
}

fn knows(toolkit: &Toolkit, architecture: &Architecture) -> bool {
    toolkit.architectures.is_empty() || toolkit.architectures.contains(&architecture.number)
}

fn broad_set(toolkit: &Toolkit) -> Vec<Architecture> {
    let mut numbers = Vec::from(BROAD_SET);
    numbers.retain(|number| toolkit.architectures.contains(number));
    if numbers.is_empty() {
        // Every nvcc from the oldest that is accepted knows these.
        numbers = vec![75, 80, 86];
    }
    let newest = numbers[numbers.len() - 1];
    let architecture = |number| Architecture {
        number,
        suffix: String::new(),
        sass: true,
        ptx: number == newest,
    };
    numbers.into_iter().map(architecture).collect()
}
