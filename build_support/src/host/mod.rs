//! The one view of the machine that settings and probes have.

mod binary;
mod confined;
mod process;
mod real;

use std::path::{Path, PathBuf};

pub(crate) use confined::Confined;
pub use real::RealHost;

/// Everything that may be asked of the machine. Tests implement it over a made-up tree.
///
/// Paths that it returns are UTF-8, so that a plan can always be written as JSON. Errors are
/// phrases of one line that can follow the name of the file or program.
pub trait Host {
    /// The processor, as `uname -m` names it.
    fn arch(&self) -> &str;

    /// An environment variable. An empty one counts as unset.
    fn var(&self, name: &str) -> Option<String>;

    /// The names of all environment variables.
    fn var_names(&self) -> Vec<String>;

    /// Whether `path` leads to a file.
    fn is_file(&self, path: &Path) -> bool;

    /// Whether `path` leads to a folder.
    fn is_dir(&self, path: &Path) -> bool;

    /// The names in a folder, sorted. Empty if it cannot be read.
    fn list(&self, dir: &Path) -> Vec<String>;

    /// The text of a file.
    fn read(&self, path: &Path) -> Option<String>;

    /// `path` with every symbolic link followed, if it exists.
    fn resolve(&self, path: &Path) -> Option<PathBuf>;

    /// Every program of that name on `PATH`, in order.
    fn which(&self, name: &str) -> Vec<PathBuf>;

    /// Runs a program, without a shell and for a bounded time, and returns its standard output.
    /// If it fails, the error quotes its standard error.
    fn run(&self, program: &Path, args: &[&str]) -> Result<String, String>;

    /// The folders that pkg-config gives for a package, if it knows the package.
    fn pkg_config(&self, package: &str) -> Option<SearchPaths>;

    /// The dynamic section of a shared library for this processor.
    fn linkage(&self, library: &Path) -> Result<Linkage, String>;

    /// The string constants that start with `prefix` in a shared library or an archive.
    fn strings(&self, library: &Path, prefix: &str) -> Vec<String>;
}

/// The `-I` and `-L` folders of a command line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SearchPaths {
    /// Folders of headers.
    pub include: Vec<PathBuf>,
    /// Folders of libraries.
    pub lib: Vec<PathBuf>,
}

/// The names that tie a shared library to others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Linkage {
    /// `DT_SONAME`.
    pub soname: Option<String>,
    /// `DT_NEEDED`.
    pub needed: Vec<String>,
}
