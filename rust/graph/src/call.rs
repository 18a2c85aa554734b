//! Runs a traced call on a kernel's tensors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use alcoll_core::{
    Block, Call, Communicator, Device, Error, ErrorKind, Kind, Outcome, Result, Shape, Tensor,
    Tensors, panic_text,
};
use alcoll_device::{self as device, Allocator, BackendPreference, Caller, StreamMode};

use crate::descriptor::Descriptor;
use crate::{job, signal};

/// How long a kernel that failed waits for the device to let go of its tensors.
const RELEASE: Duration = Duration::from_secs(10);

/// Where a kernel's tensors lie, and what becomes of them.
#[derive(Clone, Copy)]
pub enum Memory {
    /// On the host. After a failure the caller leaks them if [`alcoll_core::quarantine::is_active`].
    HostKept,
    /// On the host, and reused as soon as the kernel returns.
    HostLent,
    /// On this CUDA device, ordered on this stream.
    Cuda(i32, usize),
}

/// Where the results go. They are dense, and a rank that gets none has none.
pub enum Results<'a> {
    /// Into these, whose shapes are checked.
    Given(Tensors),
    /// Into tensors that this makes, one for each input, once their shapes are known.
    Made(Allocator<'a>),
}

/// Runs a kernel's body. Gives the text of its error or panic, led by the exception's name.
pub fn guard(body: impl FnOnce() -> Result<()>) -> Result<(), String> {
    let result = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|panic| Err(Error::new(ErrorKind::Backend, panic_text(&*panic))));
    result.map_err(|error| {
        job::runtime().inspect(|runtime| runtime.note_raised(&error));
        let name = match error.kind() {
            ErrorKind::Type => "TypeError",
            ErrorKind::Value => "ValueError",
            ErrorKind::Memory => "MemoryError",
            ErrorKind::Mismatch => "alcoll.MismatchError",
            ErrorKind::Peer | ErrorKind::PeerInterrupted => "alcoll.PeerError",
            ErrorKind::Timeout => "alcoll.CollectiveTimeout",
            ErrorKind::Deadlock => "alcoll.DeadlockError",
            ErrorKind::Backend => "alcoll.BackendError",
            ErrorKind::Unusable | ErrorKind::Regroup => "alcoll.Error",
        };
        format!("{name}: {error}").replace('\0', " ")
    })
}

impl Descriptor {
    /// Makes the call, on dense `inputs`. On the host it has ended on return, and on a device the
    /// stream waits for it.
    ///
    /// # Safety
    /// All tensors, and the stream, must be as `memory` says.
    pub unsafe fn run(
        &self,
        inputs: Tensors,
        splits: Option<Vec<usize>>,
        results: Results<'_>,
        memory: Memory,
    ) -> Result<()> {
        let (communicator, preference) = job::communicator(&self.communicator, self.place.epoch)?;
        communicator.check_usable()?;
        let (rank, size) = (communicator.rank(), communicator.size());
        if job::has_regrouped() && (rank, size) != (self.place.rank, self.place.size) {
            let problem = format!(
                "this function was traced as rank {} of {}, and is now run as rank {rank} of {size}. Trace it again; for a concrete function, call get_concrete_function again.",
                self.place.rank, self.place.size
            );
            return Err(self.refuse(&communicator, Error::new(ErrorKind::Unusable, problem)));
        }
        let mut call = Call::new(self.kind);
        (call.algorithm, call.inputs) = (self.algorithm, inputs);
        if splits.is_some() || !self.structure.is_empty() {
            let extras = call.extras.get_or_insert_default();
            (extras.splits, extras.structure) = (splits, self.structure.clone());
        }
        // An exchange of an empty nesting looks like one that was given no outputs.
        let mut none = |_| Ok(Tensors::new());
        let allocate: Allocator<'_> = match results {
            Results::Given(outputs) => {
                if self.kind.has_result(rank) {
                    call.outputs = outputs;
                }
                &mut none
            }
            Results::Made(allocate) => {
                if self.kind.has_result(rank) && !self.kind.is_exchange() {
                    let shape = |input| self.kind.result_shape(input, rank, size);
                    let made = allocate(call.inputs.iter().map(shape).collect());
                    call.outputs = made.map_err(|error| self.refuse(&communicator, error))?;
                }
                allocate
            }
        };
        match memory {
            Memory::Cuda(index, stream) => {
                // SAFETY: passed on from the caller.
                unsafe {
                    self.on_device(&communicator, call, allocate, (index, stream), preference)
                }
                .map_err(|error| end_after(&communicator, error))
            }
            // Only shared memory is sure to leave a call's tensors alone once it is given up.
            Memory::HostLent if communicator.backend().properties().name != "shm" => {
                self.on_copies(&communicator, call, allocate)
            }
            _ => self.on_host(&communicator, call, allocate),
        }
    }

    /// Takes the turn of a call that the kernel cannot make, so that the peers' calls fail too.
    pub fn reject(&self, error: Error) -> Error {
        match job::communicator(&self.communicator, self.place.epoch) {
            Ok((communicator, _)) if communicator.check_usable().is_ok() => {
                self.refuse(&communicator, error)
            }
            _ => error,
        }
    }

    fn refuse(&self, communicator: &Arc<Communicator>, error: Error) -> Error {
        let reason = format!("{} rejected its arguments: {error}", self.kind.name());
        communicator.reject(Kind::Barrier, &reason);
        error
    }

    fn on_host(
        &self,
        communicator: &Arc<Communicator>,
        call: Box<Call>,
        allocate: Allocator<'_>,
    ) -> Result<()> {
        let prepared = communicator.prepare(call, false);
        let prepared = prepared.map_err(|error| self.refuse(communicator, error))?;
        let outcome = communicator
            .submit(prepared)
            .finish(&mut signal::from_now())?;
        if let Outcome::Received(received) = outcome {
            let (blocks, shapes): (Vec<Block>, Vec<Shape>) = received.tensors.into_iter().unzip();
            deliver(&blocks, &allocate(shapes)?);
        }
        Ok(())
    }

    /// Works on blocks of our own, which are never freed if a library may still touch them.
    fn on_copies(
        &self,
        communicator: &Arc<Communicator>,
        mut call: Box<Call>,
        allocate: Allocator<'_>,
    ) -> Result<()> {
        let (inputs, outputs) = (call.inputs.clone(), call.outputs.clone());
        let replace = |tensor: &mut Tensor| -> Result<Block> {
            let block = Block::new(tensor.bytes())?;
            let (element, shape) = (tensor.element().clone(), tensor.shape());
            // SAFETY: the block has the tensor's size, and outlives the call.
            *tensor = unsafe { Tensor::new(block.data(), element, shape, None, Device::Host) };
            Ok(block)
        };
        let all = call.inputs.iter_mut().chain(&mut call.outputs);
        let blocks = all.map(replace).collect::<Result<Vec<_>>>();
        let blocks = blocks.map_err(|error| self.refuse(communicator, error))?;
        for (copy, input) in call.inputs.iter().zip(&inputs) {
            // SAFETY: the input is dense, and as large as its copy.
            unsafe { copy.fill_from(input.data()) };
        }
        self.on_host(communicator, call, allocate)?;
        deliver(&blocks[inputs.len()..], &outputs);
        Ok(())
    }

    /// # Safety
    /// The stream must be one of that device, and last through the call.
    unsafe fn on_device(
        &self,
        communicator: &Arc<Communicator>,
        call: Box<Call>,
        allocate: Allocator<'_>,
        (index, stream): (i32, usize),
        preference: BackendPreference,
    ) -> Result<()> {
        if call.device() == Device::Host {
            // A barrier, or an empty nesting.
            return self.on_host(communicator, call, allocate);
        }
        let prepared = job::accelerator(Device::Cuda(index)).and_then(|accelerator| {
            // SAFETY: passed on from the caller.
            let queue = unsafe { accelerator.stream(stream) };
            device::prepare(communicator, call, queue, StreamMode::InOrder, preference)
        });
        let prepared = prepared.map_err(|error| self.refuse(communicator, error))?;
        let launch = prepared.submit(communicator);
        let request = launch.request();
        let interrupt = &mut signal::from_now();
        launch
            .start(&mut Caller {
                allocate,
                scratch: None,
                interrupt,
            })
            .inspect_err(|_| {
                // The framework's stream may not be waiting for the part that was launched.
                let started = Instant::now();
                while !request.is_released() && started.elapsed() < RELEASE {
                    std::thread::sleep(Duration::from_millis(1));
                }
            })
    }
}

/// After a failure on a GPU, JAX skips later functions on some ranks and not on others. Their
/// calls would then pair wrongly.
fn end_after(communicator: &Communicator, error: Error) -> Error {
    if communicator.failure().is_none() {
        let text = format!(
            "{error}\nIn a compiled function on a GPU, this ends the communicator. Call shutdown() and init() on every rank to go on."
        );
        communicator.end(Error::new(error.kind(), text));
    }
    communicator.mark_told();
    error
}

fn deliver(blocks: &[Block], outputs: &[Tensor]) {
    assert!(blocks.len() == outputs.len());
    for (block, output) in blocks.iter().zip(outputs) {
        assert!(block.size() == output.bytes());
        // SAFETY: the block holds the output's bytes.
        unsafe { output.fill_from(block.data()) };
    }
}
