//! Which MPI to load. A launcher only starts its own family's library; under any other, each
//! process would come up as a world of one.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use alcoll_core::{Result, bail};
use libloading::os::unix::Library;

use crate::catalog::{Catalog, open_first, symbols::defines_all};
use crate::dynamic::{all_loaded, file_name, file_of};

const VERSION_CALL: &str = "MPI_Get_library_version";

/// The programs that start ranks, whose library lies beside them.
const LAUNCHERS: [&str; 6] = ["prte", "orte", "mpirun", "mpiexec", "hydra_", "ompirun"];

const LIBRARY_FOLDERS: [&str; 5] = [
    "lib",
    "lib/release",
    "lib64",
    "lib/x86_64-linux-gnu",
    "lib/aarch64-linux-gnu",
];

/// Libraries with one binary interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// MPICH, Intel MPI, MVAPICH and Cray MPICH.
    Mpich,
    /// Open MPI and its derivatives.
    OpenMpi,
}

impl Family {
    const ALL: [Self; 2] = [Self::Mpich, Self::OpenMpi];

    /// The name of its plugin.
    pub fn plugin(self) -> &'static str {
        match self {
            Self::Mpich => "mpi-mpich",
            Self::OpenMpi => "mpi-openmpi",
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
        }
    }

    /// What to ask the dynamic linker for, whose folders cannot be listed.
    fn sonames(self) -> &'static [&'static str] {
        match self {
            Self::Mpich => &[
                "libmpi.so.12",
                "libmpich.so.12",
                "libmpi_gnu.so.12",
                "libmpi_cray.so.12",
                "libmpi_intel.so.12",
            ],
            Self::OpenMpi => &["libmpi.so.40", "libmpi_ibm.so.3"],
        }
    }

    /// The library that is in the process, for instance through mpi4py. There can be only one.
    fn loaded() -> Result<Option<(Self, PathBuf)>> {
        let mut foreign = None;
        // Profilers and serial stand-ins define some of MPI too, but not this.
        for library in all_loaded().filter(|it| file_of(it, "PMPI_Get_library_version").is_some()) {
            let Some(path) = file_of(&library, VERSION_CALL) else {
                continue;
            };
            let is_marked = |family: &Self| file_of(&library, family.mark()).is_some();
            match Self::ALL.into_iter().find(is_marked) {
                Some(family) => return Ok(Some((family, path))),
                None => _ = foreign.get_or_insert((library, path)),
            }
        }
        if let Some((library, path)) = foreign {
            bail!(
                Backend,
                "this process has loaded {} ({}), whose ABI alcoll has no plugin for. Make it use a library with MPICH's ABI or Open MPI's, such as the same MPI's libmpi.so.",
                path.display(),
                title(&library)
            );
        }
        Ok(None)
    }

    /// The family to use, given that of the launcher if it has one.
    pub fn choose(catalog: &Catalog, launcher: Option<Self>) -> Result<Self> {
        let built = || Self::built(catalog);
        let family = match (Self::loaded()?, launcher) {
            (Some((ours, path)), Some(theirs)) if ours != theirs => bail!(
                Backend,
                "the launcher belongs to {theirs}, but this process has loaded {}, which belongs to {ours}. Use that library's mpiexec, or make mpi4py load the launcher's library (MPI4PY_LIBMPI).",
                path.display()
            ),
            (Some((family, _)), _) | (None, Some(family)) => family,
            (None, None) => {
                let nearest = folders(catalog).find_map(|folder| {
                    built().find(|family| family.files_in(&folder).next().is_some())
                });
                nearest.or_else(|| built().next()).unwrap_or(Self::Mpich)
            }
        };
        if !catalog.has(family.plugin()) {
            match built().next() {
                Some(other) => bail!(
                    Backend,
                    "this job runs on {family}, but alcoll was built for {other} only. Use that MPI, or reinstall alcoll with ALCOLL_MPI_HOME set to this one."
                ),
                None => bail!(
                    Backend,
                    "alcoll was built without MPI.{}",
                    catalog.why_missing("mpi")
                ),
            }
        }
        Ok(family)
    }

    /// Whether the build has a plugin for any MPI.
    pub fn is_built(catalog: &Catalog) -> bool {
        Self::built(catalog).next().is_some()
    }

    fn built(catalog: &Catalog) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|it| catalog.has(it.plugin()))
    }

    /// Its libraries in `folder`, best first.
    fn files_in(self, folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let is_likely = |name: &str| name.starts_with("libmpi") && name.contains(".so.");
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
        })
    }
}

/// The installation of the nearest ancestor that is an MPI launcher.
fn launcher_prefix() -> Option<PathBuf> {
    let parent = |pid: &u32| {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()
            .filter(|&pid| pid > 0)
    };
    let programs = std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .filter_map(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
    let launcher = programs.take(64).find(|program| {
        LAUNCHERS
            .iter()
            .any(|name| file_name(program).starts_with(name))
    })?;
    Some(launcher.parent()?.parent()?.to_owned())
}

/// Where to look, best first: the user's choice, the launcher's own, then the environment's.
fn folders(catalog: &Catalog) -> impl Iterator<Item = PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let below = |prefix: PathBuf| LIBRARY_FOLDERS.map(|folder| prefix.join(folder));
    let listed: Vec<_> = std::env::split_paths(&variable("LD_LIBRARY_PATH").unwrap_or_default())
        .filter(|folder| folder.is_absolute())
        .collect();
    let chosen = [
        variable("ALCOLL_MPI_HOME").map(PathBuf::from),
        launcher_prefix(),
    ];
    chosen
        .into_iter()
        .flatten()
        .flat_map(below)
        .chain(listed)
        // Cray's module leaves LD_LIBRARY_PATH alone.
        .chain(variable("CRAY_MPICH_DIR").map(|prefix| Path::new(&prefix).join("lib")))
        .chain(below(catalog.prefix.clone()))
}

/// Loads a library of `family`, and gives its file.
pub(crate) fn locate(catalog: &Catalog, family: Family) -> Result<PathBuf> {
    let opened = match Family::loaded()? {
        Some((loaded, path)) if loaded == family => open_first([path].into_iter(), true),
        Some((_, path)) => bail!(
            Backend,
            "{family} cannot be loaded beside {}",
            path.display()
        ),
        None => {
            let candidates = (folders(catalog).flat_map(|folder| family.files_in(&folder)))
                .chain(catalog.built_against(family.plugin()))
                .chain(family.sonames().iter().map(PathBuf::from));
            open_first(candidates, true)
        }
    };
    match opened {
        Ok(path) if Family::loaded()?.is_some_and(|(loaded, _)| loaded == family) => Ok(path),
        Ok(path) => bail!(
            Backend,
            "{} does not belong to {family}, despite its name. Set ALCOLL_MPI_HOME to the prefix of the launcher's MPI.",
            path.display()
        ),
        Err(tried) => bail!(
            Backend,
            "no library of {family} loads:\n{tried}Install one (pip install 'alcoll[mpi]' brings MPICH), or set ALCOLL_MPI_HOME to its prefix."
        ),
    }
}
