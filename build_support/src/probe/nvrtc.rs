//! The wheels of CUDA 12. They hold no nvcc, but NVRTC can compile the kernels.

use std::path::{Path, PathBuf};

use super::cuda::{KernelCompiler, Toolkit, runtime};
use super::survey::Survey;
use super::{Place, Rejection, header, library};
use crate::Version;

/// For each wheel: its folder under `nvidia`, its name, and a header that shows it to be there.
const WHEELS: [(&str, &str, &str); 5] = [
    ("cuda_runtime", "cuda-runtime", "cuda_runtime_api.h"),
    ("cuda_nvcc", "cuda-nvcc", "crt/host_config.h"),
    ("cuda_cccl", "cuda-cccl", "nv/target"),
    ("cuda_nvrtc", "cuda-nvrtc", "nvrtc.h"),
    ("nvfatbin", "nvfatbin", "nvFatbin.h"),
];

/// The compute capabilities that each minor version of CUDA 12 added. NVRTC would have to be
/// loaded to tell them.
const ARCHITECTURES: [(u32, &[u32]); 3] = [
    (0, &[50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]),
    (8, &[100, 101, 120]),
    (9, &[103, 121]),
];

/// The toolkit that the wheels in a site's folder `nvidia` add up to.
pub(super) fn from_wheels(survey: &Survey, nvidia: &Path) -> Result<Toolkit, Rejection> {
    let includes = WHEELS.map(|(folder, ..)| nvidia.join(folder).join("include"));
    let missing: Vec<String> = (WHEELS.iter().zip(&includes))
        .filter(|((.., header), include)| !survey.host.is_file(&include.join(header)))
        .map(|((_, name, _), _)| format!("nvidia-{name}-cu12"))
        .collect();
    if !missing.is_empty() {
        let missing = missing.join(", ");
        return Err(format!("it has the CUDA runtime but no nvcc, and lacks {missing}").into());
    }

    let api = survey.read(&includes[0].join("cuda_runtime_api.h"));
    let code = header::version(&api.unwrap_or_default(), &["CUDART_VERSION"]);
    let code = code.ok_or("its headers state no version")?.major();
    let (major, minor) = (code / 1000, code % 1000 / 10);
    let lib = |folder: &str| -> [PathBuf; 1] { [nvidia.join(folder).join("lib")] };
    let find = |folder: &str, name: &str| {
        let soname = format!("{name}.so.{major}");
        let found = library::named(survey, &lib(folder), &soname)?;
        found
            .map(|library| library.path)
            .ok_or(format!("it has no {soname}"))
    };
    let compiler = KernelCompiler::Nvrtc {
        nvrtc: find("cuda_nvrtc", "libnvrtc")?,
        nvfatbin: find("nvfatbin", "libnvfatbin")?,
    };
    let (cudart_static, cudart_shared) = runtime(survey, &lib("cuda_runtime"), major)?;
    // NVRTC's wheel may be of another release than the runtime's.
    let folder = Place::new(nvidia.join("cuda_nvrtc/lib"), "Python");
    let builtins = survey.versions(&folder, "libnvrtc-builtins.so.");
    let minor = builtins.first().map_or(minor, |(found, _)| found.part(1));
    let known = ARCHITECTURES.iter().filter(|(since, _)| *since <= minor);
    let mut architectures: Vec<u32> = known.flat_map(|(_, added)| *added).copied().collect();
    architectures.sort_unstable();
    Ok(Toolkit {
        root: nvidia.to_owned(),
        compiler,
        version: Version(vec![major, minor]),
        includes: includes.into(),
        cudart_static,
        cudart_shared,
        architectures,
        // The headers' limits hold only under nvcc.
        newest_gcc: None,
        newest_clang: None,
    })
}
