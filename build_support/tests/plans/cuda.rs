use alcoll_build::plan::ComponentName::{Cuda, Nccl};
use insta::assert_snapshot;

use crate::installs::SITE;
use crate::machine::Machine;
use crate::report;

fn local() -> Machine {
    Machine::new().toolkit("/usr/local/cuda", "12.4")
}

fn wheel() -> Machine {
    Machine::new()
        .venv()
        .toolkit(&format!("{SITE}/nvidia/cu13"), "13.0")
}

#[test]
fn layouts() {
    let installer = Machine::new()
        .toolkit_with_targets("/usr/local/cuda-12.4", "x86_64", "12.4")
        .toolkit_with_targets("/usr/local/cuda-13.0", "x86_64", "13.0")
        .link("/usr/local/cuda", "cuda-12.4");
    let debian = Machine::new()
        .nvcc("/usr/bin/nvcc", "11.8")
        .cudart("/usr/include", "/usr/lib/x86_64-linux-gnu", "11.8")
        .set("ALCOLL_CUDART_LINK", "Dynamic");
    let sdk = "/opt/nvidia/hpc_sdk/Linux_x86_64/24.5";
    let hpc = Machine::new()
        .nvcc(&format!("{sdk}/compilers/bin/nvcc"), "12.4")
        .toolkit(&format!("{sdk}/cuda/11.8"), "11.8")
        .toolkit(&format!("{sdk}/cuda/12.4"), "12.4");
    let mut arm = Machine::new().toolkit_with_targets("/conda", "sbsa", "13.0");
    arm.arm = true;
    let linked = Machine::new()
        .toolkit("/my tools", "12.4")
        .link("/usr/bin/nvcc", "/my tools/bin/nvcc");
    assert_snapshot!(report(
        &[Cuda],
        [
            ("two toolkits from NVIDIA's installer", installer),
            ("Debian, shared runtime", debian),
            ("HPC SDK", hpc),
            ("conda on Arm", arm.set("CONDA_PREFIX", "/conda")),
            ("wheels", wheel()),
            ("a link on PATH to a path with a space", linked),
        ]
    ));
}

#[test]
fn variables_choose_the_toolkit() {
    let machine = || local().toolkit("/a", "12.1").toolkit("/b", "12.2");
    let version = |machine: Machine| machine.plan().unwrap().components[&Cuda].version.clone();
    for (variable, value) in [
        ("ALCOLL_CUDA_HOME", "/a"),
        ("HOROVOD_CUDA_HOME", "/a/"),
        ("CUDACXX", "/a/bin/nvcc"),
        ("CUDA_HOME", "/a"),
        ("CUDA_PATH", "/a"),
    ] {
        let machine = machine().on_path("/b/bin").set(variable, value);
        assert_eq!(version(machine).unwrap(), "12.1.88", "{variable}");
    }
    let both = machine()
        .set("HOROVOD_CUDA_HOME", "/a")
        .set("ALCOLL_CUDA_HOME", "/b");
    assert_eq!(version(both).unwrap(), "12.2.88");
}

#[test]
fn faults() {
    let torch = wheel().without(format!("{SITE}/nvidia/cu13/bin/nvcc"));
    let on = |machine: Machine| machine.set("ALCOLL_CUDA", "ON");
    let broken = [(
        "--version",
        Err("failed (exit status: 126): Exec format error"),
    )];
    let no_static = local().without("/usr/local/cuda/lib/libcudart_static.a");
    assert_snapshot!(report(
        &[Cuda],
        [
            ("torch's runtime wheel", torch.clone()),
            ("the same, with a driver", torch.driver("580.65.06")),
            ("required and absent", on(Machine::new())),
            (
                "a wrong home is not replaced",
                local().set("ALCOLL_CUDA_HOME", "/no such")
            ),
            (
                "a stale CUDA_HOME is passed over",
                local().set("CUDA_HOME", "/gone")
            ),
            (
                "off beats a path",
                local().set("CUDACXX", "/gone").set("ALCOLL_CUDA", "off")
            ),
            (
                "broken nvcc",
                on(local().program("/usr/local/cuda/bin/nvcc", &broken))
            ),
            (
                "no crt",
                on(wheel().without(format!("{SITE}/nvidia/cu13/include/crt/host_config.h")))
            ),
            (
                "newer nvvm",
                on(wheel().file(format!("{SITE}/nvidia_nvvm-13.1.80.dist-info/RECORD"), ""))
            ),
            (
                "headers of another CUDA",
                on(local().nvcc("/usr/local/cuda/bin/nvcc", "13.0"))
            ),
            (
                "too old",
                on(Machine::new().toolkit("/usr/local/cuda", "10.2"))
            ),
            ("no static runtime", no_static.clone()),
            (
                "the same, asked for",
                no_static.set("ALCOLL_CUDART_LINK", "STATIC")
            ),
            (
                "unknown architecture",
                wheel().set("HOROVOD_BUILD_CUDA_CC_LIST", "60,70,75")
            ),
        ]
    ));
}

#[test]
fn host_compilers() {
    let new_gcc = || local().gcc("/usr/bin/c++", "14.2.0");
    let clang = [("--version", Ok("Debian clang version 18.1.8 (9)"))];
    let older = new_gcc()
        .gcc("/usr/bin/g++-11", "11.3.0")
        .gcc("/usr/bin/g++-13", "13.3.0");
    let intel = local()
        .icpx("/intel", "2025.3.2", "libsycl.so.8")
        .on_path("/intel/bin");
    assert_snapshot!(report(
        &[Cuda],
        [
            ("gcc too new, older ones installed", older),
            ("all too new", new_gcc().program("/usr/bin/clang++", &clang)),
            (
                "CXX is icpx",
                intel.gcc("/usr/bin/g++", "12.2.0").set("CXX", "icpx")
            ),
            (
                "CXX with ccache",
                local()
                    .gcc("/x/g++", "11.3.0")
                    .set("CXX", "ccache /x/g++ -m64")
            ),
        ]
    ));
}

#[test]
fn drivers() {
    let stub = "/usr/local/cuda/lib/stubs/libcuda.so";
    let stubbed = local()
        .library(stub, "libcuda.so.1", &[], "")
        .link("/usr/local/cuda/lib/libcuda.so.1", stub)
        .set("ALCOLL_CUDART_LINK", "shared");
    assert_snapshot!(report(
        &[Cuda],
        [
            ("a stub under the driver's name: no rpath to it", stubbed),
            (
                "a driver too old for the toolkit",
                wheel().driver("550.54.15")
            ),
        ]
    ));
    assert!(
        wheel()
            .driver("580.65.06")
            .plan()
            .unwrap()
            .warnings
            .is_empty()
    );
}

#[test]
fn toolkit_nccl_and_driver_fit_together() {
    let both = || {
        let machine = Machine::new().toolkit("/12", "12.4").toolkit("/13", "13.0");
        machine.on_path("/12/bin").on_path("/13/bin")
    };
    let (old, new) = ("570.86.15", "580.65.06");
    let (cu12, cu13) = ("2.21.5+cuda12.4", "2.28.9+cuda13.0");
    let demanded = |machine: Machine| machine.set("ALCOLL_NCCL", "on");
    for (machine, version, has_nccl) in [
        (both(), "13.0.88", false),
        (both().set("TORCH_CUDA_ARCH_LIST", "7.0"), "12.4.88", false),
        (both().driver(old), "12.4.88", false),
        (both().driver(old).nccl("/usr", cu12), "12.4.88", true),
        (both().driver(new).nccl("/usr", cu12), "12.4.88", true),
        (both().driver(new).nccl("/usr", cu13), "13.0.88", true),
        (both().driver(old).nccl("/usr", cu13), "12.4.88", false),
        (
            demanded(both().driver(old).nccl("/usr", cu13)),
            "13.0.88",
            true,
        ),
    ] {
        let plan = machine.plan().unwrap();
        assert_eq!(
            plan.components[&Cuda].version.as_deref(),
            Some(version),
            "{plan}"
        );
        assert_eq!(plan.components[&Nccl].enabled, has_nccl, "{plan}");
    }
}
