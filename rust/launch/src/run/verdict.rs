//! Why a job failed: its exit status, and the last thing that the launcher says.

use std::path::Path;
use std::{fmt, io};

use rustix::process::{Signal, WaitStatus};
use serde::{Deserialize, Serialize};

use super::{Plan, signals};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub status: u8,
    pub message: String,
}

/// How a process failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Failure {
    Status(u8),
    Signal(i32),
    Other(String),
}

impl Failure {
    /// `None` if the process succeeded.
    pub fn of(status: WaitStatus) -> Option<Self> {
        let exited = || {
            Some(Self::Status(
                status.exit_status().filter(|&it| it != 0)? as u8
            ))
        };
        (status.terminating_signal().map(Self::Signal)).or_else(exited)
    }

    /// `who` is as in "rank 3".
    pub fn verdict(&self, who: &str) -> Verdict {
        let status = match *self {
            Self::Status(status) => status,
            Self::Signal(signal) => (128 + signal) as u8,
            Self::Other(_) => 1,
        };
        let message = format!("{who} failed first: {self}");
        Verdict { status, message }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exit status {status}"),
            Self::Signal(signal) => write!(f, "killed by {}", signals::name(*signal)),
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl Verdict {
    /// The launcher itself failed.
    pub fn failure(message: impl ToString) -> Self {
        let message = message.to_string();
        Self { status: 1, message }
    }

    /// The job did not get to finish after `signal`.
    pub fn cut_short(signal: Signal) -> Self {
        Self {
            status: 128 + signal.as_raw() as u8,
            message: format!("the job was ended by {}", signals::name(signal.as_raw())),
        }
    }

    /// The statuses are a shell's: 127 for a missing command, 126 for one that cannot be run.
    pub fn not_started(plan: &Plan, rank: usize, error: &io::Error) -> Self {
        let program = Path::new(&plan.program);
        let name = program.display();
        let status = match error.raw_os_error() {
            Some(libc::ENOENT) => 127,
            Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
                return Self::failure(format!("cannot start rank {rank}: {error}"));
            }
            _ => 126,
        };
        let mut message = match status {
            127 => format!("{name}: command not found"),
            _ => format!("{name}: cannot be run: {error}"),
        };
        let size = plan.size;
        if program.extension().is_some_and(|suffix| suffix == "py") {
            message += &format!("\nName the interpreter: alcoll run -n {size} python {name}");
        } else if status == 127 && program.is_file() {
            message += "\nThe file exists: put ./ before a bare name, and check its #! line.";
        }
        Self { status, message }
    }
}
