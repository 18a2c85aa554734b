//! The one owner of what a process keeps about its devices.

use std::sync::{Arc, Mutex, Once, Weak};

use alcoll_core::{Communicator, Device, Result, lock};
use alcoll_plugin::{Catalog, abi::Handle};

use crate::driver::{Accelerator, Stream};
use crate::pair::{Position, address};
use crate::watchdog::{Monitor, Watchdog};
use crate::{fence::StreamFence, group::Group, op::DeviceOp};

/// The driver makes this process-wide. Its contexts, pinned memory and captured graphs outlive any
/// job, and frameworks use devices before there is one.
pub static STATE: State = State {
    accelerators: Mutex::new(Vec::new()),
    deferred: Mutex::new(Vec::new()),
    warned: Once::new(),
    watchdog: Watchdog::new(),
};

pub struct State {
    accelerators: Mutex<Vec<&'static Accelerator>>,
    /// The messages on a library that were left to helper threads.
    pub deferred: Mutex<Vec<(&'static Accelerator, Weak<DeviceOp>, Position)>>,
    /// For the warning of a fallback to host-transfer.
    pub warned: Once,
    pub watchdog: Watchdog,
}

impl Accelerator {
    /// A device that is open already.
    #[inline]
    pub fn find(device: Device, context: Handle) -> Option<&'static Self> {
        let is_it =
            |it: &&Self| (it.device, it.context) == (device, context) && it.process.is_current();
        lock(&STATE.accelerators).iter().copied().find(is_it)
    }

    /// Opens a device for good.
    pub fn open(catalog: Catalog, device: Device, context: Handle) -> Result<&'static Self> {
        let opened = Self::new(catalog, device, context)?;
        lock(&STATE.accelerators).push(Box::leak(Box::new(opened)));
        // Of two threads that race here, both get the first one's.
        Ok(Self::find(device, context).expect("just added"))
    }
}

impl StreamFence {
    /// For the work that is on `streams` now, as far as no graph has captured it.
    pub fn after(streams: &[Stream]) -> Result<Arc<Self>> {
        let fence = Self::new(streams)?;
        STATE.watchdog.expect(&fence, None).map(|()| fence)
    }

    /// The same, for work of a group, which lasts until then.
    pub fn with(streams: &[Stream], group: Arc<Group>) -> Result<Arc<Self>> {
        let fence = Self::new(streams)?;
        STATE.watchdog.expect(&fence, Some(group)).map(|()| fence)
    }
}

/// Has `hook` called, on the watchdog's thread, after calls have been released.
pub fn on_release(hook: Option<fn()>) {
    STATE.watchdog.on_release(hook);
}

/// Whether the device is through with all of a communicator's collectives.
pub fn is_idle(comm: &Arc<Communicator>) -> bool {
    let is_busy = |it: &Monitor| {
        it.ops()
            .any(|op| address(op.kind).is_none() && !op.progress.is_released())
    };
    !(STATE.watchdog.is_running() && STATE.watchdog.finds(comm, is_busy))
}

/// Has the watchdog call `hook` again and again while the program does not know of a failure that its
/// device is stuck behind. The hook must not block.
pub fn on_blocked(hook: fn(&alcoll_core::Error)) {
    let _ = crate::watchdog::ON_BLOCKED.set(hook);
}
