//! The machine that this process runs on.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use super::{Host, Linkage, SearchPaths, binary, process};

/// The machine that this process runs on.
#[derive(Clone, Debug)]
pub struct RealHost {
    timeout: Duration,
}

impl RealHost {
    /// A view that gives each program ten seconds, enough for a cold network file system.
    pub fn new() -> Self {
        Self::with_timeout(Duration::from_secs(10))
    }

    /// A view that gives each program `timeout` to finish.
    pub fn with_timeout(timeout: Duration) -> Self {
        Self { timeout }
    }
}

impl Default for RealHost {
    fn default() -> Self {
        Self::new()
    }
}

impl Host for RealHost {
    fn arch(&self) -> &str {
        env::consts::ARCH
    }

    fn var(&self, name: &str) -> Option<String> {
        let value = env::var_os(name).filter(|value| !value.is_empty())?;
        Some(value.to_string_lossy().into_owned())
    }

    fn var_names(&self) -> Vec<String> {
        env::vars_os()
            .filter_map(|(name, _)| name.into_string().ok())
            .collect()
    }

    fn is_file(&self, path: &Path) -> bool {
        path.is_file()
    }

    fn is_dir(&self, path: &Path) -> bool {
        path.is_dir()
    }

    fn list(&self, dir: &Path) -> Vec<String> {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let mut names: Vec<String> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    fn read(&self, path: &Path) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok().filter(|path| is_usable(path))
    }

    fn which(&self, name: &str) -> Vec<PathBuf> {
        let found = which::which_all(name).into_iter().flatten();
        found.filter(|path| is_usable(path)).collect()
    }

    fn run(&self, program: &Path, args: &[&str]) -> Result<String, String> {
        process::run(program, args, self.timeout)
    }

    fn pkg_config(&self, package: &str) -> Option<SearchPaths> {
        // The crate has no timeout, so it runs on a thread that can be left behind.
        let (sender, receiver) = mpsc::channel();
        let package = package.to_owned();
        thread::spawn(move || {
            // Metadata would link the package into whichever crate is being built.
            let mut config = pkg_config::Config::new();
            config.cargo_metadata(false).env_metadata(false);
            let _ = sender.send(config.probe(&package).ok());
        });
        let library = receiver.recv_timeout(self.timeout).ok()??;
        let usable = |dirs: Vec<PathBuf>| dirs.into_iter().filter(|dir| is_usable(dir)).collect();
        Some(SearchPaths {
            include: usable(library.include_paths),
            lib: usable(library.link_paths),
        })
    }

    fn linkage(&self, library: &Path) -> Result<Linkage, String> {
        binary::linkage(library)
    }

    fn strings(&self, library: &Path, prefix: &str) -> Vec<String> {
        binary::strings(library, prefix).unwrap_or_default()
    }
}

/// Compilers run in other folders, so a relative path would mean something else to them.
fn is_usable(path: &Path) -> bool {
    path.is_absolute() && path.to_str().is_some()
}
