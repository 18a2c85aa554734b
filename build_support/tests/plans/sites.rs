//! Builds under a cluster's modules, and under a packager's tools.

use alcoll_build::plan::ComponentName::{Cuda, Mpi, Nccl};
use alcoll_build::plan::{PluginName, Tool};
use insta::assert_snapshot;

use crate::installs::{MPICH, OPEN_MPI};
use crate::machine::Machine;
use crate::report;

const HOMES: [&str; 3] = ["/sw/cuda", "/sw/nccl", "/sw/ompi"];

/// Three packages that only a variable can lead to.
fn installed() -> Machine {
    Machine::new()
        .toolkit(HOMES[0], "12.4")
        .nccl(HOMES[1], "2.21.5+cuda12.4")
        .mpi(HOMES[2], OPEN_MPI)
}

fn plugins(machine: &Machine) -> Vec<&'static str> {
    let plan = machine.plan().unwrap();
    plan.plugins.iter().map(|it| it.name.as_str()).collect()
}

#[test]
fn each_variable_that_a_module_sets_is_enough() {
    const ALL: [&str; 3] = ["cuda", "nccl", "mpi-openmpi"];
    assert_eq!(plugins(&installed()), [""; 0]);
    for (variable, folder) in [
        ("CMAKE_PREFIX_PATH", ""),
        ("CPATH", "/include"),
        ("C_INCLUDE_PATH", "/include/"),
        ("LIBRARY_PATH", "/lib"),
        ("LD_LIBRARY_PATH", "/lib"),
    ] {
        let list = HOMES.map(|home| format!("{home}{folder}")).join("::");
        let machine = installed().set(variable, &list);
        assert_eq!(plugins(&machine), ALL, "{variable}");
    }
    let roots = ["EBROOTCUDA", "EBROOTNCCL", "EBROOTOPENMPI"];
    let easybuild = (roots.iter().zip(HOMES)).fold(installed(), |m, (root, at)| m.set(root, at));
    assert_eq!(plugins(&easybuild), ALL);
    // A build from another shell must find the same.
    assert_eq!(plugins(&replayed(&easybuild, installed())), ALL);
}

/// `later`, under the settings that the plan for `machine` remembers.
fn replayed(machine: &Machine, later: Machine) -> Machine {
    let settings = machine.plan().unwrap().settings;
    (settings.iter()).fold(later, |later, (name, text)| later.set(name, text))
}

#[test]
fn a_rebuild_keeps_the_choices_of_the_build() {
    let machine = || {
        (installed().toolkit("/new", "13.0").on_path("/new/bin"))
            .gcc("/old/g++", "11.3.0")
            .wrapper("/sw/ompi/bin/mpicc", "cc -I/sw/ompi/include -L/sw/ompi/lib")
    };
    let tools = |machine: &Machine| {
        let plugins = machine.plan().unwrap().plugins.into_iter();
        Vec::from_iter(plugins.map(|plugin| (plugin.name, plugin.tool)))
    };
    let named = (machine().set("CUDA_HOME", "/sw/cuda"))
        .set("CUDAHOSTCXX", "/old/g++")
        .set("MPICC", "/sw/ompi/bin/mpicc");
    let confined = machine().set("ALCOLL_PREFIXES", &HOMES.join("::"));
    for first in [named, confined] {
        // As a remedy for another component does.
        let later = (replayed(&first, machine()).set("MPICC", "")).set("ALCOLL_PREFIXES", "");
        assert_eq!(tools(&later), tools(&first));
    }
}

#[test]
fn modules() {
    let split = Machine::new()
        .toolkit("/usr/local/cuda", "12.4")
        .nccl_header("/nix/nccl-dev/include", "2.21.5")
        .nccl_shared("/nix/nccl/lib", "2.21.5+cuda12.4")
        .set("CPATH", "/nix/nccl-dev/include")
        .set("LIBRARY_PATH", "/nix/nccl/lib");
    let sdk = "/sw/nvhpc/Linux_x86_64/25.9";
    let hpc = Machine::new()
        .driver("570.86.15")
        .nvcc(&format!("{sdk}/compilers/bin/nvcc"), "13.0")
        .toolkit(&format!("{sdk}/cuda/13.0"), "13.0")
        .toolkit(&format!("{sdk}/cuda/12.9"), "12.9")
        .nccl(&format!("{sdk}/comm_libs/13.0/nccl"), "2.27.7+cuda13.0")
        .nccl(&format!("{sdk}/comm_libs/12.9/nccl"), "2.27.7+cuda12.9")
        .mpi(&format!("{sdk}/comm_libs/mpi"), OPEN_MPI)
        .on_path(&format!("{sdk}/compilers/bin"))
        .set("NVHPC_ROOT", sdk);
    let options = "-I/pe/mpich/include -L/pe/mpich/lib -Wl,--as-needed,-lmpi_gnu_123";
    let replies = [("--cray-print-opts=all", Ok(options))];
    let cray = Machine::new()
        .file("/pe/mpich/include/mpi.h", MPICH)
        .plain_library("/pe/mpich/lib", "libmpi_gnu_123.so.12")
        .program("/pe/craype/bin/cc", &replies)
        .on_path("/pe/craype/bin")
        .set("CRAYPE_DIR", "/pe/craype")
        .set("CC", "cc");
    assert_snapshot!(report(
        &[Cuda, Nccl, Mpi],
        [
            ("a header and a library in two prefixes", split),
            ("the HPC SDK, on a driver for CUDA 12", hpc),
            ("Cray's cc finds the MPI, and compiles nothing", cray),
        ]
    ));
}

#[test]
fn listed_prefixes_hide_the_rest() {
    let crowded = installed()
        .framework("torch", 13, Some("2.28.9+cuda13.0"))
        .toolkit("/usr/local/cuda", "13.0")
        .mpi("/usr", MPICH)
        .package("mpich", "/usr/include", "/usr/lib")
        .wrapper("/usr/bin/mpicc", "cc -I/usr/include -L/usr/lib")
        .set("CUDA_HOME", "/usr/local/cuda")
        .set("MPI_HOME", "/usr");
    assert_eq!(plugins(&crowded), ["cuda", "nccl", "mpi-mpich"]);
    let within = |prefixes: &str| crowded.clone().set("ALCOLL_PREFIXES", prefixes);
    assert_eq!(plugins(&within("/sw/ompi")), ["mpi-openmpi"]);
    let climbing = within("/sw/nccl").set("MPI_HOME", "/sw/nccl/../ompi");
    assert_eq!(plugins(&climbing), [""; 0]);
    let linked = within("/sw/ompi").link("/mpi", "/sw/ompi");
    assert_eq!(
        plugins(&linked.set("ALCOLL_MPI_HOME", "/mpi")),
        ["mpi-openmpi"]
    );

    let plan = within(&HOMES.join(":")).plan().unwrap();
    assert_eq!(plan.plugins.len(), 3);
    for plugin in &plan.plugins {
        for path in plugin.include_dirs.iter().chain(&plugin.libraries) {
            assert!(path.starts_with("/sw"), "{path:?}");
        }
    }
    assert_eq!(plan.warnings, [""; 0]);
    assert_snapshot!(report(
        &[],
        [
            ("a prefix that is not there", within("/sw/cuda:/sw/gone")),
            (
                "a home outside",
                within("/sw/cuda").set("ALCOLL_MPI_HOME", "/usr")
            ),
            (
                "a demand that they do not meet",
                within("/sw/cuda").set("ALCOLL_MPI", "on")
            ),
        ]
    ));
}

#[test]
fn the_architectures_of_cmake_and_of_torch() {
    let planned = |settings: &[(&str, &str)]| {
        let machine = Machine::new().toolkit("/usr/local/cuda", "12.4");
        let machine = (settings.iter()).fold(machine, |m, (name, text)| m.set(name, text));
        let plan = machine.plan().unwrap();
        let Tool::Nvcc { architectures, .. } = &plan.plugin(PluginName::Cuda).unwrap().tool else {
            panic!("{plan}");
        };
        let names = Vec::from_iter(architectures.iter().map(ToString::to_string));
        (names.join(" "), plan.warnings.len())
    };
    let (default, _) = planned(&[]);
    let (cmake, torch) = ("CUDAARCHS", "TORCH_CUDA_ARCH_LIST");
    for (settings, expected, warnings) in [
        (&[(cmake, "80-real;90")][..], "sm_80 sm_90+PTX", 0),
        (&[(torch, "8.0 9.0+PTX")], "sm_80 sm_90+PTX", 0),
        (&[(torch, "Ampere")], "sm_80 sm_86+PTX", 0),
        (&[(cmake, "75-real"), (torch, "8.0")], "sm_75", 0),
        (&[("ALCOLL_CUDA_ARCHS", "90"), (torch, "8.0")], "sm_90", 0),
        // The later GPU still gets code that its driver can compile.
        (&[(torch, "8.0;9.0;12.0")], "sm_80 sm_90+PTX", 1),
        (&[(torch, "3.5+PTX;7.5")], "sm_75+PTX", 1),
        (&[(cmake, "native")], &default, 0),
        (&[(torch, "gfx90a")], &default, 1),
    ] {
        let expected = (expected.to_owned(), warnings);
        assert_eq!(planned(settings), expected, "{settings:?}");
    }
}

#[test]
fn a_portable_plugin_searches_only_beside_itself() {
    let machine = installed().set("CMAKE_PREFIX_PATH", &HOMES.join(":"));
    let folders = |machine: Machine| {
        let plugins = machine.plan().unwrap().plugins.into_iter();
        let rpaths = plugins.flat_map(|plugin| plugin.rpaths);
        rpaths.filter(|path| !path.starts_with("$ORIGIN")).count()
    };
    assert_eq!(folders(machine.clone()), 1);
    assert_eq!(folders(machine.set("ALCOLL_PORTABLE", "on")), 0);
}
