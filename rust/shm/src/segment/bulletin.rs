//! The place where a blocked rank says what it waits for. It has one writer, which never waits.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use alcoll_core::Bulletin;

/// A sequence lock, whose sequence is the bulletin's version.
#[repr(C, align(128))]
pub struct BulletinRecord {
    /// 0 before the first bulletin, and while one is being written.
    version: AtomicU64,
    len: AtomicU64,
    bytes: [AtomicU8; Bulletin::LIMIT],
}

impl BulletinRecord {
    pub fn write(&self, bulletin: &Bulletin) {
        if self.version.load(Relaxed) != bulletin.version {
            self.version.store(0, Relaxed);
            fence(Release);
            for (place, &byte) in self.bytes.iter().zip(&*bulletin.bytes) {
                place.store(byte, Relaxed);
            }
            self.len.store(bulletin.bytes.len() as u64, Relaxed);
            self.version.store(bulletin.version, Release);
        }
    }

    /// The version and the bytes, if they are whole and the version `is_new`.
    pub fn read(&self, is_new: impl Fn(u64) -> bool) -> Option<(u64, Arc<[u8]>)> {
        let version = Some(self.version.load(Acquire)).filter(|&it| it != 0 && is_new(it))?;
        let bytes = self.bytes.iter().take(self.len.load(Relaxed) as usize);
        let bytes = bytes.map(|byte| byte.load(Relaxed)).collect();
        fence(Acquire);
        (self.version.load(Relaxed) == version).then_some((version, bytes))
    }
}
