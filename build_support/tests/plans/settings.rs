use alcoll_build::Settings;
use alcoll_build::plan::Architecture;
use insta::assert_snapshot;

use crate::machine::Machine;
use crate::report;

fn architectures(text: &str) -> Vec<Architecture> {
    let settings = Settings::read(&Machine::new().set("ALCOLL_CUDA_ARCHS", text));
    settings.unwrap().architectures.unwrap().value
}

#[test]
fn architectures_in_every_spelling() {
    for (text, expected) in [
        ("80,90", "sm_80 sm_90"),
        ("8.0;9.0+PTX", "sm_80 sm_90+PTX"),
        ("SM_90", "sm_90"),
        ("12.0 8.6, 9.0a", "sm_86 sm_90a sm_120"),
        ("80-real;90-virtual", "sm_80 compute_90"),
        ("sm_90,compute_90,90", "sm_90+PTX"),
    ] {
        let names: Vec<String> = architectures(text)
            .iter()
            .map(ToString::to_string)
            .collect();
        assert_eq!(names.join(" "), expected, "{text}");
    }
    assert_eq!(
        architectures("9.0a+PTX")[0].gencode_flags(),
        [
            "-gencode=arch=compute_90a,code=sm_90a",
            "-gencode=arch=compute_90a,code=compute_90a"
        ]
    );
}

#[test]
fn mistakes() {
    let cases = [
        "ALCOLL_CUDA=maybe",
        "ALCOLL_NCCL_LINK=both",
        "ALCOLL_CUDART_LINK=auto",
        "HOROVOD_NCCL_LINK=dll",
        "ALCOLL_CUDA_ARCHS=80,$(hopper)",
        "ALCOLL_CUDA_ARCHS=9",
        "ALCOLL_CUDA_ARCHS=;",
        "ALCOLL_MPI_HOME=~/mpi",
        "ALCOLL_NCLL=on",
        "ALCOLL_CUDA_ARCH=90",
        "ALCOLL_CUDA_HOEM=/x",
        "alcoll_mpi=on",
        "ALCOLL_WITH_CUDA=1",
        "ALCOLL_NCCL_ROOT=/x",
        "ALCOLL_TIMOUT=5",
        "ALCOLL_COLOUR=red",
    ];
    let cases = cases.map(|case| {
        let (name, value) = case.split_once('=').unwrap();
        (case, Machine::new().set(name, value))
    });
    assert_snapshot!(report(&[], cases));
}

#[test]
fn run_time_variables_and_empty_ones_pass() {
    let names = [
        "BACKEND",
        "TIMEOUT",
        "CHECK",
        "LOG",
        "TRACE",
        "PROGRESS_CPU",
        "JOB_ID",
    ];
    let machine = Machine::new().set("ALCOLL_CUDA", "").set("ALCOLL_NCLL", "");
    let machine = names
        .iter()
        .fold(machine, |m, name| m.set(&format!("ALCOLL_{name}"), "1"));
    assert_eq!(machine.plan().unwrap().warnings, [""; 0]);
}
