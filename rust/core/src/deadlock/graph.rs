//! The decision: who is stuck, by the reports alone.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::report::{Awaited, Report};

/// The blocked ranks, by their numbers in the world.
pub(super) type Reports = BTreeMap<usize, Arc<Report>>;

/// Who waits for whom, among the ranks that can never go on.
pub(super) struct Stuck<'a> {
    reports: BTreeMap<usize, &'a Report>,
    /// By key of a call: the stuck ranks that withhold it.
    holders: HashMap<u64, BTreeSet<usize>>,
    /// By key of a call: the ranks that wait for it, stuck or not.
    waiters: HashMap<u64, Vec<usize>>,
}

impl<'a> Stuck<'a> {
    /// Starts from all, and takes out each rank with a wait that no rank still in withholds.
    pub fn among(all: &'a Reports) -> Self {
        let mut stuck = Self {
            reports: all.iter().map(|(&rank, it)| (rank, &**it)).collect(),
            holders: HashMap::new(),
            waiters: HashMap::new(),
        };
        for (&rank, report) in all {
            for &key in &report.withheld {
                stuck.holders.entry(key).or_default().insert(rank);
            }
            for call in report.calls() {
                stuck.waiters.entry(call.key()).or_default().push(rank);
            }
        }
        let mut doubted: Vec<_> = all.keys().copied().collect();
        while let Some(rank) = doubted.pop() {
            let may_go_on = |it: &&Report| it.waits.iter().any(|wait| stuck.holder(wait).is_none());
            let Some(report) = stuck.reports.get(&rank).copied().filter(may_go_on) else {
                continue;
            };
            stuck.reports.remove(&rank);
            for key in &report.withheld {
                let holders = stuck.holders.entry(*key).or_default();
                if holders.remove(&rank) && holders.is_empty() {
                    doubted.extend(stuck.waiters.get(key).into_iter().flatten());
                }
            }
        }
        stuck
    }

    /// The stuck ranks that withhold a call.
    pub fn holders_of(&self, call: &Awaited) -> Option<&BTreeSet<usize>> {
        self.holders.get(&call.key()).filter(|it| !it.is_empty())
    }

    /// The lowest stuck rank that keeps a wait from ending.
    fn holder(&self, wait: &[Awaited]) -> Option<usize> {
        let firsts = wait
            .iter()
            .filter_map(|call| self.holders_of(call)?.first());
        firsts.min().copied()
    }

    /// The ranks that `rank` comes to by following each wait to its lowest holder, if it is among
    /// them. They are stuck whatever the others do. In every deadlock there is such a set, all of
    /// whose members find the same.
    pub fn cycle_of(&self, rank: usize) -> Option<BTreeSet<usize>> {
        let (mut cycle, mut next) = (BTreeSet::new(), vec![rank]);
        while let Some(rank) = next.pop() {
            let waits = self.reports.get(&rank)?.waits.iter();
            let holders = waits.filter_map(|wait| self.holder(wait));
            next.extend(holders.filter(|&holder| cycle.insert(holder)));
        }
        cycle.contains(&rank).then_some(cycle)
    }

    /// The stuck ranks that have to do with `rank`, as holders or as waiters at any remove.
    pub fn around(&self, rank: usize) -> BTreeMap<usize, &'a Report> {
        let (mut found, mut keys, mut next) = (BTreeMap::new(), BTreeSet::new(), vec![rank]);
        while let Some(rank) = next.pop() {
            let Some(&report) = self.reports.get(&rank) else {
                continue;
            };
            if found.insert(rank, report).is_none() {
                let own = report.calls().map(Awaited::key);
                for key in own.chain(report.withheld.iter().copied()) {
                    if keys.insert(key) {
                        next.extend(self.holders.get(&key).into_iter().flatten());
                        next.extend(self.waiters.get(&key).into_iter().flatten());
                    }
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, btree_set, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::deadlock::Condition;

    fn call(number: u64) -> Awaited {
        Awaited {
            communicator: 0,
            condition: Condition::Collective(number),
            text: String::new(),
        }
    }

    fn reports() -> impl Strategy<Value = Reports> {
        let waits = vec(vec((0..6_u64).prop_map(call), 1..3), 1..3);
        let report = (waits, btree_set(0..6_u64, 0..4)).prop_map(|(waits, withheld)| {
            Arc::new(Report {
                waits,
                withheld: withheld.into_iter().map(|it| call(it).key()).collect(),
                confirmed: 0,
            })
        });
        btree_map(0..9_usize, report, 0..7)
    }

    /// The definition: each wait of each of them is withheld by one of them.
    fn is_closed(all: &Reports, ranks: &BTreeSet<usize>) -> bool {
        let is_withheld = |call: &Awaited| {
            ranks
                .iter()
                .any(|it| all[it].withheld.contains(&call.key()))
        };
        let mut waits = ranks.iter().flat_map(|rank| &all[rank].waits);
        waits.all(|wait| wait.iter().any(is_withheld))
    }

    proptest! {
        #[test]
        fn the_stuck_are_the_union_of_all_closed_sets(all in reports()) {
            let subset = |bits: usize| {
                let chosen = all.keys().enumerate().filter(|(place, _)| bits >> place & 1 == 1);
                chosen.map(|(_, &rank)| rank).collect()
            };
            let closed = (0..1 << all.len()).map(subset).filter(|it| is_closed(&all, it));
            let union: BTreeSet<_> = closed.flatten().collect();
            prop_assert_eq!(Stuck::among(&all).reports.into_keys().collect::<BTreeSet<_>>(), union);
        }

        #[test]
        fn cycles_are_closed_and_one_is_agreed_on(all in reports()) {
            let stuck = Stuck::among(&all);
            let cycles: Vec<_> = all.keys().filter_map(|&rank| stuck.cycle_of(rank)).collect();
            prop_assert!(cycles.iter().all(|cycle| is_closed(&all, cycle)));
            let is_agreed = |cycle: &BTreeSet<_>| cycle.iter().all(|&it| stuck.cycle_of(it).as_ref() == Some(cycle));
            prop_assert_eq!(cycles.iter().any(is_agreed), !stuck.reports.is_empty());
        }
    }
}
