//! What a rank stages for the first step of a call that only moves data.

use alcoll_core::{Buffer, NOTE_LIMIT, Stores};

use crate::cores::Fit;
use crate::group::Group;
use crate::segment::AREA;

const _: () = assert!(size_of::<Offer>() + NOTE_LIMIT <= AREA);

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Route(pub u8);

impl Route {
    /// A chunk at each step, handed over in the cache.
    pub const CACHED: Self = Self(0);
    /// The same through memory, which is quicker between cores that share no cache.
    pub const STREAMED: Self = Self(1);
    /// Receivers read the sender's memory, and a second step lets the sender go.
    pub const DIRECT: Self = Self(2);
    /// The data rides along with the first step.
    pub const EAGER: Self = Self(3);

    pub fn stores(self) -> Stores {
        match self {
            Self::STREAMED => Stores::Streamed,
            _ => Stores::Cached,
        }
    }
}

/// The start of the payload. The rank's note follows, then one slot for each lane. That has the
/// lane's first bytes, and then the address of each piece if they can be read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Offer {
    pub longest: usize,
    pub note: u32,
    /// 0 unless the slots hold addresses.
    pub most_pieces: u16,
    pub route: Route,
    /// Non-zero if there is a lane for each other rank, and not one that serves all.
    pub each: u8,
}

/// A sender stages a chunk while its receivers copy the one before. Nothing overlaps with the first
/// and the last, so there are many, unless they would be too short to pay for a step.
const CHUNKS: usize = 32;
const CHUNK: (usize, usize) = (64 << 10, 256 << 10);

/// How much of each lane of `len` bytes a sender stages at a time, in whole cache lines.
#[inline]
pub fn chunk(group: &Group, len: usize, lanes: usize) -> usize {
    let wanted = match group.fit {
        Fit::Roomy => (len / CHUNKS).clamp(CHUNK.0, CHUNK.1),
        _ => AREA,
    };
    wanted.min(AREA / lanes) / 64 * 64
}

impl Offer {
    #[inline]
    pub fn width(&self, group: &Group) -> usize {
        chunk(
            group,
            self.longest,
            if self.each == 0 { 1 } else { group.size },
        )
    }

    /// How much of each lane rides along with the first step: a chunk if it is to be staged and
    /// there is room, so that a sender that is early has not waited for nothing.
    #[inline(always)]
    pub fn head(&self, group: &Group) -> usize {
        match self.route {
            Route::EAGER => self.longest,
            Route::DIRECT => 0,
            _ => {
                let (width, lanes) = (
                    self.width(group),
                    if self.each == 0 { 1 } else { group.size },
                );
                let slot = width + 8 * usize::from(self.most_pieces);
                if Self::fits(self.note as usize, lanes, slot) {
                    width
                } else {
                    0
                }
            }
        }
    }

    #[inline(always)]
    pub fn slot_size(&self, group: &Group) -> usize {
        self.head(group) + 8 * usize::from(self.most_pieces)
    }

    /// Whether that many slots of that size fit behind a note.
    #[inline]
    pub fn fits(note: usize, lanes: usize, slot: usize) -> bool {
        size_of::<Self>() + note + lanes * slot <= AREA
    }

    /// Stages it with its note, and gives the place for its slots.
    #[inline(always)]
    pub fn stage(self, group: &Group, note: &[u8], lanes: usize) -> *mut u8 {
        let head = size_of::<Self>() + note.len();
        let start = group.stage(head + lanes * self.slot_size(group));
        // SAFETY: `stage` gave aligned room for the offer, the note and the slots.
        unsafe {
            start.cast::<Self>().write(self);
            (start.add(size_of::<Self>())).copy_from_nonoverlapping(note.as_ptr(), note.len());
            start.add(head)
        }
    }

    /// The offer and the note of `from`, and its slots.
    #[inline(always)]
    pub fn of(group: &Group, from: usize) -> (Self, &[u8], &[u8]) {
        let (offer, rest) = group.payload(from).split_at(size_of::<Self>());
        // SAFETY: the slice has the offer's size, and any bits make an offer.
        let offer = unsafe { offer.as_ptr().cast::<Self>().read_unaligned() };
        let (note, slots) = rest.split_at(offer.note as usize);
        (offer, note, slots)
    }

    /// Which of its lanes is this rank's, if it is the offer of `from`.
    #[inline(always)]
    pub fn lane(&self, group: &Group, from: usize) -> usize {
        match self.each {
            0 => 0,
            _ => group.lane_from(from),
        }
    }

    /// The slot that `from` filled for this rank.
    #[inline(always)]
    pub fn slot(group: &Group, from: usize) -> &[u8] {
        let (offer, _, slots) = Self::of(group, from);
        let size = offer.slot_size(group);
        &slots[offer.lane(group, from) * size..][..size]
    }
}

/// Who sends to whom.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pattern {
    Broadcast,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
}

impl Pattern {
    /// Whether a sender has other data for each rank.
    #[inline]
    pub fn is_to_each(self) -> bool {
        matches!(self, Self::Scatter | Self::Alltoall)
    }

    /// Whether senders receive too.
    #[inline]
    pub fn is_mutual(self) -> bool {
        matches!(self, Self::Allgather | Self::Alltoall)
    }
}

/// What this rank sends to others.
#[derive(Clone, Copy)]
pub struct Outbound<'a> {
    /// One for each rank if the pattern has that; else one or none.
    pub buffers: &'a [Buffer],
    pub pattern: Pattern,
}

impl<'a> Outbound<'a> {
    #[inline]
    pub fn lanes(self, group: &Group) -> impl Iterator<Item = &'a Buffer> + use<'a> {
        let Self { buffers, pattern } = self;
        let (after, before) = if pattern.is_to_each() {
            (&buffers[group.rank + 1..], &buffers[..group.rank])
        } else {
            (&buffers[..buffers.len().min(group.size - 1)], &[][..])
        };
        after.iter().chain(before)
    }
}
