//! Catches variables that look like ours and are not.

use crate::{Failure, Host};

const PREFIX: &str = "ALCOLL_";

const BUILD_TIME: &[&str] = &[
    "CUDA",
    "NCCL",
    "MPI",
    "SYCL",
    "ONECCL",
    "CUDA_HOME",
    "NCCL_HOME",
    "MPI_HOME",
    "ONECCL_HOME",
    "NCCL_INCLUDE",
    "NCCL_LIB",
    "NCCL_LINK",
    "CUDART_LINK",
    "CUDA_ARCHS",
    "CUDA_MAJOR",
    "PREFIXES",
    "PORTABLE",
];

const RUN_TIME: &[&str] = &[
    "BACKEND",
    "TIMEOUT",
    "CHECK",
    "LOG",
    "TRACE",
    "PROGRESS_CPU",
    "JOB_ID",
    "LOADER_CPUS",
    "HOSTS",
    "STARTER",
    "INTERFACE",
    "LINK_TIMEOUT",
    "WARN_AFTER",
    "PORTS",
    "SECRET",
    "SSH",
    "RUN_ID",
    "SAVED_PATH",
    "MPICH_FLAGS",
    "OPENMPI_FLAGS",
];

/// Fails on a near miss of a build setting: pip hides warnings, and the wheel would lack what the
/// user asked for. Other unknown names give warnings.
pub(super) fn check(host: &dyn Host) -> Result<Vec<String>, Failure> {
    let known = || BUILD_TIME.iter().chain(RUN_TIME).copied();
    let mut names = host.var_names();
    names.sort();
    let mut warnings = Vec::new();
    for name in names {
        let upper = name.to_ascii_uppercase();
        let Some(typed) = upper.strip_prefix(PREFIX) else {
            continue;
        };
        if (name == upper && known().any(|known| known == typed)) || host.var(&name).is_none() {
            continue;
        }
        let cause = format!("{} is not a setting of alcoll.", name.escape_debug());
        let question = |meant: &str| format!("Did you mean {PREFIX}{meant}?");
        let near = known()
            .min_by_key(|known| distance(typed, known))
            .filter(|known| distance(typed, known) <= known.len().div_ceil(4).min(2));
        if let Some(meant) = near.filter(|meant| BUILD_TIME.contains(meant)) {
            return Err(Failure::new(cause, question(meant)));
        }
        warnings.push(match near.or_else(|| related(typed)) {
            Some(meant) => format!("{cause} {}", question(meant)),
            None => cause,
        });
    }
    Ok(warnings)
}

/// The build setting that a name such as `WITH_CUDA` or `NCCL_ROOT` is after.
fn related(typed: &str) -> Option<&'static str> {
    let words = typed.split('_').map(|word| match word {
        "ROOT" | "DIR" | "PATH" | "PREFIX" => "HOME",
        word => word,
    });
    let words: Vec<&str> = words.collect();
    let within = |known: &&str| known.split('_').all(|word| words.contains(&word));
    let matches = BUILD_TIME.iter().copied().filter(within);
    matches.max_by_key(|known| known.len())
}

/// The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
fn distance(a: &str, b: &str) -> usize {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let mut cost = vec![vec![0; b.len() + 1]; a.len() + 1];
    for i in 0..=a.len() {
        for j in 0..=b.len() {
            if i == 0 || j == 0 {
                cost[i][j] = i + j;
                continue;
            }
            let mut best = (cost[i - 1][j].min(cost[i][j - 1]) + 1)
                .min(cost[i - 1][j - 1] + usize::from(a[i - 1] != b[j - 1]));
            if i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1] {
                best = best.min(cost[i - 2][j - 2] + 1);
            }
            cost[i][j] = best;
        }
    }
    cost[a.len()][b.len()]
}
