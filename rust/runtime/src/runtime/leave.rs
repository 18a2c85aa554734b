//! How a process leaves its job, and ends.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use alcoll_core::{Level, Result, lock, log, lost};
use alcoll_device::LeaveReason;

use super::{Runtime, mark};
use crate::frontend::{Frontend, block, pause};
use crate::registry::{self, Ending};

/// The longest that a rank which lost a peer waits at exit for that peer to end first.
const OUTLIVE: Duration = Duration::from_secs(2);

unsafe extern "C" {
    /// glibc's `atexit`, whose handlers are told the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

impl Runtime {
    /// Leaves the job, without waiting for other ranks to do so.
    pub fn shutdown(&self, frontend: &dyn Frontend) -> Result<()> {
        self.leave(frontend, LeaveReason::Shutdown)
    }

    fn leave(&self, frontend: &dyn Frontend, reason: LeaveReason) -> Result<()> {
        // A failure here is no reason to stay. Other threads may leave or join during each wait.
        let is_joined = || self.with_job(|_| ()).is_some();
        let mut result = Ok(());
        if is_joined() {
            result = frontend.before_leaving();
        }
        if is_joined() {
            match block(frontend, |it| alcoll_device::await_calls(reason, it)) {
                Ok(awaited) => awaited?,
                Err(signal) => result = result.and(Err(signal)),
            }
        }
        let Some(job) = self.own_slot().and_then(|slot| {
            slot.place.store(0, Relaxed);
            lock(&slot.job).take()
        }) else {
            return result;
        };
        let ends_well = self.ending.get().is_none_or(|&it| it == Ending::Status(0));
        let is_orderly = ends_well && !frontend.is_failing();
        let closed = block(frontend, |interrupt| {
            alcoll_device::drain(job.communicator(), reason, interrupt);
            job.world.shutdown(is_orderly, interrupt);
            job.membership.iter().for_each(|it| it.close());
            alcoll_device::close(interrupt)
        });
        lock(&self.state).has_failed_requests |= job.world.has_failed_requests();
        frontend.after_leaving(job.attachment.get().map(|it| &**it));
        let _ = mark::clear(frontend);
        result.and(closed.flatten())
    }

    /// Whether [`exit`](Self::exit) has begun.
    pub fn is_exiting(&self) -> bool {
        self.ending.get().is_some()
    }

    /// Leaves the job for good, as the program ends. `ending` is what is known of its end by now.
    pub fn exit(&self, frontend: &dyn Frontend, ending: Ending) -> Result<()> {
        let _ = self.ending.set(ending);
        let job = self.with_job(Arc::clone);
        // mpiexec kills a job at the first failure that it sees. The rank whose exception or exit
        // made this one fail should get to finish its exit handlers before that.
        let departing = job.as_ref().and_then(|job| job.selection.before_exit());
        let departing = || departing.as_ref().map_or_else(Vec::new, |ask| ask());
        let culprits = self.lost_a_peer.load(Relaxed).then(departing);
        let left = match (job.map(drop), ending) {
            (None, _) => block(frontend, alcoll_device::close).flatten(),
            (_, Ending::Crash) => self.leave(frontend, LeaveReason::Crash),
            _ => self.leave(frontend, LeaveReason::Exit),
        };
        alcoll_device::prepare_for_exit();
        let has_failed_requests = lock(&self.state).has_failed_requests;
        if has_failed_requests {
            frontend.report_failed_requests();
        }
        if let Err(error) = &left {
            self.fail_at_exit();
            self.note_raised(error);
        }
        if self.lost_a_peer.load(Relaxed)
            && let Ok(identity) = alcoll_launch::identify()
        {
            identity.report_lost_peer();
        }
        left?;
        let (culprits, started) = (culprits.unwrap_or_default(), Instant::now());
        while started.elapsed() < OUTLIVE && culprits.iter().any(|it| departing().contains(it)) {
            pause(frontend, Duration::from_millis(5))?;
        }
        Ok(())
    }

    /// Has [`finalize`](Self::finalize) give the process a status of 1 in place of 0.
    pub fn fail_at_exit(&self) {
        lock(&self.state).must_fail = true;
    }

    /// Ends the libraries that outlive a job, now or once the exit status is known. It comes after
    /// [`exit`](Self::exit) and the program's last use of MPI, but before the program finalises
    /// an MPI that it started itself.
    pub fn finalize(&'static self) {
        extern "C" fn with_status(status: c_int, runtime: *mut c_void) {
            // SAFETY: this is the static reference from below.
            let (runtime, status) = (unsafe { &*runtime.cast::<Runtime>() }, status & 0xff);
            if !registry::is_borrowed() {
                runtime.finish(Ending::Status(status));
            }
            if status == 0 && (lock(&runtime.state).must_fail || lost::is_any()) {
                let text = "this process exits with status 1, because no call could raise the error above.";
                log(Level::Error, || text.to_owned());
                // SAFETY: glibc lets a handler call `exit`, and goes on with the other handlers.
                unsafe { libc::exit(1) }
            }
        }
        // After Ctrl-C, Python ends by that signal and not through `exit`.
        if let Some(&ending) = self.ending.get()
            && (ending == Ending::Crash || registry::is_borrowed())
        {
            self.finish(ending);
        }
        // SAFETY: this code is never unloaded. Being the latest, it precedes MPI's own handlers.
        unsafe { on_exit(with_status, std::ptr::from_ref(self).cast_mut().cast()) };
    }

    fn finish(&self, ending: Ending) {
        let timeout = lock(&self.state).timeout.unwrap_or(Duration::MAX);
        let _ = std::panic::catch_unwind(|| registry::finish(ending, timeout));
    }
}
