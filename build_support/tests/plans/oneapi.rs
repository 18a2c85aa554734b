use alcoll_build::plan::ComponentName::{Mkl, Mpi, Oneccl, Sycl};
use insta::assert_snapshot;

use crate::installs::{INTEL_MPI, SITE};
use crate::machine::Machine;
use crate::report;

const NEEDED: [&str; 3] = ["libccl.so.2", "libsycl.so.8", "libstdc++.so.6"];
const ADAPTER: &str = "libur_adapter_level_zero.so.0";

fn installer(root: &str) -> Machine {
    let ccl = format!("{root}/ccl/2021.17");
    let mkl = "#define __INTEL_MKL__ 2025\n#define __INTEL_MKL_MINOR__ 0\n\
        #define __INTEL_MKL_UPDATE__ 3\n";
    (Machine::new().cmake())
        .icpx(
            &format!("{root}/compiler/2025.3"),
            "2025.3.2",
            "libsycl.so.8",
        )
        .link(format!("{root}/compiler/latest"), "2025.3")
        .library(
            format!("{root}/compiler/2025.3/lib/{ADAPTER}"),
            ADAPTER,
            &["libumf.so.1"],
            "",
        )
        .library(
            format!("{root}/umf/1.0/lib/libumf.so.1"),
            "libumf.so.1",
            &["libhwloc.so.15"],
            "",
        )
        .plain_library(&format!("{root}/tcm/latest/lib"), "libhwloc.so.15")
        .oneccl(&format!("{ccl}/include"), &format!("{ccl}/lib"), &NEEDED)
        .plain_library(&format!("{ccl}/lib"), "libccl.so.2")
        .mpi(&format!("{root}/mpi/latest"), INTEL_MPI)
        .plain_library(
            &format!("{root}/mpi/latest/opt/mpi/libfabric/lib"),
            "libfabric.so.1",
        )
        .file(format!("{root}/mkl/latest/include/mkl_version.h"), mkl)
        .plain_library(&format!("{root}/mkl/latest/lib"), "libmkl_rt.so.2")
}

fn wheels() -> Machine {
    (Machine::new().cmake().venv())
        .oneccl("/venv/include", "/venv/lib", &NEEDED)
        .plain_library("/venv/lib", "libccl.so.2")
        .plain_library("/venv/lib", "libsycl.so.8")
}

fn with_conda_icpx(machine: Machine, version: &str, runtime: &str) -> Machine {
    machine
        .icpx("/conda", version, runtime)
        .set("CONDA_PREFIX", "/conda")
}

#[test]
fn installer_layouts() {
    let sourced = installer("/sw")
        .on_path("/sw/compiler/2025.3/bin")
        .set("CCL_ROOT", "/sw/ccl/2021.17")
        .set("I_MPI_ROOT", "/sw/mpi/latest")
        .set("MKLROOT", "/sw/mkl/latest");
    let unsourced = installer("/opt/intel/oneapi")
        .set("CC", "icx")
        .set("CXX", "icpx");
    assert_snapshot!(report(
        &[Mpi, Sycl, Oneccl, Mkl],
        [
            ("vars.sh sourced", sourced),
            ("not sourced, with CC=icx CXX=icpx", unsourced),
        ]
    ));
}

#[test]
fn other_layouts() {
    let old = (Machine::new().cmake().set("ONEAPI_ROOT", "/sw"))
        .icpx("/sw/compiler/latest/linux", "2023.2.0", "libsycl.so.6")
        .oneccl(
            "/sw/ccl/latest/include/cpu_gpu_dpcpp",
            "/sw/ccl/latest/lib/cpu_gpu_dpcpp",
            &["libsycl.so.6"],
        );
    let two = with_conda_icpx(wheels(), "2025.3.2", "libsycl.so.8")
        .icpx("/new", "2026.0.0", "libsycl.so.9")
        .on_path("/new/bin");
    assert_snapshot!(report(
        &[Sycl, Oneccl],
        [
            ("wheels and no icpx", wheels()),
            ("wheels, and the icpx that suits them", two),
            ("the layout of 2023", old),
        ]
    ));
}

#[test]
fn faults() {
    let clash = || with_conda_icpx(wheels(), "2026.0.0", "libsycl.so.9");
    let at = |machine: Machine| machine.set("ALCOLL_ONECCL_HOME", "/venv");
    let no_cmake = with_conda_icpx(wheels(), "2025.3.2", "libsycl.so.8").without("/usr/bin/cmake");
    assert_snapshot!(report(
        &[Oneccl],
        [
            ("two SYCL runtimes", clash()),
            ("the same, required", clash().set("ALCOLL_ONECCL", "on")),
            ("the same, with SYCL off", clash().set("ALCOLL_SYCL", "off")),
            (
                "the same, and its own is missing",
                at(clash().without("/venv/lib/libsycl.so.8"))
            ),
            (
                "part of the library is missing",
                at(wheels().without("/venv/lib/libccl.so.2"))
            ),
            (
                "no headers",
                at(wheels().without("/venv/include/oneapi/ccl.hpp"))
            ),
            ("no CMake", no_cmake.set("ALCOLL_SYCL", "on")),
            ("no icpx", wheels().set("ALCOLL_SYCL", "on")),
        ]
    ));
}

fn release(headers: [u32; 3], library: &str, runtime: &str) -> Machine {
    (wheels().oneccl_headers("/venv/include", headers))
        .oneccl_library("/venv/lib", library, &["libccl.so.2", runtime])
        .plain_library("/venv/lib", runtime)
}

/// With a framework that depends on these wheels.
fn pinning(machine: Machine, wheels: &[(&str, &str)]) -> Machine {
    let line = |(name, version): &(&str, &str)| format!("Requires-Dist: {name}=={version}\n");
    let metadata = String::from_iter(wheels.iter().map(line));
    let machine = machine.file(
        format!("{SITE}/torch-2.14.0+xpu.dist-info/METADATA"),
        metadata,
    );
    wheels.iter().fold(machine, |machine, (name, version)| {
        let record = format!("{}-{version}.dist-info", name.replace('-', "_"));
        machine.file(format!("{SITE}/{record}/METADATA"), "")
    })
}

#[test]
fn releases() {
    let of_2022 = || release([2022, 1, 0], "2022.1.0", "libsycl.so.9");
    let old = || release([2021, 16, 2], "2021.16.2", "libsycl.so.8");
    let torch = [
        ("oneccl", "2022.1.1"),
        ("impi-rt", "2021.18.0"),
        ("intel-sycl-rt", "2026.1.1"),
    ];
    let bare = || Machine::new().cmake().venv();
    let with_icpx = |machine| with_conda_icpx(machine, "2025.3.2", "libsycl.so.8");
    assert_snapshot!(report(
        &[Oneccl],
        [
            ("2022.1", of_2022()),
            (
                "headers of 2021.17 with the library that pip takes for them",
                release([2021, 17, 2], "2022.1.0", "libsycl.so.9")
            ),
            ("2022.2", release([2022, 2, 0], "2022.2.0", "libsycl.so.9")),
            ("2021.16", old()),
            (
                "2021.16, which a framework pins",
                pinning(old(), &[("oneccl", "2021.16.2")])
            ),
            (
                "a framework's 2022.1 with an older icpx",
                with_icpx(pinning(of_2022(), &torch))
            ),
            (
                "none, beside a framework's SYCL runtime",
                pinning(bare(), &[("intel-sycl-rt", "2026.0.0")])
            ),
            (
                "none, beside another MPI's wheel",
                bare().file(format!("{SITE}/mpich-5.0.2.dist-info/METADATA"), "")
            ),
        ]
    ));
}

#[test]
fn no_older_icpx_is_advised_beside_2022() {
    let plan = release([2022, 1, 0], "2022.1.0", "libsycl.so.9").plan();
    let remedy = plan.unwrap().components[&Sycl].remedy.clone().unwrap();
    assert!(remedy.starts_with("Install icpx 2026.1 "), "{remedy}");
}

#[test]
fn mkl_without_headers_has_the_version_of_its_wheel() {
    let machine = (Machine::new().venv())
        .plain_library("/venv/lib", "libmkl_rt.so.2")
        .file(format!("{SITE}/mkl-2025.3.0.dist-info/RECORD"), "");
    let plan = machine.plan().unwrap();
    assert_eq!(plan.components[&Mkl].version.as_deref(), Some("2025.3.0"));
    assert!(plan.plugins.is_empty());
}
