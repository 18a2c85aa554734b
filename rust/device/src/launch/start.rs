//! Who runs a launch: its caller, or a helper thread if the caller must not wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use alcoll_core::{Kind, Result, Staging, UNASKED_BYTES, Waited, lock};

use super::{Caller, Launch, StreamMode};
use crate::{route::Route, state::STATE, wait::poll_until};

/// A larger message on host-transfer may wait for its peer before all of it is on the stream.
const PROMPT_TRANSFER: usize = 32 << 20;
/// How long a receive that runs aside waits for a sender without whom it cannot be launched.
const SENDER_WAIT: Duration = Duration::from_secs(1);

impl Launch {
    /// Launches the call. Only these may be left to a helper thread: a message that needs its peer
    /// first, and on SYCL a call that runs aside, whose exchange then keeps its results in its
    /// request.
    pub fn start(mut self, caller: &mut Caller<'_>) -> Result<()> {
        let (request, comm) = (self.request(), self.comm.clone());
        let (op, user) = (self.op.clone(), self.user);
        let is_in_order = self.mode == StreamMode::InOrder;
        // As on the host, two ranks that both send first must not block each other.
        let is_small_send = op.is_send() && self.calls[0].bytes() <= UNASKED_BYTES;
        let is_buffered = is_in_order && is_small_send && !self.is_capturing;
        let mut is_underway = false;
        let started = match self.stays(caller, is_buffered) {
            Ok(true) => self.run(Some(caller)),
            Ok(false) => {
                is_underway = self.is_underway();
                if let Some(position) = self.position.filter(|_| self.runs_ahead()) {
                    let mut deferred = lock(&STATE.deferred);
                    deferred.retain(|(_, op, _)| op.strong_count() > 0);
                    deferred.push((user.accelerator, Arc::downgrade(&op), position));
                }
                op.queue.defer(self.ticket.number, Box::new(self))
            }
            Err(error) => Err(self.give_up(error)),
        };
        started.inspect_err(|error| request.note_raised(error))?;
        if is_in_order && !is_buffered {
            return request
                .join_in_call(user, caller.interrupt)
                .map_err(|error| comm.end(error));
        } else if is_underway {
            request.wait_in_call(caller.interrupt)?;
            request.check()?;
        }
        request.is_buffered.store(is_buffered, SeqCst);
        request.progress.is_committed.fetch_or(is_buffered, SeqCst);
        Ok(())
    }

    /// Makes a send work on a copy of its inputs as they are now.
    pub fn take_snapshot(&mut self, caller: &mut Caller<'_>) -> Result<()> {
        let (user, rank, runner) = (self.user, self.comm.rank(), &mut Some(caller));
        let allocate = &mut |bytes| Self::stand_in(runner, user, user, bytes);
        let copied = Staging::plan(&mut self.calls[0], rank, true, allocate).and_then(|staging| {
            // SAFETY: the tensors are valid until the call is released, which follows this.
            unsafe { user.restage(staging.as_slice(), false) }?;
            if let Some(staging) = staging {
                self.snapshot = staging.blocks;
            }
            Ok(())
        });
        copied
            .map_err(|error| self.give_up(error))
            .inspect_err(|error| self.request.note_raised(error))
    }

    /// Whether the caller runs the launch. If not, this makes it ready for another thread.
    fn stays(&mut self, caller: &mut Caller<'_>, is_buffered: bool) -> Result<bool> {
        let (user, op) = (self.user, self.op.clone());
        if is_buffered {
            let bytes = self.calls[0].bytes();
            for send in op.queue.make_room(bytes) {
                send.join_in_call(user, caller.interrupt)?;
            }
            op.queue.note_snapshot(bytes, self.request());
            self.mode = StreamMode::Aside;
            self.take_snapshot(caller)?;
        }
        if self.is_capturing {
            return Ok(true);
        }
        let (is_in_order, sends) = (self.mode == StreamMode::InOrder, op.is_send());
        let stays = match (self.runs_ahead(), op.peers.peer) {
            (false, _) => is_in_order,
            (true, None) => true,
            (true, Some(_)) => {
                if !sends {
                    self.await_sender(caller)?;
                }
                self.is_prompt()
            }
        };
        if !stays {
            // A synchronize cannot wait for a send that is on no stream yet.
            if sends && !is_in_order && self.snapshot.is_empty() && self.runs_ahead() {
                self.take_snapshot(caller)?;
            }
            self.mode = StreamMode::Aside;
            self.fork = Some(user.record()?);
        }
        Ok(stays)
    }

    /// Gives a receive the time to become prompt, or to get under way.
    fn await_sender(&self, caller: &mut Caller<'_>) -> Result<()> {
        let (op, order) = (&self.op, &self.op.peers.order);
        if self.mode == StreamMode::InOrder {
            let runner = &mut Some(caller);
            self.wait_for_match(runner)?;
            return self.wait(runner, || Ok(self.is_placed()));
        }
        // An earlier receive that is not launched has had its time.
        let is_first = |&ours: &_| !lock(order).follows_receive(ours);
        let Some(position) = self.position.filter(is_first) else {
            return Ok(());
        };
        let is_settled = || {
            let is_transfer = op.is_transfer();
            self.check()
                .map(|()| is_transfer || self.is_prompt() || self.is_underway())
        };
        match poll_until(Some(SENDER_WAIT), caller.interrupt, is_settled)? {
            Waited::Interrupted => return Err(self.comm.interrupt()),
            Waited::Expired if self.mode == StreamMode::Aside => {
                lock(order).note_vain_wait(position)
            }
            _ => (),
        }
        Ok(())
    }

    /// Whether it is known which way a message takes.
    fn is_placed(&self) -> bool {
        match (self.op.route(), self.position) {
            (Some(Route::Library(_)), Some(position)) => {
                lock(&self.op.peers.order).channel(position).is_some()
            }
            (route, _) => route.is_some(),
        }
    }

    /// Whether a receive on NCCL needs no further call of its sender in order to be launched.
    fn is_underway(&self) -> bool {
        matches!(self.op.kind, Kind::Recv { .. })
            && self.op.vendor().is_some()
            && self.runs_ahead()
            && self.op.progress.is_matched()
            && self.is_placed()
    }

    /// Whether a message's launch needs nothing from another thread or rank.
    fn is_prompt(&self) -> bool {
        self.ticket.is_served()
            && match (self.op.route(), self.position) {
                (Some(Route::Library(_)), Some(position)) => {
                    lock(&self.op.peers.order).is_prompt(position)
                }
                (route, _) => route.is_some() && self.calls[0].bytes() <= PROMPT_TRANSFER,
            }
    }
}
