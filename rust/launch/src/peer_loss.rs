//! How a rank tells `alcoll run` that it lost a peer, so that its failure counts as a consequence.
//!
//! The order in which processes end cannot tell: the peer may have slow exit handlers, a wrapper
//! script, or files that the kernel takes long to close.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use siphasher::sip128::SipHasher;

/// For the launcher to make room in its queue.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);
/// More than the kernel queues, so that only a stream without end is cut short.
const MOST_AT_ONCE: usize = 1 << 16;

/// Every user can list abstract names and send to them, but only the job knows its random id.
fn hash(job: &str, purpose: &str) -> u128 {
    let text = format!("{job} {purpose}");
    SipHasher::new().hash(text.as_bytes()).as_u128()
}

fn address(job: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("alcoll-peer-loss-{:032x}", hash(job, "address")))
}

fn password(job: &str) -> [u8; 16] {
    hash(job, "password").to_ne_bytes()
}

pub(crate) fn report(job: &str, rank: usize) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    let notice = [&password(job)[..], &rank.to_ne_bytes()].concat();
    socket.send_to_addr(&notice, &address(job)?).map(drop)
}

/// The launcher's side. It is readable while reports wait to be collected.
pub(crate) struct LossReports {
    socket: UnixDatagram,
    password: [u8; 16],
    ranks: HashSet<usize>,
}

impl LossReports {
    pub fn listen(job: &str) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address(job)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            password: password(job),
            ranks: HashSet::new(),
        })
    }

    pub fn collect(&mut self) {
        let mut notice = [0; 64];
        for _ in 0..MOST_AT_ONCE {
            let Ok(len) = self.socket.recv(&mut notice) else {
                break;
            };
            let rank = notice[..len].strip_prefix(&self.password);
            let rank = rank.and_then(|rank| rank.try_into().ok());
            self.ranks.extend(rank.map(usize::from_ne_bytes));
        }
    }

    /// Whether `rank`, which has ended, had reported.
    pub fn take(&mut self, rank: usize) -> bool {
        self.collect();
        self.ranks.remove(&rank)
    }
}

impl AsFd for LossReports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reports_from_the_job_count() {
        let job = format!("reports {}", std::process::id());
        let mut reports = LossReports::listen(&job).unwrap();
        let stray = UnixDatagram::unbound().unwrap();
        let foreign = [&password("another")[..], &2usize.to_ne_bytes()].concat();
        for notice in [&[][..], &[0; 100], &password(&job), &foreign] {
            stray.send_to_addr(notice, &address(&job).unwrap()).unwrap();
        }
        report(&job, 1).unwrap();
        assert!(reports.take(1));
        assert!(reports.ranks.is_empty());
    }
}
