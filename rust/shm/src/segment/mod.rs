//! One communicator's shared memory: a sealed memfd, and what lies where in it.
//!
//! ```text
//! Header | Member x N | bulletin x N | ring Cursors x N x N | area x 2 x N | ring bytes x N x N
//! ```

mod bulletin;
pub mod roster;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use alcoll_core::{Error, ErrorKind, MAX_LOCAL_RANKS, Result, bail, mix_text, random};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::protocol::bell::Bell;
use crate::protocol::ring::Cursors;
use crate::protocol::tree::{Gate, Node};
use bulletin::BulletinRecord;
use roster::FailureRecord;

/// The size of each of a rank's two staging areas.
pub const AREA: usize = 1 << 20;

/// Bytes of payload that travel beside a flag.
pub const INLINE: usize = 112;

/// What a rank's outgoing rings take together, and the most that one takes.
const RINGS: usize = 2 << 20;
const RING: usize = 512 << 10;

/// Counters start just short of their wrap, so that every job, and every test, crosses it.
pub const FIRST_STEP: u32 = 0u32.wrapping_sub(100);
const FIRST_RING_POSITION: u32 = 0u32.wrapping_sub(1 << 16);

const PAGE: usize = 4096;

#[repr(C, align(4096))]
pub struct Header {
    version: AtomicU64,
    size: AtomicU64,
    /// Random; it names the meetings of communicators split from this one.
    pub nonce: AtomicU64,
    /// Set once every rank has joined.
    pub complete: AtomicU32,
    /// Set once any rank has left, failed or died.
    pub trouble: AtomicU32,
    /// The rank that made it, and that sets `complete`.
    pub host: AtomicU32,
    pub failure: FailureRecord,
    pub gate: Gate,
}

/// A step's flag with what it announces. Two cache lines, which CPUs fetch as a pair.
#[repr(C, align(128))]
pub struct Flag {
    pub step: AtomicU32,
    pub len: AtomicU32,
    pub fingerprint: AtomicU64,
    pub inline: UnsafeCell<[u8; INLINE]>,
}

/// The nanoseconds that a rank's last large call took, without its wait for the others to make it.
#[repr(C, align(128))]
pub struct Spent(pub AtomicU64);

#[repr(C)]
pub struct Member {
    pub flags: [Flag; 2],
    /// Not this rank's more than any other's.
    pub node: Node,
    /// Used in the world's segment only, so that one bell serves all of a process's groups.
    pub bell: Bell,
    pub spent: Spent,
    pub state: AtomicU32,
    /// Set once the rank has given up on a call in which others may read its memory.
    pub has_withdrawn: AtomicU32,
    /// The largest scope that the rank has let go of, or 0.
    pub let_go: AtomicU32,
}

#[derive(Clone, Copy)]
struct Layout {
    size: usize,
    ring: usize,
    bulletins: usize,
    cursors: usize,
    areas: usize,
    rings: usize,
    total: usize,
}

impl Layout {
    fn new(size: usize) -> Self {
        let ring = RING.min(RINGS / size.next_power_of_two());
        let bulletins = size_of::<Header>() + size * size_of::<Member>();
        let cursors = bulletins + size * size_of::<BulletinRecord>();
        let areas = (cursors + size * size * size_of::<Cursors>()).next_multiple_of(PAGE);
        let rings = areas + 2 * size * AREA;
        Self {
            size,
            ring,
            bulletins,
            cursors,
            areas,
            rings,
            total: rings + size * size * ring,
        }
    }
}

pub struct Segment {
    /// The only descriptor of the file in this process: closing any would drop our record lock.
    file: OwnedFd,
    base: NonNull<u8>,
    layout: Layout,
    /// For messages: each rank's number in the world, from the end of the rendezvous.
    pub world_ranks: OnceLock<Vec<usize>>,
}

// SAFETY: the mapping is reached through atomics, or raw pointers that the protocols guard.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// The error for a refused system call, with the remedy where one is known.
pub fn refused(action: &str, errno: Errno) -> Error {
    let remedy = match errno {
        Errno::MFILE | Errno::NFILE => " Close files or communicators, or raise ulimit -n.",
        Errno::NOMEM | Errno::NOSPC => " Close communicators, free memory, or start fewer ranks.",
        Errno::FBIG => " Raise ulimit -f.",
        _ => "",
    };
    Error::new(
        ErrorKind::Backend,
        format!("cannot {action}: {errno}.{remedy}"),
    )
}

fn version() -> u64 {
    mix_text(size_of::<Member>() as u64, env!("CARGO_PKG_VERSION"))
}

fn allocate(file: &OwnedFd, range: Range<usize>) -> Result<(), Errno> {
    // In pieces, since a signal undoes all that one call has done.
    range.clone().step_by(AREA).try_for_each(|start| {
        let len = AREA.min(range.end - start) as u64;
        let attempt = || fs::fallocate(file, FallocateFlags::empty(), start as u64, len);
        rustix::io::retry_on_intr(attempt)
    })
}

impl Segment {
    /// Makes the memory for `size` ranks. Each part is allocated before its first touch, so that no
    /// touch can fail. For areas and rings their writers do that, which puts them in their NUMA nodes.
    pub fn create(size: usize) -> Result<Self> {
        let layout = Layout::new(size);
        let make = || {
            let file = fs::memfd_create("alcoll", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, layout.total as u64)?;
            allocate(&file, 0..layout.areas)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok(file)
        };
        let action = || format!("allocate {} MiB of shared memory", layout.rings >> 20);
        let segment = Self::map(make().map_err(|errno| refused(&action(), errno))?, layout)?;
        let header = segment.header();
        header.version.store(version(), Relaxed);
        header.size.store(size as u64, Relaxed);
        header.nonce.store(random(), Relaxed);
        for pair in 0..size * size {
            segment
                .ring(pair / size, pair % size)
                .0
                .start_at(FIRST_RING_POSITION);
        }
        Ok(segment)
    }

    /// Maps the memory that another rank made, for however many ranks that one expects.
    pub fn open(file: OwnedFd) -> Result<Self> {
        let mut words = [0; 16];
        let read = rustix::io::pread(&file, &mut words, 0) == Ok(words.len());
        let word = |at: usize| u64::from_ne_bytes(words[at..at + 8].try_into().expect("8 bytes"));
        let size = word(8) as usize;
        let sound = read
            && word(0) == version()
            && (1..=MAX_LOCAL_RANKS).contains(&size)
            && fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            && fs::fstat(&file).is_ok_and(|stat| stat.st_size as usize == Layout::new(size).total);
        if !sound {
            bail!(
                Backend,
                "another rank runs a different version of alcoll. Install {} for every rank.",
                env!("CARGO_PKG_VERSION")
            );
        }
        Self::map(file, Layout::new(size))
    }

    fn map(file: OwnedFd, layout: Layout) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh mapping of a file that is sealed at this size.
        let base = unsafe {
            mm::mmap(
                std::ptr::null_mut(),
                layout.total,
                access,
                MapFlags::SHARED,
                &file,
                0,
            )
        };
        let base = base.map_err(|errno| refused("map shared memory", errno))?;
        Ok(Self {
            file,
            base: NonNull::new(base.cast()).expect("mmap gave null"),
            layout,
            world_ranks: OnceLock::new(),
        })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.layout.size
    }

    #[inline]
    fn at(&self, offset: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn header(&self) -> &Header {
        // SAFETY: the layout puts it there, aligned; all its fields take any bits and allow sharing.
        unsafe { &*self.at(0).cast() }
    }

    #[inline]
    pub fn member(&self, rank: usize) -> &Member {
        assert!(rank < self.size());
        // SAFETY: as for the header.
        unsafe {
            &*self
                .at(size_of::<Header>() + rank * size_of::<Member>())
                .cast()
        }
    }

    /// Used in the world's segment only.
    pub fn bulletin(&self, rank: usize) -> &BulletinRecord {
        assert!(rank < self.size());
        let offset = self.layout.bulletins + rank * size_of::<BulletinRecord>();
        // SAFETY: as for the header.
        unsafe { &*self.at(offset).cast() }
    }

    /// One of the `2 * size` staging areas.
    #[inline]
    pub fn area(&self, index: usize) -> *mut u8 {
        assert!(index < 2 * self.size());
        self.at(self.layout.areas + index * AREA)
    }

    /// Comes before `rank` joins.
    pub fn allocate_areas(&self, rank: usize) -> Result<()> {
        let start = self.layout.areas + 2 * rank * AREA;
        let action = || format!("allocate {} MiB of shared memory", (2 * AREA) >> 20);
        allocate(&self.file, start..start + 2 * AREA).map_err(|errno| refused(&action(), errno))
    }

    /// Comes before the first write to a ring.
    pub fn allocate_ring(&self, from: usize, to: usize) -> Result<()> {
        let Layout { size, ring, .. } = self.layout;
        let start = self.layout.rings + (from * size + to) * ring;
        allocate(&self.file, start..start + ring)
            .map_err(|errno| refused("allocate shared memory for messages", errno))
    }

    /// The cursors, bytes and capacity, a power of two, of the ring from one rank to another.
    #[inline]
    pub fn ring(&self, from: usize, to: usize) -> (&Cursors, *mut u8, usize) {
        let Layout {
            size,
            ring,
            cursors,
            rings,
            ..
        } = self.layout;
        assert!(from < size && to < size);
        let pair = from * size + to;
        // SAFETY: as for the header.
        let cursors = unsafe { &*self.at(cursors + pair * size_of::<Cursors>()).cast() };
        (cursors, self.at(rings + pair * ring), ring)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and every reference into it borrowed from `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.layout.total) };
    }
}

/// Visits the one or two runs of ring memory that hold `range` of a message from `position` on.
#[inline(always)]
pub fn for_each_run(
    ring: (*mut u8, usize),
    position: u32,
    range: Range<usize>,
    mut visit: impl FnMut(Range<usize>, *mut u8),
) -> u32 {
    let (bytes, capacity) = ring;
    let at = position as usize & (capacity - 1);
    let middle = range.end.min(range.start + capacity - at);
    visit(range.start..middle, bytes.wrapping_add(at));
    if middle < range.end {
        visit(middle..range.end, bytes);
    }
    position.wrapping_add(range.len() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_allocates_its_own_areas_and_nobody_elses() {
        let segment = Segment::create(8).unwrap();
        let allocated = || fs::fstat(segment.file()).unwrap().st_blocks as usize * 512;
        // Where the system gives such files huge pages, allocations are rounded up to them.
        assert!(allocated() <= 2 * AREA);
        for rank in 0..8 {
            segment.allocate_areas(rank).unwrap();
            let wanted = 2 * AREA * (rank + 1);
            assert!((wanted..=wanted + 2 * AREA).contains(&allocated()));
        }
    }

    #[test]
    fn no_rank_count_takes_more_than_4_5_mib_a_rank() {
        for size in 1..=MAX_LOCAL_RANKS {
            let layout = Layout::new(size);
            assert!(
                layout.total <= size * (9 << 19),
                "{size} ranks take {}",
                layout.total
            );
            assert!(layout.ring.is_power_of_two() && layout.ring >= 2048);
        }
    }
}
