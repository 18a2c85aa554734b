//! Plans one plugin for each family of MPI that is installed.

use super::draft::{Draft, Refusal, attempts};
use crate::Failure;
use crate::plan::{Attempt, ComponentName, PluginName, Tool};
use crate::probe::{Mpi, MpiFamily, usable};

const INSTALL: &str = "Set ALCOLL_MPI_HOME to an MPI with its headers, or install one:\n  \
    pip install mpich\n  apt install libopenmpi-dev";

pub(super) fn plan(draft: &mut Draft) -> Result<(), Failure> {
    const NAME: ComponentName = ComponentName::Mpi;
    if draft.is_off(NAME) {
        return Ok(());
    }
    let (findings, settings) = (&draft.facts.mpi, draft.settings);
    let tried = attempts(findings, |_| Ok(()));
    // Each of the homes that the user lists is a demand.
    let bad_home = settings.mpi_homes.as_ref().and_then(|_| {
        let served = |a: &Attempt| {
            tried
                .iter()
                .any(|b| b.place == a.place && b.rejected.is_none())
        };
        tried.iter().find(|attempt| !served(attempt))
    });
    if let Some(attempt) = bad_home {
        return draft.refuse(
            NAME,
            Refusal::after_search("MPI", INSTALL, vec![attempt.clone()]),
        );
    }
    let Some(first) = usable(findings).next() else {
        return draft.refuse(NAME, Refusal::after_search("MPI", INSTALL, tried));
    };
    let compiler = match &draft.facts.compilers.c {
        Ok(compiler) => compiler,
        Err(why) => {
            let refusal = Refusal {
                reason: why.clone(),
                remedy: "Set CC to a C compiler, or install one:\n  apt install gcc".to_owned(),
                version: Some(title(first)),
                tried,
            };
            return draft.refuse(NAME, refusal);
        }
    };

    let (mut titles, mut details) = (Vec::new(), Vec::new());
    let families = [
        (MpiFamily::Mpich, PluginName::MpiMpich),
        (MpiFamily::OpenMpi, PluginName::MpiOpenmpi),
    ];
    for (family, name) in families {
        let members: Vec<&Mpi> = usable(findings)
            .filter(|mpi| mpi.family == family)
            .collect();
        // Descendants add to MPICH's header, so what compiles against the original suits them all.
        let upstream = members.iter().find(|mpi| mpi.vendor == "MPICH");
        let Some(header) = upstream.or(members.first()) else {
            continue;
        };
        let mut plugin = draft.plugin(
            name,
            Tool::Cc {
                compiler: compiler.clone(),
            },
        );
        // `on` asks for an MPI. It does not vouch for every other one on the machine.
        plugin.required &= family == first.family || settings.mpi_homes.is_some();
        plugin.include_dirs.push(header.include.clone());
        plugin.libraries = members.iter().map(|mpi| mpi.library.path.clone()).collect();
        draft.add(plugin);

        titles.push(title(header));
        let all: Vec<String> = members.iter().map(|mpi| title(mpi)).collect();
        details.push((name, all.join(", ")));
    }
    draft.enable(NAME, Some(titles.join(", ")), details, tried);
    Ok(())
}

fn title(mpi: &Mpi) -> String {
    format!("{} {}", mpi.vendor, mpi.version)
}
