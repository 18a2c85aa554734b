//! The `ALCOLL_` variables that a running job reads.

use std::path::PathBuf;
use std::time::Duration;

use crate::process::set_level;
use crate::{Level, Result, bail};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
pub(crate) const DEFAULT_WARN_AFTER: Duration = Duration::from_secs(60);
const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_secs(8);

/// What the environment says about a job.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `ALCOLL_BACKEND`, in lower case.
    pub backend: Option<String>,
    /// `ALCOLL_CHECK`: whether to compare calls across ranks where that costs an exchange.
    pub check: bool,
    /// `ALCOLL_TIMEOUT`: how long a call may stand still.
    pub timeout: Duration,
    /// `ALCOLL_WARN_AFTER`: how long it may do so before the first warning.
    pub warn_after: Duration,
    /// `ALCOLL_PROGRESS_CPU`, for this rank.
    pub progress_cpu: Option<usize>,
    /// `ALCOLL_TRACE`.
    pub trace: Option<PathBuf>,
    /// Whether an earlier job of this process began that file, whose timeline then goes on.
    pub continues_trace: bool,
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?
        .to_string_lossy()
        .trim()
        .to_lowercase();
    (!value.is_empty()).then_some(value)
}

/// A positive number of seconds as a duration; infinity is for ever.
pub fn timeout_from_seconds(seconds: f64) -> Option<Duration> {
    (seconds > 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn seconds(name: &str, default: Duration) -> Result<Duration> {
    let Some(text) = variable(name) else {
        return Ok(default);
    };
    match text.parse().ok().and_then(timeout_from_seconds) {
        Some(time) => Ok(time),
        None => bail!(
            Value,
            "{name} is {text:?}. Set it to a positive number of seconds, such as 600, or to inf."
        ),
    }
}

/// `ALCOLL_LINK_TIMEOUT`: how long another host may be silent before it counts as lost.
pub fn link_timeout() -> Result<Duration> {
    let Some(text) = variable("ALCOLL_LINK_TIMEOUT") else {
        return Ok(DEFAULT_LINK_TIMEOUT);
    };
    // The system probes a connection at most once a second.
    match text
        .parse()
        .ok()
        .filter(|&seconds| seconds >= 3.0)
        .and_then(timeout_from_seconds)
    {
        Some(limit) => Ok(limit),
        None => bail!(
            Value,
            "ALCOLL_LINK_TIMEOUT is {text:?}. Set it to a number of seconds from 3 up, or to inf."
        ),
    }
}

impl Settings {
    /// Reads the variables, and applies `ALCOLL_LOG`.
    pub fn from_environment(local_rank: usize) -> Result<Self> {
        let level = match variable("ALCOLL_LOG").as_deref() {
            Some("error" | "off") => Level::Error,
            None | Some("warn" | "warning") => Level::Warn,
            Some("info") => Level::Info,
            Some("debug") => Level::Debug,
            Some(other) => bail!(
                Value,
                "ALCOLL_LOG is {other:?}. Set it to error, warn, info or debug."
            ),
        };
        set_level(level);
        let timeout = seconds("ALCOLL_TIMEOUT", DEFAULT_TIMEOUT)?;
        link_timeout()?;
        let check = match variable("ALCOLL_CHECK").as_deref() {
            None | Some("on" | "1" | "true" | "yes") => true,
            Some("off" | "0" | "false" | "no") => false,
            Some(other) => bail!(Value, "ALCOLL_CHECK is {other:?}. Set it to on or off."),
        };
        Ok(Self {
            check,
            continues_trace: false,
            backend: variable("ALCOLL_BACKEND"),
            timeout,
            warn_after: seconds("ALCOLL_WARN_AFTER", DEFAULT_WARN_AFTER)?,
            progress_cpu: variable("ALCOLL_PROGRESS_CPU")
                .map(|text| pick_cpu(&text, local_rank))
                .transpose()?,
            trace: std::env::var_os("ALCOLL_TRACE")
                .filter(|path| !path.is_empty())
                .map(PathBuf::from),
        })
    }
}

fn pick_cpu(text: &str, local_rank: usize) -> Result<usize> {
    let cpus: Option<Vec<usize>> = text.split(',').map(|cpu| cpu.trim().parse().ok()).collect();
    let cpu = match cpus.as_deref() {
        Some(&[cpu]) => cpu,
        Some(cpus) if local_rank < cpus.len() => cpus[local_rank],
        _ => bail!(
            Value,
            "ALCOLL_PROGRESS_CPU is {text:?}. Set it to one CPU number, or to one for each local rank, such as 6,7."
        ),
    };
    // Only a trial tells: the CPU may lie outside this thread's affinity and still be allowed.
    let trial = std::thread::Builder::new().spawn(move || pin_this_thread(cpu));
    if trial.is_ok_and(|trial| !trial.join().unwrap_or(false)) {
        bail!(
            Value,
            "ALCOLL_PROGRESS_CPU names CPU {cpu}, which this process may not use. Choose one from the job's cpuset."
        );
    }
    Ok(cpu)
}

/// Tells whether the system agreed.
pub(crate) fn pin_this_thread(cpu: usize) -> bool {
    // SAFETY: an all-zero set is empty, and `cpu` lies within it.
    cpu < libc::CPU_SETSIZE as usize
        && unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(cpu, &mut set);
            libc::sched_setaffinity(0, size_of_val(&set), &set) == 0
        }
}
