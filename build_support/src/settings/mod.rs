//! What the user asked for.
//!
//! A path in one of our variables, in Horovod's, in `CUDACXX` or in `MPICC` is a demand: nothing
//! else is searched, and the build fails if it is of no use. Variables such as `CUDA_HOME` are
//! often set for other programs, so the probes take them only as the first places to look.

mod architectures;
mod spelling;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use crate::host::Confined;
use crate::plan::{Architecture, ComponentName};
use crate::{Failure, Host};
use values::{cuda_major, link, link_or_auto, on_or_off, path, paths, switch};

const TOOLS: [&str; 8] = [
    "CC",
    "CXX",
    "CUDAHOSTCXX",
    "NVCC_CCBIN",
    "CMAKE",
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
];

/// The build settings, checked. The default is that of an empty environment.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Whether to build for CUDA. NCCL needs it, so requiring NCCL requires it too.
    pub cuda: Want,
    /// Whether to build for NCCL.
    pub nccl: Want,
    /// Whether to build for MPI.
    pub mpi: Want,
    /// Whether to build for SYCL.
    pub sycl: Want,
    /// Whether to build for oneCCL.
    pub oneccl: Want,
    /// The only CUDA toolkit to consider.
    pub cuda_home: Option<Setting<PathBuf>>,
    /// The only nvcc to consider, unless there is a `cuda_home`.
    pub nvcc: Option<Setting<String>>,
    /// The major version of CUDA to build for. Without it: that of the environment's framework.
    pub cuda_major: Option<Setting<u32>>,
    /// The only NCCL to consider.
    pub nccl_home: Option<Setting<PathBuf>>,
    /// The folder of `nccl.h`.
    pub nccl_include: Option<Setting<PathBuf>>,
    /// The folder of NCCL's libraries.
    pub nccl_lib: Option<Setting<PathBuf>>,
    /// The only MPI installations to consider.
    pub mpi_homes: Option<Setting<Vec<PathBuf>>>,
    /// The only MPI compiler wrapper to consider, unless there are `mpi_homes`.
    pub mpicc: Option<Setting<String>>,
    /// The only oneCCL to consider.
    pub oneccl_home: Option<Setting<PathBuf>>,
    /// How to link the CUDA runtime. Without it: statically, if possible.
    pub cudart_link: Option<Setting<Link>>,
    /// How to link NCCL. Without it: shared, if possible.
    pub nccl_link: Option<Setting<Link>>,
    /// The GPUs to generate code for. Without it: a broad set.
    pub architectures: Option<Setting<Vec<Architecture>>>,
    /// The same from CMake's or torch's variable. What the compiler does not know is left out.
    pub foreign_architectures: Option<Setting<Vec<Architecture>>>,
    /// The only prefixes in which vendor libraries are looked for.
    pub prefixes: Option<Setting<Vec<PathBuf>>>,
    /// Whether the plugins and the plan must name no folder of this machine.
    pub portable: bool,
    /// Whether pip, uv or the like runs the build, and so hides its warnings.
    pub under_installer: bool,
    /// Remarks on variables that look like ours and are not.
    pub warnings: Vec<String>,
    /// The variables that were read.
    pub variables: BTreeSet<String>,
    /// Those of them that are set, as typed.
    pub given: BTreeMap<String, String>,
}

/// A value and where it came from. It prints as the user set it: `ALCOLL_CUDA=on`.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting<T> {
    /// The value, parsed.
    pub value: T,
    /// The variable that held it.
    pub variable: &'static str,
    /// The value as typed.
    pub text: String,
}

impl<T> fmt::Display for Setting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = shlex::try_quote(&self.text).unwrap_or_default();
        write!(f, "{}={text}", self.variable)
    }
}

impl<T> Setting<T> {
    fn map<U>(self, convert: impl FnOnce(T) -> U) -> Setting<U> {
        Setting {
            value: convert(self.value),
            variable: self.variable,
            text: self.text,
        }
    }
}

/// Whether a component is wanted.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Want {
    /// Build it if it is there and works.
    #[default]
    Auto,
    /// Do not look for it.
    Off,
    /// Build it or fail. The text is the setting that says so.
    Required(String),
}

impl Want {
    /// Whether a failure to build the component ends the build.
    pub fn is_required(&self) -> bool {
        matches!(self, Self::Required(_))
    }
}

/// The form in which a library is linked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// From its archive.
    Static,
    /// As a shared library.
    Shared,
}

impl Settings {
    /// Reads the settings from the environment of `host`.
    pub fn read(host: &dyn Host) -> Result<Self, Failure> {
        let warnings = spelling::check(host)?;
        let mut env = Reader {
            host,
            variables: BTreeSet::new(),
            given: BTreeMap::new(),
        };

        // Ours replace Horovod's as a group, or a header and a library of two NCCLs would mix.
        let ours = ["ALCOLL_NCCL_HOME", "ALCOLL_NCCL_INCLUDE", "ALCOLL_NCCL_LIB"];
        let nccl_names = match env.text(&ours) {
            Some(_) => ours,
            None => [
                "HOROVOD_NCCL_HOME",
                "HOROVOD_NCCL_INCLUDE",
                "HOROVOD_NCCL_LIB",
            ],
        };
        let [nccl_home, nccl_include, nccl_lib] = nccl_names.map(|name| env.parse(&[name], path));

        let nccl_link = env.parse(&["ALCOLL_NCCL_LINK", "HOROVOD_NCCL_LINK"], link_or_auto)?;
        let mut settings = Self {
            cuda_home: env.parse(&["ALCOLL_CUDA_HOME", "HOROVOD_CUDA_HOME"], path)?,
            nvcc: env.text(&["CUDACXX"]),
            cuda_major: env.parse(&["ALCOLL_CUDA_MAJOR"], cuda_major)?,
            nccl_home: nccl_home?,
            nccl_include: nccl_include?,
            nccl_lib: nccl_lib?,
            mpi_homes: env.parse(&["ALCOLL_MPI_HOME"], paths)?,
            mpicc: env.text(&["MPICC"]),
            oneccl_home: env.parse(&["ALCOLL_ONECCL_HOME"], path)?,
            cudart_link: env.parse(&["ALCOLL_CUDART_LINK"], link)?,
            nccl_link: nccl_link.and_then(|set| set.value.map(|link| set.map(|_| link))),
            architectures: env.parse(
                &["ALCOLL_CUDA_ARCHS", "HOROVOD_BUILD_CUDA_CC_LIST"],
                architectures::parse,
            )?,
            prefixes: env.parse(&["ALCOLL_PREFIXES"], paths)?,
            portable: (env.parse(&["ALCOLL_PORTABLE"], on_or_off)?).is_some_and(|set| set.value),
            // The build backend sets it.
            under_installer: env.text(&["_ALCOLL_INSTALLER"]).is_some(),
            warnings,
            ..Self::default()
        };
        // Only so that they are among those given: the probes and the compilers read them.
        env.text(&TOOLS);
        settings.read_switches(&mut env)?;
        settings.read_foreign_architectures(&mut env);
        settings.check_confinement(host)?;
        env.given.retain(|name, _| !name.starts_with('_'));
        (settings.variables, settings.given) = (env.variables, env.given);
        Ok(settings)
    }

    /// Images and modules set these for other programs, so a bad value must not end the build.
    fn read_foreign_architectures(&mut self, env: &mut Reader) {
        let is_wanted = self.architectures.is_none() && self.cuda != Want::Off;
        let Some(setting) =
            (env.text(&["CUDAARCHS", "TORCH_CUDA_ARCH_LIST"])).filter(|_| is_wanted)
        else {
            return;
        };
        match architectures::parse_foreign(setting.variable, &setting.text) {
            Ok(list) => self.foreign_architectures = list.map(|list| setting.map(|_| list)),
            Err(why) => self.warnings.push(format!("{setting} is ignored: {why}")),
        }
    }

    fn check_confinement(&self, host: &dyn Host) -> Result<(), Failure> {
        let Some(prefixes) = &self.prefixes else {
            return Ok(());
        };
        if let Some(absent) = prefixes.value.iter().find(|prefix| !host.is_dir(prefix)) {
            return Err(Failure::new(
                format!("{prefixes} names {}, which is no folder.", absent.display()),
                "List prefixes that exist, joined by colons.",
            ));
        }
        let confined = Confined::new(host, &prefixes.value);
        let is_outside = |path: &&str| path.starts_with('/') && !confined.holds(Path::new(path));
        let homes = [
            (&self.cuda, text(&self.cuda_home).or(text(&self.nvcc))),
            (&self.nccl, text(&self.nccl_home)),
            (&self.nccl, text(&self.nccl_include)),
            (&self.nccl, text(&self.nccl_lib)),
            (&self.mpi, text(&self.mpi_homes).or(text(&self.mpicc))),
            (&self.oneccl, text(&self.oneccl_home)),
        ];
        let wanted = homes.into_iter().filter(|(want, _)| **want != Want::Off);
        for (variable, text) in wanted.filter_map(|(_, home)| home) {
            if let Some(path) = text.split(':').find(is_outside) {
                return Err(Failure::new(
                    format!("{variable} names {path}, which is outside {prefixes}."),
                    format!("Add its prefix to ALCOLL_PREFIXES, or unset {variable}."),
                ));
            }
        }
        Ok(())
    }

    fn read_switches(&mut self, env: &mut Reader) -> Result<(), Failure> {
        let nccl_path = (shown(&self.nccl_home))
            .or(shown(&self.nccl_include))
            .or(shown(&self.nccl_lib));
        let cuda_path = shown(&self.cuda_home).or(shown(&self.nvcc));
        let mpi_path = shown(&self.mpi_homes).or(shown(&self.mpicc));
        self.cuda = env.want("ALCOLL_CUDA", cuda_path)?;
        // Turning CUDA off is a way to build for the CPU in an image that sets NCCL's paths.
        self.nccl = env.want("ALCOLL_NCCL", nccl_path.filter(|_| self.cuda != Want::Off))?;
        self.mpi = env.want("ALCOLL_MPI", mpi_path)?;
        self.sycl = env.want("ALCOLL_SYCL", None)?;
        self.oneccl = env.want("ALCOLL_ONECCL", shown(&self.oneccl_home))?;

        match (&self.cuda, &self.nccl) {
            (Want::Off, Want::Required(nccl)) => Err(Failure::new(
                format!("{nccl} asks for NCCL, which needs CUDA, but ALCOLL_CUDA is off."),
                "Unset one of the two.",
            )),
            (Want::Auto, Want::Required(_)) => {
                self.cuda = self.nccl.clone();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Whether `component` is wanted.
    pub fn want(&self, component: ComponentName) -> &Want {
        match component {
            ComponentName::Cuda => &self.cuda,
            ComponentName::Nccl => &self.nccl,
            ComponentName::Mpi => &self.mpi,
            ComponentName::Sycl => &self.sycl,
            ComponentName::Oneccl => &self.oneccl,
            ComponentName::Mkl => &Want::Auto,
        }
    }
}

fn shown<T>(setting: &Option<Setting<T>>) -> Option<String> {
    setting.as_ref().map(Setting::to_string)
}

fn text<T>(setting: &Option<Setting<T>>) -> Option<(&str, &str)> {
    (setting.as_ref()).map(|setting| (setting.variable, setting.text.as_str()))
}

struct Reader<'a> {
    host: &'a dyn Host,
    variables: BTreeSet<String>,
    given: BTreeMap<String, String>,
}

impl Reader<'_> {
    /// The first of `names` that is set.
    fn text(&mut self, names: &[&'static str]) -> Option<Setting<String>> {
        self.variables.extend(names.iter().map(|&name| name.into()));
        let value = |&name: &&str| Some((name.to_owned(), self.host.var(name)?));
        self.given.extend(names.iter().filter_map(value));
        names.iter().find_map(|&variable| {
            let text = self.host.var(variable)?;
            Some(Setting {
                value: text.clone(),
                variable,
                text,
            })
        })
    }

    /// The first of `names` that is set, parsed. The parser's error says what is valid.
    fn parse<T>(
        &mut self,
        names: &[&'static str],
        parser: fn(&str) -> Result<T, String>,
    ) -> Result<Option<Setting<T>>, Failure> {
        let Some(setting) = self.text(names) else {
            return Ok(None);
        };
        match parser(&setting.text) {
            Ok(value) => Ok(Some(setting.map(|_| value))),
            Err(valid) => Err(Failure::new(format!("{setting} is not valid."), valid)),
        }
    }

    /// A component's switch. `path` is the setting that names an installation of it, if one does.
    fn want(&mut self, name: &'static str, path: Option<String>) -> Result<Want, Failure> {
        let setting = self.parse(&[name], switch)?;
        Ok(match setting.as_ref().and_then(|setting| setting.value) {
            Some(false) => Want::Off,
            Some(true) => path.or(shown(&setting)).map_or(Want::Auto, Want::Required),
            None => path.map_or(Want::Auto, Want::Required),
        })
    }
}
