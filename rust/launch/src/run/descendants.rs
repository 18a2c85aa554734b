//! The supervisor's descendants: finding them, signalling them and reaping them.
//!
//! A signal goes only to a child that has not been reaped, or to the group of one, so it cannot
//! hit a reused id. Such a group holds nothing but descendants, because the supervisor leads its
//! own session. Deeper descendants become children as their parents die.

use std::{io, iter};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use crate::procfs::Stat;

const PEEK: WaitIdOptions = WaitIdOptions::EXITED
    .union(WaitIdOptions::NOHANG)
    .union(WaitIdOptions::NOWAIT);

/// Makes this process the leader of a new session and the adopter of its orphans.
pub(super) fn adopt_orphans() -> io::Result<()> {
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    // A job that is suspended when the front is killed has to wake up to end itself.
    process::set_parent_process_death_signal(Some(Signal::CONT))?;
    Ok(())
}

pub(super) fn has_children() -> bool {
    !matches!(process::waitid(WaitId::All, PEEK), Err(Errno::CHILD))
}

/// Ranks and adopted processes.
pub(super) fn children() -> impl Iterator<Item = Pid> {
    let us = process::getpid().as_raw_pid();
    Stat::all()
        .filter(move |stat| stat.parent == us)
        .filter_map(|stat| Pid::from_raw(stat.pid))
        // /proc may belong to another PID namespace.
        .filter(|&pid| is_child(pid))
}

pub(super) fn is_child(pid: Pid) -> bool {
    process::waitid(WaitId::Pid(pid), PEEK).is_ok()
}

/// Collects the children that have ended, starting with `first`. The kernel lists the others by
/// age and not by the time of their death.
pub(super) fn reap(first: Option<Pid>) -> Vec<(Pid, WaitStatus)> {
    let first = first.and_then(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
    let others = iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok()?);
    first.into_iter().chain(others).collect()
}

pub(super) fn signal_each(children: impl Iterator<Item = Pid>, signal: Signal) {
    for child in children {
        let _ = process::kill_process(child, signal);
    }
}

/// The supervisor's process group, and any that children have moved to.
pub(super) struct Groups(Vec<Pid>);

impl Groups {
    pub fn of(children: impl Iterator<Item = Pid>) -> Self {
        let mut groups = vec![process::getpid()];
        for group in children.filter_map(|child| process::getpgid(Some(child)).ok()) {
            if !groups.contains(&group) {
                groups.push(group);
            }
        }
        Self(groups)
    }

    /// As a rule this is one system call, so no rank sees a peer react before it has the signal
    /// itself. The supervisor has all signals blocked; SIGKILL is not for this method.
    pub fn signal(&self, signal: Signal) {
        for &group in &self.0 {
            let _ = process::kill_process_group(group, signal);
        }
    }

    /// The members that have a handler for `signal`.
    pub fn handlers_of(&self, signal: Signal) -> Vec<Stat> {
        let us = process::getpid().as_raw_pid();
        Stat::all()
            .filter(|stat| stat.pid != us && stat.handlers >> (signal.as_raw() - 1) & 1 == 1)
            .filter(|stat| self.0.iter().any(|group| group.as_raw_pid() == stat.group))
            .collect()
    }
}
