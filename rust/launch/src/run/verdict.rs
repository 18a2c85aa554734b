//! Why a job failed: its exit status, and the last thing that the launcher says.

use std::io;
use std::path::Path;

use rustix::process::{Signal, WaitStatus};
use serde::{Deserialize, Serialize};

use super::{Plan, signals};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub status: u8,
    pub message: String,
}

impl Verdict {
    /// `None` if the rank succeeded.
    pub fn of_rank(rank: usize, status: WaitStatus) -> Option<Self> {
        let (status, how) = match status.terminating_signal() {
            Some(signal) => (128 + signal, format!("killed by {}", signals::name(signal))),
            None => {
                let status = status.exit_status().filter(|&status| status != 0)?;
                (status, format!("exit status {status}"))
            }
        };
        Some(Self {
            status: status as u8,
            message: format!("rank {rank} failed first: {how}"),
        })
    }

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
