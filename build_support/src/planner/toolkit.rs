//! Whether one CUDA toolkit can build the plugins, and with what.

use std::path::PathBuf;

use super::architectures;
use super::draft::{Draft, shared};
use crate::plan::{
    Architecture, Compiler, CompilerFamily, ComponentName, LinkInput, Plugin, PluginName, Tool,
};
use crate::probe::{KernelCompiler, Toolkit};
use crate::remedy::{advise, rebuild, rebuild_with};
use crate::settings::Link;
use crate::{Facts, Settings, Version};

/// The first with memory pools.
const OLDEST: (u32, u32) = (11, 2);

/// A toolkit with all that is decided about it.
pub(super) struct Cuda<'a> {
    pub toolkit: &'a Toolkit,
    host_compiler: &'a Compiler,
    pub cudart: LinkInput,
    architectures: Vec<Architecture>,
}

impl Cuda<'_> {
    pub fn is_cudart_shared(&self) -> bool {
        matches!(self.cudart, LinkInput::Shared { .. })
    }

    /// A plugin with cudart once on its link line, after `first`.
    pub fn plugin(&self, draft: &Draft, name: PluginName, first: Option<LinkInput>) -> Plugin {
        let mut plugin = draft.plugin(name, self.tool(name));
        plugin.include_dirs.clone_from(&self.toolkit.includes);
        plugin.link.extend(first);
        plugin.link.push(self.cudart.clone());
        // Separate libraries until glibc 2.34. The plugins open the driver and start threads
        // themselves, so a shared cudart does not spare them.
        let system = ["dl", "rt", "pthread"].map(|name| LinkInput::System { name: name.into() });
        plugin.link.extend(system);
        plugin
    }

    fn tool(&self, name: PluginName) -> Tool {
        let host_compiler = self.host_compiler.clone();
        let architectures = self.architectures.clone();
        match self.toolkit.compiler.clone() {
            KernelCompiler::Nvcc(nvcc) => Tool::Nvcc {
                nvcc,
                host_compiler,
                architectures,
            },
            KernelCompiler::Nvrtc { nvrtc, nvfatbin } if name == PluginName::Cuda => Tool::Nvrtc {
                nvrtc,
                nvfatbin,
                host_compiler,
                architectures,
            },
            // The NCCL plugin has no kernels.
            KernelCompiler::Nvrtc { .. } => Tool::Cc {
                compiler: host_compiler,
            },
        }
    }
}

/// Why a sound toolkit cannot be used.
pub(super) struct Obstacle {
    pub reason: String,
    pub remedy: String,
    /// The setting that the toolkit cannot honour, if one is to blame.
    pub setting: Option<String>,
}

/// The remedy for having no toolkit that will do.
pub(super) fn download(settings: &Settings) -> String {
    let sentence = "Build with pip or uv, which download a CUDA compiler for the build alone";
    advise(
        sentence,
        &[&rebuild_with(ComponentName::Cuda, settings, &[])],
    )
}

pub(super) fn fit<'a>(
    toolkit: &'a Toolkit,
    facts: &'a Facts,
    settings: &Settings,
) -> Result<Cuda<'a>, Obstacle> {
    let version = &toolkit.version;
    if version.release() < OLDEST {
        return Err(Obstacle {
            reason: format!("CUDA {version} is older than {}.{}", OLDEST.0, OLDEST.1),
            remedy: download(settings),
            setting: None,
        });
    }
    let verdicts = || (facts.compilers.cuda_hosts.iter()).map(|host| supported(toolkit, host));
    let host_compiler = verdicts().flatten().next().ok_or_else(|| Obstacle {
        reason: format!(
            "{} {version} has no host compiler: {}",
            toolkit.compiler.name(),
            Vec::from_iter(verdicts().filter_map(Result::err)).join("; ")
        ),
        remedy: host_compiler_remedy(toolkit, facts),
        setting: None,
    })?;
    Ok(Cuda {
        toolkit,
        host_compiler,
        cudart: cudart(toolkit, settings)?,
        architectures: architectures::choose(toolkit, settings)
            .map_err(|number| unknown_architecture(toolkit, number, settings))?,
    })
}

fn host_compiler_remedy(toolkit: &Toolkit, facts: &Facts) -> String {
    let build = rebuild(&[("ALCOLL_CUDA", "on")]);
    let is_too_new = facts.compilers.cuda_hosts.iter().any(Result::is_ok);
    let Some(gcc) = toolkit.newest_gcc.filter(|_| is_too_new) else {
        let build = format!("CUDAHOSTCXX=g++ {build}");
        return advise(
            "Install a C++ compiler",
            &[&facts.packages.install_cxx, &build],
        );
    };
    // Distributions have few versions of gcc, and need root.
    let prefix = format!("~/.local/share/alcoll/gcc-{gcc}");
    let create =
        format!("conda create -y -p {prefix} --override-channels -c conda-forge gxx={gcc}");
    let build = format!("CUDAHOSTCXX={prefix}/bin/g++ {build}");
    advise(
        "Set CUDAHOSTCXX to an older g++, or get one",
        &[&create, &build],
    )
}

fn unknown_architecture(toolkit: &Toolkit, number: u32, settings: &Settings) -> Obstacle {
    let setting = settings.architectures.as_ref();
    let valid = Vec::from_iter(toolkit.architectures.iter().map(u32::to_string)).join(",");
    let unset = Vec::from_iter(setting.map(|setting| (setting.variable, "")));
    let sentence = format!("Choose from {valid}, or build for the default set");
    Obstacle {
        reason: format!(
            "{} {} cannot compile for sm_{number}",
            toolkit.compiler.name(),
            toolkit.version
        ),
        remedy: advise(&sentence, &[&rebuild(&unset)]),
        setting: setting.map(ToString::to_string),
    }
}

pub(super) fn supported<'a>(
    toolkit: &Toolkit,
    host: &'a Result<Compiler, String>,
) -> Result<&'a Compiler, String> {
    let compiler = host.as_ref().map_err(String::clone)?;
    let (name, newest) = match compiler.family {
        CompilerFamily::Gcc => ("gcc", toolkit.newest_gcc),
        CompilerFamily::Clang => ("clang", toolkit.newest_clang),
        CompilerFamily::Nvidia => return Ok(compiler),
        CompilerFamily::Intel | CompilerFamily::Other => {
            return Err(format!(
                "{} does not support {compiler}",
                toolkit.compiler.name()
            ));
        }
    };
    let major = Version::parse(&compiler.version)
        .unwrap_or_default()
        .major();
    match newest.filter(|&newest| major > newest) {
        Some(newest) => Err(format!(
            "{compiler} is past nvcc's limit of {name} {newest}"
        )),
        None => Ok(compiler),
    }
}

fn cudart(toolkit: &Toolkit, settings: &Settings) -> Result<LinkInput, Obstacle> {
    // Whole, because static NCCL has weak stand-ins for some of its functions.
    let whole = |path: &PathBuf| LinkInput::WholeArchive { path: path.clone() };
    let archive = toolkit.cudart_static.as_ref().map(whole);
    let library = toolkit.cudart_shared.as_ref().map(shared);
    let setting = settings.cudart_link.as_ref();
    let (found, missing) = match setting.map(|setting| setting.value) {
        Some(Link::Static) => (archive, "libcudart_static.a"),
        Some(Link::Shared) => (library, "libcudart.so"),
        None => (archive.or(library), "runtime library"),
    };
    found.ok_or_else(|| Obstacle {
        reason: format!("CUDA {} has no {missing}", toolkit.version),
        remedy: advise(
            "Link the form that it has",
            &[&rebuild(&[("ALCOLL_CUDART_LINK", "")])],
        ),
        setting: setting.map(ToString::to_string),
    })
}
