//! Plans for made-up machines, held against snapshots.
//!
//! After a deliberate change, run with `INSTA_UPDATE=always` and read the difference.

mod cuda;
mod frameworks;
mod fuzz;
mod installs;
mod machine;
mod mpi;
mod nccl;
mod oneapi;
mod settings;
mod sites;
mod whole;

use alcoll_build::plan::ComponentName;
use machine::Machine;

/// For each case its title, then the failure or the part of the plan that is about `components`.
fn report<const N: usize>(components: &[ComponentName], cases: [(&str, Machine); N]) -> String {
    let sections = cases.map(|(title, machine)| {
        let text = match machine.plan() {
            Ok(mut plan) => {
                plan.components.retain(|name, _| components.contains(name));
                plan.plugins
                    .retain(|plugin| components.contains(&plugin.name.component()));
                plan.to_string()
            }
            Err(failure) => format!("error: {failure}"),
        };
        let lines = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with("No plugins"));
        format!("## {title}\n{}\n", lines.collect::<Vec<_>>().join("\n"))
    });
    sections.join("\n")
}
