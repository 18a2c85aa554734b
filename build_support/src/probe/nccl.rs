//! Installations of NCCL.

use std::path::{Path, PathBuf};

use super::environments::Environments;
use super::survey::{Survey, file_name, parent};
use super::{
    Finding, Framework, Place, Rejection, SharedLibrary, Toolkit, distinct, header, library,
    modules, usable,
};
use crate::{Settings, Version};

/// A header of NCCL and at least one library beside it.
#[derive(Clone, Debug)]
pub struct Nccl {
    /// The folder of `nccl.h`.
    pub include: PathBuf,
    /// The header's version.
    pub version: Version,
    /// `libnccl.so.2`.
    pub shared: Option<(SharedLibrary, NcclBuild)>,
    /// `libnccl_static.a`.
    pub archive: Option<(PathBuf, NcclBuild)>,
}

impl Nccl {
    /// The version as `ncclGetVersion` gives it, such as 21505.
    pub fn code(&self) -> u32 {
        let scale = if self.version.release() <= (2, 8) {
            1000
        } else {
            10000
        };
        let [major, minor, patch] = [0, 1, 2].map(|index| self.version.part(index).min(9999));
        major * scale + minor * 100 + patch
    }
}

/// What a library of NCCL says about itself.
#[derive(Clone, Debug, Default)]
pub struct NcclBuild {
    /// Its own version.
    pub version: Option<Version>,
    /// The CUDA that it was built with.
    pub cuda: Option<Version>,
}

pub(super) fn probe(
    survey: &Survey,
    envs: &Environments,
    settings: &Settings,
    cuda: &[Finding<Toolkit>],
    framework: Option<&Framework>,
) -> Vec<Finding<Nccl>> {
    if let Some(finding) = from_settings(survey, settings) {
        return vec![finding];
    }
    let mut roots = survey.places(&["NCCL_HOME", "NCCL_DIR", "NCCL_ROOT"]);
    // The one that will be loaded, so its header promises no function that it lacks.
    let beside_framework = framework.and_then(|framework| framework.nccl.as_ref());
    roots.extend(beside_framework.map(|home| Place::new(home, "the framework")));
    roots.extend(envs.sites.iter().map(|site| site.join("nvidia/nccl")));
    roots.extend(envs.prefixes.iter().cloned());
    for toolkit in usable(cuda) {
        roots.push(Place::new(&toolkit.root, "CUDA toolkit"));
        // The HPC SDK has SDK/cuda/12.4 and SDK/comm_libs/12.4/nccl.
        let comm_libs = Place::new(parent(parent(&toolkit.root)).join("comm_libs"), "HPC SDK");
        if survey.host.is_dir(&comm_libs.path) {
            roots.push(comm_libs.join(file_name(&toolkit.root)).join("nccl"));
            roots.push(comm_libs.join("nccl"));
        }
    }

    let at_root = |root: Place| {
        let found = inspect(
            survey,
            &[root.path.join("include")],
            &survey.lib_dirs(&root.path),
        );
        root.holds(found)
    };
    let mut findings: Vec<_> = roots.into_iter().map(at_root).collect();
    let (place, paths) = modules::search_paths(survey);
    if let Ok(found) = inspect(survey, &paths.include, &paths.lib) {
        findings.push(place.holds(Ok(found)));
    }
    findings.extend(["/usr/local", "/usr"].map(|path| at_root(Place::new(path, "system"))));
    distinct(findings, |nccl| survey.resolve(&nccl.include))
}

fn from_settings(survey: &Survey, settings: &Settings) -> Option<Finding<Nccl>> {
    let (home, include, lib) = (
        &settings.nccl_home,
        &settings.nccl_include,
        &settings.nccl_lib,
    );
    let first = home.as_ref().or(include.as_ref()).or(lib.as_ref())?;
    // People name the file as often as its folder.
    let folder = |path: &Path| match survey.host.is_file(path) {
        true => parent(path).to_owned(),
        false => path.to_owned(),
    };
    // With only one of the two folders given, the other is beside it. Debian's is a level up.
    let prefixes: Vec<PathBuf> = match home {
        Some(home) => vec![home.value.clone()],
        None => (folder(&first.value)
            .ancestors()
            .skip(1)
            .take(2)
            .map(Path::to_owned))
        .collect(),
    };
    let includes = match include {
        Some(include) => vec![folder(&include.value)],
        None => prefixes.iter().map(|p| p.join("include")).collect(),
    };
    let libs = match lib {
        Some(lib) => vec![folder(&lib.value)],
        None => prefixes.iter().flat_map(|p| survey.lib_dirs(p)).collect(),
    };
    Some(Place::new(&first.value, first.variable).holds(inspect(survey, &includes, &libs)))
}

fn inspect(survey: &Survey, includes: &[PathBuf], libs: &[PathBuf]) -> Result<Nccl, Rejection> {
    let archive = library::archive(survey, libs, "libnccl_static.a");
    let shared = match library::named(survey, libs, "libnccl.so.2") {
        Err(why) if archive.is_none() => return Err(why.into()),
        found => found.unwrap_or_default(),
    };
    let library = shared.as_ref().map(|s| &s.path).or(archive.as_ref());
    let header = match (survey.file_in(includes, "nccl.h"), library) {
        (Some(header), Some(_)) => header,
        (None, None) => return Err(Rejection::Absent),
        (Some(_), None) => {
            return Err("it has nccl.h but neither libnccl.so.2 nor libnccl_static.a".into());
        }
        (None, Some(library)) => {
            return Err(format!("it has {} but no nccl.h", file_name(library)).into());
        }
    };
    let text = survey.read(&header).unwrap_or_default();
    let version = header::version(&text, &["NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"]);
    Ok(Nccl {
        include: parent(&header).to_owned(),
        version: version.ok_or("its nccl.h states no version")?,
        shared: shared.map(|library| {
            let build = describe(survey, &library.path, &library.needed);
            (library, build)
        }),
        archive: archive.map(|path| {
            let build = describe(survey, &path, &[]);
            (path, build)
        }),
    })
}

/// Reads the banner, `NCCL version 2.28.9+cuda13.0`: loading the library would run its code.
fn describe(survey: &Survey, library: &Path, needed: &[String]) -> NcclBuild {
    const BANNER: &str = "NCCL version ";
    let banners = survey.host.strings(library, BANNER);
    let after = |texts: &[String], mark| texts.iter().find_map(|text| Version::after(text, mark));
    let from_name = Version::after(file_name(&survey.resolve(library)), "libnccl.so.");
    NcclBuild {
        version: after(&banners, BANNER).or(from_name.filter(|version| version.0.len() == 3)),
        cuda: (after(&banners, "+cuda"))
            .or(after(&banners, "with CUDA "))
            .or(after(needed, "libcudart.so.")),
    }
}
