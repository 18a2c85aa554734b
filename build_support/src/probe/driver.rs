//! NVIDIA's driver. No plugin links it, but its version limits the toolkit's.

use std::path::{Path, PathBuf};

use super::survey::{Survey, file_name};
use super::{Finding, Toolkit, usable};
use crate::Version;

const WSL: &str = "/usr/lib/wsl/lib";

/// The oldest driver that runs each major version of CUDA.
const OLDEST: [(u32, u32); 3] = [(11, 450), (12, 525), (13, 580)];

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

impl Driver {
    /// The oldest driver for a major version of CUDA.
    pub fn oldest_for(cuda: u32) -> Option<u32> {
        let known = OLDEST.iter().find(|(major, _)| *major == cuda);
        known.map(|&(_, driver)| driver)
    }

    /// The newest major version of CUDA that it is known to run.
    pub fn newest_cuda(&self) -> Option<u32> {
        let found = self.version.as_ref()?.major();
        let newest = OLDEST.iter().rfind(|(_, oldest)| *oldest <= found);
        newest.map(|&(cuda, _)| cuda)
    }

    /// Its file, if it is known not to run that major version of CUDA.
    pub fn is_too_old_for(&self, cuda: u32) -> Option<&Path> {
        let is_older = self.version.as_ref()?.major() < Self::oldest_for(cuda)?;
        self.library.as_deref().filter(|_| is_older)
    }
}

pub(super) fn probe(survey: &Survey, cuda: &[Finding<Toolkit>]) -> Driver {
    let listed = survey.places(&["LD_LIBRARY_PATH"]).into_iter();
    let mut dirs: Vec<PathBuf> = listed.map(|place| place.path).collect();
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
