//! Finds libraries, with or without the unversioned link that `-l` needs.

use std::path::{Path, PathBuf};

use super::survey::{Survey, file_name, parent};

/// A shared library for this processor.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedLibrary {
    /// Its path. Where possible the file name is the soname, which outlives an upgrade.
    pub path: PathBuf,
    /// The name by which others need it.
    pub soname: String,
    /// The libraries that it needs.
    pub needed: Vec<String>,
}

impl SharedLibrary {
    /// The folder that holds it.
    pub fn dir(&self) -> &Path {
        parent(&self.path)
    }
}

/// The first library in `dirs` whose file name starts with `stem` and whose soname `fits`.
/// The error is the fault of a file that should have been one.
pub(super) fn shared(
    survey: &Survey,
    dirs: &[PathBuf],
    stem: &str,
    fits: impl Fn(&str) -> bool,
) -> Result<Option<SharedLibrary>, String> {
    let mut fault = None;
    for dir in dirs.iter().filter(|dir| !is_stubs(dir)) {
        for name in survey.host.list(dir) {
            if !name.starts_with(stem) {
                continue;
            }
            // The unversioned name may be a linker script, and then a later one is the library.
            match open(survey, &dir.join(&name)) {
                Ok(library) if fits(&library.soname) => return Ok(Some(library)),
                Ok(_) => {}
                Err(why) if fits(&name) => fault = fault.or(Some(why)),
                Err(_) => {}
            }
        }
    }
    fault.map_or(Ok(None), Err)
}

/// The library with exactly this soname.
pub(super) fn named(
    survey: &Survey,
    dirs: &[PathBuf],
    soname: &str,
) -> Result<Option<SharedLibrary>, String> {
    let stem = soname.find(".so").map_or(soname, |at| &soname[..at + 3]);
    shared(survey, dirs, stem, |found| found == soname || found == stem)
}

/// The archive `name` in the first of `dirs` that has it.
pub(super) fn archive(survey: &Survey, dirs: &[PathBuf], name: &str) -> Option<PathBuf> {
    survey
        .file_in(dirs, name)
        .inspect(|path| survey.watch(path))
}

/// Whether `path` is, or lies in, a folder of libraries that are good only for linking.
pub(super) fn is_stubs(path: &Path) -> bool {
    path.ends_with("stubs") || parent(path).ends_with("stubs")
}

fn open(survey: &Survey, path: &Path) -> Result<SharedLibrary, String> {
    survey.watch(path);
    let linkage = survey.host.linkage(path);
    let linkage = linkage.map_err(|why| format!("{} {why}", path.display()))?;
    let soname = linkage.soname.unwrap_or_else(|| file_name(path).to_owned());
    let dirs = [parent(path), parent(&survey.resolve(path))].map(Path::to_owned);
    Ok(SharedLibrary {
        path: (survey.file_in(&dirs, &soname)).unwrap_or_else(|| path.to_owned()),
        soname,
        needed: linkage.needed,
    })
}
