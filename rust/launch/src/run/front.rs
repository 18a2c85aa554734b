//! The process that the user started. It forks the keeper, passes signals to it and waits.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{SendFlags, send};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::signals::{self, ENDING, PASSED_ON, SignalFd, SignalSet};
use super::{Plan, keeper};

/// Runs the job to its end and returns its exit status.
///
/// This is the body of a command: it forks and takes over signals, so the process should have no
/// other threads.
pub fn run(plan: &Plan) -> io::Result<u8> {
    open_standard_streams()?;
    // If SIGCHLD were ignored, exit statuses would be thrown away.
    signals::restore_default(libc::SIGCHLD);
    let handled = signals::heeded(&[&ENDING[..], &PASSED_ON, &[Signal::TSTP]].concat());
    let handled = SignalSet::of(&handled);
    let signals = SignalFd::new(handled)?;

    let mask = handled.block();
    let status = fork_keeper(plan).and_then(|(keeper, line)| {
        let forwarded = forward(&signals, keeper, &line);
        // Had forwarding failed, this would tell the keeper to end the job.
        drop(line);
        let status = reap(keeper);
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

fn fork_keeper(plan: &Plan) -> io::Result<(Pid, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: the child runs only the keeper, which shares no lock with the caller but libc's
    // fork-aware allocator and the environment's, and it leaves through `_exit`.
    let pid = unsafe { libc::fork() };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(keeper) = Pid::from_raw(pid) {
        return Ok((keeper, ours));
    }
    drop(ours);
    let status = match panic::catch_unwind(AssertUnwindSafe(|| keeper::keep(plan, &theirs))) {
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

/// Sends each signal to the keeper as a byte, until the keeper's end of the line closes.
fn forward(signals: &SignalFd, keeper: Pid, line: &UnixStream) -> io::Result<()> {
    loop {
        let mut fds = [
            PollFd::new(line, PollFlags::IN),
            PollFd::new(signals, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        while let Some((signal, _)) = signals.take() {
            if signal == Signal::TSTP {
                suspend(keeper);
            } else {
                let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
                let _ = send(line, &[signal.as_raw() as u8], flags);
            }
        }
    }
}

/// Ctrl-Z. The kernel discards SIGTSTP for a group that no shell controls, hence SIGSTOP.
fn suspend(keeper: Pid) {
    let _ = process::kill_process_group(keeper, Signal::STOP);
    let _ = process::kill_process(process::getpid(), Signal::TSTP);
    // This process stops here until `fg` or `bg`.
    SignalSet::of(&[Signal::TSTP]).unblock().set_as_mask();
    let _ = process::kill_process_group(keeper, Signal::CONT);
}

fn reap(keeper: Pid) -> io::Result<u8> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    retry_on_intr(|| process::waitid(WaitId::Pid(keeper), peek))?;
    // In case the keeper was killed. Until it is reaped, no other group can have its id.
    let _ = process::kill_process_group(keeper, Signal::KILL);
    let status = process::waitpid(Some(keeper), WaitOptions::empty())?.map(|(_, status)| status);
    if let Some(signal) = status.and_then(|status| status.terminating_signal()) {
        let name = signals::name(signal);
        let _ = writeln!(io::stderr(), "alcoll run: the supervisor got {name}");
        return Ok(128 + signal as u8);
    }
    Ok(status.and_then(|status| status.exit_status()).unwrap_or(1) as u8)
}
