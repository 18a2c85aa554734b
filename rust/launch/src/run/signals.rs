//! Signal masks, dispositions and signalfd, which rustix leaves to libc.

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, mem, ptr};

use rustix::process::Signal;

/// Signals that ask the job to end.
pub(super) const ENDING: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];

/// Signals that only the ranks give a meaning to.
pub(super) const PASSED_ON: [Signal; 3] = [Signal::QUIT, Signal::USR1, Signal::USR2];

#[derive(Clone, Copy)]
pub(super) struct SignalSet(libc::sigset_t);

impl SignalSet {
    pub fn of(signals: &[Signal]) -> Self {
        // SAFETY: a `sigset_t` is plain data, and the calls write only to it.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigemptyset(&mut set);
            for signal in signals {
                libc::sigaddset(&mut set, signal.as_raw());
            }
            Self(set)
        }
    }

    pub fn all() -> Self {
        let mut set = Self::of(&[]);
        // SAFETY: the pointer is to a live set.
        unsafe { libc::sigfillset(&mut set.0) };
        set
    }

    /// Adds the set to this thread's mask, and returns the mask as it was.
    pub fn block(self) -> Self {
        self.change_mask(libc::SIG_BLOCK)
    }

    pub fn unblock(self) -> Self {
        self.change_mask(libc::SIG_UNBLOCK)
    }

    pub fn set_as_mask(self) -> Self {
        self.change_mask(libc::SIG_SETMASK)
    }

    fn change_mask(self, how: libc::c_int) -> Self {
        let mut previous = Self::of(&[]);
        // SAFETY: both pointers are to live sets.
        unsafe { libc::pthread_sigmask(how, &self.0, &mut previous.0) };
        previous
    }
}

/// Receives signals that the process has blocked.
pub(super) struct SignalFd(OwnedFd);

impl SignalFd {
    pub fn new(set: SignalSet) -> io::Result<Self> {
        // SAFETY: the pointer is to a live set.
        match unsafe { libc::signalfd(-1, &set.0, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, so nothing else owns it.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }

    /// A pending signal and the id of the process that caused it.
    pub fn take(&self) -> Option<(Signal, i32)> {
        type Info = libc::signalfd_siginfo;
        let mut bytes = [0; size_of::<Info>()];
        rustix::io::read(&self.0, &mut bytes).ok()?;
        // SAFETY: the sizes are equal, and `Info` consists of integers.
        let info: Info = unsafe { mem::transmute(bytes) };
        let signal = Signal::from_named_raw(info.ssi_signo as i32)?;
        Some((signal, info.ssi_pid as i32))
    }
}

impl AsFd for SignalFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The signals of `list` to act on: under `nohup`, a hangup stays ignored.
pub(super) fn heeded(list: &[Signal]) -> Vec<Signal> {
    let mut list = list.to_vec();
    list.retain(|&signal| signal != Signal::HUP || !is_under_nohup());
    list
}

fn is_under_nohup() -> bool {
    // SAFETY: a `sigaction` is plain data, and with no new action the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGHUP, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub(super) fn restore_default(signal: libc::c_int) {
    // SAFETY: the default action runs no code of ours. A number that cannot be set only fails.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Gives a rank a clean start: Python ignores SIGPIPE, and shells ignore SIGINT in background
/// jobs. SIGHUP is left for `nohup`'s sake. Async-signal-safe.
pub(super) fn reset_for_exec() {
    (1..=libc::SIGRTMAX())
        .filter(|&signal| signal != libc::SIGHUP)
        .for_each(restore_default);
    SignalSet::of(&[]).set_as_mask();
}

pub(super) fn name(signal: libc::c_int) -> String {
    macro_rules! names {
        ($($name:ident)*) => {
            match signal {
                $(libc::$name => stringify!($name).into(),)*
                _ => format!("signal {signal}"),
            }
        };
    }
    names!(SIGABRT SIGALRM SIGBUS SIGFPE SIGHUP SIGILL SIGINT SIGKILL SIGPIPE SIGQUIT SIGSEGV
        SIGSYS SIGTERM SIGTRAP SIGUSR1 SIGUSR2 SIGXCPU SIGXFSZ)
}
