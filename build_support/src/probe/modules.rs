//! What `module load` provides: EasyBuild's roots, and the search paths of compilers and loader.

use std::path::{Path, PathBuf};

use super::Place;
use super::library::is_stubs;
use super::survey::{Survey, file_name, parent};
use crate::host::SearchPaths;

const ROOT: &str = "EBROOT";
const INCLUDE: [&str; 3] = ["CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"];
const LIB: [&str; 2] = ["LIBRARY_PATH", "LD_LIBRARY_PATH"];

/// The prefixes of the loaded modules. Most hold nothing that alcoll uses.
pub(super) fn prefixes(survey: &Survey) -> Vec<Place> {
    let mut names = survey.host.var_names();
    names.retain(|name| name.starts_with(ROOT));
    names.sort();
    let mut found = survey.places(&Vec::from_iter(names.iter().map(String::as_str)));
    for dir in survey.places(&[&INCLUDE[..], &LIB].concat()) {
        found.extend(prefix_of(&dir.path).map(|prefix| Place::new(prefix, &dir.origin)));
    }
    found
}

/// For a header and a library that share no prefix.
pub(super) fn search_paths(survey: &Survey) -> (Place, SearchPaths) {
    let dirs = |names: &[&str]| -> Vec<PathBuf> {
        let dirs = survey.places(names).into_iter().map(|place| place.path);
        dirs.filter(|dir| !is_stubs(dir)).collect()
    };
    let paths = SearchPaths {
        include: dirs(&INCLUDE),
        lib: dirs(&LIB),
    };
    (Place::new("the search paths", INCLUDE[0]), paths)
}

/// Whether a place is only a guess from these variables, whose emptiness is not worth a word.
pub(super) fn is_guess(place: &Place) -> bool {
    let origin = place.origin.as_str();
    origin.starts_with(ROOT) || INCLUDE.contains(&origin) || LIB.contains(&origin)
}

/// `PREFIX` for `PREFIX/lib`, `PREFIX/lib/release`, `PREFIX/targets/x86_64-linux/include` and so on.
fn prefix_of(dir: &Path) -> Option<&Path> {
    let is_standard = |dir: &&Path| matches!(file_name(dir), "include" | "lib" | "lib64");
    let prefix = parent(dir.ancestors().take(2).find(is_standard)?);
    Some(match file_name(parent(prefix)) {
        "targets" => parent(parent(prefix)),
        _ => prefix,
    })
}
