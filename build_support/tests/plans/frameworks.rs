//! Builds beside a CUDA framework. tests/build/test_target.py covers how one is recognised.

use alcoll_build::plan::ComponentName::{Cuda, Nccl};
use alcoll_build::plan::PluginName;
use insta::assert_snapshot;

use crate::installs::SITE;
use crate::machine::Machine;
use crate::report;

const OVERLAY: &str = "/tmp/pip-build-env-12345678/overlay";

fn beside(name: &str, cuda: u32) -> Machine {
    Machine::new().framework(name, cuda, Some(&format!("2.21.5+cuda{cuda}.4")))
}

fn under_pip(machine: Machine) -> Machine {
    machine.set("_ALCOLL_INSTALLER", "1")
}

/// With what the build backend downloads for that CUDA.
fn with_downloads(machine: Machine, cuda: u32) -> Machine {
    let site = format!("{OVERLAY}/lib/python3.12/site-packages");
    let machine = under_pip(machine).set("VIRTUAL_ENV", OVERLAY);
    match cuda {
        12 => machine.nvrtc_wheels(&site, "12.9"),
        _ => machine.toolkit(&format!("{site}/nvidia/cu13"), "13.0"),
    }
}

fn version(machine: Machine) -> String {
    let plan = machine.plan().unwrap();
    assert!(plan.components[&Cuda].enabled, "{plan}");
    plan.components[&Cuda].version.clone().unwrap()
}

#[test]
fn each_framework_gets_its_cuda_and_its_nccl() {
    for name in ["torch", "JAX", "CuPy", "TensorFlow"] {
        for (cuda, expected) in [(12, "12.9"), (13, "13.0.88")] {
            let machine = with_downloads(with_downloads(beside(name, cuda), 12), 13);
            let plan = machine.plan().unwrap();
            assert_eq!(version(machine), expected);
            for name in [PluginName::Cuda, PluginName::Nccl] {
                assert!(plan.plugin(name).unwrap().required);
            }
            let rpaths = &plan.plugin(PluginName::Nccl).unwrap().rpaths;
            assert_eq!(
                rpaths,
                &[format!("{SITE}/nvidia/nccl/lib")].map(std::path::PathBuf::from)
            );
            assert_eq!(plan.warnings, [""; 0]);
        }
    }
}

#[test]
fn a_toolkit_of_the_machine_is_used_if_it_is_of_that_cuda() {
    let local = |cuda, release| beside("torch", cuda).toolkit("/usr/local/cuda", release);
    assert_eq!(version(with_downloads(local(12, "12.4"), 12)), "12.4.88");
    assert_eq!(version(with_downloads(local(12, "13.0"), 12)), "12.9");
    let on_path = local(13, "12.4").on_path("/usr/local/cuda/bin");
    assert_eq!(version(with_downloads(on_path, 13)), "13.0.88");
}

#[test]
fn the_setting_outranks_the_framework() {
    let both = with_downloads(with_downloads(beside("torch", 13), 12), 13);
    assert_eq!(version(both.set("ALCOLL_CUDA_MAJOR", "12")), "12.9");
}

#[test]
fn cuda_12_from_wheels() {
    let wheels = |release| Machine::new().venv().nvrtc_wheels(SITE, release);
    let at = |path: &str| format!("{SITE}/nvidia/{path}");
    assert_snapshot!(report(
        &[Cuda, Nccl],
        [
            (
                "downloaded beside torch",
                with_downloads(beside("torch", 12), 12)
            ),
            (
                "installed, of a release without the archive",
                wheels("12.4").without(at("cuda_runtime/lib/libcudart_static.a"))
            ),
            (
                "a wheel is missing",
                wheels("12.9")
                    .without(at("nvfatbin/include/nvFatbin.h"))
                    .set("ALCOLL_CUDA", "on")
            ),
            (
                "an architecture that an older NVRTC lacks",
                wheels("12.9")
                    .plain_library(&at("cuda_nvrtc/lib"), "libnvrtc-builtins.so.12.4")
                    .set("ALCOLL_CUDA_ARCHS", "120")
            ),
        ]
    ));
}

#[test]
fn missing_gpu_support_is_never_silent() {
    let local = |cuda, release| beside("torch", cuda).toolkit("/usr/local/cuda", release);
    let downloaded = with_downloads(beside("torch", 12), 12);
    let stated = |major| local(13, "12.4").set("ALCOLL_CUDA_MAJOR", major);
    assert_snapshot!(report(
        &[Cuda],
        [
            ("no toolkit, under maturin", beside("torch", 13)),
            ("no toolkit, under pip", under_pip(beside("JAX", 12))),
            (
                "turned off",
                under_pip(beside("JAX", 12)).set("ALCOLL_CUDA", "off")
            ),
            ("no C++ compiler", downloaded.without("/usr/bin/c++")),
            ("CUDA 11", under_pip(beside("CuPy", 11))),
            ("only a newer toolkit", under_pip(local(12, "13.0"))),
            (
                "the same, named",
                under_pip(local(12, "13.0")).set("ALCOLL_CUDA_HOME", "/usr/local/cuda")
            ),
            (
                "no NCCL",
                Machine::new()
                    .framework("CuPy", 12, None)
                    .toolkit("/usr/local/cuda", "12.4")
            ),
            ("only an older toolkit", local(13, "12.4")),
            ("the same, with the version stated", under_pip(stated("13"))),
            ("a version with no wheels", stated("12.4")),
        ]
    ));
}
