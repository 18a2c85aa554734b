//! Remedies: a sentence, and below it the one command that carries it out.
//!
//! A command that builds anew ends in `pip install .`, after its settings. The loader rewrites that
//! for the installer and the source of the installation at hand.

use crate::Settings;
use crate::plan::ComponentName;
use crate::settings::Want;

/// `steps` run in order, as one command.
pub(crate) fn advise(sentence: &str, steps: &[&str]) -> String {
    format!("{sentence}:\n  {}", steps.join(" && "))
}

/// The step that builds under other settings. An empty value unsets one.
pub(crate) fn rebuild(changes: &[(&str, &str)]) -> String {
    let assignment = |&(name, value): &(&str, &str)| match value {
        "" => format!("{name}= "),
        _ => format!("{name}={} ", shlex::try_quote(value).unwrap_or_default()),
    };
    String::from_iter(changes.iter().map(assignment)) + "pip install ."
}

/// The step that builds with a component, and lets the build search for it or download it.
pub(crate) fn rebuild_with(
    name: ComponentName,
    settings: &Settings,
    changes: &[(&str, &str)],
) -> String {
    let mut all = lifted(name, settings);
    if name == ComponentName::Nccl && settings.cuda == Want::Off {
        all.extend(lifted(ComponentName::Cuda, settings));
        all.push(("ALCOLL_CUDA", "on"));
        all.dedup();
    }
    all.extend(name.switch().map(|switch| (switch, "on")));
    all.retain(|(variable, _)| !changes.iter().any(|(changed, _)| changed == variable));
    rebuild(&[&all, changes].concat())
}

/// The changes that unset whatever keeps the build from searching for a component.
pub(crate) fn lifted(
    name: ComponentName,
    settings: &Settings,
) -> Vec<(&'static str, &'static str)> {
    let limits = limits(name).iter().copied().chain(["ALCOLL_PREFIXES"]);
    let given = limits.filter(|variable| settings.given.contains_key(*variable));
    given.map(|variable| (variable, "")).collect()
}

/// The step that builds without a component, and without what needs it.
pub(crate) fn rebuild_without(name: ComponentName) -> String {
    let dependent = (name == ComponentName::Cuda).then_some(ComponentName::Nccl);
    let switches = [name].into_iter().chain(dependent);
    let off = switches.filter_map(|name| Some((name.switch()?, "off")));
    rebuild(&Vec::from_iter(off))
}

/// The variables that end the search for a component.
fn limits(name: ComponentName) -> &'static [&'static str] {
    match name {
        ComponentName::Cuda => &["ALCOLL_CUDA_HOME", "HOROVOD_CUDA_HOME", "CUDACXX"],
        ComponentName::Nccl => &[
            "ALCOLL_NCCL_HOME",
            "ALCOLL_NCCL_INCLUDE",
            "ALCOLL_NCCL_LIB",
            "HOROVOD_NCCL_HOME",
            "HOROVOD_NCCL_INCLUDE",
            "HOROVOD_NCCL_LIB",
        ],
        ComponentName::Mpi => &["ALCOLL_MPI_HOME", "MPICC"],
        ComponentName::Oneccl => &["ALCOLL_ONECCL_HOME"],
        ComponentName::Sycl | ComponentName::Mkl => &[],
    }
}
