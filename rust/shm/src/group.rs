//! The ranks of one communicator in lockstep: rounds of staged data, and the check of each call.
//!
//! In a round each rank [stages](Group::stage) a payload, and reads the others' after a
//! [`sync`](Group::sync). Rounds use two sets of areas in turn. A rank that stages in round k + 2
//! has seen all ranks post in round k + 1, so none still reads round k.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst, fence,
};

use alcoll_core::{CallSignature, Error, PollContext, Result, poll};

use crate::cores::Fit;
use crate::doorbell;
use crate::protocol::steps::Board;
use crate::protocol::tree::{Gate, Node, Tree};
use crate::segment::{AREA, FIRST_STEP, Flag, INLINE, Segment};

/// Peers whose locks one audit tests. At 20 audits a second that covers the most ranks in 1 s.
const PROBES_PER_AUDIT: usize = 64;

/// Up to this many ranks read each other's flags, whose misses overlap. More meet in a [`Tree`].
pub const FLAT: usize = 16;

/// How often one poll looks again at a missing flag, which is quicker than another poll.
const LOOKS: u32 = 16;

/// The inline bytes in the flag's own cache line.
const FIRST_LINE: usize = INLINE - 64;

pub struct Group {
    pub segment: Arc<Segment>,
    pub rank: usize,
    pub size: usize,
    /// Where the doorbells are, and each rank's number there.
    pub world: Arc<Segment>,
    pub world_ranks: Vec<usize>,
    /// The same on all ranks, so it may choose algorithms.
    pub fit: Fit,
    // Only the running collective uses these; they are atomic so that it may change threads.
    step: AtomicU32,
    word: AtomicU64,
    round: AtomicUsize,
    staged: AtomicUsize,
    /// For each set of areas, 1 while two ranks use each other's.
    rotation: [AtomicUsize; 2],
    next_probe: AtomicUsize,
    is_ahead: AtomicBool,
    draft: Draft,
}

/// An inline payload until it is posted. Peers poll the flag's cache line, and would take it away
/// between two writes that were further apart.
#[repr(align(64))]
struct Draft(UnsafeCell<[u8; INLINE]>);

// SAFETY: only the running collective uses it.
unsafe impl Sync for Draft {}

impl Board for Group {
    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn flag(&self, rank: usize, step: u32) -> &AtomicU32 {
        &self.line(rank, step).step
    }

    #[inline]
    fn wake(&self, rank: usize) {
        doorbell::wake(&self.world, self.world_ranks[rank]);
    }
}

impl Tree for Group {
    #[inline]
    fn ranks(&self) -> usize {
        self.size
    }

    #[inline]
    fn node(&self, index: usize) -> &Node {
        &self.segment.member(index).node
    }

    #[inline]
    fn gate(&self) -> &Gate {
        &self.segment.header().gate
    }
}

impl Group {
    pub fn new(
        segment: Arc<Segment>,
        rank: usize,
        world: Arc<Segment>,
        world_ranks: Vec<usize>,
    ) -> Self {
        // On several hosts, this host's first communicator is not the world that users know.
        let name = |&rank: &usize| world.world_ranks.get().map_or(rank, |names| names[rank]);
        let _ = segment
            .world_ranks
            .set(world_ranks.iter().map(name).collect());
        let (word, round, staged, rotation) = Default::default();
        let (size, step, next_probe) = (segment.size(), FIRST_STEP.into(), rank.into());
        Self {
            segment,
            rank,
            size,
            world,
            world_ranks,
            fit: Fit::Crowded,
            step,
            word,
            round,
            staged,
            rotation,
            next_probe,
            is_ahead: false.into(),
            draft: Draft([0; INLINE].into()),
        }
    }

    /// All ranks but this one, starting with the next, so that they do not all pick on one.
    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    /// This rank's place among the [`others`](Self::others) of `from`.
    #[inline]
    pub fn lane_from(&self, from: usize) -> usize {
        if self.rank > from {
            self.rank - from - 1
        } else {
            self.rank + self.size - from - 1
        }
    }

    #[inline]
    fn line(&self, rank: usize, step: u32) -> &Flag {
        // Two ranks swap their flags for the reason that they swap [areas](Self::rotate).
        let swap = usize::from(self.size == 2 && step & 2 != 0);
        &self.segment.member(rank ^ swap).flags[step as usize % 2]
    }

    /// The area of `rank` in this round.
    #[inline]
    pub fn area(&self, rank: usize) -> *mut u8 {
        let parity = self.round.load(Relaxed) % 2;
        let owner = rank ^ self.rotation[parity].load(Relaxed);
        self.segment.area(2 * owner + parity)
    }

    /// Begins a round, and gives the place for `len` bytes: beside the flag if they fit.
    #[inline]
    pub fn stage(&self, len: usize) -> *mut u8 {
        assert!(len <= AREA);
        self.round
            .store(self.round.load(Relaxed).wrapping_add(1), Relaxed);
        self.staged.store(len, Relaxed);
        match len {
            ..=INLINE => self.draft.0.get().cast(),
            _ => self.area(self.rank),
        }
    }

    #[inline]
    pub fn stage_bytes(&self, bytes: &[u8]) {
        // SAFETY: `stage` gives that many bytes, which no other rank uses now.
        unsafe {
            self.stage(bytes.len())
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    /// What `rank` staged for the step just completed. Valid until this rank posts again.
    #[inline]
    pub fn payload(&self, rank: usize) -> &[u8] {
        let line = self.line(rank, self.step.load(Relaxed));
        let len = (line.len.load(Relaxed) as usize).min(AREA);
        let data = if len <= INLINE {
            line.inline.get().cast()
        } else {
            self.area(rank)
        };
        // SAFETY: the place holds `len` bytes, and its rank leaves them alone until our next post.
        unsafe { std::slice::from_raw_parts(data, len) }
    }

    /// Ends a round, after which two ranks swap their areas; both must do so, or neither. Writing
    /// to cache lines that a core read last costs half as much as taking them back. More ranks keep
    /// their own, which lie in their own NUMA nodes.
    #[inline]
    pub fn rotate(&self) {
        if self.size == 2 {
            let rotation = &self.rotation[self.round.load(Relaxed) % 2];
            rotation.store(rotation.load(Relaxed) ^ 1, Relaxed);
        }
    }

    /// Publishes the next step, with what was staged for it and one word of the caller's.
    #[inline]
    pub fn post(&self, word: u64) {
        self.announce(self.publish(word));
    }

    /// The first half of a [`post`](Self::post), which gives the step for the second.
    #[inline(always)]
    fn publish(&self, word: u64) -> u32 {
        let step = self.step.load(Relaxed).wrapping_add(1);
        self.step.store(step, Relaxed);
        let line = self.line(self.rank, step);
        let len = self.staged.load(Relaxed);
        // SAFETY: peers are done with this flag's last payload, and nothing else uses the draft.
        unsafe {
            let (from, to) = (
                self.draft.0.get().cast::<u8>(),
                line.inline.get().cast::<u8>(),
            );
            match len {
                1..=FIRST_LINE => to.copy_from_nonoverlapping(from, FIRST_LINE),
                _ if (1..=INLINE).contains(&len) => to.copy_from_nonoverlapping(from, INLINE),
                _ => (),
            }
        }
        line.len.store(len as u32, Relaxed);
        line.fingerprint.store(word, Relaxed);
        self.word.store(word, Relaxed);
        if self.size > FLAT && self.arrive(self.rank, step, word) {
            fence(SeqCst);
            self.others().for_each(|rank| self.wake(rank));
        }
        // Beside a tree the flag only says who is late, which a rank is until it has done its part.
        Board::post(self, self.rank, step);
        step
    }

    #[inline(always)]
    fn announce(&self, step: u32) {
        if self.size <= FLAT {
            Board::announce(self, self.rank, step);
        }
    }

    /// Whether all ranks have posted `step`. Those below `known` have, and it is kept up to date.
    #[inline(always)]
    fn is_complete(&self, step: u32, known: &mut usize) -> bool {
        if self.size > FLAT {
            return self.gate().is_open(step);
        }
        while *known < self.size && (*known == self.rank || self.has_posted(*known, step)) {
            *known += 1;
        }
        *known == self.size
    }

    /// The word that all ranks posted with the step just completed, or 0 if they differ.
    #[inline(always)]
    pub fn common_word(&self) -> u64 {
        if self.size > FLAT {
            return self.gate().word();
        }
        let ours = self.word.load(Relaxed);
        let is_alike = |rank| self.word(rank) == ours;
        if self.others().all(is_alike) { ours } else { 0 }
    }

    /// The word that `rank` posted with the step just completed.
    #[inline]
    fn word(&self, rank: usize) -> u64 {
        self.line(rank, self.step.load(Relaxed))
            .fingerprint
            .load(Relaxed)
    }

    /// Waits until all ranks have posted the step that this one has.
    #[inline]
    pub fn wait(&self) -> impl Future<Output = Result<()>> {
        let step = self.step.load(Relaxed);
        let mut posted = 0;
        poll::until(move |cx| {
            if cx.is_audit() {
                self.audit(cx, step);
            }
            // A rank that left after this step saw every flag, so we see them too. If one is
            // missing, whoever is out did not finish the step.
            let trouble = self.segment.has_trouble();
            let mut looks = if self.fit == Fit::Roomy { LOOKS } else { 0 };
            while !self.is_complete(step, &mut posted) {
                if looks == 0 {
                    return trouble.then(|| Err(self.segment.trouble(self.rank)));
                }
                looks -= 1;
                std::hint::spin_loop();
            }
            Some(Ok(()))
        })
    }

    #[cold]
    fn audit(&self, cx: &PollContext, step: u32) {
        cx.awaits(self.others().filter(|&rank| !self.has_posted(rank, step)));
        let probes = PROBES_PER_AUDIT.min(self.size);
        let first = self.next_probe.fetch_add(probes, Relaxed);
        let ranks = (first..first + probes).map(|rank| rank % self.size);
        ranks
            .filter(|&rank| rank != self.rank)
            .for_each(|rank| self.segment.probe(rank));
    }

    #[inline]
    pub fn sync(&self) -> impl Future<Output = Result<()>> {
        self.post(0);
        self.wait()
    }

    /// A call's first [`sync`](Self::sync), which also compares the signatures.
    #[inline]
    pub async fn agree(&self, signature: &CallSignature<'_>) -> Result<()> {
        signature.comparing();
        if self.is_ahead() {
            self.is_ahead.store(false, Relaxed);
        } else if let Some(failure) = self.segment.header().failure.read() {
            // Ranks that gave up on this call may have left their flags behind.
            return Err(failure);
        } else {
            self.post(signature.fingerprint);
        }
        self.wait().await?;
        if self.all_say(signature.fingerprint) {
            signature.agreed();
            return Ok(());
        }
        Box::pin(self.explain(signature)).await
    }

    #[inline]
    fn all_say(&self, fingerprint: u64) -> bool {
        self.common_word() == fingerprint && fingerprint != CallSignature::REJECTED
    }

    /// Runs `stage` and [`agree`](Self::agree), if that takes only a moment and goes well.
    /// Otherwise `agree` must follow, after `stage` unless this rank [is ahead](Self::is_ahead).
    #[inline(always)]
    pub fn agrees_at_once(&self, fingerprint: u64, stage: impl FnOnce()) -> bool {
        if self.segment.has_trouble() {
            return false;
        }
        stage();
        let (step, mut posted) = (self.publish(fingerprint), 0);
        // Otherwise the fence waits, so that our flag and the others' travel at the same time.
        if self.fit != Fit::Roomy {
            self.announce(step);
        }
        let is_complete = (self.fit).wait_briefly(|| self.is_complete(step, &mut posted));
        if self.fit == Fit::Roomy {
            self.announce(step);
        }
        let is_agreed = is_complete && self.all_say(fingerprint);
        self.is_ahead.store(!is_agreed, Relaxed);
        is_agreed
    }

    /// Leaves the rest of a call that has [agreed at once](Self::agrees_at_once) to `agree`.
    pub fn stay_ahead(&self) {
        self.is_ahead.store(true, Relaxed);
    }

    /// Whether the running call has posted its first step already.
    #[inline]
    pub fn is_ahead(&self) -> bool {
        self.is_ahead.load(Relaxed)
    }

    /// [`agree`](Self::agree) for a call's first round, and `sync` for the others.
    #[inline]
    pub async fn sync_round(&self, first: bool, signature: &CallSignature<'_>) -> Result<()> {
        if first {
            self.agree(signature).await
        } else {
            self.sync().await
        }
    }

    /// Every rank has seen the same fingerprints, so all come here together.
    #[cold]
    async fn explain(&self, signature: &CallSignature<'_>) -> Result<()> {
        let text = |rank| String::from_utf8_lossy(self.payload(rank)).into_owned();
        if (0..self.size).any(|rank| self.word(rank) == CallSignature::REJECTED) {
            // A rank that rejected its call has staged the reason, and may be gone by now.
            let ours = signature.describe();
            return Err(signature.mismatch((0..self.size).filter_map(
                |rank| match self.word(rank) {
                    CallSignature::REJECTED => Some((rank, text(rank))),
                    word => (word == signature.fingerprint).then(|| (rank, ours.clone())),
                },
            )));
        }
        self.stage_bytes(signature.describe().as_bytes());
        self.sync().await?;
        Err(signature.mismatch((0..self.size).map(|rank| (rank, text(rank)))))
    }

    pub async fn barrier(&self, signature: &CallSignature<'_>) -> Result<()> {
        if !self.is_ahead() {
            let is_rejected = signature.fingerprint == CallSignature::REJECTED;
            let reason = is_rejected.then(|| signature.describe());
            self.stage_bytes(reason.unwrap_or_default().as_bytes());
        }
        self.agree(signature).await
    }

    pub fn leave(&self, failure: Option<&Error>) {
        self.segment.leave(self.rank, failure);
        fence(SeqCst);
        self.others().for_each(|rank| self.wake(rank));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use alcoll_core::MAX_LOCAL_RANKS;

    use super::*;

    /// Counts the cache lines that an arrival touches.
    struct Counted(Vec<Node>, Gate, Cell<usize>);

    impl Tree for Counted {
        fn ranks(&self) -> usize {
            self.0.len()
        }

        fn node(&self, index: usize) -> &Node {
            self.2.set(self.2.get() + 1);
            &self.0[index]
        }

        fn gate(&self) -> &Gate {
            &self.1
        }
    }

    #[test]
    fn a_step_costs_a_rank_a_few_cache_lines_and_shows_any_one_that_differs() {
        for size in FLAT + 1..=MAX_LOCAL_RANKS {
            let nodes = (0..size).map(|_| Node::default()).collect();
            let tree = Counted(nodes, Gate::default(), 0.into());
            for (step, odd) in [(1, Some(size - 1)), (2, None), (3, Some(size / 3))] {
                let mut touched = Vec::new();
                for turn in 0..size {
                    let rank = (turn + 7 * step as usize) % size;
                    assert!(!tree.1.is_open(step));
                    let is_last = tree.arrive(rank, step, 12 - u64::from(Some(rank) == odd));
                    assert_eq!(is_last, turn == size - 1);
                    touched.push(tree.2.take());
                }
                assert!(tree.1.is_open(step));
                assert_eq!(tree.1.word(), if odd.is_some() { 0 } else { 12 });
                assert!(touched.iter().all(|&nodes| nodes <= 4));
                assert!(
                    5 * touched.iter().sum::<usize>() <= 6 * size,
                    "{size} ranks"
                );
            }
        }
    }
}
