//! The process that the user started. It forks the supervisor, passes signals to it and waits.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{SendFlags, send};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::descendants;
use super::signals::{self, ENDING, PASSED_ON, SignalFd, SignalSet};

/// What the supervisor is in charge of.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    OneHost,
    /// Links to agents. Like an agent, it must keep up its heartbeats while the job is suspended.
    SeveralHosts,
    /// One host of several.
    Agent,
}

/// Runs `supervise` in a new process, and returns its status. The socket brings it signals, one a
/// byte.
pub(super) fn run(
    role: Role,
    supervise: impl FnOnce(&UnixStream) -> io::Result<u8>,
) -> io::Result<u8> {
    open_standard_streams()?;
    // If SIGCHLD were ignored, exit statuses would be thrown away.
    signals::restore_default(libc::SIGCHLD);
    let handled = signals::heeded(&[&ENDING[..], &PASSED_ON, &[Signal::TSTP]].concat());
    let handled = SignalSet::of(&handled);
    let signals = SignalFd::new(handled)?;

    let mask = handled.block();
    let status = fork_supervisor(supervise).and_then(|(supervisor, socket)| {
        let forwarded = forward(role, &signals, supervisor, &socket);
        // Had forwarding failed, this would tell the supervisor to end the job.
        drop(socket);
        let status = reap(supervisor);
        forwarded.and(status)
    });
    while signals.take().is_some() {}
    mask.set_as_mask();
    status
}

/// A closed standard stream would otherwise be mistaken for the next descriptor opened.
fn open_standard_streams() -> io::Result<()> {
    loop {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        if null.as_raw_fd() > libc::STDERR_FILENO {
            return Ok(());
        }
        fcntl_setfd(&null, FdFlags::empty())?;
        let _ = null.into_raw_fd();
    }
}

fn fork_supervisor(
    supervise: impl FnOnce(&UnixStream) -> io::Result<u8>,
) -> io::Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: the child runs only the supervisor, which shares no lock with the caller but libc's
    // fork-aware allocator and the environment's, and it leaves through `_exit`.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(supervisor) = Pid::from_raw(pid) {
        return Ok((supervisor, ours));
    }
    drop(ours);
    let body = || {
        SignalSet::all().block();
        descendants::adopt_orphans()?;
        supervise(&theirs)
    };
    let status = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => {
            let _ = writeln!(io::stderr(), "alcoll run: {error}");
            1
        }
        Err(_) => 1,
    };
    // SAFETY: skips the exit handlers and buffers, which belong to the parent.
    unsafe { libc::_exit(status.into()) }
}

/// Sends each signal to the supervisor as a byte, until the supervisor's end of the socket closes.
fn forward(role: Role, signals: &SignalFd, supervisor: Pid, socket: &UnixStream) -> io::Result<()> {
    loop {
        let mut fds = [
            PollFd::new(socket, PollFlags::IN),
            PollFd::new(signals, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            let Some(signal) = receive_signal(socket) else {
                return Ok(());
            };
            // An agent cannot stop its ranks' group without stopping itself, so it asks for that.
            let _ = process::kill_process_group(supervisor, signal);
            let _ = process::kill_process(supervisor, Signal::CONT);
        }
        while let Some((signal, _)) = signals.take() {
            match (signal, role) {
                // The kernel discards SIGTSTP for a group that no shell controls, hence SIGSTOP.
                (Signal::TSTP, Role::OneHost) => {
                    let _ = process::kill_process_group(supervisor, Signal::STOP);
                    suspend();
                    let _ = process::kill_process_group(supervisor, Signal::CONT);
                }
                (Signal::TSTP, Role::SeveralHosts) => {
                    send_signal(socket, Signal::STOP);
                    suspend();
                    send_signal(socket, Signal::CONT);
                }
                (Signal::TSTP, Role::Agent) => {}
                _ => send_signal(socket, signal),
            }
        }
    }
}

pub(super) fn send_signal(socket: &UnixStream, signal: Signal) {
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let _ = send(socket, &[signal.as_raw() as u8], flags);
}

/// `None` once the other end has closed.
pub(super) fn receive_signal(socket: &UnixStream) -> Option<Signal> {
    let mut byte = [0];
    let count = retry_on_intr(|| rustix::io::read(socket, &mut byte));
    Signal::from_named_raw(byte[0].into()).filter(|_| count == Ok(1))
}

/// Ctrl-Z.
fn suspend() {
    let _ = process::kill_process(process::getpid(), Signal::TSTP);
    // This process stops here until `fg` or `bg`.
    SignalSet::of(&[Signal::TSTP]).unblock().set_as_mask();
}

fn reap(supervisor: Pid) -> io::Result<u8> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    retry_on_intr(|| process::waitid(WaitId::Pid(supervisor), peek))?;
    // In case the supervisor was killed. Until it is reaped, no other group can have its id.
    let _ = process::kill_process_group(supervisor, Signal::KILL);
    let status =
        process::waitpid(Some(supervisor), WaitOptions::empty())?.map(|(_, status)| status);
    if let Some(signal) = status.and_then(|status| status.terminating_signal()) {
        let name = signals::name(signal);
        let _ = writeln!(io::stderr(), "alcoll run: the supervisor got {name}");
        return Ok(128 + signal as u8);
    }
    Ok(status.and_then(|status| status.exit_status()).unwrap_or(1) as u8)
}
