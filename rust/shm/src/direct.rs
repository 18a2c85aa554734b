//! Reads another rank's memory in one copy, where the system allows it.
//!
//! Ranks only ever read. A write could land in a tensor that its rank, interrupted, has let go of.

use std::ops::Range;

use alcoll_core::Buffer;
use smallvec::SmallVec;

/// The kernel's limit on the parts of one call.
const MAX_PARTS: usize = 1024;

fn read_parts(pid: i32, local: &[libc::iovec], remote: &[libc::iovec]) -> bool {
    let wanted: usize = local.iter().map(|part| part.iov_len).sum();
    // SAFETY: the callers pass local parts that they may write; the kernel checks the remote ones.
    let read = unsafe {
        libc::process_vm_readv(
            pid,
            local.as_ptr(),
            local.len() as _,
            remote.as_ptr(),
            remote.len() as _,
            0,
        )
    };
    read == wanted as isize
}

fn part(address: usize, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: len,
    }
}

/// Fills `range` of `into` from a buffer in process `pid` with the same pieces, whose addresses
/// `address` gives by index.
pub fn read(
    pid: i32,
    into: &Buffer,
    range: Range<usize>,
    address: impl Fn(usize) -> usize,
) -> bool {
    let (local, remote): (SmallVec<[_; 4]>, SmallVec<[_; 4]>) = (into.within(range))
        .map(|(index, piece)| {
            let skip = piece.offset - into.pieces()[index].offset;
            (
                part(piece.data.expose_provenance(), piece.len),
                part(address(index) + skip, piece.len),
            )
        })
        .unzip();
    (local.chunks(MAX_PARTS).zip(remote.chunks(MAX_PARTS)))
        .all(|(local, remote)| read_parts(pid, local, remote))
}

/// A word in a rank's private memory. Reading it shows both that reading is allowed and that the
/// process id means the same process here, which it need not across PID namespaces.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Trial {
    pub pid: i32,
    address: usize,
    value: u64,
}

impl Trial {
    pub fn of(word: &u64) -> Self {
        Self {
            pid: std::process::id() as i32,
            address: std::ptr::from_ref(word).expose_provenance(),
            value: *word,
        }
    }

    pub fn succeeds(&self) -> bool {
        let mut found = !self.value;
        let local = part((&raw mut found).expose_provenance(), 8);
        read_parts(self.pid, &[local], &[part(self.address, 8)]) && found == self.value
    }
}
