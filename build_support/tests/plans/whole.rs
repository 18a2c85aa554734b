//! What holds for a plan as a whole.

use std::path::Path;

use alcoll_build::plan::{ComponentName, Consulted, PluginName};
use alcoll_build::{Host, Plan};
use insta::assert_snapshot;

use crate::installs::{MPICH, OPEN_MPI, SITE};
use crate::machine::Machine;

fn equipped() -> Machine {
    (Machine::new().venv())
        .toolkit(&format!("{SITE}/nvidia/cu13"), "13.0")
        .nccl(&format!("{SITE}/nvidia/nccl"), "2.28.9+cuda13.0")
        .mpi("/venv", MPICH)
        .mpi("/usr/local", OPEN_MPI)
}

#[test]
fn a_bare_machine() {
    assert_snapshot!(Machine::new().plan().unwrap());
}

#[test]
fn the_summary_of_a_build() {
    assert_snapshot!(equipped().plan().unwrap().summary());
}

/// The loader and `alcoll doctor` read these names.
#[test]
fn json() {
    let machine = Machine::new().mpi("/m", MPICH).set("ALCOLL_MPI_HOME", "/m");
    let off = ["ALCOLL_CUDA", "ALCOLL_NCCL", "ALCOLL_SYCL", "ALCOLL_ONECCL"];
    let machine = off
        .iter()
        .fold(machine, |machine, name| machine.set(name, "off"));
    assert_snapshot!(machine.plan().unwrap().to_json());
}

#[test]
fn json_reads_back() {
    let mut plan = equipped().plan().unwrap();
    plan.consulted = Consulted::default();
    assert_eq!(serde_json::from_str::<Plan>(&plan.to_json()).unwrap(), plan);
}

#[test]
fn a_skipped_plugin_takes_along_only_what_needs_it() {
    let mut plan = equipped().plan().unwrap();
    plan.skip(PluginName::Cuda, "nvcc failed");
    plan.skip(PluginName::MpiMpich, "cc failed");
    let left: Vec<PluginName> = plan.plugins.iter().map(|plugin| plugin.name).collect();
    assert_eq!(left, [PluginName::MpiOpenmpi]);
    let enabled = plan
        .components
        .iter()
        .filter(|(_, component)| component.enabled);
    assert_eq!(
        enabled.map(|(&name, _)| name).collect::<Vec<_>>(),
        [ComponentName::Mpi]
    );
    assert_eq!(plan.components[&ComponentName::Cuda].reason, "nvcc failed");
    assert_eq!(plan.warnings.len(), 3);
}

#[test]
fn what_a_rebuild_depends_on() {
    let machine = equipped();
    let Consulted { variables, files } = machine.plan().unwrap().consulted;
    for name in [
        "ALCOLL_NCCL_LINK",
        "HOROVOD_NCCL_HOME",
        "CUDA_HOME",
        "MPICC",
        "CXX",
        "PATH",
    ] {
        assert!(variables.contains(name), "{name}");
    }
    for path in [
        "/venv/include",
        "/usr/local/include/mpi.h",
        "/usr/bin/cc",
        &format!("{SITE}/nvidia"),
    ] {
        assert!(files.contains(Path::new(path)), "{path}");
    }
    // Cargo would find any of these changed on every build.
    for path in &files {
        assert!(
            machine.is_file(path) || machine.is_dir(path),
            "{path:?} is missing"
        );
        let installed_into = [SITE, "/venv/bin"].map(Path::new);
        assert!(
            !installed_into.iter().any(|dir| dir.starts_with(path)),
            "{path:?}"
        );
    }
}
