//! The compiler and linker arguments that a plugin's plan stands for, whatever tool runs them.

use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

use super::Job;
use crate::plan::{Compiler, CompilerFamily, ComponentName, LinkInput, Plugin, Tool};
use crate::verify::ENTRY;

/// The header search path, as arguments for a C or C++ compiler.
pub(super) fn includes(job: &Job) -> Vec<OsString> {
    let own = job.sources.join("include");
    let early = [&own].into_iter().chain(&job.plugin.include_dirs);
    let late = &job.plugin.late_include_dirs;
    early
        .map(|dir| ("-I", dir))
        .chain(late.iter().map(|dir| ("-idirafter", dir)))
        .flat_map(|(flag, dir)| [flag.into(), dir.into()])
        .collect()
}

/// Keeps the folders of sources and headers out of `__FILE__` in a portable plugin.
pub(super) fn prefix_maps(job: &Job) -> Vec<String> {
    let vendors = (job.plugin.include_dirs.iter()).chain(&job.plugin.late_include_dirs);
    let dirs = [job.sources, &job.work].into_iter();
    let dirs = dirs.chain(vendors.map(|dir| dir.as_path()));
    let maps = dirs.map(|dir| format!("-ffile-prefix-map={}=.", dir.display()));
    maps.filter(|_| job.portable).collect()
}

/// What follows the objects on the link line. Writes the list of exports that it refers to.
pub(super) fn link(job: &Job, driver: &Compiler) -> io::Result<Vec<OsString>> {
    // Hidden visibility would not cover what comes out of vendor archives.
    let exports = job.work.join("exports.map");
    fs::write(&exports, format!("{{ global: {ENTRY}; local: *; }};\n"))?;

    let mut args = Vec::new();
    linker_option(&mut args, "--version-script", &exports);
    if driver.family == CompilerFamily::Intel {
        // Otherwise the plugin would load only where the compiler's libimf and libsvml are.
        args.push("-static-intel".into());
    }
    args.extend(vendor_arguments(job.plugin));
    Ok(args)
}

fn vendor_arguments(plugin: &Plugin) -> Vec<OsString> {
    let mut args: Vec<OsString> = vec!["-Wl,--as-needed".into()];
    // The loader supplies MPI's symbols. Elsewhere a missing library would link silently.
    if plugin.name.component() != ComponentName::Mpi {
        args.push("-Wl,-z,defs".into());
    }
    for input in &plugin.link {
        match input {
            LinkInput::Static { path } => args.push(path.into()),
            LinkInput::WholeArchive { path } => args.extend([
                "-Wl,--whole-archive".into(),
                path.into(),
                "-Wl,--no-whole-archive".into(),
            ]),
            // A library may be planned only for the sake of another, which as-needed would drop.
            LinkInput::Shared { path, .. } => args.extend([
                "-Wl,--no-as-needed".into(),
                path.into(),
                "-Wl,--as-needed".into(),
            ]),
            LinkInput::System { name } => args.push(format!("-l{name}").into()),
        }
    }
    args.push(match plugin.tool {
        // Intel's libraries find their own dependencies only through the inherited DT_RPATH.
        Tool::Cmake { .. } => "-Wl,--disable-new-dtags".into(),
        // DT_RUNPATH lets LD_LIBRARY_PATH choose another copy.
        _ => "-Wl,--enable-new-dtags".into(),
    });
    for folder in &plugin.rpaths {
        linker_option(&mut args, "-rpath", folder);
    }
    args
}

/// `-Wl,` would split a path at its commas.
fn linker_option(args: &mut Vec<OsString>, option: &str, path: &Path) {
    args.extend([
        "-Xlinker".into(),
        option.into(),
        "-Xlinker".into(),
        path.into(),
    ]);
}
