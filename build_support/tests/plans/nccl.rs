use alcoll_build::plan::ComponentName::Nccl;
use alcoll_build::plan::PluginName;
use insta::assert_snapshot;

use crate::installs::SITE;
use crate::machine::Machine;
use crate::report;

const BUILD: &str = "2.15.5+cuda12.4";
const DEBIAN_LIB: &str = "/usr/lib/x86_64-linux-gnu";

fn cuda() -> Machine {
    Machine::new().toolkit("/opt/cuda", "12.4")
}

/// NVIDIA's package, which has both forms and an unversioned link.
fn deb() -> Machine {
    (cuda().nccl_header("/usr/include", "2.15.5"))
        .nccl_shared(DEBIAN_LIB, BUILD)
        .link(format!("{DEBIAN_LIB}/libnccl.so"), "libnccl.so.2")
        .nccl_static(DEBIAN_LIB, BUILD)
}

#[test]
fn layouts() {
    let hpc = Machine::new()
        .toolkit("/sdk/cuda/12.4", "12.4")
        .nccl("/sdk/comm_libs/nccl", "2.18.5+cuda11.8")
        .nccl("/sdk/comm_libs/12.4/nccl", BUILD)
        .set("CUDA_HOME", "/sdk/cuda/12.4");
    let overlay = "/tmp/pip-build-env-x1y2z3w4/overlay/lib/python3.12/site-packages";
    let isolated = (cuda().python("/venv", overlay))
        .nccl(&format!("{overlay}/nvidia/nccl"), BUILD)
        .nccl(&format!("{SITE}/nvidia/nccl"), "2.27.3+cuda12.9");
    let horovod = (deb().nccl("/venv", "2.27.3+cuda12.9").venv())
        .set("HOROVOD_NCCL_INCLUDE", "/usr/include")
        .set("HOROVOD_NCCL_LIB", DEBIAN_LIB)
        .set("HOROVOD_NCCL_LINK", "SHARED");
    assert_snapshot!(report(
        &[Nccl],
        [
            (
                "wheel",
                cuda().venv().nccl(&format!("{SITE}/nvidia/nccl"), BUILD)
            ),
            ("HPC SDK", hpc),
            ("pip's build environment is not kept", isolated),
            ("Horovod's Dockerfile", horovod),
        ]
    ));
}

#[test]
fn link_modes() {
    let both = |nccl, cudart| {
        deb()
            .set("ALCOLL_NCCL_LINK", nccl)
            .set("ALCOLL_CUDART_LINK", cudart)
    };
    let no_archive = deb().without(format!("{DEBIAN_LIB}/libnccl_static.a"));
    let only_archive = cuda()
        .nccl_header("/usr/include", "2.15.5")
        .nccl_static("/usr/lib64", BUILD);
    assert_snapshot!(report(
        &[Nccl],
        [
            ("both forms exist", deb()),
            ("only the archive exists", only_archive),
            ("static with static", both("Static", "static")),
            ("shared with shared", both("dynamic", "SHARED")),
            ("static NCCL with shared cudart", both("static", "shared")),
            (
                "static, and there is none",
                no_archive.set("ALCOLL_NCCL_LINK", "static")
            ),
        ]
    ));
    let plan = both("static", "shared").plan().unwrap();
    let warnings = &plan.plugin(PluginName::Nccl).unwrap().warnings;
    assert!(warnings[0].contains("CUDA driver is a stub library"));
}

#[test]
fn variables_choose_the_installation() {
    let machine = || deb().nccl("/mine", "2.20.5+cuda12.4");
    let version = |machine: Machine| machine.plan().unwrap().components[&Nccl].version.clone();
    for (variable, value) in [
        ("ALCOLL_NCCL_HOME", "/mine"),
        ("ALCOLL_NCCL_INCLUDE", "/mine/include"),
        ("ALCOLL_NCCL_LIB", "/mine/lib/libnccl.so.2"),
        ("HOROVOD_NCCL_HOME", "/mine"),
        ("NCCL_HOME", "/mine"),
        ("NCCL_DIR", "/mine"),
        ("NCCL_ROOT", "/mine"),
    ] {
        assert_eq!(
            version(machine().set(variable, value)).unwrap(),
            "2.20.5",
            "{variable}"
        );
    }
    let mixed = machine()
        .set("ALCOLL_NCCL_HOME", "/mine")
        .set("HOROVOD_NCCL_LIB", DEBIAN_LIB);
    assert_eq!(version(mixed).unwrap(), "2.20.5");
}

#[test]
fn faults() {
    let at = |machine: Machine| machine.set("ALCOLL_NCCL_HOME", "/n");
    let sound = || cuda().nccl("/n", BUILD);
    let stale_archive = sound().nccl_static("/n/lib", "2.14.3+cuda12.4");
    assert_snapshot!(report(
        &[Nccl],
        [
            ("header only", at(sound().without("/n/lib/libnccl.so.2"))),
            ("library only", at(sound().without("/n/include/nccl.h"))),
            (
                "two versions",
                at(sound().nccl_header("/n/include", "2.18.1"))
            ),
            (
                "a stale archive",
                at(stale_archive.set("ALCOLL_NCCL_LINK", "static"))
            ),
            ("another CUDA", at(cuda().nccl("/n", "2.28.9+cuda13.0"))),
            (
                "the same, not required",
                cuda().nccl("/usr", "2.28.9+cuda13.0")
            ),
            ("too old", at(cuda().nccl("/n", "2.7.8+cuda12.4"))),
            ("not a library", at(sound().file("/n/lib/libnccl.so.2", ""))),
            (
                "no CUDA",
                Machine::new()
                    .nccl("/usr", BUILD)
                    .set("ALCOLL_NCCL_LINK", "static")
            ),
            (
                "required with CUDA off",
                deb().set("ALCOLL_NCCL", "on").set("ALCOLL_CUDA", "off")
            ),
        ]
    ));
}
