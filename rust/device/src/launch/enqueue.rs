//! What a launch puts on its stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use alcoll_core::{Kind, Result, Staging, Tensor, Tensors, Waited, lock};
use alcoll_plugin::{abi, vendor_comm::VendorComm};
use smallvec::SmallVec;

use super::{Launch, Runner, StreamMode, first_call_captured};
use crate::driver::{Accelerator, Stream, segment};
use crate::{comm::Deferred, library::Script, op::DeviceOp, pair::address, progress::Stage};
use crate::{rows::Rows, state::STATE, transfer::TransferPlan};
use crate::{wait::poll_until, watchdog::blame};

const UNDER_WAY: Duration = Duration::from_millis(10);

impl Launch {
    pub(super) fn enqueue(&mut self, runner: &mut Runner<'_, '_>) -> Result<()> {
        let op = self.op.clone();
        let (progress, peers) = (&op.progress, &op.peers);
        // The turn comes first even for a call that has failed, or later ones would overtake.
        self.poll(runner, || Ok(self.has_turn()))?;
        // A helper has no caller to let go on, so it keeps a receive off the device for as long as
        // it can.
        let gate = progress.gate.as_ref().filter(|_| runner.is_some());
        // In a graph nothing runs yet, and a receive is compared before its request can be joined.
        let is_beside = self.mode != StreamMode::InOrder && peers.peer.is_some();
        if gate.is_none() && !(self.is_capturing && is_beside) {
            self.wait_for_match(runner)?;
        }
        if runner.is_some() && peers.peer.is_none() && !self.is_capturing {
            self.follow_deferred(runner)?;
        }
        self.wait(runner, || Ok(op.route().is_some()))?;

        let vendor = self.connect(runner, &op)?;
        let is_direct = match self.mode {
            StreamMode::InOrder => true,
            // A graph must not end with a stream that nobody has joined. But messages that wait for
            // each other cannot share one.
            StreamMode::Aside => self.is_capturing && !is_beside,
            StreamMode::Paired => false,
        };
        let is_direct = is_direct && self.user.is_lendable() && !op.is_transfer();
        let stream = if is_direct {
            self.user
        } else {
            op.queue.stream
        };

        self.make_results(runner, stream)?;
        if !is_direct && runner.is_some() {
            self.fork = Some(self.user.record()?);
        }
        self.follow_fork()?;
        self.used = Some(stream);
        progress.is_committed.fetch_or(is_direct, SeqCst);
        let await_gate = |is_due: bool| {
            let gate = gate.filter(|gate| is_due && vendor.is_some() && !gate.is_raised());
            gate.map_or(Ok(()), |gate| gate.await_on(stream))
        };
        await_gate(peers.peer.is_some())?;
        self.put_work(runner, vendor, stream)?;
        // A batch's sends must not wait for its receives: those may be the answers.
        await_gate(peers.peer.is_none())?;
        self.snapshot.clear();
        if let (Some(position), Some(_)) = (self.position, vendor) {
            // An empty message never gets to the library.
            if self.calls[0].bytes() > 0 {
                lock(&peers.order).note_connection(position);
            }
        } else if address(op.kind).is_none() {
            peers.collectives.fetch_add(1, SeqCst);
        }
        // The flag comes first, so that whoever has waited for the event finds it raised.
        if !self.is_capturing {
            progress.flag.raise_on(stream)?;
        }
        self.used = None;
        let end = (!is_direct || self.mode != StreamMode::InOrder)
            .then(|| stream.record())
            .transpose();
        let end = end
            .map(|end| lock(&self.request.completion).event = end)
            .map_err(|error| self.give_up(error));
        progress.advance(if self.is_capturing {
            Stage::Void
        } else {
            Stage::Launched
        });
        end
    }

    /// Waits for the earlier messages that helpers are about to launch. Their peers may have
    /// launched the other ends, and NCCL needs one order on both.
    fn follow_deferred(&self, runner: &mut Runner<'_, '_>) -> Result<()> {
        let deferred = {
            let mut deferred = lock(&STATE.deferred);
            let is_ours = |on: &Accelerator| std::ptr::eq(on, self.user.accelerator);
            let is_pending = |op: Arc<DeviceOp>| op.progress.stage() == Stage::Pending;
            deferred.retain(|(on, op, _)| !is_ours(on) || op.upgrade().is_some_and(is_pending));
            Vec::from_iter(deferred.iter().filter(|it| is_ours(it.0)).cloned())
        };
        for (_, op, position) in deferred {
            let Some(op) = op.upgrade() else { continue };
            // The peer's word may have come, with no thread there to read it yet.
            for phase in op.progress.phases.get().into_iter().flatten() {
                phase.wait(Some(Duration::ZERO), &mut || false);
            }
            if op.progress.is_matched() && lock(&op.peers.order).is_agreed(position) {
                self.wait(runner, || Ok(op.progress.stage() != Stage::Pending))?;
            }
        }
        Ok(())
    }

    /// The library's communicator for the call, if it takes one, once that is ready for it.
    fn connect<'a>(
        &self,
        runner: &mut Runner<'_, '_>,
        op: &'a DeviceOp,
    ) -> Result<Option<&'a VendorComm>> {
        let Some(mut vendor) = op.vendor() else {
            return Ok(None);
        };
        if let Some(position) = self.position {
            let next = || lock(&op.peers.order).next(position);
            self.wait(runner, || Ok(next().is_some()))?;
            let channel = next().expect("only this launch ends its turn");
            vendor = op.peers.vendor(channel);
        }
        if !vendor.has_joined() {
            if self.is_capturing {
                return Err(first_call_captured());
            }
            vendor.join(op.queue.stream.raw())?;
            self.settle(runner, vendor)?;
        }
        Ok(Some(vendor))
    }

    /// Waits until the library has taken in the last call.
    fn settle(&self, runner: &mut Runner<'_, '_>, vendor: &VendorComm) -> Result<()> {
        let is_ready = || {
            // Where a thread does the work, it may need this core, and wakes nobody.
            let polls = if self.runs_ahead() { 1 } else { 64 };
            for _ in 1..polls {
                if vendor.is_ready()? {
                    return Ok(true);
                }
                std::thread::yield_now();
            }
            vendor.is_ready()
        };
        let blame = |error| blame(&self.comm, self.op.peers.peer, error);
        // A launch that is under way gets a moment even if the call has failed, or its memory
        // could never be freed.
        match poll_until(Some(UNDER_WAY), &mut || false, is_ready) {
            Ok(Waited::Done) => Ok(()),
            Ok(_) => self.wait(runner, || is_ready().map_err(blame)),
            Err(error) => self.check().and(Err(blame(error))),
        }
    }

    pub(super) fn follow_fork(&mut self) -> Result<()> {
        if let Some(fork) = self.fork.take() {
            let stream = self.op.queue.stream;
            stream.wait(&fork)?;
            self.snapshot
                .iter_mut()
                .for_each(|memory| memory.stream = stream);
        }
        Ok(())
    }

    fn rows(&self) -> Rows<'_> {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        Rows::new(&self.calls[0], self.op.counts.get(), rank, size)
    }

    /// Gives an exchange its outputs, if it has none.
    fn make_results(&mut self, runner: &mut Runner<'_, '_>, stream: Stream) -> Result<()> {
        let call = &self.calls[0];
        let is_lacking = call.outputs.is_empty() && call.kind.has_result(self.comm.rank());
        if !is_lacking || self.op.counts.get().is_none() {
            return Ok(());
        }
        let shapes = self.rows().shapes();
        if let Some(caller) = runner {
            self.calls[0].outputs = (caller.allocate)(shapes)?;
            return Ok(());
        }
        let mut outputs = Tensors::new();
        for (shape, model) in shapes.into_iter().zip(&call.inputs) {
            let (memory, data) = stream.allocate(shape[0].saturating_mul(model.row_bytes()))?;
            // SAFETY: the memory has that size. The request frees it on a stream that is past the
            // call.
            outputs.push(unsafe {
                Tensor::new(data, model.element().clone(), &shape, None, model.device())
            });
            lock(&self.request.completion).rows.push((memory, shape));
        }
        self.calls[0].outputs = outputs;
        Ok(())
    }

    fn put_work(
        &mut self,
        runner: &mut Runner<'_, '_>,
        vendor: Option<&VendorComm>,
        stream: Stream,
    ) -> Result<()> {
        let (rank, user, is_pair) = (self.comm.rank(), self.user, self.op.peers.peer.is_some());
        // The lower rank is the first of a pair's vendor communicator.
        let renumber = |peer| if is_pair { (peer > rank).into() } else { peer };
        let allocate = &mut |bytes| Self::stand_in(runner, user, stream, bytes);
        let mut stagings = SmallVec::<[_; 1]>::new();
        // NCCL takes an input that is its rank's part of the output, as FSDP's is.
        let is_in_place = self.calls[0].kind == Kind::Allgather
            && self.calls[0].inputs.len() == 1
            && (vendor.is_some() && stream.accelerator.is_cuda())
            && (self.rows().received(0).get(rank))
                .is_some_and(|own| self.calls[0].gathers_from(own.start));
        for call in self.calls.iter_mut().filter(|_| !is_in_place) {
            stagings.extend(Staging::plan(call, rank, false, allocate)?);
        }
        // SAFETY: the tensors stay valid until the flag is raised behind this work, and the
        // stand-ins are freed behind it too. A vendor communicator is ready, since each call waits
        // for that.
        unsafe {
            stream.restage(&stagings, false)?;
            if self.op.is_transfer() {
                self.transfer(runner, stream)?;
            } else {
                let mut script = [match address(self.op.kind) {
                    Some(_) => Script::messages(&self.calls, stream, renumber),
                    None => Script::collective(self.rows(), stream, allocate)?,
                }];
                let heartbeat = vendor.filter(|_| self.is_capturing).map(|vendor| {
                    vendor.is_captured.store(true, SeqCst);
                    self.op.peers.heartbeat(stream)
                });
                let heartbeat = heartbeat.transpose()?;
                heartbeat.map_or(Ok(()), |heartbeat| heartbeat.enter(stream))?;
                let is_in_library = &self.op.progress.is_in_library;
                is_in_library.store(runner.is_some() && vendor.is_some(), SeqCst);
                let settle = |vendor: &VendorComm| self.settle(runner, vendor);
                let ran = Script::run(&mut script, vendor.as_slice(), settle);
                is_in_library.store(false, SeqCst);
                if ran.is_err() && vendor.is_some() && !self.runs_ahead() {
                    // The library may yet start work that the stream does not know of.
                    std::mem::forget((script, stagings, std::mem::take(&mut self.snapshot)));
                    std::mem::forget(std::mem::take(&mut lock(&self.request.completion).rows));
                    self.is_leaked = true;
                    return ran;
                }
                ran?;
                heartbeat.map_or(Ok(()), |heartbeat| heartbeat.leave(stream))?;
            }
            stream.restage(&stagings, true)
        }
    }

    /// # Safety
    /// The call's tensors must be dense, and valid until the stream is past this.
    unsafe fn transfer(&self, runner: &mut Runner<'_, '_>, stream: Stream) -> Result<()> {
        let (call, op, comm) = (&self.calls[0], &self.op, &self.comm);
        let ring = op.queue.ring(op.peers.peer.is_some())?;
        let plan = TransferPlan::new(self.rows(), ring)?;
        let plan = op.plan.get_or_init(|| plan);
        if call.kind == (Kind::Broadcast { root: comm.rank() }) {
            let pairs = call.inputs.iter().zip(&call.outputs);
            let own = pairs.map(|(from, to)| segment(from.data(), to.data(), from.bytes()));
            let own: Vec<_> = own.filter(|it| it.from != it.to).collect();
            // SAFETY: passed on from the caller.
            unsafe { stream.copy(abi::ON_DEVICE, &own) }?;
        }
        // SAFETY: as above.
        unsafe { plan.launch(ring, stream, |test| self.wait_for_host(runner, test)) }
    }
}
