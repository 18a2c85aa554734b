//! Copies of more than a few cache lines.
//!
//! libc's `memcpy` picks `rep movsb` or a backward loop by the operands' addresses, and on some
//! CPUs both are three times slower than a plain forward loop when another core holds the lines.

use std::ptr::copy_nonoverlapping;

const SHORT: usize = 2048;

/// Data of this size has left the caches before anyone reads it.
pub const BEYOND_CACHE: usize = 16 << 20;

/// Where the written bytes should end up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// In this core's cache.
    Cached,
    /// In memory, which saves reading each line before it is overwritten.
    Streamed,
}

impl Stores {
    /// What suits a result of `len` bytes that nobody has just read.
    #[inline]
    pub fn for_result(len: usize) -> Self {
        if len >= BEYOND_CACHE {
            Self::Streamed
        } else {
            Self::Cached
        }
    }
}

/// # Safety
/// As for [`copy_nonoverlapping`].
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if len >= SHORT && is_x86_feature_detected!("avx") {
        // SAFETY: passed on from the caller, and the CPU has the instructions.
        return unsafe {
            match stores {
                Stores::Cached => forward::<false>(from, to, len),
                Stores::Streamed => forward::<true>(from, to, len),
            }
        };
    }
    let _ = (SHORT, stores);
    // SAFETY: passed on from the caller.
    unsafe { copy_nonoverlapping(from, to, len) }
}

/// # Safety
/// As for [`copy`], and `len` must be at least a cache line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn forward<const STREAMED: bool>(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};
    let head = to.align_offset(64);
    let end = head + (len - head) / 128 * 128;
    // SAFETY: the three parts make up the range, the middle one is aligned, and the fence orders
    // streamed stores before any later one.
    unsafe {
        copy_nonoverlapping(from, to, head);
        for at in (head..end).step_by(128) {
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            let vectors = [0, 1, 2, 3].map(|part| from.add(part).read_unaligned());
            for (part, vector) in vectors.into_iter().enumerate() {
                if STREAMED {
                    _mm256_stream_si256(to.add(part), vector);
                } else {
                    // Or the compiler would make the loop a `memcpy` again.
                    to.add(part).write_volatile(vector);
                }
            }
        }
        if STREAMED {
            _mm_sfence();
        }
        copy_nonoverlapping(from.add(end), to.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_copies_its_range_and_no_more() {
        let source: Vec<u8> = (0..3 * SHORT).map(|at| (at % 251) as u8).collect();
        for stores in [Stores::Cached, Stores::Streamed] {
            for (skip, len) in
                (0..64).flat_map(|skip| (SHORT - 1..SHORT + 130).map(move |len| (skip, len)))
            {
                let mut target = vec![255; 2 * SHORT];
                let mut expected = target.clone();
                expected[skip..][..len].copy_from_slice(&source[3..][..len]);
                // SAFETY: both ranges lie in their vectors.
                unsafe {
                    copy(
                        source.as_ptr().add(3),
                        target.as_mut_ptr().add(skip),
                        len,
                        stores,
                    )
                };
                assert_eq!(target, expected, "{stores:?}, {len} bytes at {skip}");
            }
        }
    }
}
