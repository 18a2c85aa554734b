//! Chooses the toolkit, its host compiler, the form of its runtime and the architectures.

use std::path::PathBuf;

use super::draft::{Draft, Refusal, choose, forms, shared};
use super::nccl;
use super::target::Target;
use crate::plan::{
    Architecture, Attempt, Compiler, CompilerFamily, ComponentName, LinkInput, Plugin, PluginName,
    Tool,
};
use crate::probe::{Driver, KernelCompiler, Toolkit, usable};
use crate::settings::Link;
use crate::{Failure, Settings, Version};

/// The first with memory pools.
const OLDEST: (u32, u32) = (11, 2);

/// Machine code also runs on later GPUs of the same major version, so these cover every GPU that a
/// framework for CUDA 12 or 13 runs on.
const BROAD_SET: [u32; 9] = [50, 60, 70, 75, 80, 86, 90, 100, 120];

/// The oldest driver that runs each major version of CUDA.
const OLDEST_DRIVERS: [(u32, u32); 3] = [(11, 450), (12, 525), (13, 580)];

const INSTALL: &str = "Set ALCOLL_CUDA_HOME to a CUDA toolkit, or install one:\n  \
    pip install 'cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*'";

/// Whoever meets this with a CUDA tensor has a framework that the build did not see.
const NO_FRAMEWORK: &str = "The build saw no CUDA framework either. Install yours first, activate \
    its environment, and reinstall alcoll with --no-cache-dir: pip and uv then download a compiler.";

const OPT_OUT: &str = "For a build without GPU support, set ALCOLL_CUDA=off.";

/// A toolkit with all that is decided about it.
pub(super) struct Cuda<'a> {
    pub toolkit: &'a Toolkit,
    host_compiler: &'a Compiler,
    cudart: LinkInput,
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
struct Obstacle {
    reason: String,
    remedy: String,
    /// The setting that the toolkit cannot honour, if one is to blame.
    setting: Option<String>,
}

pub(super) fn plan<'a>(draft: &mut Draft<'a>) -> Result<Option<Cuda<'a>>, Failure> {
    const NAME: ComponentName = ComponentName::Cuda;
    if draft.is_off(NAME) {
        return Ok(None);
    }
    let (facts, settings) = (draft.facts, draft.settings);
    let fit = |toolkit: &'a Toolkit| fit(toolkit, &facts.compilers.cuda_hosts, settings);
    let target = Target::of(facts, settings);
    // A toolkit that the user names is used whatever its version.
    let is_named = settings.cuda_home.is_some() || settings.nvcc.is_some();
    let objection = |toolkit: &Toolkit| {
        let target = target.as_ref().filter(|_| !is_named)?;
        let has_better = usable(&facts.cuda).any(|t| target.is_met_by(t) && fit(t).is_ok());
        target.objection(toolkit, has_better)
    };
    let candidates = || usable(&facts.cuda).filter(|toolkit| objection(toolkit).is_none());
    // Where NCCL is a must, a toolkit that it suits is worth more than the first one.
    let has_nccl = |t: &Toolkit| usable(&facts.nccl).any(|n| nccl::fit(n, t, settings).is_ok());
    let follow_nccl =
        settings.nccl.is_required() && candidates().any(|t| fit(t).is_ok() && has_nccl(t));
    let (chosen, tried) = choose(&facts.cuda, |toolkit| {
        match (objection(toolkit), fit(toolkit)) {
            (Some(objection), _) => Err(objection),
            (None, Ok(_)) if follow_nccl && !has_nccl(toolkit) => Err(format!(
                "there is no NCCL for CUDA {}",
                toolkit.version.major()
            )),
            (None, fitted) => fitted.map_err(|obstacle| obstacle.reason),
        }
    });
    let Some(cuda) = chosen else {
        let nearest = candidates().find_map(|toolkit| Some((toolkit, fit(toolkit).err()?)));
        return refuse(draft, target.as_ref(), nearest, tried).map(|()| None);
    };

    let toolkit = cuda.toolkit;
    let mut plugin = cuda.plugin(draft, PluginName::Cuda, None);
    if let LinkInput::Shared { path, .. } = &cuda.cudart {
        plugin.libraries.push(path.clone());
    }
    // Not the plugin's warning: the wheel may be meant for another machine.
    draft
        .plan
        .warnings
        .extend(old_driver(&facts.driver, toolkit));
    let mismatch = target.and_then(|target| target.mismatch(toolkit));
    draft.plan.warnings.extend(mismatch);
    draft.add(plugin);

    let mut details = vec![
        (
            "cudart link",
            if cuda.is_cudart_shared() {
                "shared"
            } else {
                "static"
            }
            .to_owned(),
        ),
        (
            "cudart forms",
            forms(
                toolkit.cudart_static.is_some(),
                toolkit.cudart_shared.is_some(),
            ),
        ),
        ("driver", describe(&facts.driver)),
        ("home", toolkit.root.display().to_string()),
    ];
    if let Some(Err(why)) = facts
        .compilers
        .cuda_hosts
        .first()
        .map(|c| supported(toolkit, c))
    {
        details.push(("passed over", why));
    }
    details.extend(
        facts
            .framework
            .iter()
            .map(|found| ("framework", found.to_string())),
    );
    draft.enable(NAME, Some(toolkit.version.to_string()), details, tried);
    Ok(Some(cuda))
}

/// Records or fails with why there is no toolkit. `nearest` is the first that had a chance.
fn refuse(
    draft: &mut Draft,
    target: Option<&Target>,
    nearest: Option<(&Toolkit, Obstacle)>,
    tried: Vec<Attempt>,
) -> Result<(), Failure> {
    let remedy = match target {
        Some(target) => target.remedy(),
        None if draft.settings.cuda.is_required() => INSTALL.to_owned(),
        None => format!("{NO_FRAMEWORK}\n{INSTALL}"),
    };
    let mut refusal = Refusal::after_search("CUDA toolkit", remedy, tried);
    let has_only_a_driver = nearest.is_none() && draft.facts.driver.library.is_some();
    if let Some((toolkit, obstacle)) = nearest {
        refusal.reason = obstacle.reason;
        refusal.remedy = obstacle.remedy;
        refusal.version = Some(toolkit.version.to_string());
        if let Some(setting) = obstacle.setting {
            return Err(Failure {
                cause: format!("{setting} cannot be met: {}.", refusal.reason),
                tried: refusal.tried,
                remedy: refusal.remedy,
            });
        }
    }
    let Refusal { reason, remedy, .. } = &mut refusal;
    let warning = match target {
        Some(Target { source, .. }) => Some(format!(
            "CUDA support is not built, although {source} calls for it: {reason}. {remedy}"
        )),
        None => has_only_a_driver.then(|| {
            format!("This machine has an NVIDIA driver, but CUDA support is not built: {reason}.")
        }),
    };
    if target.is_some() && draft.settings.cuda.is_required() {
        *remedy += &format!("\n{OPT_OUT}");
    }
    draft.plan.warnings.extend(warning);
    draft.refuse(ComponentName::Cuda, refusal)
}

fn fit<'a>(
    toolkit: &'a Toolkit,
    hosts: &'a [Result<Compiler, String>],
    settings: &Settings,
) -> Result<Cuda<'a>, Obstacle> {
    let version = &toolkit.version;
    if version.release() < OLDEST {
        return Err(Obstacle {
            reason: format!("CUDA {version} is older than {}.{}", OLDEST.0, OLDEST.1),
            remedy: INSTALL.to_owned(),
            setting: None,
        });
    }
    let verdicts = || hosts.iter().map(|host| supported(toolkit, host));
    let host_compiler = verdicts().flatten().next().ok_or_else(|| {
        let faults: Vec<String> = verdicts().filter_map(Result::err).collect();
        let package = toolkit
            .newest_gcc
            .map_or("g++".into(), |major| format!("g++-{major}"));
        Obstacle {
            reason: format!(
                "{} {version} has no host compiler: {}",
                toolkit.compiler.name(),
                faults.join("; ")
            ),
            remedy: format!(
                "Set CUDAHOSTCXX to a C++ compiler that it supports, or install one:\n  \
                 apt install {package}"
            ),
            setting: None,
        }
    })?;
    Ok(Cuda {
        toolkit,
        host_compiler,
        cudart: cudart(toolkit, settings)?,
        architectures: architectures(toolkit, settings)?,
    })
}

fn supported<'a>(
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
        remedy: format!("Unset ALCOLL_CUDART_LINK, or use another toolkit. {INSTALL}"),
        setting: setting.map(ToString::to_string),
    })
}

fn architectures(toolkit: &Toolkit, settings: &Settings) -> Result<Vec<Architecture>, Obstacle> {
    let known = &toolkit.architectures;
    let Some(setting) = &settings.architectures else {
        let mut numbers: Vec<u32> = BROAD_SET
            .into_iter()
            .filter(|n| known.contains(n))
            .collect();
        if numbers.is_empty() {
            // Every nvcc from the oldest that is accepted knows these.
            numbers = vec![75, 80, 86];
        }
        let newest = numbers[numbers.len() - 1];
        let architecture = |number| Architecture {
            number,
            suffix: String::new(),
            sass: true,
            ptx: number == newest,
        };
        return Ok(numbers.into_iter().map(architecture).collect());
    };
    let unknown = |wanted: &&Architecture| !known.is_empty() && !known.contains(&wanted.number);
    let Some(wanted) = setting.value.iter().find(unknown) else {
        return Ok(setting.value.clone());
    };
    let valid: Vec<String> = known.iter().map(u32::to_string).collect();
    Err(Obstacle {
        reason: format!(
            "{} {} cannot compile for sm_{}",
            toolkit.compiler.name(),
            toolkit.version,
            wanted.number
        ),
        remedy: format!("Set ALCOLL_CUDA_ARCHS to some of {}.", valid.join(",")),
        setting: Some(setting.to_string()),
    })
}

fn old_driver(driver: &Driver, toolkit: &Toolkit) -> Option<String> {
    let (cuda, found) = (toolkit.version.major(), driver.version.as_ref()?.major());
    let &(_, oldest) = OLDEST_DRIVERS.iter().find(|(major, _)| *major == cuda)?;
    (found < oldest).then(|| {
        format!(
            "CUDA {cuda} needs NVIDIA driver {oldest} or later, and the machine that built alcoll \
             has {found}. To run there, update the driver or set ALCOLL_CUDA_HOME to an older \
             toolkit."
        )
    })
}

fn describe(driver: &Driver) -> String {
    match (&driver.library, driver.stub_dirs.first()) {
        (Some(library), _) => library.display().to_string(),
        (None, Some(dir)) => format!("none; libcuda.so.1 in {} is a stub", dir.display()),
        (None, None) => "none; the build needs none".to_owned(),
    }
}
