//! A job that this process has joined.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use alcoll_core::{
    Call, Communicator, DType, Device, Element, Kind, Op, Result, Settings, Tensor, World,
    quarantine,
};
use alcoll_device::BackendPreference;
use alcoll_launch::Identity;
use alcoll_tcp::Address;

use crate::membership::{Membership, Watcher};
use crate::registry::{Choice, MpiComm, Selection};

/// What the program asks for, in place of what the environment says.
#[derive(Clone, Default)]
pub struct Options {
    /// In place of `ALCOLL_BACKEND`.
    pub backend: Option<Choice>,
    /// In place of `ALCOLL_TIMEOUT`.
    pub timeout: Option<Duration>,
    /// In place of the launcher's ranks.
    pub comm: Option<MpiComm>,
    /// In place of the launcher's variables, for this start-up and all later ones.
    pub seat: Option<Seat>,
}

impl Options {
    /// The environment's, as far as the program has not chosen.
    pub(crate) fn settings(&self, local_rank: usize) -> Result<Settings> {
        let settings = Settings::from_environment(local_rank)?;
        let timeout = self.timeout.unwrap_or(settings.timeout);
        Ok(Settings {
            timeout,
            ..settings
        })
    }

    pub(crate) fn choice(&self, settings: &Settings) -> Result<Option<Choice>> {
        match self.backend {
            None => Choice::parse(settings.backend.as_deref()),
            choice => Ok(choice),
        }
    }
}

/// How a world differs from the one before.
#[derive(Clone, Debug, Default)]
pub struct Change {
    /// How many regroups have led to it.
    pub epoch: u64,
    /// The old ranks that are gone, ascending.
    pub lost: Vec<usize>,
    /// The new ranks of the processes that were admitted.
    pub joined: Vec<usize>,
}

/// A process's place in a job that no launcher describes.
#[derive(Clone, PartialEq)]
pub struct Seat {
    /// Less than `size`.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Where rank 0 waits for the others.
    pub address: Address,
}

/// This process as a rank of one world, until a shutdown or a regroup.
pub struct Job {
    pub(crate) world: Arc<World>,
    pub(crate) selection: Selection,
    pub(crate) settings: Settings,
    /// The error says why it cannot regroup.
    pub(crate) membership: Result<Arc<Membership>>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) is_rescued: AtomicBool,
    /// What has led to it.
    pub change: Change,
    /// Its place, as corrected once the ranks had met.
    pub identity: Identity,
    /// What the front end keeps for as long as the job lasts.
    pub attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// A number that ranks can reduce.
///
/// # Safety
/// The type must have the layout of `DTYPE`, and any bits must be a value of it.
pub unsafe trait Scalar: Copy {
    /// What core calls it.
    const DTYPE: DType;
}

macro_rules! scalars {
    ($($type:ty: $dtype:ident),*) => {$(
        // SAFETY: the dtype is defined as this primitive.
        unsafe impl Scalar for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

scalars!(u8: UInt8, i32: Int32, u32: UInt32, i64: Int64, u64: UInt64, f32: Float32, f64: Float64);

impl Job {
    /// The communicator of all ranks.
    #[inline]
    pub fn communicator(&self) -> &Arc<Communicator> {
        self.world.communicator()
    }

    /// See [`World::set_trace`].
    pub fn set_trace(&self, path: Option<&std::path::Path>, fresh: bool) -> Result<()> {
        self.world.set_trace(path, fresh)
    }

    /// The backend for tensors on a device.
    pub fn preference(&self) -> BackendPreference {
        self.selection.preference()
    }

    /// Reduces every rank's `values` in place. It takes them by value, since a library that could
    /// not be stopped may go on writing to them after a failure.
    pub fn allreduce<T: Scalar>(&self, values: Vec<T>, op: Op) -> Result<Vec<T>> {
        let (world, mut values) = (self.communicator(), ManuallyDrop::new(values));
        let (data, element) = (values.as_mut_ptr().cast(), Element::Number(T::DTYPE));
        // SAFETY: the vector is freed or given back only once nothing can touch it.
        let tensor = unsafe { Tensor::new(data, element, &[values.len()], None, Device::Host) };
        let mut call = Call::new(Kind::Allreduce { op });
        call.inputs.push(tensor.clone());
        call.outputs.push(tensor);
        let ended = world.check_usable().and_then(|()| {
            let prepared = world.prepare(call, false).inspect_err(|error| {
                let reason = format!("allreduce rejected its arguments: {error}");
                world.reject(Kind::Barrier, &reason);
            })?;
            world.submit(prepared).finish(&mut || false)
        });
        match ended {
            Err(error) if quarantine::is_active() => Err(error),
            ended => ended.and(Ok(ManuallyDrop::into_inner(values))),
        }
    }
}
