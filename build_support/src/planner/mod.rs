//! From facts and settings to a plan. Nothing here touches the machine.

mod architectures;
mod cuda;
mod draft;
mod mpi;
mod nccl;
mod oneapi;
mod oneapi_remedies;
mod target;
mod toolkit;

use crate::{Facts, Failure, Plan, Settings};
use draft::Draft;
use target::Target;

/// Decides what to build. It fails only where something that the user asked for cannot be had.
pub fn plan(facts: &Facts, settings: &Settings) -> Result<Plan, Failure> {
    let settings = &Settings {
        cuda: Target::demand(facts, settings).unwrap_or_else(|| settings.cuda.clone()),
        ..settings.clone()
    };
    let mut draft = Draft::new(facts, settings);
    let cuda = cuda::plan(&mut draft)?;
    nccl::plan(&mut draft, cuda.as_ref())?;
    mpi::plan(&mut draft)?;
    oneapi::plan(&mut draft)?;
    Ok(draft.plan)
}
