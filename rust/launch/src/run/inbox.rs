//! Everything that the supervisor waits for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, getpid};

use super::front::receive_signal;
use super::signals::{self, ENDING, SignalFd, SignalSet};

/// `timeout` and other wrappers signal both their child and its group. That is one request.
const ECHO: Duration = Duration::from_millis(100);

/// The tokens of the inbox's own descriptors.
const SIGNALS: usize = usize::MAX - 1;
const FRONT: usize = usize::MAX;

pub(super) enum Event {
    Signal(Signal),
    /// Children have changed state, and this one was the first.
    Child(Option<Pid>),
    FrontDied,
    /// A `Watch` with this token is ready.
    Ready(usize),
}

/// A descriptor to wait for.
pub(super) struct Watch<'a> {
    token: usize,
    fd: PollFd<'a>,
}

impl<'a> Watch<'a> {
    pub fn readable(token: usize, fd: &'a impl AsFd) -> Self {
        let fd = PollFd::new(fd, PollFlags::IN);
        Self { token, fd }
    }

    pub fn writable(token: usize, fd: &'a impl AsFd) -> Self {
        let fd = PollFd::new(fd, PollFlags::OUT);
        Self { token, fd }
    }

    /// Readable, or else writable if it `has_unsent`.
    pub fn duplex(token: usize, fd: BorrowedFd<'a>, has_unsent: bool) -> Self {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, has_unsent);
        let fd = PollFd::from_borrowed_fd(fd, flags);
        Self { token, fd }
    }
}

pub(super) struct Inbox<'a> {
    front: Option<&'a UnixStream>,
    signals: SignalFd,
    last_ending: Option<Signal>,
    /// When the supervisor was done acting on `last_ending`, which can take longer than `ECHO`.
    acted: Option<Instant>,
}

impl<'a> Inbox<'a> {
    /// Signals must already be blocked.
    pub fn new(front: &'a UnixStream) -> io::Result<Self> {
        let mut direct = signals::heeded(&ENDING);
        direct.push(Signal::CHILD);
        Ok(Self {
            front: Some(front),
            signals: SignalFd::new(SignalSet::of(&direct))?,
            last_ending: None,
            acted: None,
        })
    }

    /// What has happened by `deadline`; possibly nothing, even before then.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        watched: Vec<Watch<'_>>,
    ) -> io::Result<Vec<Event>> {
        self.acted.get_or_insert_with(Instant::now);
        // Rebound, so that it can hold this call's shorter borrows too.
        let mut watched = watched;
        watched.push(Watch::readable(SIGNALS, &self.signals));
        watched.extend(self.front.map(|front| Watch::readable(FRONT, front)));
        let ready = wait_for(deadline, watched)?;

        let theirs = ready.iter().filter(|&&token| token < SIGNALS);
        let mut events: Vec<Event> = theirs.map(|&token| Event::Ready(token)).collect();
        if let Some(front) = self.front.filter(|_| ready.contains(&FRONT)) {
            if let Some(signal) = receive_signal(front) {
                events.extend(self.unless_echo(signal));
            } else {
                self.front = None;
                events.push(Event::FrontDied);
            }
        }
        while let Some((signal, sender)) = self.signals.take() {
            if signal == Signal::CHILD {
                events.push(Event::Child(Pid::from_raw(sender)));
            } else if sender != getpid().as_raw_pid() {
                events.extend(self.unless_echo(signal));
            }
        }
        Ok(events)
    }

    fn unless_echo(&mut self, signal: Signal) -> Option<Event> {
        if ENDING.contains(&signal) {
            let is_recent = self.acted.is_none_or(|at| at.elapsed() < ECHO);
            if self.last_ending == Some(signal) && is_recent {
                return None;
            }
            (self.last_ending, self.acted) = (Some(signal), None);
        }
        Some(Event::Signal(signal))
    }
}

/// The tokens of what is ready by `deadline`.
pub(super) fn wait_for(
    deadline: Option<Instant>,
    watched: Vec<Watch<'_>>,
) -> io::Result<Vec<usize>> {
    let (tokens, mut fds): (Vec<_>, Vec<_>) =
        watched.into_iter().map(|it| (it.token, it.fd)).unzip();
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    let ready = (tokens.into_iter().zip(&fds)).filter(|(_, fd)| !fd.revents().is_empty());
    let mut ready: Vec<usize> = ready.map(|(token, _)| token).collect();
    ready.dedup();
    Ok(ready)
}
