//! Hosts and pin domains, for an MPI launcher that the user starts.

use std::path::{Path, absolute};

use super::settings::Settings;
use crate::placement::{Layout, cpus};

/// Linux refuses to start a program that has a variable of 128 KiB.
const LONGEST_VALUE: usize = 100_000;

pub(super) fn describe_hosts(hosts: &[(String, usize)], file: Option<&Path>, out: &mut Settings) {
    let list: Vec<_> = hosts
        .iter()
        .map(|(host, ranks)| format!("{host}:{ranks}"))
        .collect();
    match list.join(",") {
        list if list.len() > LONGEST_VALUE => {
            out.note(
                "ALCOLL_HOSTS",
                "The list of hosts is too long for a variable.",
            );
        }
        list => out.set(
            "ALCOLL_HOSTS",
            list,
            "for Open MPI's -H, or -hosts of the others",
        ),
    }
    let Some(ranks) = common_count(hosts) else {
        let text = "Hosts have different numbers of ranks. The placement is for the fullest.";
        return out.note("--ppn", text);
    };
    out.set("I_MPI_PERHOST", ranks, "Intel MPI's ranks on each host");
    let Some(file) = file else { return };
    let path = absolute(file)
        .ok()
        .filter(|path| holds_only_names(path, hosts));
    match path.as_deref().and_then(Path::to_str) {
        Some(path) => {
            out.set("I_MPI_HYDRA_HOST_FILE", path, "Intel MPI's hosts");
            out.set("HYDRA_HOST_FILE", path, "MPICH's hosts");
            out.set("OMPI_MCA_orte_default_hostfile", path, "Open MPI 4's hosts");
            out.set("PRTE_MCA_prte_default_hostfile", path, "Open MPI 5's hosts");
        }
        None => out.note(
            "--hostfile",
            "Launchers agree only on files of one name a line, so pass them $ALCOLL_HOSTS.",
        ),
    }
}

fn holds_only_names(path: &Path, hosts: &[(String, usize)]) -> bool {
    let names: String = hosts.iter().map(|(host, _)| format!("{host}\n")).collect();
    // A pipe has been read already.
    path.is_file() && std::fs::read(path).is_ok_and(|bytes| bytes == names.as_bytes())
}

fn common_count(hosts: &[(String, usize)]) -> Option<usize> {
    let (_, first) = hosts.first()?;
    hosts
        .iter()
        .all(|(_, ranks)| ranks == first)
        .then_some(*first)
}

/// Comes last, because Open MPI's flags name the variables that have been set so far.
pub(super) fn describe_domains(hosts: &[(String, usize)], layout: &Layout, out: &mut Settings) {
    describe_open_mpi(common_count(hosts), layout, out);
    describe_mpich(common_count(hosts), layout, out);
    let intel = ["I_MPI_PIN", "I_MPI_PIN_DOMAIN", "I_MPI_PIN_PROCESSOR_LIST"];
    if layout.unbound.is_some() {
        return out.set_unless(&intel, "I_MPI_PIN", 0, "Intel MPI binds no rank");
    } else if common_count(hosts).is_none() {
        let text = "Intel MPI objects to more domains than a host has ranks, so it makes its own. \
                    It reads each host's count only from -machinefile.";
        return out.note("I_MPI_PIN_DOMAIN", text);
    }
    let masks: Vec<_> = (layout.shares.iter())
        .map(|share| format!("0x{}", cpus::mask(&share.cpus)))
        .collect();
    let (masks, reason) = (masks.join(","), "Intel MPI: each local rank's CPUs");
    out.set_unless(&intel, "I_MPI_PIN_DOMAIN", format!("[{masks}]"), reason);
}

/// It has no variable for the ranks on each host, and `HYDRA_BINDING` does not get through ssh.
fn describe_mpich(each: Option<usize>, layout: &Layout, out: &mut Settings) {
    let mut flags = Vec::from_iter(each.map(|ranks| format!("-ppn {ranks}")));
    if layout.unbound.is_none() {
        let lists: Vec<_> = (layout.shares.iter())
            .map(|share| cpus::join(&share.cpus, "+"))
            .collect();
        let binding = format!("user:{}", lists.join(","));
        if out.user.get("HYDRA_BINDING").is_none() {
            flags.push(format!("-bind-to {binding}"));
        }
        let reason = "MPICH: each local rank's CPUs, on the host of mpiexec";
        out.set("HYDRA_BINDING", binding, reason);
    }
    let reason = "for MPICH's command line: ranks on each host, and their CPUs";
    out.set("ALCOLL_MPICH_FLAGS", flags.join(" "), reason);
}

fn describe_open_mpi(each: Option<usize>, layout: &Layout, out: &mut Settings) {
    let names @ [mapping_4, binding_4, mapping_5, binding_5] = [
        "OMPI_MCA_rmaps_base_mapping_policy",
        "OMPI_MCA_hwloc_base_binding_policy",
        "PRTE_MCA_rmaps_default_mapping_policy",
        "PRTE_MCA_hwloc_default_binding_policy",
    ];
    let by = each.map_or("slot".to_owned(), |ranks| format!("ppr:{ranks}:node"));
    let mut flags = Vec::new();
    if let Some(cores) = layout.stride {
        let bound = format!("{by}:PE={cores}");
        if names.iter().all(|name| out.user.get(name).is_none()) {
            flags.push(format!("--map-by {bound} --bind-to core"));
        }
        let reason = "Open MPI 4's ranks on each host, and cores of each";
        out.set_unless(&names, mapping_4, bound, reason);
    } else {
        out.set_unless(&names, mapping_4, &by, "Open MPI 4's ranks on each host");
        out.set_unless(&names, binding_4, "none", "Open MPI 4 binds no rank");
        if layout.unbound.is_none() {
            let text =
                "Open MPI has no variable for shares of unequal size. alcoll run binds them.";
            out.note("--bind", text);
        }
    }
    // Version 5 takes a number of cores only on its command line.
    out.set_unless(&names, mapping_5, &by, "Open MPI 5's ranks on each host");
    let reason = "Open MPI 5 binds no rank, unless ALCOLL_OPENMPI_FLAGS does";
    out.set_unless(&names, binding_5, "none", reason);

    // Its variable for this cannot be combined with -x, which the user's line may have.
    let launchers = [
        "OMPI_",
        "PRTE_",
        "I_MPI_",
        "HYDRA_",
        "MPIR_",
        "ALCOLL_HOSTS",
    ];
    let for_ranks = (out.variables.iter()).filter(|setting| {
        !launchers
            .iter()
            .any(|start| setting.name.starts_with(start))
    });
    flags.extend(for_ranks.map(|setting| format!("-x {}", setting.name)));
    flags.extend(
        out.user
            .get("ALCOLL_SECRET")
            .map(|_| "-x ALCOLL_SECRET".into()),
    );
    let reason = "for Open MPI's command line: ranks' cores, and variables for the other hosts";
    out.set("ALCOLL_OPENMPI_FLAGS", flags.join(" "), reason);
}
