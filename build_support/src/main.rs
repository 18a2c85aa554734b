//! `alcoll-build plan [--json]`: prints what a build would do, and compiles nothing.

use std::process::ExitCode;

use alcoll_build::{Failure, Plan, RealHost, Settings, plan, probe};

const USAGE: &str = "usage: alcoll-build plan [--json]";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args_os()
        .skip(1)
        .map(|arg| arg.to_string_lossy().into_owned())
        .collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let outcome = match args[..] {
        ["plan"] => plan_here().map(|plan| plan.to_string()),
        ["plan", "--json"] => plan_here().map(|plan| plan.to_json()),
        ["-h" | "--help"] | ["plan", "-h" | "--help"] => Ok(USAGE.to_owned()),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(text) => {
            println!("{}", text.trim_end());
            ExitCode::SUCCESS
        }
        Err(failure) => {
            eprintln!("error: {failure}");
            ExitCode::FAILURE
        }
    }
}

fn plan_here() -> Result<Plan, Failure> {
    let host = RealHost::new();
    let settings = Settings::read(&host)?;
    plan(&probe(&host, &settings), &settings)
}
