//! Broadcast and the exchanges, which only move data. A small one is over after its first step.

use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use alcoll_core::{
    Buffer, CallSignature, EvenExchange, Kind, PerRank, Receiver, Result, Sends, Stores,
};
use smallvec::SmallVec;

use super::Shm;
use super::bulk::{Bulk, Inbound};
use super::offer::{Offer, Outbound, Pattern, Route};
use crate::cores::Fit;
use crate::pacing::Pacing;

/// Up to this size two copies in a row cost less than a system call or further steps.
const EAGER: usize = 64 << 10;

/// The same where each step costs every rank a context switch.
const EAGER_CROWDED: usize = 512 << 10;

/// The kernel pins each piece's pages, which pays only if pieces are this long on average.
const DIRECT_PIECE: usize = 4 << 10;

impl Shm {
    #[inline]
    fn is_eager(&self, note: &[u8], lanes: usize, longest: usize) -> bool {
        let is_roomy = self.group.fit == Fit::Roomy;
        longest <= if is_roomy { EAGER } else { EAGER_CROWDED }
            && Offer::fits(note.len(), lanes, longest)
    }

    /// # Safety
    /// `slot` must be staged memory for as much of `range` as `data` has.
    #[inline(always)]
    unsafe fn fill(&self, slot: *mut u8, pattern: Pattern, data: &Buffer, range: Range<usize>) {
        let len = range.len();
        // SAFETY: passed on from the caller.
        let write = |stores| unsafe { data.read_with(stores, range, slot) };
        // Two ranks that swap areas write to lines that they have in their caches.
        if self.group.fit != Fit::Roomy || (self.group.size == 2 && pattern.is_mutual()) {
            write(Stores::Cached)
        } else {
            Pacing::write(&self.pacing, len, write)
        }
    }

    /// Gives the time that it took to stage a first chunk.
    fn offer(&self, note: &[u8], outbound: Outbound<'_>) -> Duration {
        let (group, pattern) = (&self.group, outbound.pattern);
        let (mut lanes, mut longest, mut pieces) = (0, 0, 0);
        for lane in outbound.lanes(group) {
            lanes += 1;
            (longest, pieces) = (lane.len().max(longest), lane.pieces().len().max(pieces));
        }
        let mut offer = Offer {
            longest,
            note: note.len() as u32,
            most_pieces: 0,
            route: Route::EAGER,
            each: pattern.is_to_each().into(),
        };
        if !self.is_eager(note, lanes, longest) {
            let is_readable = self.direct.load(Relaxed)
                && pieces <= (longest / DIRECT_PIECE).min(u16::MAX.into())
                && Offer::fits(note.len(), lanes, 8 * pieces);
            offer.most_pieces = if is_readable { pieces as u16 } else { 0 };
            offer.route = self.propose(pattern, longest, is_readable);
        }
        let (slots, head) = (offer.stage(group, note, lanes), offer.head(group));
        let started = (offer.route != Route::EAGER && head > 0).then(Instant::now);
        for (index, lane) in outbound.lanes(group).enumerate() {
            // SAFETY: a slot holds a head, and the addresses of the most pieces.
            unsafe {
                let slot = slots.add(index * offer.slot_size(group));
                match offer.route {
                    Route::EAGER => self.fill(slot, pattern, lane, 0..lane.len()),
                    route => lane.read_with(route.stores(), 0..head, slot),
                }
                let addresses = slot.add(head).cast::<usize>();
                let addressed = lane.pieces().iter().take(offer.most_pieces.into());
                for (index, piece) in addressed.enumerate() {
                    (addresses.add(index)).write_unaligned(piece.data.expose_provenance());
                }
            }
        }
        started.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// Stages what [`offer`](Self::offer) would for lanes that are `share` bytes of `data` each,
    /// which must be [eager](Self::is_eager).
    #[inline(always)]
    fn offer_even(&self, note: &[u8], pattern: Pattern, data: &Buffer, lanes: usize, share: usize) {
        let each = pattern.is_to_each() && lanes > 0;
        let offer = Offer {
            longest: if lanes > 0 { share } else { 0 },
            note: note.len() as u32,
            most_pieces: 0,
            route: Route::EAGER,
            each: each.into(),
        };
        let slots = offer.stage(&self.group, note, lanes);
        for (index, to) in self.group.others().take(lanes).enumerate() {
            let start = if each { to * share } else { 0 };
            // SAFETY: each slot holds a share.
            unsafe {
                self.fill(
                    slots.add(index * share),
                    pattern,
                    data,
                    start..start + share,
                )
            };
        }
    }

    /// All that follows the first step. `own` is this rank's copy to itself, and `spent` the time
    /// of its offer.
    async fn deliver<'a>(
        &'a self,
        senders: Range<usize>,
        outbound: Outbound<'a>,
        inbound: Inbound<'a>,
        own: Option<(&'a Buffer, &'a Buffer)>,
        spent: Duration,
    ) -> Result<()> {
        let group = &self.group;
        let offers = senders.clone().map(|from| (from, Offer::of(group, from).0));
        let offers: SmallVec<_> = offers.filter(|(_, it)| it.route != Route::EAGER).collect();
        let started = (!offers.is_empty()).then(|| Instant::now() - spent);
        for (from, into) in senders.filter_map(|from| Some((from, inbound(from)?))) {
            let head = Offer::of(group, from).0.head(group).min(into.len());
            let data = &Offer::slot(group, from)[..head];
            // SAFETY: `data` is shared memory of the range's length.
            unsafe { into.write(0..head, data.as_ptr()) };
        }
        if let Some(started) = started {
            let bulk = Bulk {
                shm: self,
                offers,
                outbound,
                inbound,
                own,
                copied: 0,
            };
            return Box::pin(bulk.run(started)).await;
        }
        group.rotate();
        if let Some((from, into)) = own {
            into.copy_from(from).await;
        }
        Ok(())
    }

    pub(crate) async fn spread(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        root: usize,
    ) -> Result<()> {
        let is_root = self.group.rank == root;
        let outbound = Outbound {
            buffers: if is_root { slice::from_ref(input) } else { &[] },
            pattern: Pattern::Broadcast,
        };
        let spent = (!self.group.is_ahead()).then(|| self.offer(&[], outbound));
        self.group.agree(signature).await?;
        let inbound = |_| (!is_root).then_some(output);
        let own = (is_root && !output.is_same_memory(input)).then_some((input, output));
        self.deliver(
            root..root + 1,
            outbound,
            &inbound,
            own,
            spent.unwrap_or_default(),
        )
        .await
    }

    /// [`spread`](Self::spread), which must follow unless this gives true.
    #[inline]
    pub(crate) fn spread_at_once(
        &self,
        fingerprint: u64,
        input: &Buffer,
        output: &Buffer,
        root: usize,
    ) -> bool {
        let (group, len) = (&self.group, output.len());
        let lanes = usize::from(group.rank == root && group.size > 1);
        let stage = || self.offer_even(&[], Pattern::Broadcast, input, lanes, len);
        if !self.is_eager(&[], 1, len) || !group.agrees_at_once(fingerprint, stage) {
            return false;
        }
        if group.rank == root {
            output.copy_range(input, 0..len);
        } else {
            // SAFETY: the slice is shared memory of the buffer's length.
            unsafe { output.write(0..len, Offer::slot(group, root)[..len].as_ptr()) };
        }
        group.rotate();
        true
    }

    pub(crate) async fn swap(
        &self,
        signature: &CallSignature<'_>,
        note: &[u8],
        sends: &Sends,
        receiver: &mut dyn Receiver,
    ) -> Result<()> {
        let (group, rank, size) = (&self.group, self.group.rank, self.group.size);
        let (buffers, pattern): (&[Buffer], _) = match (sends, signature.call().kind) {
            (Sends::Nothing, _) => (&[], Pattern::Gather),
            (Sends::ToOne(to, _), _) if *to == rank => (&[], Pattern::Gather),
            (Sends::ToOne(_, buffer), _) => (slice::from_ref(buffer), Pattern::Gather),
            (Sends::ToAll(buffer), Kind::BroadcastObject { .. }) => {
                (slice::from_ref(buffer), Pattern::Broadcast)
            }
            (Sends::ToAll(buffer), _) => (slice::from_ref(buffer), Pattern::Allgather),
            (Sends::ToEach(buffers), Kind::Scatter { .. }) => (buffers, Pattern::Scatter),
            (Sends::ToEach(buffers), _) => (buffers, Pattern::Alltoall),
        };
        let outbound = Outbound { buffers, pattern };
        let spent = (!group.is_ahead()).then(|| self.offer(note, outbound));
        group.agree(signature).await?;
        let (mut notes, mut places) = (SmallVec::<[_; 8]>::new(), PerRank::new());
        for from in 0..size {
            notes.push(Offer::of(group, from).1);
            places.push(Buffer::default());
        }
        receiver.place(&notes, &mut places)?;
        drop(notes);
        let inbound =
            |from: usize| Some(&places[from]).filter(|into| from != rank && !into.is_empty());
        let own = sends.to(rank).map(|from| (from, &places[rank]));
        self.deliver(0..size, outbound, &inbound, own, spent.unwrap_or_default())
            .await
    }

    /// [`swap`](Self::swap), which must follow unless this gives true.
    #[inline]
    pub(crate) fn swap_at_once(&self, fingerprint: u64, even: &EvenExchange<'_>) -> bool {
        let (group, rank, size) = (&self.group, self.group.rank, self.group.size);
        let &EvenExchange { kind, share, .. } = even;
        let (pattern, lanes, senders) = match kind {
            Kind::Gather { root } if root == rank => (Pattern::Gather, 0, 0..size),
            Kind::Gather { .. } => (Pattern::Gather, 1, 0..0),
            Kind::Scatter { root } if root == rank => (Pattern::Scatter, size - 1, root..root + 1),
            Kind::Scatter { root } => (Pattern::Scatter, 0, root..root + 1),
            Kind::Alltoall => (Pattern::Alltoall, size - 1, 0..size),
            _ => (Pattern::Allgather, 1.min(size - 1), 0..size),
        };
        let stage = || self.offer_even(even.note, pattern, even.input, lanes, share);
        if !self.is_eager(even.note, lanes, share) || !group.agrees_at_once(fingerprint, stage) {
            return false;
        }
        let is_alike = |from| {
            let (offer, note, _) = Offer::of(group, from);
            offer.route == Route::EAGER && even.agrees_with(from, note)
        };
        if !group.others().all(is_alike) {
            group.stay_ahead();
            return false;
        }
        for (index, from) in senders.enumerate() {
            let place = index * share..(index + 1) * share;
            let data = match even.input.pieces() {
                [own] if from == rank && pattern.is_to_each() => {
                    own.data.wrapping_add(rank * share)
                }
                [own] if from == rank => own.data,
                _ => Offer::slot(group, from)[..share].as_ptr(),
            };
            // An allgather's input may be in its place already.
            if even.output.pieces()[0]
                .data
                .wrapping_add(place.start)
                .cast_const()
                != data
            {
                // SAFETY: the input has this rank's share, and a slot has been cut to another's.
                unsafe { even.output.write(place, data) };
            }
        }
        group.rotate();
        true
    }
}
