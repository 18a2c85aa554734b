//! The half of a call that puts its work on a stream, and how it waits and fails.

mod enqueue;
mod start;
mod submit;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use alcoll_core::{
    Call, Communicator, Error, ErrorKind, Interrupt, Result, Shape, Tensors, Ticket, Waited, lock,
    panic_text,
};
use smallvec::SmallVec;

use crate::driver::{Event, Memory, Stream};
use crate::{comm::Deferred, op::DeviceOp, pair::Position};
use crate::{progress::Stage, request::Request, wait::poll_until};

pub use submit::Prepared;

/// How a call relates to its caller's stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamMode {
    /// Later work there comes after the call.
    InOrder,
    /// The call runs aside, until its request is joined.
    Aside,
    /// The same, for a half of a sendrecv.
    Paired,
}

/// One call, or the messages of a batch.
pub type Calls = SmallVec<[Box<Call>; 1]>;

/// Makes the dense results of an exchange, ready on the caller's stream, once their shapes are
/// known.
pub type Allocator<'a> = &'a mut (dyn FnMut(Vec<Shape>) -> Result<Tensors> + Send);

/// Gives that many bytes of a framework's memory, ready on the caller's stream and aligned to 256
/// bytes. They must stay valid for as long as the call's tensors.
pub type Scratch<'a> = &'a mut (dyn FnMut(usize) -> Result<*mut u8> + Send);

/// What the thread that makes a call can do for its launch.
#[allow(missing_docs)]
pub struct Caller<'a> {
    pub allocate: Allocator<'a>,
    /// Without it, scratch memory comes from the plugin's pool.
    pub scratch: Option<Scratch<'a>>,
    pub interrupt: Interrupt<'a>,
}

/// Who runs a launch: its caller, or else a helper thread.
type Runner<'a, 'b> = Option<&'a mut Caller<'b>>;

/// A call that has its turn. Unless it is started, it ends its communicator.
#[must_use]
pub struct Launch {
    comm: Arc<Communicator>,
    op: Arc<DeviceOp>,
    request: Arc<Request>,
    calls: Calls,
    ticket: Ticket,
    /// A message's place in its pair.
    position: Option<Position>,
    user: Stream,
    mode: StreamMode,
    is_capturing: bool,
    /// The point of the caller's stream that the launch queue's has yet to wait for.
    fork: Option<Event>,
    /// The memory of a send's copy of its inputs.
    snapshot: Vec<Memory>,
    /// The stream that has work of this call.
    used: Option<Stream>,
    /// See [`Stage::Leaked`].
    is_leaked: bool,
}

impl Launch {
    /// How the call fares. Even if [`start`](Self::start) fails, its tensors must stay valid until
    /// this [is released](Request::is_released), or be freed in the order of a stream that has
    /// joined it.
    pub fn request(&self) -> Arc<Request> {
        self.request.clone()
    }

    fn run(mut self, mut runner: Runner<'_, '_>) -> Result<()> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.enqueue(&mut runner)));
        let outcome = outcome
            .unwrap_or_else(|panic| Err(Error::new(ErrorKind::Backend, panic_text(&*panic))));
        outcome.map_err(|error| self.give_up(error))
    }

    /// Only a mismatch of collectives, which comes before their launch, leaves the communicator
    /// usable.
    #[cold]
    fn give_up(&self, error: Error) -> Error {
        let is_broken = error.kind() == ErrorKind::Backend;
        self.op.queue.is_broken.fetch_or(is_broken, SeqCst);
        if !error.is_harmless() && self.comm.failure().is_none() {
            self.comm.end(error.clone());
        }
        self.op.progress.poisoned.get_or_init(|| error).clone()
    }

    #[cold]
    fn abandon(&mut self) {
        if self.op.progress.error().is_none() {
            let text = "a call on the device was given up before its launch";
            self.give_up(Error::new(ErrorKind::Backend, text));
        }
        if self.fork.is_some() && self.follow_fork().is_ok() {
            self.used = Some(self.op.queue.stream);
        } else if !self.snapshot.is_empty() {
            self.used.get_or_insert(self.user);
        }
        if self.is_leaked {
            return self.op.progress.advance(Stage::Leaked);
        }
        // If the flag cannot follow the work that there is, the device is lost and runs nothing.
        let progress = &self.op.progress;
        let is_flagged = self
            .used
            .is_some_and(|stream| !self.is_capturing && progress.flag.raise_on(stream).is_ok());
        progress.advance(if is_flagged {
            Stage::Launched
        } else {
            Stage::Void
        });
    }

    fn check(&self) -> Result<()> {
        let error = self.op.progress.error().or(self.comm.failure());
        error.cloned().map_or(Ok(()), Err)
    }

    fn runs_ahead(&self) -> bool {
        self.user.accelerator.runs_ahead()
    }

    fn poll(
        &self,
        runner: &mut Runner<'_, '_>,
        is_there: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let interrupt: Interrupt<'_> = match runner {
            Some(caller) => caller.interrupt,
            None => &mut || false,
        };
        match poll_until(None, interrupt, is_there)? {
            Waited::Done => Ok(()),
            _ => Err(self.comm.interrupt()),
        }
    }

    /// Waits for another thread or for the library, unless the call fails.
    fn wait(&self, runner: &mut Runner<'_, '_>, is_there: impl Fn() -> Result<bool>) -> Result<()> {
        // A failure elsewhere is the cause of whatever the library then says.
        self.poll(runner, || {
            let found = is_there();
            self.check().and(found)
        })
    }

    /// Waits for what the call's host phase brings about. A caller runs it itself meanwhile.
    fn wait_for_host(
        &self,
        runner: &mut Runner<'_, '_>,
        is_there: &dyn Fn() -> bool,
    ) -> Result<()> {
        if let (Some(caller), Some(phases)) = (&mut *runner, self.op.progress.phases.get())
            && !is_there()
            && phases[0].wait_for(is_there, caller.interrupt) == Waited::Interrupted
        {
            return Err(self.comm.interrupt());
        }
        self.wait(runner, || Ok(is_there()))
    }

    /// Waits until the other ranks have made the matching calls.
    fn wait_for_match(&self, runner: &mut Runner<'_, '_>) -> Result<()> {
        let progress = &self.op.progress;
        let is_matched = || progress.is_matched();
        if let (Some(caller), Some(phases)) = (&mut *runner, progress.phases.get())
            && !is_matched()
            && progress.until_matched(caller.interrupt, |it| phases[0].wait_for(is_matched, it))
                == Waited::Interrupted
        {
            return Err(self.comm.interrupt());
        }
        self.wait(runner, || Ok(is_matched()))
    }

    /// Device memory for work on `stream`. A framework's cache comes first, since it may hold all
    /// that the device has.
    fn stand_in(
        runner: &mut Runner<'_, '_>,
        user: Stream,
        stream: Stream,
        bytes: usize,
    ) -> Result<(Memory, *mut u8)> {
        let scratch = runner.as_mut().and_then(|it| it.scratch.as_mut());
        let Some(scratch) = scratch.filter(|_| bytes > 0) else {
            return stream.allocate(bytes);
        };
        let data = scratch(bytes)?;
        stream.follow(user)?;
        Ok((Memory::borrowed(stream, data), data))
    }
}

pub fn first_call_captured() -> Error {
    let text = "a graph cannot capture the first call that these ranks make on their devices. Make the call once before the capture.";
    Error::new(ErrorKind::Backend, text)
}

impl Deferred for Launch {
    fn has_turn(&self) -> bool {
        self.ticket.is_served() || self.comm.failure().is_some()
    }

    fn run_as_helper(self: Box<Self>) {
        // The request has the error.
        let _ = self.run(None);
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if !self.user.accelerator.process.is_current() {
            return;
        }
        if self.op.progress.stage() == Stage::Pending {
            self.abandon();
        }
        // Only now, so that no later message overtakes one that has failed.
        if let Some(position) = self.position {
            lock(&self.op.peers.order).retire(position);
        }
    }
}
