//! The prefixes that may hold any component: Python's, conda's and those of modules.

use std::path::{Path, PathBuf};

use super::survey::{Survey, file_name, parent};
use super::{Place, modules};
use crate::settings::Setting;

/// Imports nothing from disk, since the current folder is on `sys.path`.
const REPORT: &str = "import sys; print(sys.prefix, *sys.path, sep='\\n')";

/// Package managers rewrite these on every install, which may have added a component.
const PACKAGE_DATABASES: [&str; 2] = ["/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite"];

#[derive(Default)]
pub(super) struct Environments {
    /// Folders with `bin`, `include` and `lib`. MPI's and Intel's wheels install there.
    pub prefixes: Vec<Place>,
    /// Folders of Python packages. NVIDIA's wheels install there.
    pub sites: Vec<Place>,
    /// Environments that exist only for this build.
    pub temporary: Vec<PathBuf>,
}

impl Environments {
    /// Those that are `listed` come first.
    pub fn find(survey: &Survey, listed: Option<&Setting<Vec<PathBuf>>>) -> Self {
        let mut envs = Self::default();
        for (prefix, origin) in (listed.iter())
            .flat_map(|listed| listed.value.iter().map(|path| (path, listed.variable)))
        {
            envs.add_prefix(survey, Place::new(prefix, origin));
        }
        envs.ask_python(survey);
        for prefix in survey.places(&["VIRTUAL_ENV", "CONDA_PREFIX"]) {
            envs.add_prefix(survey, prefix);
        }
        // uv points Python and VIRTUAL_ENV at its build environment. The target stays on PATH.
        for bin in survey.places(&["PATH"]) {
            let prefix = parent(&bin.path);
            if survey.host.is_file(&prefix.join("pyvenv.cfg")) {
                envs.add_prefix(survey, Place::new(prefix, &bin.origin));
            }
        }
        for prefix in survey.places(&["CMAKE_PREFIX_PATH"]) {
            envs.add_prefix(survey, prefix);
        }
        for prefix in modules::prefixes(survey) {
            envs.add_prefix(survey, prefix);
        }
        envs.watch(survey);
        envs
    }

    fn ask_python(&mut self, survey: &Survey) {
        let report = python(survey).and_then(|python| survey.run(&python, &["-c", REPORT]).ok());
        let report = report.unwrap_or_default();
        let mut paths = report.lines().map(Path::new).filter(|p| p.is_absolute());
        let own_prefix = paths.next();
        for path in paths {
            // pip's build environment is on `sys.path` while `sys.prefix` is the target.
            if let Some(prefix) = prefix_of_site(path) {
                self.add_prefix(survey, Place::new(prefix, "Python"));
            }
            self.add_site(survey, Place::new(path, "Python"));
        }
        if let Some(prefix) = own_prefix {
            self.add_prefix(survey, Place::new(prefix, "Python"));
        }
    }

    fn add_prefix(&mut self, survey: &Survey, prefix: Place) {
        if self.prefixes.iter().any(|old| old.path == prefix.path) {
            return;
        }
        for python in survey.versioned(&prefix.join("lib"), "python") {
            self.add_site(survey, python.join("site-packages"));
        }
        if is_build_environment(&prefix.path) {
            let resolved = survey.resolve(&prefix.path);
            self.temporary.extend([prefix.path.clone(), resolved]);
        }
        self.prefixes.push(prefix);
    }

    fn add_site(&mut self, survey: &Survey, site: Place) {
        let is_site = is_site(&site.path) && survey.host.is_dir(&site.path)
            || survey.host.is_dir(&site.path.join("nvidia"));
        if is_site && !self.sites.iter().any(|old| old.path == site.path) {
            self.sites.push(site);
        }
    }

    /// Watches what changes when a component is installed later. `bin` and `site-packages` would
    /// show more, but installing the project itself changes them, so every build would be stale.
    fn watch(&self, survey: &Survey) {
        for database in PACKAGE_DATABASES {
            survey.watch(Path::new(database));
        }
        for Place { path, .. } in &self.prefixes {
            survey.watch(&path.join("conda-meta/history"));
            if survey.host.is_file(&path.join("pyvenv.cfg")) {
                survey.watch(&path.join("include"));
            }
        }
        for site in &self.sites {
            survey.watch(&site.path.join("nvidia"));
        }
    }
}

/// The Python that runs the build.
pub(super) fn python(survey: &Survey) -> Option<PathBuf> {
    let named = survey.var("PYO3_PYTHON");
    let (python, _) = survey.command(named.as_deref().unwrap_or("python3"), &[])?;
    Some(python)
}

fn is_site(path: &Path) -> bool {
    matches!(file_name(path), "site-packages" | "dist-packages")
}

/// `PREFIX` for `PREFIX/lib/python3.N/site-packages`.
pub(super) fn prefix_of_site(path: &Path) -> Option<&Path> {
    path.ancestors().nth(3).filter(|_| is_site(path))
}

/// Knows the folders that pip, uv and build make for an isolated build.
fn is_build_environment(prefix: &Path) -> bool {
    prefix.ancestors().any(|dir| {
        let name = file_name(dir);
        // Python's temporary names end in eight random characters.
        let random = name.trim_start_matches("pip-").strip_prefix("build-env-");
        random.is_some_and(|random| random.len() == 8)
            || name.starts_with(".tmp") && file_name(parent(dir)).starts_with("builds-v")
    })
}
