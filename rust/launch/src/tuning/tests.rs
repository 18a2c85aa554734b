use std::collections::HashMap;

use super::*;
use crate::placement::Binding;
use crate::placement::tests::{machine, only};
use crate::{Identity, Launcher};

fn user(pairs: &[(&str, &str)]) -> Variables {
    pairs
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect()
}

type Values = HashMap<&'static str, String>;

/// Local rank 1 of `ranks`.
fn setup(
    tuning: &Tuning,
    topology: Topology,
    (ranks, binding): (usize, Binding),
    theirs: &[(&str, &str)],
) -> (Option<Vec<usize>>, Values) {
    let identity = Identity {
        launcher: Launcher::Hydra,
        rank: 1,
        size: 2 * ranks,
        local_rank: 1,
        local_size: ranks,
        job: String::new(),
    };
    let setup = RankSetup::new(tuning, &identity, topology, binding, &user(theirs)).unwrap();
    (setup.cpus, setup.variables.into_iter().collect())
}

/// The second of two ranks on two sockets of 8 cores.
fn second(tuning: &Tuning, theirs: &[(&str, &str)]) -> (Option<Vec<usize>>, Values) {
    setup(tuning, machine(2, 1, 8, 1), (2, Binding::Inherited), theirs)
}

#[test]
fn a_rank_is_told_its_threads_workers_and_loaders() {
    let (cpus, values) = second(&Tuning::default(), &[]);
    assert_eq!(cpus, Some((8..15).collect()));
    let expected = [
        ("OMP_NUM_THREADS", "6"),
        ("OMP_PLACES", "{8,9,10,11,12,13,14},{9},{10},{11},{12},{13}"),
        ("OMP_PROC_BIND", "close"),
        ("ALCOLL_PROGRESS_CPU", "15"),
        ("ALCOLL_LOADER_CPUS", "6;14"),
        ("CCL_WORKER_COUNT", "1"),
        ("CCL_WORKER_AFFINITY", "7,15"),
        ("UCX_DEBUG_SIGNO", "0"),
    ];
    assert_eq!(
        values,
        expected
            .map(|(name, value)| (name, value.to_owned()))
            .into()
    );
    let strict = Tuning {
        pin_threads: true,
        ..Tuning::default()
    };
    assert_eq!(
        second(&strict, &[]).1["OMP_PLACES"],
        "{8,14},{9},{10},{11},{12},{13}"
    );
}

#[test]
fn the_users_variables_win_and_the_rest_fits_them() {
    let with = |name, value| second(&Tuning::default(), &[(name, value)]);
    let (cpus, values) = with("OMP_NUM_THREADS", "8");
    assert_eq!(cpus, Some((8..16).collect()));
    assert!(!values.contains_key("OMP_NUM_THREADS") && !values.contains_key("CCL_WORKER_COUNT"));
    for unfit in ["2", "99", "4,2"] {
        let values = with("OMP_NUM_THREADS", unfit).1;
        assert!(!values.contains_key("OMP_NUM_THREADS") && !values.contains_key("OMP_PLACES"));
    }
    assert_eq!(with("OMP_NUM_THREADS", "").1["OMP_NUM_THREADS"], "6");
    assert_eq!(
        with("CCL_WORKER_COUNT", "2").1["CCL_WORKER_AFFINITY"],
        "6,7,14,15"
    );
    assert!(
        !with("CCL_WORKER_COUNT", "9")
            .1
            .contains_key("CCL_WORKER_AFFINITY")
    );
    assert!(
        !with("CCL_WORKER_AFFINITY", "auto")
            .1
            .contains_key("CCL_WORKER_COUNT")
    );
    let (cpus, values) = with("KMP_AFFINITY", "compact");
    assert!(cpus.is_some() && !values.contains_key("OMP_PLACES"));
    assert_eq!(with("GOMP_CPU_AFFINITY", "0-7").0, None);
}

#[test]
fn a_launchers_binding_is_kept_and_threads_fit_it() {
    let socket = only(machine(2, 1, 8, 1), |cpu| cpu >= 8);
    let within = |ranks, sharers| {
        setup(
            &Tuning::default(),
            socket.clone(),
            (ranks, Binding::Chosen { sharers }),
            &[],
        )
    };
    let (cpus, values) = within(2, 1);
    assert_eq!((cpus, &*values["OMP_NUM_THREADS"]), (None, "6"));
    assert_eq!(values["CCL_WORKER_AFFINITY"], "15,15");
    let shared = [("OMP_NUM_THREADS", "4"), ("UCX_DEBUG_SIGNO", "0")];
    let shared = shared.map(|(name, value)| (name, value.to_owned()));
    assert_eq!(within(4, 2), (None, shared.into()));
}

#[test]
fn pin_domains_for_each_mpi() {
    let domains = |ranks| {
        let layout =
            Layout::new(&machine(2, 1, 4, 2), ranks, &PlacementOptions::default()).unwrap();
        let mut out = Settings::new(&user(&[]));
        launchers::describe_domains(&[("a".into(), ranks)], &layout, &mut out);
        out.pairs().collect::<Values>()
    };
    let even = domains(2);
    assert_eq!(even["I_MPI_PIN_DOMAIN"], "[0x707,0x7070]");
    assert_eq!(even["HYDRA_BINDING"], "user:0+1+2+8+9+10,4+5+6+12+13+14");
    let mpich = format!("-ppn 2 -bind-to {}", even["HYDRA_BINDING"]);
    assert_eq!(even["ALCOLL_MPICH_FLAGS"], mpich);
    assert_eq!(
        even["OMPI_MCA_rmaps_base_mapping_policy"],
        "ppr:2:node:PE=4"
    );
    assert_eq!(
        even["ALCOLL_OPENMPI_FLAGS"],
        "--map-by ppr:2:node:PE=4 --bind-to core"
    );
    assert_eq!(domains(3)["OMPI_MCA_hwloc_base_binding_policy"], "none");
    assert_eq!(domains(17)["I_MPI_PIN"], "0");

    let layout = Layout::new(&machine(2, 1, 4, 2), 2, &PlacementOptions::default()).unwrap();
    let mut uneven = Settings::new(&user(&[]));
    launchers::describe_domains(&[("a".into(), 2), ("b".into(), 1)], &layout, &mut uneven);
    assert!(uneven.pairs().all(|(name, _)| name != "I_MPI_PIN_DOMAIN"));
}

#[test]
fn a_netmask_finds_the_interface_or_names_those_there_are() {
    let interfaces = [("lo", "127.0.0.1"), ("ib0", "fe80::1"), ("ib0", "10.1.2.3")];
    let interfaces = interfaces.map(|(name, address)| (name.into(), address.parse().unwrap()));
    let within = |prefix| {
        let netmask = Some(Subnet {
            address: [10, 1, 0, 0].into(),
            prefix,
        });
        let mut out = Settings::new(&user(&[]));
        let fabric = Fabric {
            netmask,
            ..Fabric::default()
        };
        fabric
            .describe_interface(&interfaces, &mut out)
            .map(|()| out.pairs().collect::<Values>())
    };
    assert_eq!(within(22).unwrap()["NCCL_SOCKET_IFNAME"], "=ib0");
    let error = within(23).unwrap_err();
    assert!(
        error.contains("10.1.0.0/23") && error.contains("ib0 (10.1.2.3)"),
        "{error}"
    );
}

#[test]
fn a_provider_of_the_users_is_not_overruled_under_another_name() {
    let fabric = Fabric {
        network: Network::Ib,
        ..Fabric::default()
    };
    let tuning = Tuning {
        fabric,
        ..Tuning::default()
    };
    for name in ["FI_PROVIDER", "I_MPI_OFI_PROVIDER"] {
        let settings = tuning.for_job(&user(&[(name, "mlx")]));
        assert!(settings.pairs().all(|(_, value)| value != "verbs"));
    }
}
