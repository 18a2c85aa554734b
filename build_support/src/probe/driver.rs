//! NVIDIA's driver. No plugin links it, but its version limits the toolkit's.

use std::path::{Path, PathBuf};

use super::survey::{Survey, file_name};
use super::{Finding, Toolkit, usable};
use crate::Version;

const WSL: &str = "/usr/lib/wsl/lib";

/// What the machine has under the name `libcuda.so.1`.
#[derive(Clone, Debug, Default)]
pub struct Driver {
    /// The driver's library.
    pub library: Option<PathBuf>,
    /// Its version, such as 580.65.6. WSL does not show it.
    pub version: Option<Version>,
    /// Folders in which that name leads to a stub.
    pub stub_dirs: Vec<PathBuf>,
}

pub(super) fn probe(survey: &Survey, cuda: &[Finding<Toolkit>]) -> Driver {
    // Not noted as a dependency: tools around cargo keep changing it, and no plugin depends on it.
    let listed = survey.host.var("LD_LIBRARY_PATH").unwrap_or_default();
    let listed = listed.split(':').filter(|dir| dir.starts_with('/'));
    let mut dirs: Vec<PathBuf> = listed.map(PathBuf::from).collect();
    dirs.extend(survey.system_lib_dirs());
    dirs.extend(["/usr/local/nvidia/lib64", "/run/opengl-driver/lib", WSL].map(PathBuf::from));
    let runtimes = usable(cuda).filter_map(|toolkit| toolkit.cudart_shared.as_ref());
    dirs.extend(runtimes.map(|cudart| cudart.dir().to_owned()));

    let mut driver = Driver::default();
    for dir in dirs {
        let path = dir.join("libcuda.so.1");
        let Some(file) = survey.host.resolve(&path) else {
            continue;
        };
        // Images link or copy the stub to this name. A driver's file is named after its version.
        let version = Version::after(file_name(&file), "libcuda.so.").filter(|v| v.major() > 1);
        if version.is_none() && dir != Path::new(WSL) {
            driver.stub_dirs.push(dir);
        } else if driver.library.is_none() {
            driver.library = Some(file);
            driver.version = version;
        }
    }
    driver
}
