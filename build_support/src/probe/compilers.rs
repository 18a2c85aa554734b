//! C and C++ compilers, and CMake.

use std::path::{Path, PathBuf};

use super::environments::Environments;
use super::survey::{Survey, parent};
use super::{Finding, Toolkit, cray, oneapi, usable};
use crate::Version;
use crate::plan::{Compiler, CompilerFamily};

/// The general tools. An error says why there is none.
#[derive(Clone, Debug)]
pub struct Compilers {
    /// `CC`, else the system's C compiler.
    pub c: Result<Compiler, String>,
    /// `CXX`, else the system's C++ compiler.
    pub cxx: Result<Compiler, String>,
    /// The C++ compilers that nvcc might use, best first.
    pub cuda_hosts: Vec<Result<Compiler, String>>,
    /// CMake.
    pub cmake: Result<PathBuf, String>,
}

/// The tools worth the time to look for.
pub(super) struct Needs {
    pub c: bool,
    pub cxx: bool,
    pub cmake: bool,
}

pub(super) fn probe(
    survey: &Survey,
    envs: &Environments,
    cuda: &[Finding<Toolkit>],
    needs: Needs,
) -> Compilers {
    fn only_if<T>(needed: bool, find: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
        if needed {
            find()
        } else {
            Err("it was not looked for".into())
        }
    }

    // `CC=icx` works without Intel's vars.sh.
    let intel = &oneapi::compiler_dirs(survey, envs);
    let intel: Vec<PathBuf> = intel.iter().map(|dir| dir.path.clone()).collect();
    let default = |variable: &str, language: &str, names: [&str; 3]| {
        from_variable(survey, variable, &intel).unwrap_or_else(|| {
            let mut paths = names.iter().flat_map(|name| survey.which(name));
            let path = paths.find(|path| !cray::is_wrapper(survey, path));
            let path = path.ok_or(format!("there is no {language} compiler on PATH"))?;
            identify(survey, &path, Vec::new())
        })
    };
    let cxx = only_if(needs.cxx, || {
        default("CXX", "C++", ["c++", "g++", "clang++"])
    });
    Compilers {
        c: only_if(needs.c, || default("CC", "C", ["cc", "gcc", "clang"])),
        cuda_hosts: match usable(cuda).next() {
            Some(_) => cuda_hosts(survey, cuda, &cxx),
            None => Vec::new(),
        },
        cxx,
        cmake: only_if(needs.cmake, || cmake(survey, envs)),
    }
}

fn from_variable(
    survey: &Survey,
    variable: &str,
    more_dirs: &[PathBuf],
) -> Option<Result<Compiler, String>> {
    let text = survey.var(variable)?;
    Some(match survey.command(&text, more_dirs) {
        Some((path, _)) if cray::is_wrapper(survey, &path) => return None,
        Some((path, args)) => identify(survey, &path, args),
        None => Err(format!("{variable} names {text:?}, which was not found")),
    })
}

fn cuda_hosts(
    survey: &Survey,
    cuda: &[Finding<Toolkit>],
    cxx: &Result<Compiler, String>,
) -> Vec<Result<Compiler, String>> {
    for variable in ["CUDAHOSTCXX", "NVCC_CCBIN"] {
        if let Some(chosen) = from_variable(survey, variable, &[]) {
            return vec![chosen];
        }
    }
    // conda installs a compiler beside nvcc, and distributions keep older ones as g++-N.
    let conda = format!("{}-conda-linux-gnu-g++", survey.host.arch());
    let beside = |toolkit: &Toolkit| parent(toolkit.compiler.path()).join(&conda);
    let mut paths: Vec<PathBuf> = usable(cuda).map(beside).collect();
    for name in ["g++", "clang++"] {
        paths.extend(survey.which(name));
        for dir in survey.places(&["PATH"]) {
            paths.extend(survey.versioned(&dir, &format!("{name}-")).map(|p| p.path));
        }
    }
    paths.retain(|path| survey.host.is_file(path));

    let mut hosts = vec![cxx.clone()];
    for new in paths
        .iter()
        .flat_map(|path| identify(survey, path, Vec::new()))
    {
        let same = |old: &Compiler| old.family == new.family && old.version == new.version;
        if !hosts.iter().flatten().any(same) {
            hosts.push(Ok(new));
        }
    }
    hosts
}

/// Asks a compiler what it is.
pub(super) fn identify(
    survey: &Survey,
    path: &Path,
    args: Vec<String>,
) -> Result<Compiler, String> {
    let words: Vec<&str> = args
        .iter()
        .map(String::as_str)
        .chain(["--version"])
        .collect();
    let banner = survey.run(path, &words);
    let banner = banner.map_err(|why| format!("{} {why}", path.display()))?;
    let marks = [
        ("Intel(R) oneAPI", CompilerFamily::Intel),
        ("clang version", CompilerFamily::Clang),
        ("NVIDIA", CompilerFamily::Nvidia),
        ("Free Software Foundation", CompilerFamily::Gcc),
    ];
    let family = marks.iter().find(|(mark, _)| banner.contains(mark));
    // Distributions put their own package version in brackets.
    let unbracketed = banner.split(['(', ')']).step_by(2);
    let version = (unbracketed.flat_map(str::split_whitespace))
        .find_map(|word| Version::parse(word).filter(|version| version.0.len() > 1));
    Ok(Compiler {
        path: path.to_owned(),
        args,
        family: family.map_or(CompilerFamily::Other, |&(_, family)| family),
        version: version.unwrap_or_default().to_string(),
    })
}

fn cmake(survey: &Survey, envs: &Environments) -> Result<PathBuf, String> {
    let paths = match survey.var("CMAKE") {
        Some(text) => {
            let found = survey.command(&text, &[]);
            vec![
                found
                    .ok_or(format!("CMAKE names {text:?}, which was not found"))?
                    .0,
            ]
        }
        None => {
            let in_envs = envs.prefixes.iter().map(|env| env.path.join("bin/cmake"));
            survey.which("cmake").into_iter().chain(in_envs).collect()
        }
    };
    // The script of a CMake wheel stays on PATH under pip's isolation, and then fails.
    let mut fault = None;
    for path in paths.into_iter().filter(|path| survey.host.is_file(path)) {
        match survey.run(&path, &["--version"]) {
            Ok(_) => return Ok(path),
            Err(why) => fault = fault.or(Some(format!("{} {why}", path.display()))),
        }
    }
    Err(fault.unwrap_or_else(|| "CMake was not found".to_owned()))
}
