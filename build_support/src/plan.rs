//! What to build and why. A [`Plan`] is plain data: it ships in the wheel as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::remedy::{advise, rebuild};

/// Everything that was decided. `Display` explains it to a person.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The verdict on every component, enabled or not.
    pub components: BTreeMap<ComponentName, Component>,
    /// The plugins to compile. None links another, so any order works.
    pub plugins: Vec<Plugin>,
    /// Every warning, those of the plugins included.
    pub warnings: Vec<String>,
    /// Whether the plugins name no folder of the build machine.
    #[serde(default)]
    pub portable: bool,
    /// The variables under which a later build finds and chooses the same.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    /// The checkout that was built, unless it was a temporary one.
    #[serde(default)]
    pub source: Option<PathBuf>,
    /// What the decisions depend on. It matters only to the build, so the JSON leaves it out.
    #[serde(skip)]
    pub consulted: Consulted,
}

impl Plan {
    /// The plan as indented JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("probes keep only paths that are UTF-8")
    }

    /// The plugin of that name, if it is planned.
    pub fn plugin(&self, name: PluginName) -> Option<&Plugin> {
        self.plugins.iter().find(|plugin| plugin.name == name)
    }

    /// Takes out a plugin that could not be built, and records `reason` as a warning.
    ///
    /// Its component is disabled unless another plugin still serves it. Plugins that are of no use
    /// without it go too, so check [`Plan::plugin`] before compiling each one.
    pub fn skip(&mut self, name: PluginName, reason: &str) {
        let Some(index) = self.plugins.iter().position(|plugin| plugin.name == name) else {
            return;
        };
        let gone = self.plugins.remove(index);
        self.warnings.retain(|text| !gone.warnings.contains(text));
        self.warnings
            .push(format!("The {name} plugin was skipped: {reason}"));

        let owner = name.component();
        let served = self.plugins.iter().any(|p| p.name.component() == owner);
        if let Some(component) = self.components.get_mut(&owner).filter(|_| !served) {
            component.enabled = false;
            component.reason = reason.to_owned();
            component.remedy = owner.switch().map(|switch| {
                let sentence = "Stop at this error, and see all of it";
                advise(sentence, &[&rebuild(&[(switch, "on")])])
            });
        }
        if name == PluginName::Cuda {
            self.skip(PluginName::Nccl, "it needs the cuda plugin");
        }
    }
}

/// A vendor product that is looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ComponentName {
    /// The CUDA toolkit.
    Cuda,
    /// NVIDIA's collectives library.
    Nccl,
    /// Any MPI with MPICH's ABI, Open MPI's or the standard one.
    Mpi,
    /// Intel's SYCL compiler.
    Sycl,
    /// Intel's collectives library.
    Oneccl,
    /// oneMKL. Frameworks need it at run time, so it is reported, but nothing links it.
    Mkl,
}

impl ComponentName {
    /// The name as its vendor writes it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA",
            Self::Nccl => "NCCL",
            Self::Mpi => "MPI",
            Self::Sycl => "SYCL",
            Self::Oneccl => "oneCCL",
            Self::Mkl => "oneMKL",
        }
    }

    /// The variable that turns the component on or off.
    pub fn switch(self) -> Option<&'static str> {
        match self {
            Self::Cuda => Some("ALCOLL_CUDA"),
            Self::Nccl => Some("ALCOLL_NCCL"),
            Self::Mpi => Some("ALCOLL_MPI"),
            Self::Sycl => Some("ALCOLL_SYCL"),
            Self::Oneccl => Some("ALCOLL_ONECCL"),
            Self::Mkl => None,
        }
    }
}

/// The verdict on one component.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Component {
    /// Whether a plugin is built for it. For oneMKL: whether it was found.
    pub enabled: bool,
    /// The version found, if any.
    pub version: Option<String>,
    /// Why it is enabled or not.
    pub reason: String,
    /// What would enable it.
    pub remedy: Option<String>,
    /// Paths and choices, by a short label.
    pub details: BTreeMap<String, String>,
    /// Every place that was looked at, in order.
    pub tried: Vec<Attempt>,
}

/// One place that was looked at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// A path, or a name that was looked up.
    pub place: String,
    /// What pointed there, such as `CUDA_HOME` or `PATH`.
    pub origin: String,
    /// Why it was not used. `None` if it was.
    pub rejected: Option<String>,
}

impl Attempt {
    /// The rejection of a place that has no trace of the component.
    pub const ABSENT: &str = "nothing of it is there";

    /// Whether the place has no trace of the component.
    pub fn is_absent(&self) -> bool {
        self.rejected.as_deref() == Some(Self::ABSENT)
    }

    pub(crate) fn label(&self) -> String {
        format!("{} ({})", self.place, self.origin)
    }
}

/// A plugin that can be built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PluginName {
    /// MPI with MPICH's ABI: MPICH, Intel MPI, MVAPICH, Cray MPICH.
    MpiMpich,
    /// MPI with Open MPI's ABI.
    MpiOpenmpi,
    /// MPI with the standard ABI of MPI 5.
    MpiAbi,
    /// CUDA memory, streams and kernels.
    Cuda,
    /// Collectives through NCCL.
    Nccl,
    /// SYCL memory, queues and kernels.
    Sycl,
    /// Collectives through oneCCL.
    Oneccl,
}

impl PluginName {
    /// The name as it stands in the JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::MpiMpich => "mpi-mpich",
            Self::MpiOpenmpi => "mpi-openmpi",
            Self::MpiAbi => "mpi-abi",
            Self::Cuda => "cuda",
            Self::Nccl => "nccl",
            Self::Sycl => "sycl",
            Self::Oneccl => "oneccl",
        }
    }

    /// The component that the plugin serves.
    pub fn component(self) -> ComponentName {
        match self {
            Self::MpiMpich | Self::MpiOpenmpi | Self::MpiAbi => ComponentName::Mpi,
            Self::Cuda => ComponentName::Cuda,
            Self::Nccl => ComponentName::Nccl,
            Self::Sycl => ComponentName::Sycl,
            Self::Oneccl => ComponentName::Oneccl,
        }
    }

    /// The file name of the shared object, such as `libalcoll_mpi_mpich.so`.
    pub fn file(self) -> String {
        format!("libalcoll_{}.so", self.as_str().replace('-', "_"))
    }
}

impl fmt::Display for PluginName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// How to compile and link one plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    /// Which plugin.
    pub name: PluginName,
    /// The file name of the shared object.
    pub file: String,
    /// Whether the user asked for it. If not, a failure to compile only skips it.
    pub required: bool,
    /// What compiles it.
    pub tool: Tool,
    /// Folders for `-I`. Never `/usr/include`, which compilers must search in their own order.
    pub include_dirs: Vec<PathBuf>,
    /// Folders for `-idirafter`: they hold headers that must not shadow the compiler's own.
    pub late_include_dirs: Vec<PathBuf>,
    /// The vendor libraries, in the order of the link line.
    pub link: Vec<LinkInput>,
    /// Folders to search at run time. Never a folder of stubs, or one that the build removes.
    pub rpaths: Vec<PathBuf>,
    /// The vendor's shared libraries found at build time, best first. For MPI, those of every
    /// installation of the family, although the plugin links none.
    pub libraries: Vec<PathBuf>,
    /// What to tell the user when the plugin loads.
    pub warnings: Vec<String>,
}

/// What compiles a plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Tool {
    /// A C or C++ compiler.
    Cc {
        /// The compiler.
        compiler: Compiler,
    },
    /// NVIDIA's compiler.
    Nvcc {
        /// Its path.
        nvcc: PathBuf,
        /// The C++ compiler for `-ccbin`: one that this nvcc supports.
        host_compiler: Compiler,
        /// The GPUs to generate code for.
        architectures: Vec<Architecture>,
    },
    /// NVIDIA's compiler library for the kernels, and a C++ compiler for the rest.
    Nvrtc {
        /// `libnvrtc.so`.
        nvrtc: PathBuf,
        /// `libnvfatbin.so`, which packs the code of all architectures into one image.
        nvfatbin: PathBuf,
        /// The C++ compiler.
        host_compiler: Compiler,
        /// The GPUs to generate code for.
        architectures: Vec<Architecture>,
    },
    /// CMake.
    Cmake {
        /// Its path.
        cmake: PathBuf,
        /// `CMAKE_C_COMPILER`.
        c_compiler: Compiler,
        /// `CMAKE_CXX_COMPILER`.
        cxx_compiler: Compiler,
        /// Whether to compile and link with `-fsycl`. If not, the plugin serves host memory only.
        sycl: bool,
    },
}

/// A C or C++ compiler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compiler {
    /// The program, without any launcher such as ccache.
    pub path: PathBuf,
    /// The words that followed the program in `CC` or `CXX`.
    pub args: Vec<String>,
    /// Who makes it.
    pub family: CompilerFamily,
    /// Its version, such as `12.2.0`.
    pub version: String,
}

/// Who makes a compiler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CompilerFamily {
    /// gcc and g++.
    Gcc,
    /// clang and clang++.
    Clang,
    /// icx and icpx.
    Intel,
    /// nvc and nvc++.
    Nvidia,
    /// Any other.
    Other,
}

/// One GPU architecture to generate code for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Architecture {
    /// The compute capability without its dot: 90 for 9.0.
    pub number: u32,
    /// The letter of `sm_90a` or `sm_100f`, or nothing.
    pub suffix: String,
    /// Whether to embed machine code.
    pub sass: bool,
    /// Whether to embed PTX, which the driver can compile for later GPUs.
    pub ptx: bool,
}

impl Architecture {
    /// NVIDIA's names for this code, such as `sm_90` and `compute_90`.
    pub fn targets(&self) -> Vec<String> {
        [(self.sass, "sm"), (self.ptx, "compute")]
            .into_iter()
            .filter(|(wanted, _)| *wanted)
            .map(|(_, code)| format!("{code}_{}{}", self.number, self.suffix))
            .collect()
    }

    /// The flags that ask nvcc for this code.
    pub fn gencode_flags(&self) -> Vec<String> {
        let Self { number, suffix, .. } = self;
        let flag = |target| format!("-gencode=arch=compute_{number}{suffix},code={target}");
        self.targets().into_iter().map(flag).collect()
    }
}

/// One entry of a link line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "form", rename_all = "kebab-case")]
pub enum LinkInput {
    /// An archive, of which the linker takes the members that it needs.
    Static {
        /// The archive.
        path: PathBuf,
    },
    /// An archive, all of it, so that no weak definition elsewhere can stand in for its symbols.
    WholeArchive {
        /// The archive.
        path: PathBuf,
    },
    /// A shared library, by path, because wheels have no unversioned link for `-l` to find.
    Shared {
        /// The library.
        path: PathBuf,
        /// The name by which the plugin will need it.
        soname: String,
    },
    /// A library of the C or C++ runtime that an archive before it needs.
    System {
        /// The name for `-l`.
        name: String,
    },
}

/// What a plan depends on, for cargo's `rerun-if` lines.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Consulted {
    /// Environment variables, set or not.
    pub variables: BTreeSet<String>,
    /// Files and small folders. All exist, because cargo takes a missing one as always changed.
    pub files: BTreeSet<PathBuf>,
}

impl Consulted {
    pub(crate) fn and(mut self, other: Self) -> Self {
        self.variables.extend(other.variables);
        self.files.extend(other.files);
        self
    }
}
