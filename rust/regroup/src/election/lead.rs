//! What the leader does: it gathers the ranks, proposes, and decides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Election, Exit, GRACE, Suspicion};
use crate::message::{Message, Minority, Proposal};
use crate::view::Change;

pub struct Leading {
    since: Duration,
    /// The ranks that are not suspected, and those of them that do not follow yet.
    voters: BTreeSet<usize>,
    awaited: BTreeSet<usize>,
    round: Option<Round>,
    proposals: u32,
    /// What an earlier leader may have decided. It is known once all voters follow.
    inherited: Option<Option<Arc<Change>>>,
}

struct Round {
    proposal: Arc<Proposal>,
    since: Duration,
    missing: BTreeSet<usize>,
    /// Pairs of voters that reach the leader, and not each other.
    gaps: Vec<[usize; 2]>,
}

/// Few ranks that are in all the pairs between them. Of equals, the highest goes first.
fn cover(mut pairs: Vec<[usize; 2]>, spared: usize) -> Vec<usize> {
    let mut chosen = Vec::new();
    loop {
        let mut counts = BTreeMap::<_, usize>::new();
        let ranks = pairs.as_flattened().iter().filter(|&&it| it != spared);
        ranks.for_each(|&rank| *counts.entry(rank).or_default() += 1);
        let Some((rank, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else {
            return chosen;
        };
        pairs.retain(|pair| !pair.contains(&rank));
        chosen.push(rank);
    }
}

impl Election {
    pub(super) fn count_vote(&mut self, from: usize, number: u32, unreached: &[usize]) {
        let round = self.leading.as_mut().and_then(|it| it.round.as_mut());
        if let Some(round) = round.filter(|it| it.proposal.ballot.1 == number) {
            round.missing.remove(&from);
            round.gaps.extend(unreached.iter().map(|&to| [from, to]));
        }
    }

    fn begin_to_lead(&mut self) -> Leading {
        let news = self.news();
        // A rank that is only suspected may turn out to be dead, which counts for more.
        (0..self.size).for_each(|rank| self.ask(rank, Message::Lead(news.clone())));
        let others = BTreeSet::from_iter(self.rank + 1..self.size);
        Leading {
            since: self.now,
            awaited: others.clone(),
            voters: others,
            round: None,
            proposals: 0,
            inherited: None,
        }
    }

    pub(super) fn lead(&mut self, silence: Duration) {
        let mut leading = (self.leading.take()).unwrap_or_else(|| self.begin_to_lead());
        (leading.awaited).retain(|rank| !self.followers.contains(rank));
        // A voter needs time to find that absent ranks are unreachable.
        let is_stale = |it: &&Round| self.now - it.since >= silence.saturating_add(GRACE);
        let mute = leading.round.iter().filter(is_stale);
        let late: Vec<_> = (leading.awaited.iter().filter(|&&rank| self.is_late(rank)))
            .chain(
                mute.flat_map(|it| &it.missing)
                    .filter(|&&it| it != self.rank),
            )
            .copied()
            .collect();
        late.into_iter().for_each(|rank| self.suspect(rank));
        let before = leading.voters.len();
        (leading.voters).retain(|&rank| self.suspicion(rank).is_none());
        if leading.voters.len() < before {
            (leading.awaited).retain(|rank| leading.voters.contains(rank));
            leading.round = None;
        }
        if leading.awaited.is_empty() && leading.round.is_none() {
            self.propose(&mut leading);
        }
        self.leading = Some(leading);
        self.vote();
        let Some(Leading {
            round: Some(round),
            inherited,
            ..
        }) = &self.leading
        else {
            return;
        };
        if !round.missing.is_empty() {
            return;
        }
        if round.gaps.is_empty() || matches!(inherited, Some(Some(_))) {
            self.decide(round.proposal.change.clone());
        } else {
            // Their world would only fail again.
            let dropped = cover(round.gaps.clone(), self.rank);
            dropped.into_iter().for_each(|rank| self.suspect(rank));
        }
    }

    fn propose(&mut self, leading: &mut Leading) {
        let is_absent = |rank: &usize| *rank != self.rank && !leading.voters.contains(rank);
        let lost: Vec<_> = (0..self.size).filter(is_absent).collect();
        let (dead, elsewhere): (Vec<_>, Vec<_>) = lost.iter().partition(|&rank| {
            self.suspicion(*rank) == Some(Suspicion::Dead) && !self.cut_off.contains(rank)
        });
        let present: Vec<_> = (0..self.size).filter(|rank| !is_absent(rank)).collect();
        let wins_tie = elsewhere.first().is_none_or(|&lowest| self.rank < lowest);
        if present.len() + usize::from(wins_tie) <= elsewhere.len() {
            // Until then, some of the others may yet be found dead.
            if self.now - leading.since >= GRACE / 4 {
                let minority = Arc::new(Minority { present, elsewhere });
                for &rank in &leading.voters {
                    self.send(rank, Message::Refuse(minority.clone()));
                }
                self.outcome = Some(Err(Exit::Outnumbered(minority)));
            }
            return;
        }
        // This leader's own earlier proposals bind nobody: it knows that it has decided none.
        let latest = || self.latest.as_ref().map(|it| it.change.clone());
        let inherited = leading.inherited.get_or_insert_with(latest).clone();
        let joined = self.newcomers.values().cloned().collect();
        let proposal = Arc::new(Proposal {
            ballot: (self.rank, leading.proposals),
            dead,
            elsewhere,
            change: inherited.unwrap_or_else(|| Arc::new(Change { lost, joined })),
        });
        leading.proposals += 1;
        for &rank in &leading.voters {
            self.send(rank, Message::Propose(proposal.clone()));
        }
        self.consider(self.rank, &proposal);
        leading.round = Some(Round {
            proposal,
            since: self.now,
            missing: present.into_iter().collect(),
            gaps: Vec::new(),
        });
    }
}
