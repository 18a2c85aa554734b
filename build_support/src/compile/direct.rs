//! C and CUDA plugins. `cc` chooses the flags; running the tools here keeps their output.

use std::path::Path;
use std::process::Command;

use super::run::run;
use super::{Job, Problem, flags, jobs, triples};
use crate::plan::{Architecture, Compiler, PluginName};

pub(super) fn with_cc(job: &Job, compiler: &Compiler) -> Result<(), Problem> {
    compile_and_link(job, host_command(job, compiler)?, compiler)
}

/// The compiler with the flags for a plugin's host code.
pub(super) fn host_command(job: &Job, compiler: &Compiler) -> Result<Command, Problem> {
    let is_cpp = job.source().extension().is_some_and(|end| end != "c");
    let tool = settings(job, compiler).cpp(is_cpp).try_get_compiler()?;
    let mut command = driver(compiler);
    command.arg(if is_cpp { "-std=c++17" } else { "-std=gnu11" });
    command.args(tool.args()).args(flags::includes(job));
    // MPICH's mpi.h holds both of its ABIs.
    command.args((job.plugin.name == PluginName::MpiAbi).then_some("-DMPI_ABI"));
    Ok(command)
}

pub(super) fn with_nvcc(
    job: &Job,
    nvcc: &Path,
    host: &Compiler,
    architectures: &[Architecture],
) -> Result<(), Problem> {
    // `cc`'s CUDA mode takes nvcc and its host compiler only from the environment, and the plan
    // may have chosen others. So `cc` gives the host's flags, and they are passed on here.
    let tool = settings(job, host).cpp(true).try_get_compiler()?;
    let mut command = Command::new(nvcc);
    command.arg("-std=c++17").arg("-ccbin").arg(&host.path);
    let chosen = tool.args().iter().map(|flag| flag.to_string_lossy());
    for flag in host.args.iter().map(Into::into).chain(chosen) {
        // nvcc splits this value at commas, and then gives it to a shell.
        let flag = shlex::try_quote(&flag)?.replace(',', r"\,");
        command.arg("-Xcompiler").arg(flag);
    }
    command.args(architectures.iter().flat_map(Architecture::gencode_flags));
    command.arg(format!("--threads={}", jobs()));
    command.args(flags::includes(job));
    refuse_shell_text(job, &command)?;
    // nvcc would add a cudart of its own to the link line, so the host compiler links.
    compile_and_link(job, command, host)
}

/// nvcc runs its stages through a shell, with each path in double quotes.
fn refuse_shell_text(job: &Job, command: &Command) -> Result<(), Problem> {
    let words = [command.get_program(), job.work.as_os_str()];
    for word in words.into_iter().chain(command.get_args()) {
        let word = word.to_string_lossy();
        if word.contains('/') && word.contains(['$', '`', '"']) {
            return Err(Problem::new(format!(
                "nvcc cannot take a path that contains $, ` or \": {word}"
            )));
        }
    }
    Ok(())
}

fn settings(job: &Job, compiler: &Compiler) -> cc::Build {
    let [target, host] = triples();
    let mut build = cc::Build::new();
    build
        .compiler(&compiler.path)
        .target(&target)
        .host(&host)
        .out_dir(&job.work)
        .opt_level(2)
        .debug(false)
        .pic(true)
        .warnings(true)
        .inherit_rustflags(false)
        // Its directives would link the vendor's libraries into the crate that is being built.
        .cargo_metadata(false)
        .cargo_warnings(false)
        .emit_rerun_if_env_changed(false)
        .flags(flags::prefix_maps(job));
    build
}

pub(super) fn driver(compiler: &Compiler) -> Command {
    let mut command = Command::new(&compiler.path);
    command.args(&compiler.args);
    command
}

pub(super) fn compile_and_link(
    job: &Job,
    mut compile: Command,
    linker: &Compiler,
) -> Result<(), Problem> {
    let object = job.work.join("plugin.o");
    compile.arg("-c").arg(job.source()).arg("-o").arg(&object);
    run(job, "compiling", compile)?;

    let user_flags = std::env::var("LDFLAGS").unwrap_or_default();
    let user_flags = shlex::split(&user_flags)
        .ok_or_else(|| Problem::new(format!("LDFLAGS has an unclosed quote: {user_flags}")))?;
    let mut link = driver(linker);
    link.args(user_flags).arg("-shared").arg(object);
    link.args(flags::link(job, linker)?);
    if job.source().extension().is_some_and(|end| end != "c") {
        // A C driver does not add these. glibc before 2.34 keeps dlopen in a library of its own.
        link.args(["-lstdc++", "-ldl"]);
    }
    link.arg("-o").arg(job.product());
    run(job, "linking", link)
}
