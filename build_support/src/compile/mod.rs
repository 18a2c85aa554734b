//! The last stage: compiles each plugin of a plan, verifies it, and writes the plan beside them.

mod cmake;
mod direct;
mod flags;
mod nvrtc;
mod portable;
mod run;
mod script;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::plan::{Plugin, PluginName, Tool};
use crate::remedy::{advise, rebuild_without};
use crate::{Failure, Plan, RealHost, Settings, plan, probe, verify};

pub use script::build_script;

/// The file in the output folder that holds the final plan as JSON.
pub const PLAN_FILE: &str = "plan.json";

/// The folder in the output folder that holds objects and logs, one subfolder to a plugin.
const WORK_FOLDER: &str = ".alcoll-work";

/// Probes this machine, plans, and compiles the plugins into `out`.
///
/// `sources` is the folder that holds `include/` and `plugins/`.
pub fn build(sources: &Path, out: &Path) -> Result<Plan, Failure> {
    // Even a build that fails in planning must leave no earlier plugin behind.
    clear(out).map_err(unwritable(out))?;
    let host = RealHost::new();
    let settings = Settings::read(&host)?;
    let mut plan = plan(&probe(&host, &settings), &settings)?;
    plan.source = checkout(sources, &settings);
    compile(plan, sources, out)
}

/// An installer removes what it has unpacked, and anyone could then put other code there.
fn checkout(sources: &Path, settings: &Settings) -> Option<PathBuf> {
    let root = sources.join("../..").canonicalize().ok()?;
    let is_unpacked = root.starts_with(std::env::temp_dir()) || root.join("PKG-INFO").exists();
    let is_temporary = settings.under_installer && is_unpacked;
    (!is_temporary && root.to_str().is_some()).then_some(root)
}

/// Compiles and verifies the plugins of `plan` into `out`, and returns the plan as carried out.
///
/// What an earlier build left in `out` is removed. A plugin that fails is skipped with the reason
/// recorded, unless it is required.
pub fn compile(mut plan: Plan, sources: &Path, out: &Path) -> Result<Plan, Failure> {
    clear(out).map_err(unwritable(out))?;
    let sources = std::path::absolute(sources).map_err(unwritable(sources))?;
    let out = std::path::absolute(out).map_err(unwritable(out))?;

    let mut built = Vec::new();
    for plugin in plan.plugins.clone() {
        if plan.plugin(plugin.name).is_none() {
            continue;
        }
        let job = Job {
            plugin: &plugin,
            sources: &sources,
            portable: plan.portable,
            work: out.join(WORK_FOLDER).join(plugin.name.as_str()),
        };
        match job.run() {
            Ok(()) => built.push((plugin.name, job.product())),
            Err(problem) if is_needed(&plan, &plugin) => return Err(job.failure(&problem)),
            Err(problem) => plan.skip(plugin.name, &problem.summary),
        }
    }
    for (name, product) in built {
        if let Some(plugin) = plan.plugin(name) {
            fs::rename(product, out.join(&plugin.file)).map_err(unwritable(&out))?;
        }
    }
    let shipped = match plan.portable {
        true => portable::without_folders(&plan).to_json(),
        false => plan.to_json(),
    };
    fs::write(out.join(PLAN_FILE), shipped + "\n").map_err(unwritable(&out))?;
    Ok(plan)
}

/// Whether skipping `plugin` would lose a required one, itself or one that depends on it.
fn is_needed(plan: &Plan, plugin: &Plugin) -> bool {
    let mut without = plan.clone();
    without.skip(plugin.name, "");
    plan.plugins
        .iter()
        .any(|other| other.required && without.plugin(other.name).is_none())
}

/// Removes only what a build makes, since `out` may be any folder of the user's.
fn clear(out: &Path) -> io::Result<()> {
    fs::create_dir_all(out)?;
    for entry in fs::read_dir(out)? {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if name == WORK_FOLDER {
            fs::remove_dir_all(entry.path())?;
        } else if name == PLAN_FILE || (name.starts_with("libalcoll_") && name.ends_with(".so")) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn unwritable(folder: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| {
        Failure::new(
            format!("cannot write to {}: {error}", folder.display()),
            "Build in a folder that you may write to, on a disk with free space.",
        )
    }
}

/// Why one plugin could not be built.
struct Problem {
    /// One line, for the plan.
    summary: String,
    /// The lines of the tool's output that matter.
    excerpt: String,
}

impl<E: std::error::Error> From<E> for Problem {
    fn from(error: E) -> Self {
        Self::new(error.to_string())
    }
}

impl Problem {
    fn new(summary: String) -> Self {
        Self {
            summary,
            excerpt: String::new(),
        }
    }
}

/// The building of one plugin.
struct Job<'a> {
    plugin: &'a Plugin,
    sources: &'a Path,
    portable: bool,
    work: PathBuf,
}

impl Job<'_> {
    fn run(&self) -> Result<(), Problem> {
        fs::create_dir_all(&self.work)?;
        fs::write(self.log(), "")?;
        match &self.plugin.tool {
            Tool::Cc { compiler } => direct::with_cc(self, compiler)?,
            Tool::Nvcc {
                nvcc,
                host_compiler,
                architectures,
            } => direct::with_nvcc(self, nvcc, host_compiler, architectures)?,
            Tool::Nvrtc {
                nvrtc,
                nvfatbin,
                host_compiler,
                architectures,
            } => nvrtc::with_nvrtc(self, [nvrtc, nvfatbin], host_compiler, architectures)?,
            Tool::Cmake {
                cmake,
                c_compiler,
                cxx_compiler,
                sycl,
            } => cmake::with_cmake(self, cmake, [c_compiler, cxx_compiler], *sycl)?,
        }
        verify(self.plugin, &self.product()).map_err(|faults| {
            Problem::new(format!("it differs from the plan: {}", faults.join("; ")))
        })
    }

    fn source(&self) -> PathBuf {
        self.sources.join("plugins").join(match self.plugin.name {
            PluginName::MpiMpich | PluginName::MpiOpenmpi | PluginName::MpiAbi => "mpi/plugin.c",
            PluginName::Cuda => "cuda/plugin.cu",
            PluginName::Nccl => "nccl/plugin.cpp",
            PluginName::Sycl => "sycl/plugin.cpp",
            PluginName::Oneccl => "oneccl/plugin.cpp",
        })
    }

    fn product(&self) -> PathBuf {
        self.work.join(&self.plugin.file)
    }

    fn log(&self) -> PathBuf {
        self.work.join("build.log")
    }

    fn failure(&self, problem: &Problem) -> Failure {
        let name = self.plugin.name;
        let mut cause = format!("the {name} plugin could not be built: {}", problem.summary);
        for line in problem.excerpt.lines() {
            cause += &format!("\n  | {line}");
        }
        let sentence = format!(
            "Every command and its output is in {}\n\
             Mend the error above, or build without the plugin",
            self.log().display()
        );
        Failure::new(
            cause,
            advise(&sentence, &[&rebuild_without(name.component())]),
        )
    }
}

/// How many GPU architectures compile side by side: as many as cargo may use cores.
fn jobs() -> usize {
    let given = std::env::var("NUM_JOBS").ok().and_then(|n| n.parse().ok());
    given.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// The target and host triples: cargo's under a build script, else this machine's.
fn triples() -> [String; 2] {
    let under_cargo = std::env::var_os("CARGO_CFG_TARGET_ARCH").is_some();
    ["TARGET", "HOST"].map(|name| {
        // Outside cargo these names mean other things: conda sets HOST.
        let given = std::env::var(name).ok().filter(|_| under_cargo);
        given.unwrap_or_else(|| env!("NATIVE_TRIPLE").to_owned())
    })
}
