//! A device that this process uses, and what its calls share.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, OnceLock};

use alcoll_core::{Device, Process, Result, bail, lock, mix_text};
use alcoll_plugin::{Catalog, Plugin, abi::Handle, invoke};

use super::{Stream, ring::Rings};

/// An open device. It stays so, and keeps its streams and pinned memory for reuse.
pub struct Accelerator {
    pub(crate) device: Device,
    /// Streams of different contexts share nothing. CUDA's are all in the primary one, which is 0.
    pub(crate) context: Handle,
    pub(crate) plugin: &'static Plugin,
    pub(crate) process: Process,
    /// The same for all processes that use this device, on any host.
    pub(crate) place: u64,
    pub(crate) spent_events: Mutex<Vec<Handle>>,
    pub(crate) rings: Rings,
    catalog: Catalog,
    library: OnceLock<Result<&'static Plugin>>,
    pub(crate) side: OnceLock<Result<Handle>>,
    idle_streams: Mutex<Vec<Handle>>,
    pub(crate) idle_flags: Mutex<Vec<&'static AtomicU32>>,
}

impl Accelerator {
    /// The device and the context of a SYCL queue.
    ///
    /// # Safety
    /// `queue` must point to a live `sycl::queue`.
    pub unsafe fn locate(plugin: &Plugin, queue: Handle) -> Result<(Device, Handle)> {
        let (mut index, mut context) = (0, 0);
        // SAFETY: passed on from the caller; the call fills both.
        unsafe { invoke!(plugin, stream_locate(queue, &mut index, &mut context)) }?;
        Ok((Device::Sycl(index), context))
    }

    /// Loads the device's plugin, and opens it.
    pub(crate) fn new(catalog: Catalog, device: Device, context: Handle) -> Result<Self> {
        let plugin = catalog.load(device.kind().expect("not the host"))?;
        let index = device.index();
        // SAFETY: the plugin checks the index.
        unsafe { invoke!(plugin, device_open(index)) }?;
        // Containers on one host share the boot id, whatever their host names.
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let place = match device {
            Device::Cuda(_) => plugin.device(index)?.pci_bus_id,
            // oneCCL lets ranks share a device.
            _ => RandomState::new().hash_one(index).to_string(),
        };
        Ok(Self {
            device,
            context,
            plugin,
            process: Process::current(),
            place: mix_text(mix_text(0, &boot), &place),
            spent_events: Mutex::default(),
            rings: Rings::default(),
            catalog,
            library: OnceLock::new(),
            side: OnceLock::new(),
            idle_streams: Mutex::default(),
            idle_flags: Mutex::default(),
        })
    }

    /// Which device this is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// One of the device's streams.
    ///
    /// # Safety
    /// `handle` must name such a stream for as long as calls are made with it.
    pub unsafe fn stream(&'static self, handle: Handle) -> Stream {
        Stream {
            accelerator: self,
            handle,
        }
    }

    /// A stream for producers that show none of their own.
    pub fn side(&'static self) -> Result<Stream> {
        // SAFETY: 0 stands for the device's default stream.
        let default = unsafe { self.stream(0) };
        let create = || Ok(self.borrow_stream(default)?.handle);
        let handle = self.side.get_or_init(create).clone()?;
        Ok(Stream { handle, ..default })
    }

    /// The plugin of the library that runs collectives on this device.
    pub(crate) fn library(&self) -> Result<&'static Plugin> {
        let load = || {
            let is_cuda = self.is_cuda();
            let library = self.catalog.load(if is_cuda { "nccl" } else { "oneccl" })?;
            if !is_cuda {
                alcoll_plugin::oneccl::configure()?;
            }
            if library.table.comm_launch.is_none() {
                bail!(
                    Backend,
                    "the oneccl plugin was built for host memory only. {}",
                    library.installer.enable("sycl")
                );
            }
            if !is_cuda {
                // SAFETY: it takes no argument. It changes the environment, so it is not left to
                // the thread that launches.
                unsafe { invoke!(library, start()) }?;
            }
            Ok(library)
        };
        self.library.get_or_init(load).clone()
    }

    pub(crate) fn is_cuda(&self) -> bool {
        matches!(self.device, Device::Cuda(_))
    }

    /// Whether streams can wait for other ranks, so that the host need not. Otherwise the thread
    /// that launches a call stays until its data has moved.
    pub(crate) fn runs_ahead(&self) -> bool {
        self.plugin.table.flag_await.is_some()
    }

    /// An internal stream with nothing on it that waits for another rank.
    pub(crate) fn borrow_stream(&self, like: Stream) -> Result<Stream> {
        let idle = lock(&self.idle_streams).pop();
        let mut handle = idle.unwrap_or_default();
        if idle.is_none() {
            // SAFETY: the call fills the handle.
            unsafe { invoke!(self.plugin, stream_create(like.raw(), &mut handle)) }?;
        }
        Ok(Stream { handle, ..like })
    }

    pub(crate) fn return_stream(&self, stream: Stream) {
        lock(&self.idle_streams).push(stream.handle);
    }
}
