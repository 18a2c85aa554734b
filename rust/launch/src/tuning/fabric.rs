//! The network, and how each library is told about it.

use std::net::IpAddr;

use super::settings::Settings;
use crate::interfaces::{Interface, Subnet};

/// The kind of network between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Network {
    /// Each library finds the fastest.
    #[default]
    Auto,
    /// Sockets.
    Tcp,
    /// InfiniBand or RoCE.
    Ib,
    /// Omni-Path.
    Opa,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
}

/// The names of the algorithms of `MPI_Iallreduce` in Intel MPI's order, which numbers them from 1,
/// each with Open MPI's number and MPICH's name if they have it.
pub const IALLREDUCE_ALGORITHMS: [(&str, Option<&str>, Option<&str>); 8] = [
    (
        "recursive_doubling",
        Some("4"),
        Some("sched_recursive_doubling"),
    ),
    (
        "rabenseifner",
        Some("3"),
        Some("sched_reduce_scatter_allgather"),
    ),
    ("reduce_bcast", None, Some("sched_naive")),
    ("ring", Some("1"), Some("tsp_ring")),
    ("knomial", None, Some("tsp_tree")),
    ("binomial", Some("2"), None),
    ("nreduce", None, None),
    ("nreduce_accumulate", None, None),
];

/// What the user asked of the communication libraries.
#[derive(Clone, Debug, Default)]
pub struct Fabric {
    /// The kind of network.
    pub network: Network,
    /// The IP interface, by name.
    pub interface: Option<String>,
    /// The IP interface, by its network.
    pub netmask: Option<Subnet>,
    /// A value of `CCL_PRIORITY`.
    pub priority: Option<String>,
    /// The size from which messages were to have priority.
    pub priority_threshold: Option<u64>,
    /// An index into `IALLREDUCE_ALGORITHMS`.
    pub iallreduce: Option<usize>,
    /// Whether libraries log what they choose.
    pub debug: bool,
}

impl Fabric {
    /// The settings that do not depend on the host.
    pub(super) fn describe(&self, out: &mut Settings) {
        self.describe_network(out);
        let subnet = self.netmask.map(|subnet| subnet.to_string());
        if let Some(choice) = self.interface.clone().or(subnet) {
            let rival = ["OMPI_MCA_btl_tcp_if_exclude"];
            out.set_unless(
                &rival,
                "OMPI_MCA_btl_tcp_if_include",
                choice,
                "Open MPI's TCP traffic",
            );
        }
        if let Some(mode) = &self.priority {
            out.set(
                "CCL_PRIORITY",
                mode,
                "the order of oneCCL's operations; was MLSL_MSG_PRIORITY",
            );
            out.note("--priority", "MPI and NCCL have no equivalent.");
        }
        if self.priority_threshold.is_some() {
            out.note(
                "--priority-threshold",
                "MLSL_MSG_PRIORITY_THRESHOLD has no modern equivalent: oneCCL gives priority to \
                 messages of every size.",
            );
        }
        if let Some(index) = self.iallreduce {
            describe_iallreduce(index, out);
        }
        if self.debug {
            out.set("ALCOLL_LOG", "info", "alcoll logs its backend");
            out.set(
                "I_MPI_DEBUG",
                5,
                "Intel MPI logs its provider, pinning and variables",
            );
            out.set(
                "OMPI_MCA_pml_base_verbose",
                10,
                "Open MPI logs its choice of transport",
            );
            out.set(
                "MPIR_CVAR_DEBUG_SUMMARY",
                1,
                "MPICH logs its choice of transport",
            );
            out.set(
                "CCL_LOG_LEVEL",
                "info",
                "oneCCL logs its settings; was MLSL_LOG_LEVEL",
            );
            out.set("NCCL_DEBUG", "INFO", "NCCL logs its network and topology");
        }
    }

    fn describe_network(&self, out: &mut Settings) {
        let (provider, pml) = match self.network {
            Network::Auto => return,
            Network::Tcp => ("tcp", "ob1"),
            Network::Ib => ("verbs", "ucx"),
            Network::Opa => ("psm2", "cm"),
            Network::Efa => ("efa", "cm"),
        };
        out.set(
            "I_MPI_FABRICS",
            "shm:ofi",
            "Intel MPI: shared memory, and libfabric between hosts",
        );
        let reason = "Intel MPI's libfabric provider; was I_MPI_TMI_PROVIDER";
        out.set_unless(&["FI_PROVIDER"], "I_MPI_OFI_PROVIDER", provider, reason);
        let reason = "the libfabric provider of MPICH, oneCCL and others";
        out.set_unless(&["I_MPI_OFI_PROVIDER"], "FI_PROVIDER", provider, reason);
        out.note(
            "I_MPI_FALLBACK",
            "It has no modern equivalent: Intel MPI never falls back.",
        );
        out.set(
            "OMPI_MCA_pml",
            pml,
            "Open MPI's messaging layer for this network",
        );
        match self.network {
            Network::Auto => {}
            Network::Tcp => {
                // Open MPI 5 takes 4's name for shared memory, and 4 rejects 5's.
                out.set(
                    "OMPI_MCA_btl",
                    "self,vader,tcp",
                    "Open MPI: shared memory and TCP",
                );
                out.set(
                    "UCX_TLS",
                    "self,sm,tcp",
                    "MPICH over UCX: shared memory and TCP",
                );
                out.set("NCCL_NET", "Socket", "NCCL uses TCP between hosts");
            }
            Network::Ib => out.set("NCCL_NET", "IB", "NCCL uses verbs, and fails without them"),
            Network::Opa => {
                out.set(
                    "OMPI_MCA_mtl",
                    "psm2,ofi",
                    "Open MPI: PSM2, directly or by libfabric",
                );
                out.set(
                    "HFI_NO_CPUAFFINITY",
                    1,
                    "PSM2 leaves the rank's affinity alone",
                );
                out.note(
                    "NCCL_NET",
                    "NCCL has no PSM2 transport. It finds verbs or TCP itself.",
                );
            }
            Network::Efa => {
                out.set(
                    "OMPI_MCA_mtl",
                    "ofi",
                    "Open MPI reaches EFA through libfabric",
                );
                out.note(
                    "NCCL_NET",
                    "NCCL needs the aws-ofi-nccl plugin, which it finds itself.",
                );
            }
        }
    }

    /// The settings that need the interface's name, which may differ from host to host.
    pub(super) fn describe_interface(
        &self,
        interfaces: &[Interface],
        out: &mut Settings,
    ) -> Result<(), String> {
        let found = self.find_interface(interfaces);
        // A name holds for the job's hosts even if this one lacks it.
        if let Some(name) = self.interface.as_deref().or(found.clone().unwrap_or(None)) {
            self.name_interface(name, out);
        }
        found.map(drop)
    }

    fn name_interface(&self, name: &str, out: &mut Settings) {
        out.set(
            "FI_TCP_IFACE",
            name,
            "libfabric's TCP traffic; was I_MPI_TCP_NETMASK",
        );
        match self.network {
            Network::Ib => out.set("FI_VERBS_IFACE", name, "libfabric's verbs connections"),
            // On another network this would hide the adapter from UCX.
            Network::Tcp => out.set("UCX_NET_DEVICES", name, "the TCP traffic of MPICH over UCX"),
            _ => {}
        }
        out.set("ALCOLL_INTERFACE", name, "the links of backend tcp");
        out.set("CCL_KVS_IFACE", name, "oneCCL's start-up traffic");
        out.set(
            "NCCL_SOCKET_IFNAME",
            format!("={name}"),
            "NCCL's sockets; = makes it exact",
        );
    }

    /// Only where the launcher's host has the interface: a login node may not.
    pub(super) fn describe_launchers(&self, interfaces: &[Interface], out: &mut Settings) {
        if let Ok(Some(name)) = self.find_interface(interfaces) {
            out.set(
                "I_MPI_HYDRA_IFACE",
                name,
                "the traffic of Intel MPI's launcher",
            );
            out.set("HYDRA_IFACE", name, "the traffic of MPICH's launcher");
        }
    }

    /// `None` if none was asked for.
    fn find_interface<'a>(&self, interfaces: &'a [Interface]) -> Result<Option<&'a str>, String> {
        let mut all = interfaces.iter();
        let (found, wanted) = match (&self.interface, self.netmask) {
            (Some(name), _) => (
                all.find(|(ours, _)| ours == name),
                format!("named {name:?}"),
            ),
            (None, Some(subnet)) => (
                all.find(|(_, ours)| matches!(ours, IpAddr::V4(ours) if subnet.contains(*ours))),
                format!("in {subnet}"),
            ),
            (None, None) => return Ok(None),
        };
        found.map(|(name, _)| Some(name.as_str())).ok_or_else(|| {
            let known = interfaces
                .iter()
                .map(|(name, address)| format!("{name} ({address})"));
            let known = known.collect::<Vec<_>>().join(", ");
            format!("this host has no interface {wanted}, only {known}")
        })
    }
}

fn describe_iallreduce(index: usize, out: &mut Settings) {
    let (name, open_mpi, mpich) = IALLREDUCE_ALGORITHMS[index];
    let intel = (index + 1).to_string();
    for (library, variable, value) in [
        ("Intel MPI", "I_MPI_ADJUST_IALLREDUCE", Some(&*intel)),
        (
            "Open MPI",
            "OMPI_MCA_coll_libnbc_iallreduce_algorithm",
            open_mpi,
        ),
        ("MPICH", "MPIR_CVAR_IALLREDUCE_INTRA_ALGORITHM", mpich),
    ] {
        match value {
            Some(value) => out.set(
                variable,
                value,
                &format!("{library}'s MPI_Iallreduce: {name}"),
            ),
            None => out.note(
                "--iallreduce",
                format!("{library} has no equivalent of {name}."),
            ),
        }
    }
}
