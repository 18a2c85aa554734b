//! A loaded plugin, and its calls that need no other process.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use alcoll_core::{Error, ErrorKind, Result, bail};

use crate::abi::{self, Status, Table};
use crate::dynamic::{self, file_name};
use crate::installer::Installer;

/// Calls a function of a plugin's table, and turns a failure into an error.
///
/// This expands to an unsafe call: the arguments must be as the header asks.
#[macro_export]
macro_rules! invoke {
    ($plugin:expr, $function:ident($($argument:expr),*)) => {
        match $plugin.table.$function {
            Some(function) => $plugin.check(function($($argument),*)),
            None => Err($plugin.lacks(stringify!($function))),
        }
    };
}

/// One vendor library, ready to call.
pub struct Plugin {
    /// Such as `nccl` or `mpi-mpich`.
    pub name: String,
    /// The vendor's shared libraries that it runs on.
    pub libraries: Vec<PathBuf>,
    /// For the remedies in its errors.
    pub installer: Arc<Installer>,
    file: PathBuf,
    #[doc(hidden)]
    pub table: &'static Table,
}

/// The vendor's version codes, and the loaded library's own words.
#[allow(missing_docs)]
pub struct Versions {
    pub built: i32,
    pub running: i32,
    pub driver: i32,
    pub text: String,
}

/// An accelerator.
#[allow(missing_docs)]
pub struct Device {
    pub name: String,
    pub pci_bus_id: String,
    pub memory_bytes: u64,
}

fn text(field: &[c_char]) -> String {
    let bytes = field.iter().map(|&byte| byte.to_ne_bytes()[0]);
    let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
    Vec::from_iter(String::from_utf8_lossy(&bytes).split_whitespace()).join(" ")
}

impl Plugin {
    /// Loads the plugin's own file, after the libraries that it should use.
    pub(crate) fn open(name: &str, file: &Path, installer: &Arc<Installer>) -> Result<Self> {
        type Entry = unsafe extern "C" fn() -> *const Table;
        let entry = dynamic::open(file, false).and_then(|library| {
            // SAFETY: this is the type in the header.
            unsafe { library.get::<Entry>(b"alcoll_plugin_entry\0") }.map_err(|it| it.to_string())
        });
        let entry = match entry {
            Ok(entry) => entry,
            Err(reason) => {
                let absent = reason.split_once(": cannot open shared object file");
                let remedy = match absent.filter(|(absent, _)| Path::new(absent) != file) {
                    Some((soname, _)) => (installer.provide_intel(soname))
                        .unwrap_or_else(|| installer.provide(soname)),
                    None if reason.contains("undefined symbol") || reason.contains("version `") => {
                        installer.rebuild("Build for the libraries that are here", "")
                    }
                    None => installer.reinstall(),
                };
                bail!(Backend, "cannot load the {name} plugin: {reason}. {remedy}")
            }
        };
        // SAFETY: the entry gives a static table, which starts with its version in every ABI.
        unsafe {
            let table = entry();
            let version = table.cast::<u32>().read();
            if version != abi::ABI_VERSION as u32 {
                bail!(
                    Backend,
                    "{} has plugin ABI {version}, and this alcoll needs {}. {}",
                    file.display(),
                    abi::ABI_VERSION,
                    installer.reinstall()
                );
            }
            Ok(Self {
                name: name.to_owned(),
                libraries: Vec::new(),
                installer: installer.clone(),
                file: file.to_owned(),
                table: &*table,
            })
        }
    }

    /// Tells whether the call is complete, and not pending.
    #[inline]
    pub fn check(&self, status: Status) -> Result<bool> {
        match status {
            abi::OK | abi::PENDING => Ok(status == abi::OK),
            _ => Err(self.failure(status)),
        }
    }

    #[cold]
    fn failure(&self, status: Status) -> Error {
        // SAFETY: after a failure the plugin has a C string for this thread.
        let reason = unsafe { self.table.last_error.map(|get| CStr::from_ptr(get())) };
        // Owned, since a remedy may call the plugin again.
        let reason = reason.unwrap_or_default().to_string_lossy().into_owned();
        let remedy = match status {
            abi::NO_DRIVER => {
                " Install the GPU's driver; in a container, pass the GPU in (docker run --gpus all).".into()
            }
            abi::STUB_DRIVER => format!(" {}", self.installer.stub_driver()),
            abi::OLD_DRIVER => format!(" {}", self.old_driver()),
            abi::NO_MEMORY => {
                " Leave some device memory outside the framework's cache, or use smaller tensors.".into()
            }
            _ => String::new(),
        };
        let kind = match status {
            abi::NO_MEMORY => ErrorKind::Memory,
            _ => ErrorKind::Backend,
        };
        let reason = reason.trim_end().trim_end_matches('.');
        Error::new(kind, format!("{}: {reason}.{remedy}", self.name))
    }

    fn old_driver(&self) -> String {
        let is_cudart = |path: &&PathBuf| file_name(path).starts_with("libcudart");
        let runtime = self.libraries.iter().find(is_cudart).unwrap_or(&self.file);
        // SAFETY: it holds only integers.
        let mut found: abi::Versions = unsafe { std::mem::zeroed() };
        // SAFETY: the call fills the struct. Its status goes unchecked, or a failure would recur.
        (self.table.versions).map(|versions| unsafe { versions(&mut found) });
        self.installer.old_driver(runtime, found.driver)
    }

    #[cold]
    #[doc(hidden)]
    pub fn lacks(&self, function: &str) -> Error {
        let text = format!("the {} plugin has no {function}", self.name);
        Error::new(ErrorKind::Backend, text)
    }

    /// Needs no driver and no launcher.
    pub fn versions(&self) -> Result<Versions> {
        // SAFETY: it holds only integers.
        let mut found: abi::Versions = unsafe { std::mem::zeroed() };
        // SAFETY: the call fills the struct.
        unsafe { invoke!(self, versions(&mut found)) }?;
        Ok(Versions {
            built: found.built,
            running: found.running,
            driver: found.driver,
            text: text(&found.text),
        })
    }

    /// One of its devices.
    pub fn device(&self, index: i32) -> Result<Device> {
        // SAFETY: it holds only integers.
        let mut found: abi::Device = unsafe { std::mem::zeroed() };
        // SAFETY: the call fills the struct.
        unsafe { invoke!(self, device(index, &mut found)) }?;
        Ok(Device {
            name: text(&found.name),
            pci_bus_id: text(&found.pci_bus_id),
            memory_bytes: found.memory_bytes,
        })
    }

    /// `None` for a library that has no notion of devices.
    pub fn devices(&self) -> Option<Result<Vec<Device>>> {
        self.table.device_count?;
        let mut count = 0;
        // SAFETY: the call fills the count.
        let counted = unsafe { invoke!(self, device_count(&mut count)) };
        Some(counted.and_then(|_| (0..count).map(|index| self.device(index)).collect()))
    }

    /// Whether the machine has no driver at all for the plugin's devices.
    pub fn lacks_driver(&self) -> bool {
        // SAFETY: the call fills the count.
        (self.table.device_count).is_some_and(|count| unsafe { count(&mut 0) } == abi::NO_DRIVER)
    }
}
