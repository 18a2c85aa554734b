//! The remedy for each way in which a plugin can be of no use here.

use std::path::{Path, PathBuf};

use crate::dynamic;
use crate::installer::{Installer, Wheel, quote};

const DRIVER: &str = "libcuda.so.1";

/// The changes that let a build search for NVIDIA's libraries, or download them.
const ANY_NVIDIA: &str = "ALCOLL_PREFIXES= ALCOLL_CUDA_HOME= HOROVOD_CUDA_HOME= CUDACXX= CUDA_HOME= \
    ALCOLL_NCCL_HOME= ALCOLL_NCCL_INCLUDE= ALCOLL_NCCL_LIB= \
    HOROVOD_NCCL_HOME= HOROVOD_NCCL_INCLUDE= HOROVOD_NCCL_LIB= ";

impl Installer {
    /// For files of alcoll's own that are damaged.
    pub fn reinstall(&self) -> String {
        self.localize("Reinstall alcoll:\n  pip install alcoll")
    }

    /// A build under the same settings but for `changes`, each of which ends in a space.
    pub fn rebuild(&self, sentence: &str, changes: &str) -> String {
        self.localize(&format!("{sentence}:\n  {changes}pip install ."))
    }

    /// For a component that the build left out.
    pub fn enable(&self, component: &str) -> String {
        match self.plan["components"][component]["remedy"].as_str() {
            Some(remedy) => self.localize(&self.without_stale_steps(remedy)),
            None => {
                let switch = format!("ALCOLL_{}=on ", component.to_uppercase());
                self.rebuild("Build with it", &switch)
            }
        }
    }

    /// For the MPI at `prefix`, which has no plugin. A hint, so that no other MPI loses its own.
    pub fn enable_mpi(&self, prefix: &Path) -> String {
        let named = self.setting("ALCOLL_MPI_HOME").map(|it| format!(":{it}"));
        let homes = quote(format!("{}{}", prefix.display(), named.unwrap_or_default()));
        let changes =
            format!("ALCOLL_PREFIXES= ALCOLL_MPI_HOME= MPICC= MPI_HOME={homes} ALCOLL_MPI=on ");
        self.rebuild("Build for that MPI", &changes)
    }

    /// For a plugin whose vendor's library is not found. No installed wheel changes its version.
    pub(crate) fn provide(&self, soname: &str) -> String {
        let built = |component: &str| self.plan["components"][component]["version"].as_str();
        let (stem, major) = soname.split_once(".so.").unwrap_or((soname, ""));
        let named = |wanted: &str| self.wheel(|name| name == wanted);
        let (installed, new) = match stem {
            "libnccl" => {
                let toolkit = built("cuda").and_then(|it| it.split('.').next());
                let major = self.cuda_of_wheels().or(toolkit.map(String::from));
                let new = major.map(|major| format!("nvidia-nccl-cu{major}"));
                (self.wheel(|name| name.starts_with("nvidia_nccl_cu")), new)
            }
            "libcudart" if major == "12" => (
                named("nvidia_cuda_runtime_cu12"),
                Some("nvidia-cuda-runtime-cu12".to_owned()),
            ),
            "libcudart" => (
                named("nvidia_cuda_runtime"),
                Some(format!("'nvidia-cuda-runtime=={major}.*'")),
            ),
            _ => (None, None),
        };
        match (installed, new) {
            (Some(Wheel { name, version, .. }), _) => self.localize(&format!(
                "Restore its wheel's files:\n  pip install --force-reinstall --no-deps {}=={version}",
                name.replace('_', "-")
            )),
            (None, Some(new)) => self.localize(&format!("Install it:\n  pip install {new}")),
            (None, None) => format!("Add the folder of {soname} to LD_LIBRARY_PATH."),
        }
    }

    /// The major version of CUDA of the runtime that a framework has brought.
    fn cuda_of_wheels(&self) -> Option<String> {
        let runtime = self.wheel(|name| name.starts_with("nvidia_cuda_runtime"))?;
        runtime.version.split('.').next().map(String::from)
    }

    /// Names the two files. `supported` is the driver's CUDA, as in `CUDART_VERSION`.
    pub(crate) fn old_driver(&self, runtime: &Path, supported: i32) -> String {
        let driver = driver().unwrap_or_else(|| DRIVER.into());
        let (driver, runtime) = (driver.display(), runtime.display());
        let files = format!("The driver is {driver}, and the CUDA runtime is in {runtime}.");
        let remedy = match self.cuda_of_wheels().filter(|major| major != "12") {
            _ if supported / 1000 != 12 => "Upgrade the driver.".to_owned(),
            Some(major) => format!(
                "Upgrade the driver, which this environment's wheels for CUDA {major} need too."
            ),
            None => self.rebuild(
                "Upgrade the driver, or build for CUDA 12",
                &format!("{ANY_NVIDIA}ALCOLL_CUDA_MAJOR=12 "),
            ),
        };
        format!("{files} {remedy}")
    }

    /// For cudart's report of a stub, which static NCCL can cause too.
    pub(crate) fn stub_driver(&self) -> String {
        let listed = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let (stubs, others): (Vec<_>, Vec<_>) = std::env::split_paths(&listed)
            .partition(|folder| folder.ends_with("stubs") && folder.join(DRIVER).exists());
        let links = ["ALCOLL_CUDART_LINK", "ALCOLL_NCCL_LINK"].map(|name| self.setting(name));
        let is_static = |link: Option<&str>| link.map(|it| it.eq_ignore_ascii_case("static"));
        if !stubs.is_empty() {
            let others = quote(std::env::join_paths(others).unwrap_or_default());
            format!("Take the stubs out of the search path:\n  export LD_LIBRARY_PATH={others}")
        } else if links.map(is_static) == [Some(false), Some(true)] {
            self.rebuild("Link both statically", "ALCOLL_CUDART_LINK=static ")
        } else {
            let stub = driver().unwrap_or_else(|| DRIVER.into());
            format!(
                "{} is one of the toolkit's stubs. Put the driver's folder before it in LD_LIBRARY_PATH.",
                stub.display()
            )
        }
    }
}

/// cudart has loaded it before, but may have let it go.
fn driver() -> Option<PathBuf> {
    dynamic::open(Path::new(DRIVER), false).ok()?;
    dynamic::find_loaded(DRIVER)
}
