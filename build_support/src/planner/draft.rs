//! A plan in the making, with the rules that hold for every component.

use std::path::{Path, PathBuf};

use crate::plan::{Attempt, Component, ComponentName, LinkInput, Plugin, PluginName, Tool};
use crate::probe::{Finding, NO_MPI_HEADER, Rejection, SharedLibrary};
use crate::remedy::{advise, rebuild_with};
use crate::settings::Want;
use crate::{Facts, Failure, Plan, Settings};

/// Variables that name an installation without demanding it.
const HINTS: [&str; 7] = [
    "CUDA_HOME",
    "CUDA_PATH",
    "NCCL_HOME",
    "NCCL_DIR",
    "NCCL_ROOT",
    "MPI_HOME",
    "CCL_ROOT",
];

/// From `site-packages/alcoll/plugins` to the `lib` in which pip and conda put oneAPI.
const ENVIRONMENT_LIB: &str = "$ORIGIN/../../../..";

pub(super) const OUTRANKED: &str = "an earlier one is used";

pub(super) struct Draft<'a> {
    pub facts: &'a Facts,
    pub settings: &'a Settings,
    pub plan: Plan,
}

/// Why a component cannot be built.
pub(super) struct Refusal {
    pub reason: String,
    pub remedy: String,
    /// The version that was found all the same.
    pub version: Option<String>,
    pub tried: Vec<Attempt>,
}

impl Refusal {
    /// For a search that found nothing usable. The first fault says more than an absence does.
    pub fn after_search(what: &str, remedy: impl Into<String>, tried: Vec<Attempt>) -> Self {
        let fault = tried.iter().find_map(|attempt| {
            let why = attempt.rejected.as_ref().filter(|_| !attempt.is_absent())?;
            Some(format!("{} cannot be used: {why}", attempt.place))
        });
        Self {
            reason: fault.unwrap_or_else(|| match &tried[..] {
                [only] => format!("there is no {what} at {}", only.place),
                _ => format!("no {what} was found"),
            }),
            remedy: remedy.into(),
            version: None,
            tried,
        }
    }

    /// The failure that this is, given the setting that `demand`s the component.
    pub fn into_failure(self, demand: &str, name: ComponentName) -> Failure {
        let reason = self.reason.trim_end_matches('.');
        Failure {
            cause: format!("{demand} needs {}, but {reason}.", name.title()),
            tried: self.tried,
            remedy: self.remedy,
        }
    }
}

impl<'a> Draft<'a> {
    pub fn new(facts: &'a Facts, settings: &'a Settings) -> Self {
        let mut plan = Plan {
            warnings: settings.warnings.clone(),
            portable: settings.portable,
            settings: settings.given.clone(),
            consulted: facts.consulted.clone(),
            ..Plan::default()
        };
        plan.consulted.variables.extend(settings.variables.clone());
        Self {
            facts,
            settings,
            plan,
        }
    }

    /// Whether the component is turned off, which is then recorded.
    pub fn is_off(&mut self, name: ComponentName) -> bool {
        let off = *self.settings.want(name) == Want::Off;
        if let Some(switch) = name.switch().filter(|_| off) {
            let component = Component {
                reason: format!("{switch} is off"),
                remedy: Some(advise(
                    "Turn it on",
                    &[&rebuild_with(name, self.settings, &[])],
                )),
                ..Component::default()
            };
            self.plan.components.insert(name, component);
        }
        off
    }

    /// Skips the component, or fails if it is required.
    pub fn refuse(&mut self, name: ComponentName, refusal: Refusal) -> Result<(), Failure> {
        if let Want::Required(demand) = self.settings.want(name) {
            return Err(refusal.into_failure(demand, name));
        }
        let component = Component {
            version: refusal.version,
            reason: refusal.reason,
            remedy: Some(refusal.remedy),
            tried: refusal.tried,
            ..Component::default()
        };
        self.plan.components.insert(name, component);
        Ok(())
    }

    pub fn enable<K: ToString>(
        &mut self,
        name: ComponentName,
        version: Option<String>,
        details: impl IntoIterator<Item = (K, String)>,
        tried: Vec<Attempt>,
    ) {
        for attempt in tried
            .iter()
            .take_while(|attempt| attempt.rejected.is_some())
        {
            let Attempt { origin, place, .. } = attempt;
            let why = attempt.rejected.as_deref().unwrap_or_default();
            // Another's headers serve such an MPI.
            if HINTS.contains(&origin.as_str()) && !why.ends_with(NO_MPI_HEADER) {
                let text = format!("{origin} names {place}, which was passed over: {why}.");
                self.plan.warnings.push(text);
            }
        }
        let used = tried.iter().filter(|attempt| attempt.rejected.is_none());
        used.clone()
            .for_each(|attempt| self.remember(name, attempt));
        let mut used: Vec<String> = used.map(Attempt::label).collect();
        used.dedup();
        let component = Component {
            enabled: true,
            version,
            reason: format!("found at {}", used.join(", ")),
            remedy: None,
            details: details
                .into_iter()
                .map(|(k, v)| (k.to_string(), v))
                .collect(),
            tried,
        };
        self.plan.components.insert(name, component);
    }

    /// Lets a build in another shell, where no module is loaded, find what this one used.
    fn remember(&mut self, name: ComponentName, Attempt { place, origin, .. }: &Attempt) {
        let place = Path::new(place);
        let is_program = place.parent().is_some_and(|dir| dir.ends_with("bin"));
        let prefix = place.ancestors().nth(if is_program { 2 } else { 0 });
        // A remedy for one component may unset these two, on which others depend.
        let stays = !["ALCOLL_PREFIXES", "MPICC"].contains(&origin.as_str());
        let is_found_anyway = stays && self.settings.given.contains_key(origin)
            || ["Python", "the framework", "system"].contains(&origin.as_str())
            || (self.facts.temporary.iter()).any(|env| place.starts_with(env));
        let prefix = prefix.and_then(Path::to_str).filter(|_| !is_found_anyway);
        let Some(prefix) = prefix.filter(|it| it.starts_with('/') && !["/", "/usr"].contains(it))
        else {
            return;
        };
        let variable = match name {
            // It must come before an nvcc on PATH.
            ComponentName::Cuda => "CUDA_HOME",
            _ => "CMAKE_PREFIX_PATH",
        };
        let list = self.plan.settings.entry(variable.into()).or_default();
        if !list.split(':').any(|old| old == prefix) {
            *list += &format!("{}{prefix}", if list.is_empty() { "" } else { ":" });
        }
    }

    /// A plugin that has no inputs yet.
    pub fn plugin(&self, name: PluginName, tool: Tool) -> Plugin {
        Plugin {
            name,
            file: name.file(),
            required: self.settings.want(name.component()).is_required(),
            tool,
            include_dirs: Vec::new(),
            late_include_dirs: Vec::new(),
            link: Vec::new(),
            rpaths: Vec::new(),
            libraries: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Adds a plugin, with a run path for each shared library that it links, and without the paths
    /// that would do harm.
    pub fn add(&mut self, mut plugin: Plugin) {
        let facts = self.facts;
        let linked = plugin.link.iter().filter_map(|input| match input {
            LinkInput::Shared { path, .. } => path.parent().map(Path::to_owned),
            _ => None,
        });
        plugin.rpaths = linked.chain(plugin.rpaths).collect();
        // Anyone can make a removed temporary folder anew, and put a library in it.
        let lasts = |path: &Path| !facts.temporary.iter().any(|env| path.starts_with(env));
        keep(&mut plugin.rpaths, |dir| {
            let listed = |dirs: &[PathBuf]| dirs.iter().any(|other| other == dir);
            // The loader splits run paths at colons and expands `$`.
            let literal = !dir.to_string_lossy().contains([':', '$']);
            lasts(dir)
                && literal
                && !listed(&facts.system_lib_dirs)
                && !listed(&facts.driver.stub_dirs)
        });
        if self.settings.portable {
            // The loader finds NVIDIA's libraries and MPI itself. Intel's also need each other.
            let is_intel = matches!(plugin.tool, Tool::Cmake { .. });
            plugin.rpaths = Vec::from_iter(is_intel.then(|| ENVIRONMENT_LIB.into()));
        }
        keep(&mut plugin.libraries, lasts);
        keep(&mut plugin.include_dirs, |dir| {
            dir != Path::new("/usr/include")
        });
        self.plan.warnings.extend(plugin.warnings.iter().cloned());
        self.plan.plugins.push(plugin);
    }
}

/// Keeps the first of each path that is `wanted`.
fn keep(paths: &mut Vec<PathBuf>, wanted: impl Fn(&Path) -> bool) {
    for path in std::mem::take(paths) {
        if wanted(&path) && !paths.contains(&path) {
            paths.push(path);
        }
    }
}

/// The record of a search. `judge` says why a sound installation is not used.
pub(super) fn attempts<'a, T>(
    findings: &'a [Finding<T>],
    mut judge: impl FnMut(&'a T) -> Result<(), String>,
) -> Vec<Attempt> {
    let attempt = |finding: &'a Finding<T>| Attempt {
        place: finding.place.path.display().to_string(),
        origin: finding.place.origin.clone(),
        rejected: match &finding.found {
            Ok(installation) => judge(installation).err(),
            Err(Rejection::Absent) => Some(Attempt::ABSENT.to_owned()),
            Err(Rejection::Faulty(why)) => Some(why.clone()),
        },
    };
    findings.iter().map(attempt).collect()
}

/// What `judge` makes of the first installation that it accepts, and the record of the search.
pub(super) fn choose<'a, T, U>(
    findings: &'a [Finding<T>],
    judge: impl Fn(&'a T) -> Result<U, String>,
) -> (Option<U>, Vec<Attempt>) {
    let mut chosen = None;
    let tried = attempts(findings, |installation| {
        let accepted = judge(installation)?;
        if chosen.is_some() {
            return Err(OUTRANKED.to_owned());
        }
        chosen = Some(accepted);
        Ok(())
    });
    (chosen, tried)
}

pub(super) fn shared(library: &SharedLibrary) -> LinkInput {
    LinkInput::Shared {
        path: library.path.clone(),
        soname: library.soname.clone(),
    }
}

/// The link forms that an installation offers.
pub(super) fn forms(archive: bool, shared: bool) -> String {
    match (archive, shared) {
        (true, true) => "static, shared",
        (true, false) => "static",
        (false, _) => "shared",
    }
    .to_owned()
}
