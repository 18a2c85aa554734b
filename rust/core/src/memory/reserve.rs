//! Turns running out of memory into an error. Rust aborts when one of its own allocations fails,
//! so some memory is set aside to finish the calls under way, and further calls are refused.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed, Ordering::SeqCst};

use crate::{Result, bail, lock, spare};

/// Never touched, so they take addresses and no pages. Half of them cover the growth of a full queue.
static SLICES: [AtomicPtr<libc::c_void>; 8] = [const { AtomicPtr::new(null_mut()) }; 8];
const SLICE: usize = 4 << 20;
static IS_TAPPED: AtomicBool = AtomicBool::new(false);
/// Or a thread that refills could take each slice back as another frees it. It allocates nothing.
static TURN: Mutex<()> = Mutex::new(());

/// The system's allocator, which draws on the reserve before it fails.
pub struct Reserve;

impl Reserve {
    /// Sets aside what it can, and tells how many slices are missing.
    pub fn fill() -> usize {
        let _turn = lock(&TURN);
        let is_missing = |slice: &&AtomicPtr<libc::c_void>| {
            if slice.load(SeqCst).is_null() {
                // SAFETY: a slice is null or from malloc, and whoever swaps it out owns it.
                unsafe { libc::free(slice.swap(libc::malloc(SLICE), SeqCst)) };
            }
            slice.load(SeqCst).is_null()
        };
        let missing = SLICES.iter().filter(is_missing).count();
        IS_TAPPED.fetch_or(missing > 0, SeqCst);
        missing
    }

    /// Refuses a call while too little is left to be sure of finishing it.
    #[inline]
    pub(crate) fn check() -> Result<()> {
        if IS_TAPPED.load(Relaxed) {
            return Self::recover();
        }
        Ok(())
    }

    #[cold]
    fn recover() -> Result<()> {
        IS_TAPPED.store(false, SeqCst);
        spare::clear();
        if Self::fill() > SLICES.len() / 2 {
            bail!(
                Memory,
                "this process is out of memory. Free some, keep fewer calls in flight, or raise ulimit -v."
            );
        }
        Ok(())
    }
}

#[inline(always)]
fn insist(attempt: impl Fn() -> *mut u8) -> *mut u8 {
    let memory = attempt();
    if memory.is_null() {
        return tap(&attempt);
    }
    memory
}

#[cold]
fn tap(attempt: &dyn Fn() -> *mut u8) -> *mut u8 {
    let retry = |slice: &AtomicPtr<libc::c_void>| {
        // SAFETY: as in `fill`.
        unsafe { libc::free(slice.swap(null_mut(), SeqCst)) };
        IS_TAPPED.store(true, SeqCst);
        Some(attempt()).filter(|memory| !memory.is_null())
    };
    let _turn = lock(&TURN);
    spare::clear();
    SLICES.iter().find_map(retry).unwrap_or(null_mut())
}

// SAFETY: every call goes to `System` as it came, and one that failed has changed nothing.
unsafe impl GlobalAlloc for Reserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        insist(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        insist(|| unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: passed on from the caller.
        insist(|| unsafe { System.realloc(memory, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(memory, layout) }
    }
}
