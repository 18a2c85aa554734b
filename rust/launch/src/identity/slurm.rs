//! Slurm's variables, which also reach processes that `srun` did not start.

use super::environment::Environment;
use super::launchers::{self, Convention, MAX_SIZE};
use super::{EnvError, Identity, Launcher};

/// Ids from here up name a batch script, `salloc`'s shell and the like, never an `srun`.
const FIRST_RESERVED_STEP: u64 = 0xffff_fff0;

const LAYOUT: &str = "SLURM_STEP_TASKS_PER_NODE";

pub(super) const SRUN: Convention = Convention {
    is_present: |env| match step(env) {
        Some(step) => !step.parse().is_ok_and(|id: u64| id >= FIRST_RESERVED_STEP),
        // A batch script is always task 0, so any other is a rank that has lost its step id.
        None => env.get("SLURM_PROCID").is_some_and(|rank| rank != "0"),
    },
    signature: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"],
    daemons: &["slurmstepd"],
    read,
};

fn step(env: &dyn Environment) -> Option<String> {
    env.get("SLURM_STEP_ID").or_else(|| env.get("SLURM_STEPID"))
}

/// The first of a list such as `node[03-08,11],other`.
pub(super) fn first_node(env: &dyn Environment) -> Option<String> {
    let list = (env.get("SLURM_STEP_NODELIST")).or_else(|| env.get("SLURM_JOB_NODELIST"))?;
    let mut pieces = list.split('[');
    let mut names = pieces.next()?.to_owned();
    for piece in pieces {
        let (range, rest) = piece.split_once(']')?;
        names.extend([range.split(['-', ',']).next()?, rest]);
    }
    names.split(',').next().map(str::to_owned)
}

fn read(env: &dyn Environment) -> Result<Identity, EnvError> {
    let step = step(env).ok_or_else(|| env.missing("SLURM_PROCID", "SLURM_STEP_ID"))?;
    // Under `srun --preserve-env`, SLURM_NTASKS describes the allocation and not the step.
    let size_name = if env.has("SLURM_STEP_NUM_TASKS") {
        "SLURM_STEP_NUM_TASKS"
    } else {
        "SLURM_NTASKS"
    };
    let world = launchers::world(env, "SLURM_STEP_ID", ["SLURM_PROCID", size_name])?;
    let local = local(env, world)?;
    let job = env.describe(&["SLURM_JOB_ID", "SLURM_RESTART_COUNT"]);
    let job = format!("srun{job} step={step}");
    Ok(launchers::identity(Launcher::Srun, world, local, job))
}

fn local(env: &dyn Environment, (rank, size): (usize, usize)) -> Result<(usize, usize), EnvError> {
    let Some(layout) = env.get(LAYOUT) else {
        return match env.number("SLURM_STEP_NUM_NODES", 1..=MAX_SIZE)? {
            None | Some(1) => Ok((rank, size)),
            Some(_) => Err(env.missing("SLURM_STEP_NUM_NODES", LAYOUT)),
        };
    };
    let runs = parse_layout(&layout, size).ok_or_else(|| {
        env.invalid(
            LAYOUT,
            format!("task counts such as 2(x3),1 that add up to {size}"),
        )
    })?;
    let nodes: usize = runs.iter().map(|run| run.nodes).sum();
    if nodes == 1 {
        return Ok((rank, size));
    }
    let required = |name, count: usize| {
        let number = env.number(name, 0..=count - 1)?;
        number.ok_or_else(|| env.missing(LAYOUT, name))
    };
    let node = required("SLURM_NODEID", nodes)?;
    let mut counts = runs
        .iter()
        .flat_map(|run| std::iter::repeat_n(run.tasks, run.nodes));
    let local_size = counts.nth(node).expect("the node id is in range");
    Ok((required("SLURM_LOCALID", local_size)?, local_size))
}

/// Consecutive nodes with the same number of tasks.
struct Run {
    tasks: usize,
    nodes: usize,
}

/// Reads `2(x3),1`: three nodes with two tasks each, then one node with one.
fn parse_layout(text: &str, size: usize) -> Option<Vec<Run>> {
    let count = |text: &str| text.parse().ok().filter(|count| (1..=size).contains(count));
    let mut left = size;
    let mut runs = Vec::new();
    for item in text.split(',') {
        let (tasks, nodes) = match item.split_once("(x") {
            Some((tasks, nodes)) => (count(tasks)?, count(nodes.strip_suffix(')')?)?),
            None => (count(item)?, 1),
        };
        left = left.checked_sub(tasks.checked_mul(nodes)?)?;
        runs.push(Run { tasks, nodes });
    }
    (left == 0).then_some(runs)
}
