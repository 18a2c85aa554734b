//! CUDA toolkits: NVIDIA's installers, the HPC SDK, distributions, conda and wheels.

use std::path::{Path, PathBuf};

use super::environments::Environments;
use super::survey::{Survey, file_name, parent, prefix_of};
use super::{Finding, Place, Rejection, SharedLibrary, distinct, header, library, nvrtc};
use crate::{Settings, Version};

/// The last two are set by the modules of Cray and of the HPC SDK.
const HINTS: [&str; 6] = [
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDAToolkit_ROOT",
    "CUDA_ROOT",
    "CUDATOOLKIT_HOME",
    "NVHPC_CUDA_HOME",
];

/// A CUDA toolkit with its compiler, headers and runtime.
#[derive(Clone, Debug)]
pub struct Toolkit {
    /// The folder that holds `bin/nvcc`, or the wheels of CUDA 12.
    pub root: PathBuf,
    /// What compiles the kernels.
    pub compiler: KernelCompiler,
    /// The compiler's version.
    pub version: Version,
    /// The folders of its headers.
    pub includes: Vec<PathBuf>,
    /// `libcudart_static.a`. A toolkit has at least one form of the runtime.
    pub cudart_static: Option<PathBuf>,
    /// `libcudart.so`.
    pub cudart_shared: Option<SharedLibrary>,
    /// The compute capabilities that the compiler knows. Empty if it does not say.
    pub architectures: Vec<u32>,
    /// The newest major version of gcc that the headers accept.
    pub newest_gcc: Option<u32>,
    /// The newest major version of clang that the headers accept.
    pub newest_clang: Option<u32>,
}

/// What compiles a toolkit's kernels.
#[derive(Clone, Debug)]
pub enum KernelCompiler {
    /// The path of nvcc.
    Nvcc(PathBuf),
    /// The libraries that stand in for it in the wheels of CUDA 12.
    Nvrtc {
        /// `libnvrtc.so`.
        nvrtc: PathBuf,
        /// `libnvfatbin.so`.
        nvfatbin: PathBuf,
    },
}

impl KernelCompiler {
    /// Its name in messages.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nvcc(_) => "nvcc",
            Self::Nvrtc { .. } => "NVRTC",
        }
    }

    /// The program or the library.
    pub fn path(&self) -> &Path {
        let (Self::Nvcc(path) | Self::Nvrtc { nvrtc: path, .. }) = self;
        path
    }
}

pub(super) fn probe(
    survey: &Survey,
    envs: &Environments,
    settings: &Settings,
) -> Vec<Finding<Toolkit>> {
    let at_root = |place: Place| {
        let found = from_root(survey, &place.path);
        place.holds(found)
    };
    if let Some(home) = &settings.cuda_home {
        return vec![at_root(Place::new(&home.value, home.variable))];
    }
    if let Some(nvcc) = &settings.nvcc {
        let found = survey.command(&nvcc.value, &[]).ok_or(Rejection::Absent);
        let found = found.and_then(|(path, _)| from_nvcc(survey, &path));
        return vec![Place::new(&nvcc.value, nvcc.variable).holds(found)];
    }

    let hints = survey.places(&HINTS);
    let mut findings: Vec<_> = hints.into_iter().map(at_root).collect();
    let on_path = survey.which("nvcc");
    if on_path.is_empty() {
        findings.push(Place::new("nvcc", "PATH").holds(Err(Rejection::Absent)));
    }
    for nvcc in on_path {
        findings.push(Place::new(&nvcc, "PATH").holds(from_nvcc(survey, &nvcc)));
    }
    findings.extend(usual_roots(survey, envs).into_iter().map(at_root));
    distinct(findings, |toolkit| survey.resolve(toolkit.compiler.path()))
}

fn usual_roots(survey: &Survey, envs: &Environments) -> Vec<Place> {
    let mut roots = Vec::new();
    for site in &envs.sites {
        roots.extend(survey.versioned(&site.join("nvidia"), "cu"));
    }
    roots.extend(envs.prefixes.iter().cloned());
    roots.extend(survey.places(&["NVHPC_ROOT"]));

    let system = |path: &str| Place::new(path, "system");
    roots.push(system("/usr/local/cuda"));
    roots.extend(survey.versioned(&system("/usr/local"), "cuda-"));
    roots.push(system("/opt/cuda"));
    for sdk in hpc_sdks(survey) {
        // Its nvcc forwards to one of these, and another may suit the driver or the framework.
        let bundled = survey.versioned(&sdk.join("cuda"), "");
        roots.extend([sdk].into_iter().chain(bundled));
    }
    // Last, so that any nvcc is preferred to NVRTC.
    let wheels = envs.sites.iter().map(|site| site.join("nvidia"));
    roots.extend(wheels.filter(|nvidia| has_cuda_12_wheels(survey, &nvidia.path)));
    roots
}

/// The releases of NVIDIA's HPC SDK: a loaded module's, then the installed ones.
pub(super) fn hpc_sdks(survey: &Survey) -> Vec<Place> {
    let platform = format!("Linux_{}", survey.host.arch());
    let mut sdks = survey.places(&["NVHPC_ROOT"]);
    let installs = survey.places(&["EBROOTNVHPC"]).into_iter();
    for install in installs.chain([Place::new("/opt/nvidia/hpc_sdk", "system")]) {
        sdks.extend(survey.versioned(&install.join(&platform), ""));
    }
    sdks
}

fn has_cuda_12_wheels(survey: &Survey, root: &Path) -> bool {
    survey.host.is_dir(&root.join("cuda_runtime"))
}

fn from_root(survey: &Survey, root: &Path) -> Result<Toolkit, Rejection> {
    // The second is the HPC SDK's.
    let bins = [root.join("bin"), root.join("compilers/bin")];
    if let Some(nvcc) = survey.file_in(&bins, "nvcc") {
        return from_nvcc(survey, &nvcc);
    }
    if has_cuda_12_wheels(survey, root) {
        return nvrtc::from_wheels(survey, root);
    }
    let runtime = library::shared(survey, &lib_dirs(survey, root), "libcudart.so", |_| true);
    match runtime {
        Ok(Some(_)) => Err("it has the CUDA runtime but no nvcc".into()),
        _ => Err(Rejection::Absent),
    }
}

fn from_nvcc(survey: &Survey, nvcc: &Path) -> Result<Toolkit, Rejection> {
    let banner = survey.run(nvcc, &["--version"]);
    let banner = banner.map_err(|why| format!("{} {why}", file_name(nvcc)))?;
    let version = (Version::after(&banner, ", V"))
        .or_else(|| Version::after(&banner, "release "))
        .ok_or("its --version is not that of nvcc")?;

    // The HPC SDK's nvcc only forwards to one of the toolkits that the SDK bundles.
    let (major, minor) = version.release();
    let resolved = survey.resolve(nvcc);
    let bundled = parent(prefix_of(&resolved)).join(format!("cuda/{major}.{minor}"));
    let roots = [prefix_of(&resolved), prefix_of(nvcc), &bundled];
    let (root, api) = (roots.into_iter())
        .find_map(|root| {
            let dirs = [target_dir(survey, root), root.to_owned()].map(|dir| dir.join("include"));
            Some((root, survey.file_in(&dirs, "cuda_runtime_api.h")?))
        })
        .ok_or(format!("nvcc {version} has no cuda_runtime_api.h"))?;
    let include = parent(&api);

    let api_text = survey.read(&api).unwrap_or_default();
    let code = header::version(&api_text, &["CUDART_VERSION"]).map(|code| code.major());
    if let Some(code) = code.filter(|code| code / 1000 != major) {
        let headers = format!("{}.{}", code / 1000, code % 1000 / 10);
        return Err(
            format!("nvcc is {version} but the headers are those of CUDA {headers}").into(),
        );
    }
    let limits = (survey.read(&include.join("crt/host_config.h")))
        .ok_or(format!("nvcc {version} has no crt/host_config.h"))?;
    check_nvvm_wheel(survey, root, &version)?;

    let (cudart_static, cudart_shared) = runtime(survey, &lib_dirs(survey, root), major)?;

    // nvcc finds its parts from the path that it is called by, so a link elsewhere will not do.
    let nvcc = (survey.file_in(&[root.join("bin")], "nvcc")).unwrap_or_else(|| nvcc.to_owned());
    let listed = survey.run(&nvcc, &["--list-gpu-arch"]).unwrap_or_default();
    let number = |line: &str| line.trim().strip_prefix("compute_")?.parse().ok();
    let mut architectures: Vec<u32> = listed.lines().filter_map(number).collect();
    architectures.sort_unstable();
    Ok(Toolkit {
        root: root.to_owned(),
        compiler: KernelCompiler::Nvcc(nvcc),
        version,
        includes: vec![include.to_owned()],
        cudart_static,
        cudart_shared,
        architectures,
        newest_gcc: Version::after(&limits, "gcc versions later than ").map(|v| v.major()),
        newest_clang: Version::after(&limits, "clang version must be less than ")
            .map(|v| v.major().saturating_sub(1)),
    })
}

/// The static and the shared cudart in `libs`. At least one is there.
pub(super) fn runtime(
    survey: &Survey,
    libs: &[PathBuf],
    major: u32,
) -> Result<(Option<PathBuf>, Option<SharedLibrary>), String> {
    let archive = library::archive(survey, libs, "libcudart_static.a");
    let soname = format!("libcudart.so.{major}");
    let fits = |found: &str| found.starts_with(&soname) || found == "libcudart.so";
    match library::shared(survey, libs, "libcudart.so", fits) {
        Ok(None) if archive.is_none() => {
            Err(format!("it has neither libcudart_static.a nor {soname}"))
        }
        Err(why) if archive.is_none() => Err(why),
        found => Ok((archive, found.unwrap_or_default())),
    }
}

/// nvcc's wheel does not pin nvvm's, and ptxas refuses the PTX of a newer nvvm.
fn check_nvvm_wheel(survey: &Survey, root: &Path, nvcc: &Version) -> Result<(), String> {
    if !parent(root).ends_with("nvidia") {
        return Ok(());
    }
    let site = Place::new(parent(parent(root)), "Python");
    match survey.versions(&site, "nvidia_nvvm-").first() {
        Some((nvvm, _)) if nvvm.release() > nvcc.release() => Err(format!(
            "nvcc {nvcc} cannot assemble the output of the newer nvidia-nvvm {nvvm}"
        )),
        _ => Ok(()),
    }
}

fn target_dir(survey: &Survey, root: &Path) -> PathBuf {
    let own = root.join(format!("targets/{}-linux", survey.host.arch()));
    // NVIDIA's name for Arm servers.
    let sbsa = root.join("targets/sbsa-linux");
    match survey.host.arch() {
        "aarch64" if survey.host.is_dir(&sbsa) => sbsa,
        _ => own,
    }
}

fn lib_dirs(survey: &Survey, root: &Path) -> Vec<PathBuf> {
    let mut dirs = vec![target_dir(survey, root).join("lib")];
    dirs.extend(survey.lib_dirs(root));
    dirs
}
