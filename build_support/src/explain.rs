//! A plan as text for a person.

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

use crate::plan::{
    Architecture, Attempt, Compiler, CompilerFamily, Component, ComponentName, LinkInput, Plan,
    Plugin, Tool,
};

const NO_PLUGINS: &str = "No plugins. Host tensors need none, on one host or several.";

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (&name, component) in &self.components {
            write_component(f, name, component)?;
        }
        if self.plugins.is_empty() {
            writeln!(f, "\n{NO_PLUGINS}")?;
        }
        for plugin in &self.plugins {
            write!(f, "\n{plugin}")?;
        }
        for warning in &self.warnings {
            writeln!(f, "\nwarning: {warning}")?;
        }
        Ok(())
    }
}

impl Plan {
    /// A line for each component and each plugin, for the output of a build.
    pub fn summary(&self) -> String {
        let used = (self.components.iter()).filter(|(name, _)| name.switch().is_some());
        let components = used.map(|(&name, component)| verdict(name, component));
        let plugins = (self.plugins.iter()).map(|it| format!("plugin {}: {}", it.name, recipe(it)));
        let none = (self.plugins.is_empty()).then(|| NO_PLUGINS.to_owned());
        joined(components.chain(plugins).chain(none), "\n")
    }
}

fn verdict(name: ComponentName, component: &Component) -> String {
    let verdict = if component.enabled { "yes" } else { "no" };
    let version = component.version.as_ref().filter(|_| component.enabled);
    let version = version.map(|text| format!("{text}, ")).unwrap_or_default();
    format!(
        "{:<7} {verdict:<3} {version}{}",
        name.title(),
        component.reason
    )
}

/// A plugin's compilers and vendor libraries, on one line.
fn recipe(plugin: &Plugin) -> String {
    let gpus = |tool, host, all| format!("{tool} with {host} for {}", joined(all, " "));
    let compiler = match &plugin.tool {
        Tool::Cc { compiler } => compiler.to_string(),
        Tool::Nvcc {
            host_compiler,
            architectures,
            ..
        } => gpus("nvcc", host_compiler, architectures),
        Tool::Nvrtc {
            host_compiler,
            architectures,
            ..
        } => gpus("NVRTC", host_compiler, architectures),
        Tool::Cmake {
            cxx_compiler, sycl, ..
        } => {
            format!("{cxx_compiler}{}", if *sycl { " -fsycl" } else { "" })
        }
    };
    let vendors = plugin.link.iter().filter_map(|input| match input {
        LinkInput::Static { path } | LinkInput::WholeArchive { path } => {
            Some(format!("{} (static)", path.file_name()?.display()))
        }
        LinkInput::Shared { soname, .. } => Some(format!("{soname} (shared)")),
        LinkInput::System { .. } => None,
    });
    match joined(vendors, ", ") {
        none if none.is_empty() => format!("{compiler}; finds its library at run time"),
        libraries => format!("{compiler}; links {libraries}"),
    }
}

fn write_component(
    f: &mut Formatter<'_>,
    name: ComponentName,
    component: &Component,
) -> fmt::Result {
    writeln!(f, "{}", verdict(name, component))?;

    let mut lines: Vec<String> = (component.details.iter())
        .map(|(label, text)| format!("{label}: {text}"))
        .collect();
    // Once a component is found, the places that lack it are of no interest.
    let notable = |a: &&Attempt| a.rejected.is_some() && !(component.enabled && a.is_absent());
    lines.extend(tried_lines(component.tried.iter().filter(notable)));
    lines.extend(
        component
            .remedy
            .iter()
            .flat_map(|r| r.lines())
            .map(Into::into),
    );
    lines
        .iter()
        .try_for_each(|line| writeln!(f, "{:12}{line}", ""))
}

/// A line for each place that holds something, and one for all that hold nothing.
pub(crate) fn tried_lines<'a>(tried: impl Iterator<Item = &'a Attempt>) -> Vec<String> {
    let (absent, present): (Vec<_>, Vec<_>) = tried.partition(|attempt| attempt.is_absent());
    let line = |attempt: &&Attempt| {
        let outcome = attempt.rejected.as_deref().unwrap_or("found");
        format!("tried {}: {outcome}", attempt.label())
    };
    let mut lines: Vec<String> = present.iter().map(line).collect();
    if !absent.is_empty() {
        let groups = absent.chunk_by(|a, b| a.origin == b.origin).map(|group| {
            let places = joined(group.iter().map(|attempt| &attempt.place), ", ");
            format!("{places} ({})", group[0].origin)
        });
        lines.push(format!("not at {}", joined(groups, "; ")));
    }
    lines
}

impl Display for Plugin {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let need = if self.required {
            "required"
        } else {
            "skipped if it does not compile"
        };
        writeln!(f, "Plugin {} ({need})", self.name)?;
        let mut row = |label: &str, text: String| match text.is_empty() {
            true => Ok(()),
            false => writeln!(f, "  {label:<10}{text}"),
        };
        match &self.tool {
            Tool::Cc { compiler } => row("compiler", compiler.to_string())?,
            Tool::Nvcc {
                nvcc: path,
                host_compiler,
                architectures,
            }
            | Tool::Nvrtc {
                nvrtc: path,
                host_compiler,
                architectures,
                ..
            } => {
                row(
                    "compiler",
                    format!("{} with {host_compiler}", path.display()),
                )?;
                row("for", joined(architectures, " "))?;
            }
            Tool::Cmake {
                cmake,
                cxx_compiler,
                sycl,
                ..
            } => {
                let flag = if *sycl { " -fsycl" } else { "" };
                row(
                    "compiler",
                    format!("{cxx_compiler}{flag} through {}", cmake.display()),
                )?;
            }
        }
        let paths = |paths: &[PathBuf]| joined(paths.iter().map(|path| path.display()), ", ");
        row(
            "include",
            paths(&[&self.include_dirs[..], &self.late_include_dirs].concat()),
        )?;
        row("link", joined(&self.link, ", "))?;
        row("rpath", paths(&self.rpaths))?;
        row("loads", paths(&self.libraries))
    }
}

impl Display for Compiler {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            CompilerFamily::Gcc => "gcc",
            CompilerFamily::Clang => "clang",
            CompilerFamily::Intel => "Intel",
            CompilerFamily::Nvidia => "NVIDIA",
            CompilerFamily::Other => "unknown",
        };
        write!(f, "{}", self.path.display())?;
        self.args.iter().try_for_each(|arg| write!(f, " {arg}"))?;
        write!(f, " ({})", format!("{family} {}", self.version).trim_end())
    }
}

impl Display for Architecture {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { number, suffix, .. } = self;
        match (self.sass, self.ptx) {
            (true, true) => write!(f, "sm_{number}{suffix}+PTX"),
            (true, false) => write!(f, "sm_{number}{suffix}"),
            (false, _) => write!(f, "compute_{number}{suffix}"),
        }
    }
}

impl Display for LinkInput {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Static { path } => write!(f, "{} (static)", path.display()),
            Self::WholeArchive { path } => write!(f, "{} (whole archive)", path.display()),
            Self::Shared { path, .. } => write!(f, "{} (shared)", path.display()),
            Self::System { name } => write!(f, "-l{name}"),
        }
    }
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(separator)
}
