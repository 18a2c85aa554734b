//! An event count: sleep that costs a waker one load while nobody sleeps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{AtomicU32, fence};

const ARMED: u32 = 1;

/// One process's doorbell. The low bit says that someone may sleep; the rest counts rings.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Bell(pub AtomicU32);

impl Bell {
    /// Gives the value to sleep on. The caller must look at its condition once more afterwards.
    pub fn arm(&self) -> u32 {
        let token = self.0.fetch_or(ARMED, Relaxed) | ARMED;
        fence(SeqCst);
        token
    }

    /// Tells whether sleepers must be woken. The caller must have made its change visible with
    /// a `SeqCst` fence: then either it sees the bell armed, or the sleeper sees the change.
    #[inline]
    pub fn disarm(&self) -> bool {
        let value = self.0.load(Relaxed);
        // If the exchange fails, another waker has disarmed the bell and wakes the sleepers.
        value & ARMED != 0
            && self
                .0
                .compare_exchange(value, value.wrapping_add(1), SeqCst, Relaxed)
                .is_ok()
    }
}
