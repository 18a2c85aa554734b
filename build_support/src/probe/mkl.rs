//! oneMKL, which frameworks for Intel's GPUs need at run time.

use std::path::Path;

use super::environments::{Environments, prefix_of_site};
use super::survey::Survey;
use super::{Finding, Place, Rejection, SharedLibrary, distinct, header, library, oneapi};
use crate::Version;

/// An installation of oneMKL.
#[derive(Clone, Debug)]
pub struct Mkl {
    /// Its version, if a header or a package states it.
    pub version: Option<Version>,
    /// `libmkl_rt.so`.
    pub library: SharedLibrary,
}

pub(super) fn probe(survey: &Survey, envs: &Environments) -> Vec<Finding<Mkl>> {
    let mut roots = survey.places(&["MKLROOT"]);
    roots.extend(envs.prefixes.iter().cloned());
    roots.extend(oneapi::installed(survey, "mkl"));
    let findings = roots.into_iter().map(|root| {
        let found = inspect(survey, envs, &root);
        root.holds(found)
    });
    distinct(findings.collect(), |mkl| survey.resolve(&mkl.library.path))
}

fn inspect(survey: &Survey, envs: &Environments, root: &Place) -> Result<Mkl, Rejection> {
    let mut dirs = survey.lib_dirs(&root.path);
    dirs.push(root.path.join("lib/intel64"));
    let library = library::shared(survey, &dirs, "libmkl_rt.so", |_| true)?;
    let library = library.ok_or(Rejection::Absent)?;
    // The run-time packages have no headers, but their records are named after the version.
    let from_package = || {
        let own = |site: &&Place| prefix_of_site(&site.path) == Some(&root.path);
        let records = envs
            .sites
            .iter()
            .filter(own)
            .cloned()
            .chain([root.join("conda-meta")]);
        let mut versions = records.flat_map(|dir| survey.versions(&dir, "mkl-"));
        versions.next().map(|(version, _)| version)
    };
    let version = from_header(survey, &root.path).or_else(from_package);
    Ok(Mkl { version, library })
}

fn from_header(survey: &Survey, root: &Path) -> Option<Version> {
    let text = survey.read(&root.join("include/mkl_version.h"))?;
    // Releases are named after the update. The minor version stays 0.
    header::version(&text, &["__INTEL_MKL__", "__INTEL_MKL_UPDATE__"])
}
