//! Plans one plugin for each family of MPI that is installed.

use super::draft::{Draft, Refusal, attempts};
use crate::Failure;
use crate::plan::{Attempt, ComponentName, PluginName, Tool};
use crate::probe::{Mpi, MpiFamily, NO_MPI_HEADER, usable};
use crate::remedy::{advise, rebuild, rebuild_with};

const NAME: ComponentName = ComponentName::Mpi;

pub(super) fn plan(draft: &mut Draft) -> Result<(), Failure> {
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
            Refusal::after_search("MPI", remedy(&tried, draft), vec![attempt.clone()]),
        );
    }
    let Some(first) = usable(findings).next() else {
        return draft.refuse(
            NAME,
            Refusal::after_search("MPI", remedy(&tried, draft), tried),
        );
    };
    let compiler = match &draft.facts.compilers.c {
        Ok(compiler) => compiler,
        Err(why) => {
            let install = &draft.facts.packages.install_c;
            let refusal = Refusal {
                reason: why.clone(),
                remedy: advise(
                    "Install a C compiler",
                    &[install, &rebuild(&[("CC", "gcc")])],
                ),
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
        (MpiFamily::Standard, PluginName::MpiAbi),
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
        let is_named = settings.mpi_homes.is_some() && family != MpiFamily::Standard;
        plugin.required &= family == first.family || is_named;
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

/// Installs no MPI beside another: wheels of MPI share their files, and `mpiexec` would change.
fn remedy(tried: &[Attempt], draft: &Draft) -> String {
    let settings = draft.settings;
    let build = rebuild_with(NAME, settings, &[]);
    let has_library = (tried.iter().filter_map(|attempt| attempt.rejected.as_ref()))
        .any(|why| why.ends_with(NO_MPI_HEADER));
    if settings.mpi_homes.is_some() || settings.mpicc.is_some() || settings.prefixes.is_some() {
        advise(
            "Name an MPI that has its headers, or let the build search",
            &[&build],
        )
    } else if has_library {
        advise(
            "Build with pip or uv, which download the headers",
            &[&build],
        )
    } else if let Some(mpiexec) = &draft.facts.packages.mpiexec {
        format!(
            "Set ALCOLL_MPI_HOME to the prefix of the MPI that {} belongs to.",
            mpiexec.display()
        )
    } else {
        let sentence = "Set ALCOLL_MPI_HOME to an MPI with its headers, or install MPICH";
        advise(sentence, &["pip install mpich", &build])
    }
}

fn title(mpi: &Mpi) -> String {
    format!("{} {}", mpi.vendor, mpi.version)
}
