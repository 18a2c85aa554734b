//! The CUDA plugin without nvcc: NVRTC compiles the kernels, and the host's compiler the rest.

use std::path::Path;
use std::process::Command;

use super::direct::{compile_and_link, driver, host_command};
use super::run::run;
use super::{Job, Problem, flags, jobs};
use crate::plan::{Architecture, Compiler};

/// `libraries` are NVRTC and nvFatbin.
pub(super) fn with_nvrtc(
    job: &Job,
    libraries: [&Path; 2],
    host: &Compiler,
    architectures: &[Architecture],
) -> Result<(), Problem> {
    let plugins = job.sources.join("plugins");
    let program = job.work.join("compile-kernels");
    let mut build = driver(host);
    build.args(["-std=c++17", "-pthread"]);
    build.args(flags::includes(job));
    build.arg(plugins.join("cuda/nvrtc/compile.cpp"));
    build.args(libraries).arg("-o").arg(&program);
    run(job, "building NVRTC's front end", build)?;

    let mut kernels = Command::new(program);
    // First, or another toolkit's NVRTC could be loaded in place of the planned one.
    let inherited = std::env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    let folders = libraries.iter().filter_map(|library| library.parent());
    let folders =
        (folders.map(Path::to_owned)).chain(inherited.iter().flat_map(std::env::split_paths));
    kernels.env("LD_LIBRARY_PATH", std::env::join_paths(folders)?);
    kernels.arg(job.work.join("compiled_kernels.h"));
    kernels.arg(jobs().to_string());
    kernels.args(architectures.iter().flat_map(Architecture::targets));
    let own = [plugins, job.sources.join("include")];
    let includes = own.iter().chain(&job.plugin.include_dirs);
    kernels.args(includes.map(|folder| format!("-I{}", folder.display())));
    run(job, "compiling the kernels", kernels)?;

    let mut rest = host_command(job, host)?;
    rest.arg("-I").arg(&job.work).args(["-x", "c++"]);
    compile_and_link(job, rest, host)
}
