//! One rank's part in the two rounds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::explanation::explain;
use super::graph::{Reports, Stuck};
use super::report::{Awaited, Report, Wait};
use crate::call::signature::mix;
use crate::{Audience, Bulletin, Error, ErrorKind, Peers};

/// Steps for which a rank is blocked before it confirms, so that the error can name ranks that
/// came a little later. With ten steps a second, that is two seconds.
const SETTLING_STEPS: u32 = 20;

/// A bulletin's version counts the times that its rank was blocked, and below that its revisions.
const REVISION_BITS: u32 = 24;

/// The most calls that a report says it withholds. Leaving some out can only hide a deadlock.
const MOST_WITHHELD: usize = 1024;

/// What a rank has found in its own communicators.
pub(crate) struct Finding<'a> {
    /// Its number in the world.
    pub rank: usize,
    pub waits: Vec<Wait>,
    /// The ranks of the world with which those are messages.
    pub partners: Vec<usize>,
    /// Whether a call cannot end before this rank makes a further one.
    pub withholds: &'a dyn Fn(&Awaited) -> bool,
}

#[derive(Default)]
pub(crate) struct Detector {
    version: u64,
    episode: Option<Episode>,
}

/// For as long as a rank is blocked in the same calls.
#[derive(Default)]
struct Episode {
    steps: u32,
    own: Report,
    bytes: Arc<[u8]>,
    reports: Reports,
    versions: BTreeMap<usize, u64>,
    /// The calls of all reports, by key.
    calls: BTreeMap<u64, Awaited>,
    /// Whether some blocked rank waits for another. Until then, reports need not travel far.
    relays: bool,
}

impl Detector {
    /// The communicators of the calls that this rank is blocked in or withholds.
    pub fn involved(&self) -> BTreeSet<u64> {
        let calls = self.episode.iter().flat_map(|Episode { own, calls, .. }| {
            let withheld = own.withheld.iter().filter_map(|key| calls.get(key));
            own.calls().chain(withheld)
        });
        calls.map(|call| call.communicator).collect()
    }

    /// For a rank that is not blocked, or no longer.
    pub fn withdraw(&mut self, rank: usize, peers: &dyn Peers) {
        if self.episode.take().is_some() {
            self.version = ((self.version >> REVISION_BITS) + 1) << REVISION_BITS;
            let (version, bytes) = (self.version, Arc::default());
            peers.post(
                Bulletin {
                    rank,
                    version,
                    bytes,
                },
                &Audience::default(),
            );
        }
    }

    /// For a rank that is blocked, ten times a second. Gives the error once it is in a deadlock.
    pub fn step(&mut self, finding: Finding<'_>, peers: &dyn Peers) -> Option<Error> {
        let rank = finding.rank;
        if (self.episode.as_ref()).is_some_and(|it| it.own.waits != finding.waits) {
            self.withdraw(rank, peers);
        }
        let episode = self.episode.get_or_insert_default();
        episode.steps = episode.steps.saturating_add(1);
        let has_news = episode.read(rank, peers);
        let mut own = Report {
            waits: finding.waits,
            withheld: Vec::new(),
            confirmed: episode.own.confirmed,
        };
        own.calls().for_each(|call| note(&mut episode.calls, call));
        let withheld = episode.calls.iter().filter(|it| (finding.withholds)(it.1));
        own.withheld = withheld.map(|(&key, _)| key).take(MOST_WITHHELD).collect();
        episode.relays |= !own.withheld.is_empty();

        let mut verdict = None;
        let has_changed = has_news || own != episode.own;
        if episode.steps == SETTLING_STEPS || (episode.steps > SETTLING_STEPS && has_changed) {
            episode.reports.insert(rank, Arc::new(own.clone()));
            episode.versions.insert(rank, self.version);
            (own.confirmed, verdict) = episode.decide(rank);
        }
        if own != episode.own {
            self.version += 1;
            (episode.bytes, episode.own) = (own.to_bytes().into(), own);
        }
        // Other ranks take a report with no bytes for that of a rank that is not blocked.
        let bytes = Some(episode.bytes.clone()).filter(|it| it.len() <= Bulletin::LIMIT);
        let audience = Audience {
            partners: finding.partners,
            relays: episode.relays,
        };
        let (version, bytes) = (self.version, bytes.unwrap_or_default());
        peers.post(
            Bulletin {
                rank,
                version,
                bytes,
            },
            &audience,
        );
        verdict
    }
}

fn note(calls: &mut BTreeMap<u64, Awaited>, call: &Awaited) {
    calls.entry(call.key()).or_insert_with(|| call.clone());
}

impl Episode {
    /// Takes in the bulletins that are new, and tells whether there were any.
    fn read(&mut self, own: usize, peers: &dyn Peers) -> bool {
        let is_new = |rank, version| rank != own && self.versions.get(&rank) < Some(&version);
        let news = peers.bulletins(&is_new);
        let mut parsed = HashMap::new();
        for Bulletin {
            rank,
            version,
            bytes,
        } in &news
        {
            self.versions.insert(*rank, *version);
            let parse = || Report::from_bytes(bytes).map(Arc::new);
            match parsed.entry(bytes).or_insert_with(parse) {
                Some(report) => self.reports.insert(*rank, report.clone()),
                None => self.reports.remove(rank),
            };
        }
        if !news.is_empty() {
            self.calls.clear();
            for report in self.reports.values() {
                self.relays |= !report.withheld.is_empty();
                report.calls().for_each(|call| note(&mut self.calls, call));
            }
        }
        !news.is_empty()
    }

    /// The digest of this rank's cycle, and the error if all others in it have confirmed the same.
    /// Each was then still blocked after it had heard that all were.
    fn decide(&self, rank: usize) -> (u64, Option<Error>) {
        let stuck = Stuck::among(&self.reports);
        let Some(cycle) = stuck.cycle_of(rank) else {
            return (0, None);
        };
        let add = |hash, rank: &usize| {
            mix(
                mix(hash, *rank as u64),
                self.versions[rank] >> REVISION_BITS,
            )
        };
        let digest = cycle.iter().fold(0, add).max(1);
        let has_confirmed =
            |other: &usize| *other == rank || self.reports[other].confirmed == digest;
        let error = || Error::new(ErrorKind::Deadlock, explain(&stuck, rank));
        (digest, cycle.iter().all(has_confirmed).then(error))
    }
}
