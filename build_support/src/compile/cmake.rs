//! SYCL and oneCCL plugins, through the `cmake` crate.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use rustix::stdio::{dup2_stderr, dup2_stdout, stderr, stdout};

use super::run::diagnose;
use super::{Job, Problem, flags, triples};
use crate::plan::Compiler;

pub(super) fn with_cmake(
    job: &Job,
    cmake: &Path,
    [c, cxx]: [&Compiler; 2],
    sycl: bool,
) -> Result<(), Problem> {
    // In response files, paths pass through CMake's lists, make and the shell as they are.
    let build = job.work.join("build");
    fs::create_dir_all(&build)?;
    let mut compile = flags::includes(job);
    compile.extend(flags::prefix_maps(job).into_iter().map(Into::into));
    write_response_file(&build.join("compile.rsp"), &compile)?;
    write_response_file(&build.join("link.rsp"), &flags::link(job, cxx)?)?;

    let [target, host] = triples();
    let mut config = cmake::Config::new(job.sources.join("plugins"));
    config
        .target(&target)
        .host(&host)
        .out_dir(&job.work)
        .profile("Release")
        .no_default_flags(true)
        .init_c_cfg(cc::Build::new().compiler(&c.path).clone())
        .init_cxx_cfg(cc::Build::new().compiler(&cxx.path).clone())
        .cxxflag(shlex::try_join(cxx.args.iter().map(String::as_str))?)
        .define("PLUGIN_SOURCE", job.source())
        .define("PLUGIN_SYCL", if sycl { "ON" } else { "OFF" })
        .configure_arg("--no-warn-unused-cli")
        .env("PATH", path_with(cmake, &job.work.join("bin"))?)
        .env("LC_ALL", "C")
        .very_verbose(true)
        .build_target("plugin");

    // The crate prints to this process's streams and reports failure by panicking.
    let outcome = {
        let _redirect = Redirect::to(&File::options().append(true).open(job.log())?)?;
        catch_unwind(AssertUnwindSafe(|| config.build()))
    };
    if outcome.is_err() {
        let step = format!("building with CMake and {} failed", cxx.path.display());
        let log = fs::read(job.log())?;
        let log = String::from_utf8_lossy(&log);
        let (printed, _panic) = log.split_once("\nthread '").unwrap_or((&log, ""));
        // Each level of make repeats that the one below it has failed.
        let is_echo = |line: &&str| line.starts_with("make[") || line.starts_with("gmake[");
        let lines = Vec::from_iter(printed.lines().filter(|line| !is_echo(line)));
        return Err(diagnose(&step, &lines.join("\n")));
    }
    Ok(fs::rename(build.join("libplugin.so"), job.product())?)
}

/// A `PATH` on which `cmake` is the planned program: the crate has no setting for it.
fn path_with(cmake: &Path, folder: &Path) -> Result<OsString, Problem> {
    fs::create_dir_all(folder)?;
    std::os::unix::fs::symlink(cmake, folder.join("cmake"))?;
    let rest = std::env::var_os("PATH").unwrap_or_default();
    let folders = [folder.to_owned()].into_iter();
    Ok(std::env::join_paths(
        folders.chain(std::env::split_paths(&rest)),
    )?)
}

fn write_response_file(file: &Path, args: &[OsString]) -> io::Result<()> {
    let mut text = String::new();
    for arg in args {
        let escaped = arg.to_string_lossy().replace('\\', r"\\");
        text += &format!("\"{}\"\n", escaped.replace('"', "\\\""));
    }
    fs::write(file, text)
}

/// Sends standard output and error to a file until it is dropped.
struct Redirect {
    out: OwnedFd,
    err: OwnedFd,
}

impl Redirect {
    fn to(file: &File) -> io::Result<Self> {
        io::stdout().flush()?;
        let saved = Self {
            out: stdout().try_clone_to_owned()?,
            err: stderr().try_clone_to_owned()?,
        };
        dup2_stdout(file)?;
        dup2_stderr(file)?;
        Ok(saved)
    }
}

impl Drop for Redirect {
    fn drop(&mut self) {
        // There is nowhere left to report a failure of these.
        let _ = io::stdout().flush();
        let _ = dup2_stdout(&self.out);
        let _ = dup2_stderr(&self.err);
    }
}
