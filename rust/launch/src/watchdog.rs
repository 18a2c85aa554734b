//! Ends an `mpiexec` that waits for a host which is gone.
//!
//! When a job fails, the launchers of Open MPI and Intel MPI tell every host and wait for its answer,
//! for as long as TCP keeps trying: a quarter of an hour. They show no sign of that but the
//! connection on which nothing is acknowledged, so that is what a process beside them looks for.

use std::collections::HashMap;
use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::stdio::{dup2_stdin, dup2_stdout};

use crate::procfs::Stat;

/// In a row, which tells a dead connection from one that only loses much.
const RETRANSMISSIONS: u32 = 4;
const TICK: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
/// What a site's wrapper script may have started as its child.
const LAUNCHERS: [&str; 5] = ["mpiexec", "mpiexec.hydra", "mpirun", "orterun", "prterun"];

/// Starts a watchdog for this process, which is about to become `mpiexec`. The two end together.
/// A host is lost when it has acknowledged nothing for `timeout`.
///
/// It forks, so the process should have no other threads.
pub fn start_watchdog(timeout: Duration) -> io::Result<()> {
    let pid = process::getpid();
    // Without /proc there is nothing to watch.
    let Some(launcher) = Stat::read(pid.as_raw_pid()) else {
        return Ok(());
    };
    // Before Linux 5.3, the launcher's end is seen at the next tick.
    let pidfd = process::pidfd_open(pid, PidfdFlags::empty()).ok();
    // SAFETY: the children share no lock with the caller but libc's fork-aware allocator, and they
    // leave through `_exit`.
    unsafe {
        match libc::fork() {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                // As a child, it would be among those that the launcher waits for.
                if process::setsid().is_ok() && libc::fork() == 0 {
                    let _ = catch_unwind(|| watch(&launcher, pidfd.as_ref(), timeout));
                }
                libc::_exit(0)
            }
            child => {
                // It fails only if SIGCHLD is ignored, and there is then nothing to reap.
                let _ = process::waitpid(Pid::from_raw(child), WaitOptions::empty());
                Ok(())
            }
        }
    }
}

fn watch(launcher: &Stat, pidfd: Option<&OwnedFd>, timeout: Duration) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    let mut end = Vec::from_iter(pidfd.map(|fd| PollFd::new(fd, PollFlags::IN)));
    let mut since = HashMap::new();
    let peer = loop {
        if matches!(poll(&mut end, Some(&TICK)), Ok(1..)) || !launcher.is_still_running() {
            return Ok(());
        }
        let stalled = stalled_connections();
        since.retain(|inode, _| stalled.iter().any(|it| it.inode == *inode));
        let dead = stalled.iter().find(|it| {
            let silence = since.entry(it.inode).or_insert_with(Instant::now).elapsed();
            silence >= timeout && it.retransmissions >= RETRANSMISSIONS && owns(launcher, it.inode)
        });
        if let Some(connection) = dead {
            break connection.peer;
        }
    };
    let seconds = timeout.as_secs_f64();
    let line = format!("alcoll run: lost host {peer}: no answer to mpiexec for {seconds} s\n");
    let _ = io::stderr().write_all(line.as_bytes());
    // Given a chance to react, Open MPI 5.0 exits with 0. It goes last, so that nothing outlasts it.
    send(launcher, Signal::STOP);
    let descendants = descendants(launcher);
    (descendants.iter()).for_each(|process| send(process, Signal::KILL));
    // The session folder that Open MPI 5 would have removed.
    for process in descendants.iter().filter(is_launcher).chain([launcher]) {
        let _ = fs::remove_dir_all(env::temp_dir().join(format!("ompi.{}", process.pid)));
    }
    send(launcher, Signal::KILL);
    Ok(())
}

fn send(process: &Stat, signal: Signal) {
    if let Some(pid) = Pid::from_raw(process.pid).filter(|_| process.is_still_running()) {
        let _ = process::kill_process(pid, signal);
    }
}

fn descendants(ancestor: &Stat) -> Vec<Stat> {
    // A launcher that is the first process of a container adopts the watchdog.
    let us = process::getpid().as_raw_pid();
    let mut rest: Vec<Stat> = Stat::all().filter(|process| process.pid != us).collect();
    let (mut found, mut parents) = (Vec::new(), vec![ancestor.pid]);
    while let Some(parent) = parents.pop() {
        for child in rest.extract_if(.., |process| process.parent == parent) {
            parents.push(child.pid);
            found.push(child);
        }
    }
    found
}

fn is_launcher(process: &&Stat) -> bool {
    LAUNCHERS.contains(&process.name.as_str())
}

/// A rank's own connections, as to a storage service, are none of our business.
fn owns(launcher: &Stat, inode: u64) -> bool {
    let socket = format!("socket:[{inode}]");
    let holds = |process: &Stat| {
        let files = fs::read_dir(format!("/proc/{}/fd", process.pid));
        let mut files = files.into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.as_os_str() == &*socket))
    };
    holds(launcher) || descendants(launcher).iter().filter(is_launcher).any(holds)
}

/// A TCP connection whose last data has not been acknowledged in time.
#[derive(Debug, PartialEq)]
struct Stalled {
    inode: u64,
    peer: IpAddr,
    retransmissions: u32,
}

fn stalled_connections() -> Vec<Stalled> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let lines = tables.iter().flatten().flat_map(|table| table.lines());
    lines.filter_map(Stalled::parse).collect()
}

impl Stalled {
    fn parse(line: &str) -> Option<Self> {
        // A launcher may try addresses that lead nowhere before one that works.
        const SYN_SENT: &str = "02";
        let fields: Vec<&str> = line.split_whitespace().take(10).collect();
        let [_, _, remote, state, _, _, retransmissions, _, _, inode] = fields[..] else {
            return None;
        };
        let retransmissions = u32::from_str_radix(retransmissions, 16).ok()?;
        if retransmissions == 0 || state == SYN_SENT {
            return None;
        }
        // The address is printed as 32-bit words in the host's byte order.
        let mut bytes = Vec::new();
        for word in remote.split_once(':')?.0.as_bytes().chunks(8) {
            let word = u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?;
            bytes.extend(word.to_ne_bytes());
        }
        let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
        let peer = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
        Some(Self {
            inode: inode.parse().ok()?,
            peer: peer.ok()?.to_canonical(),
            retransmissions,
        })
    }
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    fn parse(remote: &str, state: &str, retransmissions: &str) -> Option<Stalled> {
        Stalled::parse(&format!(
            "   3: 010200C0:8F1B {remote}:D2A4 {state} 00000040:00000000 01:0000012C \
             {retransmissions}     0        0 77123 2 0000000000000000 320 4 30 1 7"
        ))
    }

    #[test]
    fn only_a_connection_that_was_made_and_now_retransmits_is_stalled() {
        for remote in ["030200C0", "0000000000000000FFFF0000030200C0"] {
            let expected = Stalled {
                inode: 77123,
                peer: [192, 0, 2, 3].into(),
                retransmissions: 10,
            };
            assert_eq!(parse(remote, "01", "0000000A"), Some(expected));
        }
        assert_eq!(parse("030200C0", "01", "00000000"), None);
        assert_eq!(parse("030200C0", "02", "00000005"), None);
    }
}
