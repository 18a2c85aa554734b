//! A call on a device, as its caller sees it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use alcoll_core::{
    Communicator, Error, Interrupt, Process, Result, Shape, Tensor, Waited, bail, lock,
};
use alcoll_plugin::abi;

use crate::driver::{Event, Memory, Stream, segment};
use crate::progress::{Progress, Stage};
use crate::wait::poll_until;

/// What a launch leaves for the caller.
#[derive(Default)]
pub(super) struct Completion {
    /// The end of the call, unless the caller's own stream has it.
    pub event: Option<Event>,
    /// The results of an exchange that a helper thread launched.
    pub rows: Vec<(Memory, Shape)>,
}

/// A call on a device.
pub struct Request {
    comm: Weak<Communicator>,
    process: Process,
    pub(super) progress: Arc<Progress>,
    pub(super) completion: Mutex<Completion>,
    pub(super) is_buffered: AtomicBool,
}

impl Request {
    pub(super) fn new(comm: &Arc<Communicator>, progress: Arc<Progress>) -> Self {
        Self {
            comm: Arc::downgrade(comm),
            process: Process::current(),
            progress,
            completion: Mutex::default(),
            is_buffered: false.into(),
        }
    }

    /// Whether the device is through with the call's tensors. A forked child has no device.
    pub fn is_released(&self) -> bool {
        !self.process.is_current() || self.progress.is_released()
    }

    /// Whether the caller's stream waits for the call, so that waiting for it adds no dependency.
    pub fn is_joined(&self) -> bool {
        self.progress.is_committed.load(SeqCst) && !self.is_buffered()
    }

    /// Whether this is a send that has copied its data, and so is over for its caller.
    pub fn is_buffered(&self) -> bool {
        self.is_buffered.load(SeqCst)
    }

    /// Whether the call has ended on the device and been compared, or is known to have failed.
    pub fn is_done(&self) -> bool {
        !self.process.is_current() || self.progress.is_over() || self.error().is_some()
    }

    fn error(&self) -> Option<Error> {
        let is_over = self.progress.is_over();
        let elsewhere = || self.comm.upgrade().filter(|_| !is_over)?.failure().cloned();
        self.progress.error().cloned().or_else(elsewhere)
    }

    /// Gives what is known to have gone wrong so far.
    pub fn peek(&self) -> Result<()> {
        if !self.process.is_current() {
            bail!(
                Unusable,
                "this call belongs to the process that this one was forked from. Wait for it there."
            );
        }
        self.error().map_or(Ok(()), Err)
    }

    /// The same, for a caller that passes the error on to the user.
    pub fn check(&self) -> Result<()> {
        self.peek().inspect_err(|error| self.note_raised(error))
    }

    pub(super) fn note_raised(&self, error: &Error) {
        let comm = self.comm.upgrade();
        comm.inspect(|comm| comm.note_raised(error));
    }

    /// Blocks until the call can be joined or has failed, and with `wholly` until it is done.
    /// However the wait ends, the call goes on.
    pub fn wait(&self, wholly: bool, limit: Option<Duration>, interrupt: Interrupt<'_>) -> Waited {
        // Nothing is queued behind a receive that may yet turn out not to fit.
        let can_join = || self.progress.stage() != Stage::Pending && self.progress.is_matched();
        let is_there = || Ok((!wholly && can_join()) || self.is_done());
        let wait = |interrupt: Interrupt<'_>| poll_until(limit, interrupt, is_there);
        let waited = match limit {
            None => self.progress.until_matched(interrupt, wait),
            Some(_) => wait(interrupt),
        };
        waited.unwrap_or(Waited::Done)
    }

    /// The ranks that a host phase was last seen waiting for.
    pub fn awaited(&self) -> Vec<usize> {
        let mut phases = self.progress.phases.get().into_iter().flatten();
        let phase = phases.find(|phase| !phase.is_done());
        phase.map(alcoll_core::Request::awaited).unwrap_or_default()
    }

    /// Makes later work on `stream` wait for a call that has been waited for.
    pub fn join(&self, stream: Stream) -> Result<()> {
        // Before the check, so that the watchdog sees the consumer of a call that fails after it.
        let was_committed = self.progress.is_committed.swap(true, SeqCst);
        self.peek()
            .inspect_err(|_| self.progress.is_committed.store(was_committed, SeqCst))?;
        let event = &lock(&self.completion).event;
        event.iter().try_for_each(|event| stream.wait(event))
    }

    /// Waits within a call, whose communicator a signal ends.
    pub(super) fn wait_in_call(&self, interrupt: Interrupt<'_>) -> Result<()> {
        match (self.wait(false, None, interrupt), self.comm.upgrade()) {
            (Waited::Interrupted, Some(comm)) => Err(comm.interrupt()),
            _ => Ok(()),
        }
    }

    /// Waits and joins within a blocking call.
    pub fn join_in_call(&self, stream: Stream, interrupt: Interrupt<'_>) -> Result<()> {
        self.wait_in_call(interrupt)?;
        self.join(stream)
            .inspect_err(|error| self.note_raised(error))
    }

    /// The shapes of results that are yet to be [delivered](Self::deliver).
    pub fn undelivered(&self) -> Vec<Shape> {
        let rows = &lock(&self.completion).rows;
        rows.iter().map(|(_, shape)| shape.clone()).collect()
    }

    /// Copies those results to `outputs`, on a stream that has joined the call.
    ///
    /// # Safety
    /// `outputs` must be dense, have those shapes, and be valid until the stream is past this.
    pub unsafe fn deliver(&self, outputs: &[Tensor], stream: Stream) -> Result<()> {
        let mut completion = lock(&self.completion);
        let mut rows = std::mem::take(&mut completion.rows);
        rows.iter_mut().for_each(|row| row.0.stream = stream);
        let mut segments = Vec::new();
        for ((memory, _), output) in rows.iter().zip(outputs) {
            segments.push(segment(memory.data(), output.data(), output.bytes()));
        }
        segments.retain(|segment| segment.bytes > 0);
        // SAFETY: passed on from the caller; our memory is freed behind the copy.
        unsafe { stream.copy(abi::ON_DEVICE, &segments) }?;
        completion.event = Some(stream.record()?);
        Ok(())
    }
}
