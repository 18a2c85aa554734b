//! What a cargo build script does around a build.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use super::{PLAN_FILE, build};
use crate::Plan;

/// The compilers read these, so they matter although no probe looks at them.
const TOOL_VARIABLES: [&str; 7] = [
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
    "LD_RUN_PATH",
    "CMAKE_GENERATOR",
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
];

/// maturin sets it. Lints and tests have no use for the plan.
const EXTENSION: &str = "PYO3_BUILD_EXTENSION_MODULE";

/// Names a file for the text of a failure, so that whoever runs cargo can print it last.
const FAILURE_FILE: &str = "_ALCOLL_FAILURE_FILE";

/// Builds the plugins in `sources` into `$OUT_DIR/plugins`, and tells cargo when to do so again.
///
/// Return its result from the `main` of a build script.
pub fn build_script(sources: &Path) -> ExitCode {
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR for a build script");
    let out = PathBuf::from(out).join("plugins");
    match build(sources, &out) {
        Ok(plan) => {
            directives(&plan, sources, &out);
            ExitCode::SUCCESS
        }
        // Cargo shows standard output first, so the failure stands alone at the end.
        Err(failure) => {
            eprintln!("error: {failure}");
            if let Some(file) = env::var_os(FAILURE_FILE) {
                // It has been printed once already.
                let _ = fs::write(file, format!("error: {failure}"));
            }
            ExitCode::FAILURE
        }
    }
}

fn directives(plan: &Plan, sources: &Path, out: &Path) {
    let variables = plan.consulted.variables.iter().map(String::as_str);
    for name in variables.chain(TOOL_VARIABLES).chain([EXTENSION]) {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let own = ["include", "plugins"].map(|folder| sources.join(folder));
    for path in plan.consulted.files.iter().chain(&own) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    // Cargo shows nothing else that a build script prints.
    if env::var_os(EXTENSION).is_some() {
        println!("cargo::warning=The plan, which `alcoll doctor` repeats:");
        (plan.summary().lines()).for_each(|line| println!("cargo::warning=  {line}"));
    }
    for line in plan.warnings.iter().flat_map(|warning| warning.lines()) {
        println!("cargo::warning={line}");
    }
    eprintln!("{plan}\nThe plan is in {}", out.join(PLAN_FILE).display());
}
