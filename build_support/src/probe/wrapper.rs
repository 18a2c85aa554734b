//! Reads the command line that an MPI compiler wrapper would run.

use std::path::{Path, PathBuf};

use super::cray;
use super::survey::{Survey, file_name, prefix_of};
use crate::host::SearchPaths;

/// What Intel's wrappers print in place of their prefix unless `I_MPI_ROOT` is set.
const INTEL_PLACEHOLDER: &str = "I_MPI_SUBSTITUTE_INSTALLDIR";

/// The folders that `wrapper` adds, then those of its own prefix, which it leaves out if the
/// compiler searches them anyway.
pub(super) fn search_paths(survey: &Survey, wrapper: &Path) -> Result<SearchPaths, String> {
    // Open MPI documents -showme, and accepts MPICH's spelling too.
    let option = match cray::is_wrapper(survey, wrapper) {
        true => "--cray-print-opts=all",
        false => "-show",
    };
    let line = survey.run(wrapper, &[option]);
    let line = line.map_err(|why| format!("{} {option} {why}", file_name(wrapper)))?;
    // An apostrophe in an unquoted path is not shell syntax.
    let plain = || line.split_whitespace().map(str::to_owned).collect();
    let words: Vec<String> = shlex::split(&line).unwrap_or_else(plain);

    let resolved = survey.resolve(wrapper);
    let prefix = prefix_of(&resolved);
    let dirs = |flag: &str| -> Vec<PathBuf> {
        let dirs = (0..words.len()).filter_map(|at| folder(survey, &words[at..], flag, prefix));
        dirs.collect()
    };
    let mut paths = SearchPaths {
        include: [dirs("-I"), dirs("-isystem")].concat(),
        lib: dirs("-L"),
    };
    paths.include.push(prefix.join("include"));
    paths.lib.extend(survey.lib_dirs(prefix));
    Ok(paths)
}

/// The existing folder that `words` give to `flag`, if they start with that flag.
///
/// Wrappers print paths with spaces unquoted, so the words up to the next flag may be part of it.
fn folder(survey: &Survey, words: &[String], flag: &str, prefix: &Path) -> Option<PathBuf> {
    let attached = words[0].strip_prefix(flag)?;
    let rest = words[1..].iter().take_while(|word| !word.starts_with('-'));
    let parts: Vec<&str> = [attached]
        .into_iter()
        .chain(rest.map(String::as_str))
        .collect();
    (1..=parts.len()).rev().find_map(|count| {
        let text = parts[..count].join(" ");
        let text = text
            .trim_start()
            .replace(INTEL_PLACEHOLDER, prefix.to_str()?);
        Some(PathBuf::from(text)).filter(|dir| dir.is_absolute() && survey.host.is_dir(dir))
    })
}
