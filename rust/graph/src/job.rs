//! What the front end lends to graphs: its runtime, and its plugins.

use std::sync::{Arc, OnceLock};

use alcoll_core::{Communicator, Device, Result, bail};
use alcoll_device::{Accelerator, BackendPreference};
use alcoll_plugin::Catalog;
use alcoll_runtime::{Job, Runtime};

use crate::descriptor::Place;

/// A static, since neither framework's C ABI passes a kernel anything of ours.
static LENT: OnceLock<(&Runtime, Result<Catalog>)> = OnceLock::new();

/// Must come before any kernel is handed to a framework. Only the first call counts.
pub fn attach(runtime: &'static Runtime, catalog: impl FnOnce() -> Result<Catalog>) {
    if LENT.get().is_none() {
        let _ = LENT.set((runtime, catalog()));
    }
}

pub fn runtime() -> Option<&'static Runtime> {
    LENT.get().map(|lent| lent.0)
}

pub fn has_regrouped() -> bool {
    runtime().is_some_and(|it| it.epoch() > 0)
}

/// For a call that is being traced. Refuses a communicator of an earlier world.
pub fn place_of(communicator: &Arc<Communicator>) -> Result<Place> {
    let read = |it: &Runtime| it.with_job(|job| (job.communicator().clone(), job.change.epoch));
    let mut epoch = None;
    if let Some((world, current)) = runtime().and_then(read) {
        let namesake = world.relative(communicator.name());
        if !namesake.is_some_and(|it| Arc::ptr_eq(&it, communicator)) {
            communicator.check_usable()?;
        }
        epoch = (!Arc::ptr_eq(&world, communicator)).then_some(current);
    }
    let (rank, size) = (communicator.rank(), communicator.size());
    Ok(Place { rank, size, epoch })
}

/// The communicator that has this name. `epoch` is that of [`Place`].
pub fn communicator(
    name: &str,
    epoch: Option<u64>,
) -> Result<(Arc<Communicator>, BackendPreference)> {
    if runtime().is_some_and(Runtime::is_child_of_rank) {
        bail!(
            Unusable,
            "this process was forked by a rank, and is not part of the job. Run graphs with collectives in the rank itself."
        );
    }
    let read = |job: &Arc<Job>| {
        (
            job.communicator().clone(),
            job.preference(),
            job.change.epoch,
        )
    };
    let Some((world, preference, current)) = runtime().and_then(|it| it.with_job(read)) else {
        bail!(
            Unusable,
            "a graph made a collective call outside a job. Call alcoll.init() before it runs, and shutdown() only after it has ended."
        );
    };
    if epoch.is_some_and(|epoch| epoch != current) {
        bail!(
            Unusable,
            "a graph calls communicator \"{name}\", which is from before a regroup. Make the communicator anew, and trace the function again."
        );
    }
    match world.relative(name) {
        Some(communicator) => Ok((communicator, preference)),
        None => bail!(
            Unusable,
            "a graph calls communicator \"{name}\", which is closed. Keep it open for as long as the graph is used."
        ),
    }
}

pub fn accelerator(device: Device) -> Result<&'static Accelerator> {
    let (_, catalog) = LENT.get().expect("there is a job");
    Accelerator::find(device, 0).map_or_else(|| Accelerator::open(catalog.clone()?, device, 0), Ok)
}
