//! The plugins that a build shipped, and where their libraries are at run time.

mod family;
mod mpi;
mod symbols;

pub use family::Family;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use alcoll_core::{Level, Result, bail, lock, log};
use serde_json::Value;

use crate::dynamic::{self, file_name};
use crate::installer::{Installer, Python};
use crate::{plugin::Plugin, state::STATE};

/// The plugin folder of an installation, with the plan that built it.
#[derive(Clone)]
pub struct Catalog {
    folder: PathBuf,
    /// It holds the plan.
    pub installer: Arc<Installer>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    items(list).filter_map(Value::as_str)
}

/// The sonames of the vendor's libraries that a plugin links.
fn needs(plugin: &Value) -> impl Iterator<Item = &str> {
    items(&plugin["link"]).filter_map(|input| input["soname"].as_str())
}

impl Catalog {
    /// Reads the plan in `folder`.
    pub fn open(folder: PathBuf, python: Python) -> Result<Self> {
        let file = folder.join("plan.json");
        let text = std::fs::read(&file).map_err(|error| error.to_string());
        match text.and_then(|text| serde_json::from_slice(&text).map_err(|error| error.to_string()))
        {
            Ok(plan) => Ok(Self {
                folder,
                installer: Arc::new(Installer { python, plan }),
            }),
            Err(reason) => bail!(
                Backend,
                "cannot read {}: {reason}. {}",
                file.display(),
                Installer::without_plan(python).reinstall()
            ),
        }
    }

    /// A wheel may hold a plugin once for each release of its vendor's runtime. That of the runtime
    /// in this process comes first, then that of one which is installed.
    fn entry(&self, name: &str) -> Option<&Value> {
        let builds: Vec<_> = self.builds(name).collect();
        if let [only] = builds[..] {
            return Some(only);
        }
        let is_common = |soname: &&str| builds.iter().all(|it| needs(it).any(|it| it == *soname));
        let listed = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = Vec::from_iter(self.wheel_folders().chain(std::env::split_paths(&listed)));
        let is_installed = |soname: &&&str| folders.iter().any(|it| it.join(soname).exists());
        let merit = |build: &&Value| {
            let own = Vec::from_iter(needs(build).filter(|soname| !is_common(soname)));
            let loaded = own.iter().filter_map(|it| dynamic::find_loaded(it)).count();
            let installed = own.iter().filter(is_installed).count();
            (loaded, installed == own.len(), installed)
        };
        builds.iter().copied().rev().max_by_key(merit)
    }

    fn builds(&self, name: &str) -> impl Iterator<Item = &Value> {
        items(&self.installer.plan["plugins"]).filter(move |plugin| plugin["name"] == name)
    }

    /// Whether the build made this plugin.
    pub fn has(&self, name: &str) -> bool {
        self.builds(name).next().is_some()
    }

    /// The vendor's libraries that the build found for a plugin, and that are still there.
    fn built_against(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let found = strings(&self.entry(name).unwrap_or(&Value::Null)["libraries"]);
        found.map(PathBuf::from).filter(|path| path.exists())
    }

    /// What the build said about a component that it left out.
    fn why_missing(&self, component: &str) -> &str {
        let reason = self.installer.plan["components"][component]["reason"].as_str();
        reason.unwrap_or_default().trim_end_matches('.')
    }

    /// Loads a plugin and its libraries, once. The build's warnings about it are shown then.
    pub fn load(&self, name: &str) -> Result<&'static Plugin> {
        let mut loaded = lock(&STATE.loaded);
        if let Some(plugin) = loaded.iter().find(|plugin| plugin.name == name) {
            return Ok(plugin);
        }
        let entry = self.entry(name).unwrap_or(&Value::Null);
        let Some(file) = entry["file"].as_str() else {
            // NCCL's is of no use without CUDA's.
            let component = match name.split('-').next().unwrap_or(name) {
                "nccl" if !self.has("cuda") => "cuda",
                component => component,
            };
            bail!(
                Backend,
                "alcoll was built without the {name} plugin: {}. {}",
                self.why_missing(component),
                self.installer.enable(component)
            );
        };
        for warning in strings(&entry["warnings"]) {
            log(Level::Warn, || {
                format!("warning: {}", self.installer.localize(warning))
            });
        }
        let needed: Vec<_> = needs(entry).collect();
        let mpi = Family::of_plugin(name)
            .map(|family| mpi::locate(self, family))
            .transpose()?;
        crate::oneccl::note_other_users(name);
        if mpi.is_none() {
            needed.iter().for_each(|soname| self.prefer_wheel(soname));
        }
        let mut plugin = Plugin::open(name, &self.folder.join(file), &self.installer)?;
        crate::oneccl::check_release(&plugin)?;
        let loaded_as = |soname: &&str| dynamic::find_loaded(soname);
        plugin.libraries = mpi.map_or_else(
            || needed.iter().filter_map(loaded_as).collect(),
            |path| vec![path],
        );
        let plugin = &*Box::leak(Box::new(plugin));
        log(Level::Info, || {
            format!("plugin {name} runs on {:?}", plugin.libraries)
        });
        loaded.push(plugin);
        Ok(plugin)
    }

    /// Loads a wheel's copy of a library, unless one is loaded. A framework imported later will
    /// need that copy, and would get ours under the same name. With neither, the dynamic linker
    /// takes the build's, through the plugin's rpath, or the system's.
    fn prefer_wheel(&self, soname: &str) {
        if dynamic::find_loaded(soname).is_none() {
            let copies = self.wheel_folders().map(|folder| folder.join(soname));
            let _ = open_first(copies.filter(|path| path.exists()), false);
        }
    }

    fn wheel_folders(&self) -> impl Iterator<Item = PathBuf> {
        let list = |folder: &PathBuf| folder.join("nvidia").read_dir().ok();
        let python = &self.installer.python;
        let vendored = python.packages.iter().filter_map(list).flatten().flatten();
        vendored
            .map(|package| package.path().join("lib"))
            .chain([python.prefix.join("lib")])
    }
}

/// Loads the first candidate that loads, and gives its file; or else a line for each failure.
fn open_first(candidates: impl Iterator<Item = PathBuf>, global: bool) -> Result<PathBuf, String> {
    let mut tried = String::new();
    for path in candidates {
        match dynamic::open(&path, global) {
            Ok(_) if path.parent() != Some(Path::new("")) => return Ok(path),
            Ok(_) => return Ok(dynamic::find_loaded(file_name(&path)).unwrap_or(path)),
            Err(reason) => tried += &format!("  {reason}\n"),
        }
    }
    Err(tried)
}
