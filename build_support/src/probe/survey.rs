//! The probes' way to the host: it notes what they depend on, and runs no program twice.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Place;
use crate::host::SearchPaths;
use crate::plan::Consulted;
use crate::{Host, Version};

type Outputs = BTreeMap<(PathBuf, Vec<String>), Result<String, String>>;

pub(super) struct Survey<'a> {
    /// For questions that leave no dependency, such as whether a file exists.
    pub host: &'a dyn Host,
    consulted: RefCell<Consulted>,
    outputs: RefCell<Outputs>,
}

impl<'a> Survey<'a> {
    pub fn new(host: &'a dyn Host) -> Self {
        Self {
            host,
            consulted: RefCell::default(),
            outputs: RefCell::default(),
        }
    }

    pub fn consulted(&self) -> Consulted {
        self.consulted.borrow().clone()
    }

    /// Notes that the plan is stale once `path` changes. Cargo walks a folder in full.
    pub fn watch(&self, path: &Path) {
        // Cargo's directives are lines.
        let one_line = !path.to_string_lossy().contains('\n');
        if one_line && (self.host.is_file(path) || self.host.is_dir(path)) {
            self.consulted.borrow_mut().files.insert(path.to_owned());
        }
    }

    pub fn var(&self, name: &str) -> Option<String> {
        self.consulted.borrow_mut().variables.insert(name.into());
        self.host.var(name)
    }

    /// The absolute paths in the variables `names`, each of which may hold a list.
    pub fn places(&self, names: &[&str]) -> Vec<Place> {
        let mut places = Vec::new();
        for &name in names {
            let list = self.var(name).unwrap_or_default();
            let paths = list.split(':').filter(|path| path.starts_with('/'));
            places.extend(paths.map(|path| Place::new(path, name)));
        }
        places
    }

    pub fn read(&self, path: &Path) -> Option<String> {
        self.watch(path);
        self.host.read(path)
    }

    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.host.resolve(path).unwrap_or_else(|| path.to_owned())
    }

    pub fn which(&self, name: &str) -> Vec<PathBuf> {
        self.var("PATH");
        self.host.which(name)
    }

    /// The program and arguments in a variable such as `CC`. A bare name is looked up on `PATH`,
    /// then in `more_dirs`.
    pub fn command(&self, text: &str, more_dirs: &[PathBuf]) -> Option<(PathBuf, Vec<String>)> {
        // A path with spaces is seldom quoted twice.
        let mut words = match self.host.is_file(Path::new(text)) {
            true => vec![text.to_owned()],
            false => shlex::split(text)?,
        };
        let is_launcher = |word: &str| {
            let launchers = ["ccache", "sccache", "distcc"];
            launchers.iter().any(|name| Path::new(word).ends_with(name))
        };
        if words.len() > 1 && is_launcher(&words[0]) {
            words.remove(0);
        }
        let (name, args) = words.split_first()?;
        let program = match name.starts_with('/') {
            true => Some(PathBuf::from(name)).filter(|path| self.host.is_file(path)),
            false => {
                (self.which(name).into_iter().next()).or_else(|| self.file_in(more_dirs, name))
            }
        };
        Some((program?, args.to_vec()))
    }

    pub fn run(&self, program: &Path, args: &[&str]) -> Result<String, String> {
        self.watch(program);
        // `/bin` is often a link to `/usr/bin`. The file name stays: wrappers act on theirs.
        let same = self.resolve(parent(program)).join(file_name(program));
        let key = (same, args.iter().map(|&arg| arg.into()).collect());
        let mut outputs = self.outputs.borrow_mut();
        let run = || self.host.run(program, args);
        outputs.entry(key).or_insert_with(run).clone()
    }

    pub fn pkg_config(&self, package: &str) -> Option<SearchPaths> {
        for name in ["PKG_CONFIG", "PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR"] {
            self.var(name);
        }
        self.host.pkg_config(package)
    }

    /// The file `name` in the first of `dirs` that has it.
    pub fn file_in(&self, dirs: &[PathBuf], name: &str) -> Option<PathBuf> {
        let mut paths = dirs.iter().map(|dir| dir.join(name));
        paths.find(|path| self.host.is_file(path))
    }

    /// The entries of `dir` that are named `prefix` and a version, newest first.
    pub fn versions(&self, dir: &Place, prefix: &str) -> Vec<(Version, Place)> {
        let names = self.host.list(&dir.path);
        let mut found: Vec<_> = (names.iter())
            .filter_map(|name| Some((Version::parse(name.strip_prefix(prefix)?)?, dir.join(name))))
            .collect();
        found.sort_by(|a, b| b.0.cmp(&a.0));
        found
    }

    /// The places of [`Self::versions`].
    pub fn versioned(&self, dir: &Place, prefix: &str) -> impl Iterator<Item = Place> + use<> {
        let found = self.versions(dir, prefix);
        found.into_iter().map(|(_, place)| place)
    }

    /// The name of Debian's folders for this processor.
    pub fn multiarch(&self) -> String {
        format!("{}-linux-gnu", self.host.arch())
    }

    /// Where an installation at `prefix` may keep its libraries.
    pub fn lib_dirs(&self, prefix: &Path) -> Vec<PathBuf> {
        let lib = prefix.join("lib");
        vec![lib.join(self.multiarch()), lib, prefix.join("lib64")]
    }

    pub fn system_lib_dirs(&self) -> Vec<PathBuf> {
        let prefixes = ["/usr", "/"].map(Path::new);
        prefixes.iter().flat_map(|p| self.lib_dirs(p)).collect()
    }
}

/// The folder that holds `path`. The root holds itself.
pub(super) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The prefix of a program in `PREFIX/bin`.
pub(super) fn prefix_of(program: &Path) -> &Path {
    parent(parent(program))
}

pub(super) fn file_name(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}
