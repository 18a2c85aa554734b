//! Shared libraries in this process. None is ever unloaded: vendors leave threads and exit
//! handlers behind.

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

/// Loads a library. `global` lets those loaded later use its symbols without naming it.
pub fn open(path: &Path, global: bool) -> Result<&'static Library, String> {
    // SAFETY: these are the libraries that the build found, or that the user put in their place.
    let library = unsafe {
        Library::open(
            Some(path),
            RTLD_NOW | if global { RTLD_GLOBAL } else { RTLD_LOCAL },
        )
    };
    let reason = |error: libloading::Error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    };
    library
        .map(|library| &*Box::leak(Box::new(library)))
        .map_err(reason)
}

/// The file of the first mapped library whose name `matches` accepts.
pub fn find_loaded(matches: impl Fn(&str) -> bool) -> Option<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps
        .lines()
        .filter_map(|line| line.find('/').map(|start| Path::new(&line[start..])));
    paths
        .into_iter()
        .find(|path| matches(file_name(path)))
        .map(Path::to_owned)
}

pub fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// `libnccl.so.2` for `libnccl.so.2.28.9`.
pub fn major_name(name: &str) -> &str {
    let Some(version) = name.find(".so.").map(|at| at + 4) else {
        return name;
    };
    &name[..name[version..]
        .find('.')
        .map_or(name.len(), |dot| version + dot)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_cut_after_its_major_version() {
        for (name, major) in [
            ("libnccl.so.2.28.9", "libnccl.so.2"),
            ("libmpi.so.40", "libmpi.so.40"),
            ("libmpi.so", "libmpi.so"),
        ] {
            assert_eq!(major_name(name), major);
        }
    }
}
