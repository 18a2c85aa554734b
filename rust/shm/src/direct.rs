//! Reads another rank's memory in one copy, where the system allows it.
//!
//! Ranks only ever read. A write could land in a tensor that its rank, interrupted, has let go of.

use std::ops::Range;
use std::sync::LazyLock;

use alcoll_core::{Buffer, STRIDE};
use smallvec::SmallVec;

/// What one poll reads.
pub const PORTION: usize = 4 * STRIDE;

/// The kernel's limit on the parts of one call.
const MAX_PARTS: usize = 1024;

/// What a shifted read takes at a time: half of a small L2 cache.
const SHIFTED: usize = 256 << 10;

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

/// The kernel copies with `rep movsb`, which AMD CPUs run five times slower if the destination
/// lies 1 to 31 bytes further into its page than the source. Two arrays that malloc made one after
/// the other do just that. Gives that distance.
fn awkward_distance(local: usize, remote: usize) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe)]
    // SAFETY: every x86-64 CPU has this leaf.
    static IS_AMD: LazyLock<bool> =
        LazyLock::new(|| unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() == *b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| false);
    Some(local.wrapping_sub(remote) % 4096).filter(|distance| (1..32).contains(distance) && *IS_AMD)
}

/// Reads all but the first `distance` bytes that much too low, and moves them up while they are
/// in the cache.
///
/// # Safety
/// `to` must be writable for `len` bytes.
unsafe fn read_shifted(pid: i32, to: *mut u8, remote: usize, len: usize, distance: usize) -> bool {
    (0..len).step_by(SHIFTED).all(|start| {
        let (to, len) = (to.wrapping_add(start), SHIFTED.min(len - start));
        let (mut head, head_len) = ([0u8; 32], distance.min(len));
        let local = [
            part(head.as_mut_ptr().expose_provenance(), head_len),
            part(to.expose_provenance(), len - head_len),
        ];
        let read = read_parts(pid, &local, &[part(remote + start, len)]);
        // SAFETY: both copies stay within the chunk.
        unsafe {
            to.copy_to(to.add(head_len), len - head_len);
            to.copy_from_nonoverlapping(head.as_ptr(), head_len);
        }
        read
    })
}

/// Fills `range` of `into` from a buffer in process `pid` with the same pieces, whose addresses
/// `address` gives by index.
pub fn read(
    pid: i32,
    into: &Buffer,
    range: Range<usize>,
    address: impl Fn(usize) -> usize,
) -> bool {
    let (mut local, mut remote) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
    for (index, piece) in into.within(range) {
        let from = address(index) + (piece.offset - into.pieces()[index].offset);
        if let Some(distance) =
            awkward_distance(piece.data.addr(), from).filter(|_| piece.len >= SHIFTED / 16)
        {
            // SAFETY: the piece is part of a buffer that the call writes.
            if !unsafe { read_shifted(pid, piece.data, from, piece.len, distance) } {
                return false;
            }
        } else {
            local.push(part(piece.data.expose_provenance(), piece.len));
            remote.push(part(from, piece.len));
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shifted_read_gives_the_same_bytes() {
        let pid = std::process::id() as i32;
        let source: Vec<u8> = (0..2 * SHIFTED + 40).map(|at| (at % 251) as u8).collect();
        if !Trial::of(&7).succeeds() {
            return eprintln!("skipped: this system denies direct reads");
        }
        for (len, distance) in [(5, 16), (SHIFTED, 1), (SHIFTED + 3, 31), (source.len(), 16)] {
            let mut target = vec![255; len + 1];
            // SAFETY: the target has that many bytes.
            assert!(unsafe {
                read_shifted(
                    pid,
                    target.as_mut_ptr(),
                    source.as_ptr().addr(),
                    len,
                    distance,
                )
            });
            assert_eq!(target, [&source[..len], &[255]].concat());
        }
    }
}
