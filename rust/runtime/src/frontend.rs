//! What the runtime asks of the program that owns it.

use std::any::Any;
use std::time::Duration;

use alcoll_core::{Interrupt, Result, bail};
use alcoll_launch::Identity;
use alcoll_plugin::Catalog;

/// A language's binding. The defaults are enough for a Rust program on backends shm and tcp.
pub trait Frontend {
    /// The installation's plugins.
    fn catalog(&self) -> Result<Catalog> {
        bail!(
            Backend,
            "this program has no plugins, so it must use backend shm or tcp."
        )
    }

    /// If the ranks share a store of torch's, this host's name for the others. It may not wait.
    fn store_host(&self, _identity: &Identity) -> Result<Option<String>> {
        Ok(None)
    }

    /// Gives all ranks the `note` of rank 0, through that store.
    fn share(
        &self,
        _identity: &Identity,
        _note: Option<&str>,
        _timeout: Duration,
    ) -> Result<String> {
        bail!(Backend, "this program has no store.")
    }

    /// Sets or removes a variable for the processes that this one starts. Rust has no safe way.
    fn set_variable(&self, _name: &str, _value: Option<&str>) -> Result<()> {
        Ok(())
    }

    /// Runs `wait` once, and lets other threads run meanwhile. Fails if a signal interrupts it.
    fn block(&self, wait: &mut (dyn FnMut(Interrupt<'_>) + Send)) -> Result<()> {
        wait(&mut || false);
        Ok(())
    }

    /// Whether the program is in the middle of handling a failure.
    fn is_failing(&self) -> bool {
        std::thread::panicking()
    }

    /// Finishes the calls that the runtime does not know of yet.
    fn before_leaving(&self) -> Result<()> {
        Ok(())
    }

    /// The same after a failure, which those calls may then report to nobody.
    fn before_regrouping(&self) -> Result<()> {
        Ok(())
    }

    /// Frees what the calls have held, and what was attached to the job.
    fn after_leaving(&self, _attachment: Option<&(dyn Any + Send + Sync)>) {}

    /// At exit, if a non-blocking call has failed: reports those that nobody is left to raise.
    fn report_failed_requests(&self) {}
}

/// The front end of a plain Rust program.
pub struct Standalone;

impl Frontend for Standalone {}

/// [`Frontend::block`] for a wait that has a result.
pub(crate) fn block<T: Send>(
    frontend: &dyn Frontend,
    wait: impl FnOnce(Interrupt<'_>) -> T + Send,
) -> Result<T> {
    let (mut wait, mut result) = (Some(wait), None);
    frontend.block(&mut |interrupt| result = wait.take().map(|wait| wait(interrupt)))?;
    Ok(result.expect("a front end runs the wait once"))
}

/// Sleeps, and fails if a signal has come.
pub(crate) fn pause(frontend: &dyn Frontend, time: Duration) -> Result<()> {
    frontend.block(&mut |interrupt| {
        std::thread::sleep(time);
        interrupt();
    })
}
