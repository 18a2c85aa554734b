//! The binary interfaces of MPI, and which of them a library has.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use alcoll_core::{Result, bail};
use libloading::os::unix::Library;

use super::symbols::defines_all;
use crate::dynamic::{all_loaded, file_name, file_of};

const VERSION_CALL: &str = "MPI_Get_library_version";

/// Libraries with one binary interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// MPICH, Intel MPI, MVAPICH and Cray MPICH.
    Mpich,
    /// Open MPI and its derivatives.
    OpenMpi,
    /// Any `libmpi_abi`, which has the ABI that MPI 5 defines.
    Standard,
}

impl Family {
    pub(super) const ALL: [Self; 3] = [Self::Mpich, Self::OpenMpi, Self::Standard];
    pub(super) const NATIVE: [Self; 2] = [Self::Mpich, Self::OpenMpi];

    /// The name of its plugin.
    pub fn plugin(self) -> &'static str {
        match self {
            Self::Mpich => "mpi-mpich",
            Self::OpenMpi => "mpi-openmpi",
            Self::Standard => "mpi-abi",
        }
    }

    pub(crate) fn of_plugin(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|family| family.plugin() == name)
    }

    /// A symbol that the family's `mpi.h` names, so that every member must define it. File names
    /// do not tell: Cray's hold a compiler's version, and Spectrum MPI's is `libmpi_ibm.so.3`.
    fn mark(self) -> &'static str {
        match self {
            Self::Mpich => "MPIR_Dup_fn",
            Self::OpenMpi => "ompi_mpi_comm_world",
            Self::Standard => "MPI_Abi_get_version",
        }
    }

    /// What to ask the dynamic linker for, whose folders cannot be listed.
    pub(super) fn sonames(self) -> &'static [&'static str] {
        match self {
            Self::Mpich => &[
                "libmpi.so.12",
                "libmpich.so.12",
                "libmpi_gnu.so.12",
                "libmpi_cray.so.12",
                "libmpi_intel.so.12",
            ],
            Self::OpenMpi => &["libmpi.so.40", "libmpi_ibm.so.3"],
            Self::Standard => &["libmpi_abi.so.1"],
        }
    }

    /// Its libraries in `folder`, best first.
    pub(super) fn files_in(self, folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        // A native library has the standard ABI's mark too.
        let is_likely = |name: &str| {
            let is_standard = name.starts_with("libmpi_abi.");
            name.starts_with("libmpi")
                && name.contains(".so.")
                && is_standard == (self == Self::Standard)
        };
        let mut files: Vec<_> = (entries.map(|entry| entry.path()))
            .filter(|path| is_likely(file_name(path)))
            .collect();
        // Cray has one for each compiler, and its mpi4py uses GCC's.
        files.sort_by_cached_key(|path| {
            let name = file_name(path);
            let is_plain = name.starts_with("libmpi.") || name.starts_with("libmpich.");
            (!is_plain, !name.starts_with("libmpi_gnu"), name.to_owned())
        });
        let wanted = [self.mark(), VERSION_CALL];
        (files.into_iter()).filter(move |path| defines_all(path, &wanted))
    }
}

/// The library that is in the process, for instance through mpi4py. There can be only one.
pub(super) struct Loaded {
    pub family: Family,
    /// The family whose launcher starts it, if that is known.
    pub maker: Option<Family>,
    pub path: PathBuf,
}

impl Loaded {
    pub fn find() -> Result<Option<Self>> {
        let mut foreign = None;
        // Profilers and serial stand-ins define some of MPI too, but not this.
        for library in all_loaded().filter(|it| file_of(it, "PMPI_Get_library_version").is_some()) {
            let Some(path) = file_of(&library, VERSION_CALL) else {
                continue;
            };
            let is_marked = |family: &Family| file_of(&library, family.mark()).is_some();
            let native = Family::NATIVE.into_iter().find(is_marked);
            let (family, maker) = match native {
                // First, since it may be a layer over a native library.
                _ if has_standard_abi(&library) => {
                    (Family::Standard, native.or_else(|| maker(&library)))
                }
                Some(family) => (family, native),
                None => {
                    foreign.get_or_insert((library, path));
                    continue;
                }
            };
            return Ok(Some(Self {
                family,
                maker,
                path,
            }));
        }
        if let Some((library, path)) = foreign {
            bail!(
                Backend,
                "this process has loaded {} ({}), whose ABI alcoll has no plugin for. Make it use a library with MPICH's ABI, Open MPI's or the standard one.",
                path.display(),
                title(&library)
            );
        }
        Ok(None)
    }
}

/// A native library answers -1.
fn has_standard_abi(library: &Library) -> bool {
    type Call = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let mut major = 0;
    // SAFETY: the call has this type in every ABI, and is allowed before MPI starts.
    unsafe {
        if let Ok(call) = library.get::<Call>(Family::Standard.mark()) {
            call(&mut major, &mut 0);
        }
    }
    major == 1
}

fn maker(library: &Library) -> Option<Family> {
    let title = title(library);
    let is_mpich = ["MPICH", "Intel"].iter().any(|name| title.contains(name));
    (title.contains("Open MPI").then_some(Family::OpenMpi)).or(is_mpich.then_some(Family::Mpich))
}

/// The start of what an MPI says that it is.
fn title(library: &Library) -> String {
    type Call = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
    // Eight times the largest MPI_MAX_LIBRARY_VERSION_STRING of any ABI.
    let mut text = vec![0; 1 << 16];
    // SAFETY: the call has this type in every ABI, and is allowed before MPI starts.
    unsafe {
        if let Ok(call) = library.get::<Call>(VERSION_CALL) {
            call(text.as_mut_ptr(), &mut 0);
        }
    }
    let line = text.split(|byte| b"\0\n,".contains(byte)).next();
    Vec::from_iter(String::from_utf8_lossy(line.unwrap_or_default()).split_whitespace()).join(" ")
}

impl std::fmt::Display for Family {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Mpich => "the MPICH family",
            Self::OpenMpi => "Open MPI",
            Self::Standard => "MPI's standard ABI",
        })
    }
}
