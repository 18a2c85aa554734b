//! `ALCOLL_TRACE`: one timeline for all ranks, in the JSON format that Perfetto opens.
//!
//! Ranks append batches of events under a file lock, each time moving the closing bracket, so the
//! file is valid JSON whenever a rank dies.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use crate::{CallSignature, Error, Level, Result, bail, lock, log};

const OPENING: &[u8] = b"{\"traceEvents\":[\n";
const CLOSING: &[u8] = b"\n]}\n";
const BATCH_BYTES: usize = 64 << 10;
const BATCH_AGE: Duration = Duration::from_secs(1);

pub(crate) struct Trace {
    is_on: AtomicBool,
    rank: usize,
    /// One moment on the steady clock and on the one that ranks share.
    anchor: (Instant, Duration),
    state: Mutex<State>,
}

struct State {
    /// Absent while off, and after a failed write.
    file: Option<(File, PathBuf)>,
    batch: String,
    flushed: Instant,
    /// Which rows of the timeline hold a running call. Calls in one row must not overlap.
    busy_rows: Vec<bool>,
}

/// A running call.
pub(crate) struct Span {
    row: usize,
    start: Instant,
}

impl Trace {
    /// It is off.
    pub fn new(rank: usize) -> Self {
        let now = Instant::now();
        let state = State {
            file: None,
            batch: String::new(),
            flushed: now,
            busy_rows: Vec::new(),
        };
        Self {
            is_on: false.into(),
            rank,
            anchor: (now, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            state: Mutex::new(state),
        }
    }

    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Turns it on. A rank that makes it `fresh` must do so before any other writes there.
    pub fn open(&self, path: &Path, fresh: bool) -> Result<()> {
        let file = match File::options()
            .write(true)
            .create(true)
            .truncate(fresh)
            .open(path)
        {
            Ok(file) => file,
            Err(error) => bail!(
                Value,
                "cannot write ALCOLL_TRACE file {path:?}: {error}. Name a file in a writable folder."
            ),
        };
        let rank = self.rank;
        let name = json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": format!("rank {rank}")}});
        let mut state = lock(&self.state);
        (state.file, state.batch) = (Some((file, path.to_owned())), format!(",\n{name}"));
        self.is_on.store(true, Relaxed);
        Ok(())
    }

    /// Calls that are still running are left out.
    pub fn close(&self) {
        self.is_on.store(false, Relaxed);
        self.flush();
        lock(&self.state).file = None;
    }

    #[cold]
    pub fn begin(&self) -> Span {
        let rows = &mut lock(&self.state).busy_rows;
        let row = rows.iter().position(|busy| !busy).unwrap_or(rows.len());
        rows.resize(rows.len().max(row + 1), false);
        rows[row] = true;
        Span {
            row,
            start: Instant::now(),
        }
    }

    #[cold]
    pub fn end(&self, span: Span, signature: &CallSignature<'_>, error: Option<&Error>) {
        let micros =
            |moment: Instant| (self.anchor.1 + (moment - self.anchor.0)).as_micros() as u64;
        let (start, end) = (micros(span.start), micros(Instant::now()));
        let mut args = json!({
            "call": signature.rejection.map_or_else(|| signature.call.describe_briefly(), str::to_owned),
            "communicator": signature.communicator,
            "sequence": signature.sequence,
            "bytes": signature.call.bytes(),
        });
        if let Some(error) = error {
            args["error"] = Value::from(error.message());
        }
        let name = if signature.rejection.is_some() {
            "rejected"
        } else {
            signature.call.kind.name()
        };
        let event = json!({
            "ph": "X", "name": name, "cat": "alcoll", "pid": self.rank, "tid": span.row + 1,
            "ts": start, "dur": end - start, "args": args,
        });
        let mut state = lock(&self.state);
        state.busy_rows[span.row] = false;
        state.batch += &format!(",\n{event}");
        if error.is_some()
            || state.batch.len() >= BATCH_BYTES
            || state.flushed.elapsed() >= BATCH_AGE
        {
            drop(state);
            self.flush();
        }
    }

    pub fn flush(&self) {
        let mut state = lock(&self.state);
        let batch = std::mem::take(&mut state.batch);
        state.flushed = Instant::now();
        let Some((file, path)) = state.file.as_ref().filter(|_| !batch.is_empty()) else {
            return;
        };
        match append(file, &batch) {
            Ok(true) => (),
            Ok(false) => state.batch = batch,
            Err(error) => {
                log(Level::Warn, || {
                    format!(
                        "warning: rank {} stops tracing to {path:?}: {error}",
                        self.rank
                    )
                });
                state.file = None;
            }
        }
    }
}

/// Adds `batch`, whose events each start with a comma. False if the lock stayed taken: a stopped
/// rank may hold it, and tracing must not hang the others.
fn append(file: &File, batch: &str) -> io::Result<bool> {
    let started = Instant::now();
    // A POSIX lock, unlike flock, is not kept alive by a killed rank's forked children.
    let set_lock = |kind: i32| {
        // SAFETY: all zeroes describe the whole file, and the descriptor is open.
        unsafe {
            let lock = libc::flock {
                l_type: kind as _,
                ..std::mem::zeroed()
            };
            libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), libc::F_SETLK, &lock) == 0
        }
    };
    while !set_lock(libc::F_WRLCK) {
        let error = io::Error::last_os_error();
        if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
            return Err(error);
        } else if started.elapsed() > Duration::from_millis(100) {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    let written = file.metadata().and_then(|metadata| {
        match metadata.len().checked_sub(CLOSING.len() as u64) {
            Some(end) => file.write_all_at(&[batch.as_bytes(), CLOSING].concat(), end),
            None => file.write_all_at(&[OPENING, &batch.as_bytes()[2..], CLOSING].concat(), 0),
        }
    });
    set_lock(libc::F_UNLCK);
    written.map(|()| true)
}
