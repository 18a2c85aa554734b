use std::cell::Cell;
use std::collections::HashMap;

use super::environment::{Environment, Process};
use super::{Identity, Launcher, nesting};
use crate::procfs::Stat;

const ALCOLL: &str = "ALCOLL_JOB_ID=5eed RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 RANK=5 WORLD_SIZE=8 \
    LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=3 \
    OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=prterun-a-7@1";
const HYDRA: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3";
const BATCH: &str = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16";
const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 \
    SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=2 SLURM_LOCALID=1";

/// A made-up process, built from its oldest ancestor down.
#[derive(Clone, Default)]
struct Fake {
    variables: HashMap<String, String>,
    lineage: Vec<Process>,
    read_lineage: Cell<bool>,
}

impl Fake {
    /// Changes variables in the running process.
    fn set(mut self, assignments: &str) -> Self {
        for assignment in assignments.split_whitespace() {
            let (name, value) = assignment.split_once('=').unwrap();
            self.variables.insert(name.into(), value.into());
        }
        self
    }

    /// Starts a child with these further variables, and becomes it.
    fn start(self, name: &str, assignments: &str) -> Self {
        let mut child = self.set(assignments);
        let stat = Stat {
            pid: 100 + child.lineage.len() as i32,
            name: name.into(),
            ..Stat::default()
        };
        let variables = child.variables.clone();
        child.lineage.insert(0, Process { stat, variables });
        child
    }

    fn without_proc(mut self) -> Self {
        self.lineage.clear();
        self
    }

    fn identity(&self) -> Identity {
        nesting::identify(self).unwrap()
    }

    fn place(&self) -> (Launcher, [usize; 4]) {
        let it = self.identity();
        let numbers = [it.rank, it.size, it.local_rank, it.local_size];
        (it.launcher, numbers)
    }

    fn error(&self) -> String {
        nesting::identify(self).unwrap_err().to_string()
    }
}

impl Environment for Fake {
    fn lookup(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    fn pid(&self) -> u32 {
        100 + self.lineage.len() as u32
    }

    fn lineage(&self) -> &[Process] {
        self.read_lineage.set(true);
        &self.lineage
    }
}

fn shell() -> Fake {
    Fake::default().start("bash", "")
}

fn rank(variables: &str) -> Fake {
    shell().start("launcher", "").start("python", variables)
}

#[test]
fn each_launcher_is_read() {
    use Launcher::*;
    for (variables, launcher, place) in [
        ("", Alone, [0, 1, 0, 1]),
        ("RANK= WORLD_SIZE= LOCAL_RANK=-1", Alone, [0, 1, 0, 1]),
        (ALCOLL, AlcollRun, [1, 2, 1, 2]),
        (TORCHRUN, Torchrun, [5, 8, 1, 4]),
        (OPEN_MPI, OpenMpi, [3, 4, 1, 2]),
        (HYDRA, Hydra, [2, 3, 2, 3]),
        ("PMI_RANK=1 PMI_SIZE=2", Pmi, [1, 2, 1, 2]),
        (
            "PMI_RANK=1 PMI_SIZE=2 FLUX_JOB_NNODES=1",
            Hydra,
            [1, 2, 1, 2],
        ),
        ("PMI_RANK=1 PMI_SIZE=2 FLUX_JOB_NNODES=2", Pmi, [1, 2, 0, 1]),
        (
            "PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2",
            Pmi,
            [3, 4, 0, 2],
        ),
        (
            "PMI_RANK=1 PMI_SIZE=2 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2",
            Hydra,
            [1, 2, 1, 2],
        ),
        ("RANK=2 WORLD_SIZE=3 LOCAL_RANK=0", ByHand, [2, 3, 0, 3]),
        (
            "RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2",
            ByHand,
            [3, 4, 1, 2],
        ),
        (SRUN, Srun, [5, 7, 1, 2]),
        ("RANK=2 WORLD_SIZE=3", ByHand, [2, 3, 2, 3]),
        ("RANK=2 WORLD_SIZE=3 LOCAL_RANK=2", ByHand, [2, 3, 2, 3]),
    ] {
        assert_eq!(rank(variables).place(), (launcher, place), "{variables}");
    }
}

#[test]
fn one_launcher_with_a_job_id_needs_no_proc() {
    for variables in ["", ALCOLL, TORCHRUN, OPEN_MPI, SRUN, "RANK=0 WORLD_SIZE=2"] {
        let process = rank(variables);
        process.identity();
        assert!(!process.read_lineage.get(), "{variables}");
    }
}

#[test]
fn slurm_without_srun_is_a_world_of_one() {
    let salloc = rank(BATCH).set("SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=16");
    for process in [rank(BATCH), salloc] {
        assert_eq!(process.place(), (Launcher::Alone, [0, 1, 0, 1]));
    }
}

#[test]
fn srun_is_read_from_the_step() {
    let last = rank(BATCH).set(SRUN);
    let last = last.set("SLURM_PROCID=6 SLURM_NODEID=3 SLURM_LOCALID=0");
    assert_eq!(last.place(), (Launcher::Srun, [6, 7, 0, 1]));
    for plugin in ["PMI_RANK=5 PMI_SIZE=7", "PMIX_RANK=5"] {
        let process = rank(&format!("{SRUN} {plugin}"));
        assert_eq!(process.place(), (Launcher::Srun, [5, 7, 1, 2]));
    }
}

#[test]
fn the_first_node_of_a_step_is_found() {
    for (list, first) in [
        ("a", "a"),
        ("a,b[1-2]", "a"),
        ("n[03-08,11],b", "n03"),
        ("r[1,3]n[7-8]x", "r1n7x"),
    ] {
        let process = rank(&format!(
            "SLURM_JOB_NODELIST=other SLURM_STEP_NODELIST={list}"
        ));
        assert_eq!(super::slurm::first_node(&process).unwrap(), first);
    }
}

#[test]
fn bad_variables_are_named() {
    for (base, change, expected) in [
        ("", "RANK=1", "RANK=1 is set, but WORLD_SIZE is not"),
        ("", "WORLD_SIZE=4", "WORLD_SIZE=4 is set, but RANK is not"),
        ("", "RANK=4 WORLD_SIZE=4", "number from 0 to 3"),
        ("", "RANK=-1 WORLD_SIZE=4", "RANK=\"-1\" is not valid"),
        ("", "RANK=0 WORLD_SIZE=0", "WORLD_SIZE=\"0\""),
        ("", "RANK=0 WORLD_SIZE=two", "WORLD_SIZE=\"two\""),
        ("", "RANK=0 WORLD_SIZE=99999999999", "from 1 to 2147483647"),
        ("", "PMIX_RANK=0", "PMIX_RANK=0 shows a launcher"),
        ("", "PALS_RANKID=3", "PALS_RANKID=3 shows a launcher"),
        ("", "PMI_ID=1 MPI_LOCALRANKID=1", "PMI_ID=1 shows"),
        ("", "PMI_RANK=0", "but PMI_SIZE is not"),
        (ALCOLL, "RANK= WORLD_SIZE=", "ALCOLL_JOB_ID=5eed is set"),
        (TORCHRUN, "LOCAL_WORLD_SIZE=9", "from 1 to 8"),
        (TORCHRUN, "LOCAL_RANK=4", "LOCAL_RANK=\"4\""),
        (TORCHRUN, "LOCAL_RANK=", "but LOCAL_RANK is not"),
        (TORCHRUN, "LOCAL_WORLD_SIZE=", "but LOCAL_WORLD_SIZE is not"),
        (OPEN_MPI, "OMPI_COMM_WORLD_SIZE=", "WORLD_SIZE is not"),
        (HYDRA, "PMI_RANK= PMI_SIZE=", "MPI_LOCALRANKID=2 is set"),
        (BATCH, "SLURM_PROCID=1", "but SLURM_STEP_ID is not"),
        (SRUN, "SLURM_NODEID=4", "SLURM_NODEID=\"4\""),
        (SRUN, "SLURM_LOCALID=2", "SLURM_LOCALID=\"2\""),
        (SRUN, "SLURM_STEP_TASKS_PER_NODE=2(x3", "add up to 7"),
        (SRUN, "SLURM_STEP_TASKS_PER_NODE=2(x3)", "add up to 7"),
        (SRUN, "SLURM_STEP_TASKS_PER_NODE=0,7", "add up to 7"),
    ] {
        let error = rank(base).set(change).error();
        assert!(error.contains(expected), "{change}: {error}");
    }
}

#[test]
fn a_launcher_that_is_not_read_never_gives_a_world_of_one() {
    for (variables, named) in [
        ("HOROVOD_RANK=0 HOROVOD_SIZE=2", "HOROVOD_SIZE=2"),
        ("HOROVOD_RANK=1", "HOROVOD_RANK=1"),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=two", "SIZE=two"),
        ("PET_NNODES=2", "PET_NNODES=2"),
        ("PET_NNODES=1:4", "PET_NNODES=1:4"),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=6", "SIZE=6"),
        ("LSF_PM_TASKID=1 LSB_DJOB_NUMPROC=4", "LSF_PM_TASKID=1"),
        ("LSF_PM_TASKID=2", "LSF_PM_TASKID=2"),
        ("PBS_VNODENUM=1", "PBS_VNODENUM=1"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", "LOCAL_WORLD_SIZE="),
        (
            r#"TF_CONFIG={"cluster":{"chief":["a:1"],"worker":["b:1"]}}"#,
            "TF_CONFIG={",
        ),
        ("TF_CONFIG={'cluster':", "TF_CONFIG={"),
        (r#"SM_HOSTS=["algo-1","algo-2"]"#, "SM_HOSTS=["),
    ] {
        for default in ["", "RANK=0 WORLD_SIZE=1"] {
            let error = rank(variables).set(default).error();
            assert!(error.contains(named), "{variables}: {error}");
        }
        // The remedies work.
        let by_hand = rank(variables).set("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1");
        assert_eq!(by_hand.place(), (Launcher::ByHand, [1, 2, 1, 2]));
        let alone = rank(variables).start("python", "ALCOLL_JOB_ID=5eed RANK=0 WORLD_SIZE=1");
        assert_eq!(alone.place(), (Launcher::AlcollRun, [0, 1, 0, 1]));
    }
}

#[test]
fn such_a_launcher_may_start_one_process() {
    for variables in [
        "HOROVOD_RANK=0 HOROVOD_SIZE=1",
        "PET_NNODES=1:1 PET_NPROC_PER_NODE=8",
        "LSB_DJOB_NUMPROC=16",
        "LSF_PM_TASKID=1 LSB_DJOB_NUMPROC=1",
        "PBS_VNODENUM=0",
        "TF_CONFIG={}",
        r#"TF_CONFIG={"cluster":{"worker":["a:1"]},"task":{"type":"worker","index":0}}"#,
        r#"SM_HOSTS=["algo-1"]"#,
    ] {
        assert_eq!(rank(variables).place(), (Launcher::Alone, [0, 1, 0, 1]));
    }
}

#[test]
fn the_inner_of_any_two_launchers_wins() {
    let all = [ALCOLL, TORCHRUN, OPEN_MPI, HYDRA, SRUN];
    for outer in all {
        for inner in all {
            let nested = rank(outer).start("sh", inner).start("python", "");
            assert_eq!(nested.place(), rank(inner).place(), "{outer} > {inner}");
        }
    }
}

#[test]
fn a_daemon_that_passes_on_a_whole_environment_is_the_inner_launcher() {
    let daemon = Fake::default().start("slurmstepd", "");
    let process = daemon.start("python", &format!("{ALCOLL} {SRUN}"));
    assert_eq!(process.identity().launcher, Launcher::Srun);
}

#[test]
fn without_proc_the_usual_nesting_is_assumed() {
    for inner in [ALCOLL, TORCHRUN, OPEN_MPI] {
        let nested = rank(SRUN).start("python", inner).without_proc();
        assert_eq!(nested.place(), rank(inner).place());
    }
}

#[test]
fn stray_torch_variables_do_not_hide_a_launcher() {
    let expected = rank(OPEN_MPI).identity();
    for stale in ["RANK=0 WORLD_SIZE=1", "RANK=0 WORLD_SIZE=4", "WORLD_SIZE=4"] {
        let process = rank(stale).start("python", OPEN_MPI);
        assert_eq!(process.identity(), expected);
        assert_eq!(process.without_proc().identity(), expected);
    }
    for default in ["RANK=0 WORLD_SIZE=1", "WORLD_SIZE=4"] {
        assert_eq!(rank(OPEN_MPI).set(default).identity(), expected);
    }
    let bare = rank("RANK=0 WORLD_SIZE=1").start("python", "PMIX_RANK=1");
    assert!(bare.error().contains("PMIX_RANK=1"));
}

#[test]
fn a_copy_for_torch_keeps_what_the_launcher_knows() {
    let copied = rank(OPEN_MPI).set("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1");
    assert_eq!(copied.identity(), rank(OPEN_MPI).identity());
}

#[test]
fn ranks_started_by_hand_inside_a_launcher_are_their_own_job() {
    let spawned = rank(SRUN).start("python", "RANK=1 WORLD_SIZE=2");
    assert_eq!(spawned.place(), (Launcher::ByHand, [1, 2, 1, 2]));
    let completed = rank("PALS_RANKID=1 RANK=1 WORLD_SIZE=2");
    assert_eq!(completed.place(), (Launcher::ByHand, [1, 2, 1, 2]));
}

#[test]
fn the_job_key_follows_the_job_and_not_the_rank() {
    let by_hand = "RANK=1 WORLD_SIZE=2 MASTER_PORT=1";
    for (base, peer, other_job) in [
        (ALCOLL, "RANK=0", "ALCOLL_JOB_ID=f00d"),
        (TORCHRUN, "RANK=4 LOCAL_RANK=0", "MASTER_PORT=29501"),
        (TORCHRUN, "RANK=4", "TORCHELASTIC_RESTART_COUNT=1"),
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=2", "PMIX_NAMESPACE=b"),
        (SRUN, "SLURM_PROCID=4 SLURM_LOCALID=0", "SLURM_STEP_ID=1"),
        (SRUN, "SLURM_PROCID=4", "SLURM_JOB_ID=10"),
        (SRUN, "SLURM_PROCID=4", "SLURM_RESTART_COUNT=1"),
        (by_hand, "RANK=0", "MASTER_PORT=2"),
        (by_hand, "RANK=0", "SLURM_JOB_ID=2"),
        (by_hand, "RANK=0", "PBS_JOBID=2.head"),
        (by_hand, "RANK=0", "LSB_JOBID=2"),
        (
            "PMI_RANK=1 PMI_SIZE=2 FLUX_JOB_ID=f1",
            "PMI_RANK=0",
            "FLUX_JOB_ID=f2",
        ),
    ] {
        let job = |change| rank(base).set(change).identity().job;
        assert_eq!(job(""), job(peer));
        assert_ne!(job(""), job(other_job));
    }
}

#[test]
fn hydra_jobs_are_told_apart_by_their_proxy() {
    for name in ["hydra_pmi_proxy", "renamed"] {
        let proxy = shell().start(name, "");
        let job = proxy.clone().start("python", HYDRA).identity().job;
        let peer = proxy.start("sh", &HYDRA.replace("=2", "=0"));
        assert_eq!(peer.start("python", "").identity().job, job);
        let other = shell().start("make", "").start(name, "");
        assert_ne!(other.start("python", HYDRA).identity().job, job);
    }
}

#[test]
fn hydra_inside_hydra_is_another_job_even_with_equal_variables() {
    let outer = shell().start("hydra_pmi_proxy", "").start("sh", HYDRA);
    let inner = outer.clone().start("hydra_pmi_proxy", "");
    let inner = inner.start("python", HYDRA);
    assert_ne!(inner.identity().job, outer.identity().job);
}

#[test]
fn hydra_without_proc_needs_a_port() {
    let hidden = rank(HYDRA).without_proc();
    assert!(hidden.error().contains("set MASTER_PORT"));
    assert!(hidden.set("MASTER_PORT=7").identity().job.contains("=7"));
}

#[test]
fn an_exit_mark_is_seen_for_its_own_job_and_rank_while_it_lasts() {
    let identity = |job: &str| Identity {
        launcher: Launcher::AlcollRun,
        rank: 0,
        size: 3,
        local_rank: 0,
        local_size: 3,
        job: format!("{job} {}", std::process::id()),
    };
    let ours = identity("ours");
    let mark = crate::exit_mark::set(&ours.job, 1).unwrap();
    assert!(ours.has_exited(1));
    assert!(!ours.has_exited(2));
    assert!(!identity("theirs").has_exited(1));
    drop(mark);
    assert!(!ours.has_exited(1));
}
