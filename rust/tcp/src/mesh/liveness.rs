//! Tells a lost host or a cut link from a rank that is merely busy.
//!
//! Only the two kernels take part, so it does not matter what the other rank's program does.
//! Keepalive ends an idle connection that gets no answer. It stands still while data is waiting, and
//! `TCP_USER_TIMEOUT` would then also end a connection whose receiver is only slow to read. But the
//! other end's probes or acknowledgements keep coming for as long as its host is there, so a waiting
//! rank counts those.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

/// Where `tcpi_segs_in` is in `struct tcp_info`, which the C library's header cuts short.
const SEGMENTS_IN: usize = 35;
/// After a longer break between looks, this rank may not have been reading.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// Linux takes no more probes, and no longer time between them.
const MOST_PROBES: u64 = 127;
const LONGEST_INTERVAL: u64 = 32767;

/// Has the system end the connection after about `limit` without an answer.
pub fn keep_alive(socket: &impl AsFd, limit: Duration) -> io::Result<()> {
    let seconds = limit.as_secs();
    let interval = (seconds / 7).max(1);
    if interval > LONGEST_INTERVAL {
        return Ok(());
    }
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(interval))
        .with_interval(Duration::from_secs(interval))
        .with_retries((seconds / interval).saturating_sub(1).clamp(1, MOST_PROBES) as u32);
    SockRef::from(socket).set_tcp_keepalive(&keepalive)
}

/// How long nothing has come from the other host.
pub struct Silence {
    segments: u32,
    since: Instant,
    looked_at: Instant,
}

impl Silence {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            segments: 0,
            since: now,
            looked_at: now,
        }
    }

    /// Takes a look, which must follow a read.
    pub fn measure(&mut self, socket: &impl AsRawFd) -> Duration {
        let mut info = [0u32; SEGMENTS_IN + 1];
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the call fills at most `len` bytes, and leaves them alone if it fails.
        unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                info.as_mut_ptr().cast(),
                &mut len,
            )
        };
        let (segments, now) = (info[SEGMENTS_IN], Instant::now());
        // Some sandboxes count nothing.
        if segments == 0 || segments != self.segments || now - self.looked_at > LONGEST_GAP {
            (self.segments, self.since) = (segments, now);
        }
        self.looked_at = now;
        now - self.since
    }
}
