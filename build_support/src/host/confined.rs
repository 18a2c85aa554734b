//! A view of a machine in which only some prefixes exist.

use std::path::{Component, Path, PathBuf};

use super::{Host, Linkage, SearchPaths};

/// Hides every file outside the prefixes, so that no probe needs to know of the limit.
pub(crate) struct Confined<'a> {
    host: &'a dyn Host,
    prefixes: Vec<PathBuf>,
}

impl<'a> Confined<'a> {
    pub fn new(host: &'a dyn Host, prefixes: &[PathBuf]) -> Self {
        // A wrapper may name its prefix by either path.
        let resolved = prefixes.iter().filter_map(|prefix| host.resolve(prefix));
        let prefixes = prefixes.iter().cloned().chain(resolved).collect();
        Self { host, prefixes }
    }

    /// Links may lead in, and also out: a Spack view consists of them.
    pub fn holds(&self, path: &Path) -> bool {
        let is_below = |path: &Path| self.prefixes.iter().any(|prefix| path.starts_with(prefix));
        let climbs = path.components().any(|part| part == Component::ParentDir);
        !climbs && is_below(path) || self.host.resolve(path).is_some_and(|path| is_below(&path))
    }

    fn check(&self, path: &Path) -> Result<(), String> {
        match self.holds(path) {
            true => Ok(()),
            false => Err("is outside ALCOLL_PREFIXES".to_owned()),
        }
    }
}

impl Host for Confined<'_> {
    fn arch(&self) -> &str {
        self.host.arch()
    }

    fn var(&self, name: &str) -> Option<String> {
        self.host.var(name)
    }

    fn var_names(&self) -> Vec<String> {
        self.host.var_names()
    }

    fn is_file(&self, path: &Path) -> bool {
        self.holds(path) && self.host.is_file(path)
    }

    fn is_dir(&self, path: &Path) -> bool {
        self.holds(path) && self.host.is_dir(path)
    }

    fn list(&self, dir: &Path) -> Vec<String> {
        (self.check(dir).map(|()| self.host.list(dir))).unwrap_or_default()
    }

    fn read(&self, path: &Path) -> Option<String> {
        self.check(path).ok().and_then(|()| self.host.read(path))
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        self.check(path).ok().and_then(|()| self.host.resolve(path))
    }

    fn which(&self, name: &str) -> Vec<PathBuf> {
        let mut found = self.host.which(name);
        found.retain(|path| self.holds(path));
        found
    }

    fn run(&self, program: &Path, args: &[&str]) -> Result<String, String> {
        self.check(program)?;
        self.host.run(program, args)
    }

    fn pkg_config(&self, _: &str) -> Option<SearchPaths> {
        None
    }

    fn linkage(&self, library: &Path) -> Result<Linkage, String> {
        self.check(library)?;
        self.host.linkage(library)
    }

    fn strings(&self, library: &Path, prefix: &str) -> Vec<String> {
        let found = self.check(library);
        (found.map(|()| self.host.strings(library, prefix))).unwrap_or_default()
    }
}
