//! Cray's `cc` and `CC`, which wrap the loaded compiler and add the loaded modules' libraries.

use std::path::{Path, PathBuf};

use super::survey::Survey;

/// Such a compiler would link one MPI into every plugin, so it serves only to find that MPI.
pub(super) fn is_wrapper(survey: &Survey, program: &Path) -> bool {
    let homes = survey.places(&["CRAYPE_DIR"]);
    homes.iter().any(|home| program.starts_with(&home.path))
}

/// The C wrapper on `PATH`.
pub(super) fn wrapper(survey: &Survey) -> Option<PathBuf> {
    let mut found = survey.which("cc").into_iter();
    found.find(|path| is_wrapper(survey, path))
}
