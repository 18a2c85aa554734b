//! Shared libraries in this process. None is ever unloaded: vendors leave threads and exit
//! handlers behind.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

/// Loads a library. `global` lets those loaded later use its symbols without naming it.
pub fn open(path: &Path, global: bool) -> Result<&'static Library, String> {
    // SAFETY: these are the libraries that the build found, or that the user put in their place.
    let library = unsafe {
        Library::open(
            Some(path),
            RTLD_NOW | if global { RTLD_GLOBAL } else { RTLD_LOCAL },
        )
    };
    let reason = |error: libloading::Error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    };
    library
        .map(|library| &*Box::leak(Box::new(library)))
        .map_err(reason)
}

/// The file of the library that is loaded under `soname`, whatever that file is called.
pub fn find_loaded(soname: &str) -> Option<PathBuf> {
    /// The start of the dynamic linker's `link_map`.
    #[repr(C)]
    struct LinkMap {
        address: usize,
        name: *const c_char,
    }
    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: nothing new is loaded, and the map of a library that stays loaded stays valid.
    unsafe {
        let handle = Library::open(Some(soname), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
            .ok()?
            .into_raw();
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        Some(resolved(CStr::from_ptr(map.as_ref()?.name)))
    }
}

/// Every library in this process, in the order of loading. Each also shows the symbols of those
/// that it needs.
pub fn all_loaded() -> impl Iterator<Item = Library> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: the linker passes a live entry, whose name is a C string, and the list below.
        let (name, names) = unsafe {
            let names = &mut *names.cast::<Vec<PathBuf>>();
            (CStr::from_ptr((*info).dlpi_name), names)
        };
        // The program itself has none.
        if !name.is_empty() {
            names.push(OsStr::from_bytes(name.to_bytes()).into());
        }
        0
    }
    let mut names = Vec::<PathBuf>::new();
    // SAFETY: the callback uses the list only during this call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut names).cast()) };
    names.into_iter().filter_map(|name| {
        // SAFETY: nothing new is loaded.
        unsafe { Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok()
    })
}

/// The file in which `library` finds `symbol`.
pub fn file_of(library: &Library, symbol: &str) -> Option<PathBuf> {
    // SAFETY: the address is only looked up. `Dl_info` is plain data, and on success holds the
    // name of a library that `library` keeps loaded.
    unsafe {
        let address = *library.get::<*mut c_void>(symbol).ok()?;
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then(|| resolved(CStr::from_ptr(info.dli_fname)))
    }
}

fn resolved(name: &CStr) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// The last part of a path.
pub fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}
