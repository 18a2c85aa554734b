//! Text that is nearly a list of hosts or of CPUs.

use proptest::prelude::*;

use crate::placement::cpus;
use crate::{HostError, Hosts, MAX_RANKS};

const NUMBER: &str = "([0-9]|0[0-9]|4294967296|1844674407370955161[456])";

fn soup(pieces: &str) -> impl Strategy<Value = String> + use<> {
    let pattern = format!("({}){{0,8}}", pieces.replace('N', NUMBER));
    proptest::string::string_regex(&pattern).unwrap()
}

fn check(hosts: Result<Hosts, HostError>, size: Option<usize>, per_host: Option<usize>) {
    match hosts.and_then(|hosts| hosts.layout(size, per_host)) {
        Err(error) => assert!(error.to_string().len() < 1000),
        Ok(layout) => {
            let ranks: usize = layout.blocks.iter().map(|(_, ranks)| ranks).sum();
            assert!((1..=MAX_RANKS).contains(&ranks) && size.is_none_or(|size| size == ranks));
        }
    }
}

fn count() -> impl Strategy<Value = Option<usize>> {
    proptest::option::of(prop_oneof![4 => 1..6_usize, 1 => Just(usize::MAX)])
}

proptest! {
    #[test]
    fn a_hostfile_gives_the_ranks_asked_for_or_a_message(
        text in soup(r"n|\nn|,m|:N| slots=N| max_slots=N|\[N-N\]|\[N,N\]|[\[\]#:% é]"),
        size in count(),
        per_host in count(),
    ) {
        check(Hosts::from_bytes("f", format!("n{text}").as_bytes()), size, per_host);
        check(Hosts::from_list(&text), size, per_host);
    }

    #[test]
    fn so_does_a_slurm_allocation(
        nodes in r"n(\[[0-2]-[1-3]\]|,m|\[){0,2}",
        counts in [(); 2].map(|()| format!(r"({NUMBER}(\(x([0-3]|{NUMBER})\))?,?){{0,2}}"))
            .map(|pattern| proptest::string::string_regex(&pattern).unwrap()),
        size in count(),
        per_host in count(),
    ) {
        let names = ["SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE", "SLURM_TASKS_PER_NODE"];
        let variable = |name: &str| {
            let value = [&nodes, &counts[0], &counts[1]][names.iter().position(|&it| it == name)?];
            Some(value.clone()).filter(|value| !value.is_empty())
        };
        check(Hosts::from_variables(&variable).map(|found| found.unwrap().1), size, per_host);
    }

    #[test]
    fn so_does_an_lsf_allocation(
        list in soup(r" n| m| N|\[N-N\]|[\t:é]"),
        variable in prop::sample::select(&["LSB_MCPU_HOSTS", "LSB_HOSTS"]),
        size in count(),
        per_host in count(),
    ) {
        let found = Hosts::from_variables(&|name| (name == variable).then(|| format!("n{list}")));
        check(found.map(|found| found.unwrap().1), size, per_host);
    }

    #[test]
    fn cpus_that_are_read_can_be_written(text in soup(r"N|N-N|,N|0x|[-,+f é\n]")) {
        if let Some(list) = cpus::parse_list(&text) {
            prop_assert_eq!(cpus::parse_list(&cpus::join(&list, ",")), Some(list));
        }
        if let Some(list) = cpus::parse_mask(&text) {
            prop_assert_eq!(cpus::parse_mask(&cpus::mask(&list)), Some(list));
        }
    }
}
