//! What `alcoll run` puts in the environment of each process of an elastic job.

use std::{env, fmt, io};

use serde::{Deserialize, Serialize};

pub(crate) const TICKET_VARIABLE: &str = "_ALCOLL_SUPERVISION";

/// What holds for one process of an elastic job, for as long as it runs.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// Unique in the job: a first rank's rank, and from the first size upwards for the others.
    pub process: u64,
    /// Whether it was started into a running job.
    pub is_newcomer: bool,
    /// `--min-ranks`.
    pub min_ranks: usize,
    /// Whether ranks are on several hosts, or may be later.
    pub spans_hosts: bool,
    /// Random, and the same for all processes of the job. It is on no command line.
    pub secret: String,
}

impl fmt::Debug for Terms {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Terms").field("process", &self.process)).finish_non_exhaustive()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ticket {
    /// An abstract name.
    pub address: String,
    /// Every user can connect to such a name.
    pub password: String,
    /// Whom it is for. The ranks of a job that this process starts inherit it, but are others.
    pub job: String,
    pub rank: usize,
    /// The key under which its host takes reports of lost peers. A newcomer's `job` is another.
    pub host_job: String,
    pub terms: Terms,
}

impl Ticket {
    pub fn parse(text: &[u8]) -> Option<Self> {
        serde_json::from_slice(text).ok()
    }

    pub fn is_for(&self, job: &str, rank: usize) -> bool {
        self.job == job && self.rank == rank
    }

    /// The one in this process's environment, whomever it is for.
    pub fn inherited() -> io::Result<Option<Self>> {
        let Some(text) = env::var_os(TICKET_VARIABLE).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        Self::parse(text.as_encoded_bytes())
            .map(Some)
            .ok_or_else(|| {
                io::Error::other(format!(
                    "{TICKET_VARIABLE} is not as this version's alcoll run sets it\n\
                 Start the job with the alcoll that the ranks import."
                ))
            })
    }
}
