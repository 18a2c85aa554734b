//! Relays the ranks' pipes to stdout and stderr.
//!
//! Each destination has a thread of its own, so a reader that stalls holds up only the ranks that
//! write to it, and never the supervisor.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, read, retry_on_intr, write};
use rustix::stdio::{stderr, stdout};

use super::labels::Labeller;
use super::lines::Merger;

/// A pipe's default capacity.
const READ_SIZE: usize = 64 << 10;

/// The Ctrl-C that ends the reader in `alcoll run ... | tee` takes a moment to reach us.
const INTERRUPT_DELAY: Duration = Duration::from_millis(100);

pub(super) struct Output {
    /// For stdout, then for stderr. One serves both if they are the same file, where two threads
    /// would write into each other's lines.
    relays: Vec<Relay>,
    inlets: Vec<Inlet>,
    threads: Vec<JoinHandle<io::Result<()>>>,
    outlive_reader: Arc<AtomicBool>,
    /// Every relay holds the other end until it is done.
    done: PipeReader,
}

/// What leads to one relay.
struct Inlet {
    /// The launcher's own messages. Closing it tells the relay to finish.
    notes: PipeWriter,
    /// More pipes, and whether each may prompt.
    pipes: Sender<(Pipe, bool)>,
    /// An eventfd that says so.
    bell: OwnedFd,
}

struct Pipe {
    fd: OwnedFd,
    labeller: Option<Labeller>,
}

impl Inlet {
    /// If the relay has lost its reader, the pipe is dropped as the others were.
    fn add(&self, fd: OwnedFd, labeller: Option<Labeller>, may_prompt: bool) {
        let _ = self.pipes.send((Pipe { fd, labeller }, may_prompt));
        let _ = write(&self.bell, &1_u64.to_ne_bytes());
    }
}

impl Output {
    pub fn new() -> io::Result<Self> {
        let file = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let mut sinks = vec![stdout()];
        if file(stdout())? != file(stderr())? {
            sinks.push(stderr());
        }
        let sinks = sinks.iter().map(BorrowedFd::try_clone_to_owned);
        Self::to(sinks.collect::<io::Result<_>>()?)
    }

    /// `sinks` stand for stdout and stderr, or one for both. Each is closed when its relay ends.
    pub fn to(sinks: Vec<OwnedFd>) -> io::Result<Self> {
        let (done, busy) = io::pipe()?;
        let outlive_reader = Arc::new(AtomicBool::new(false));
        let (mut relays, mut inlets) = (Vec::new(), Vec::new());
        for sink in sinks {
            let (reader, writer) = io::pipe()?;
            ioctl_fionbio(&writer, true)?;
            let (pipes, arrivals) = mpsc::channel();
            let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let mut merger = Merger::default();
            merger.insert_source(0, false);
            relays.push(Relay {
                sink,
                pipes: vec![Some(Pipe {
                    fd: reader.into(),
                    labeller: None,
                })],
                outcome: Ok(()),
                arrivals,
                bell: bell.try_clone()?,
                merger,
                outlive_reader: Arc::clone(&outlive_reader),
                _busy: busy.try_clone()?,
            });
            inlets.push(Inlet {
                notes: writer,
                pipes,
                bell,
            });
        }
        Ok(Self {
            relays,
            inlets,
            threads: Vec::new(),
            outlive_reader,
            done,
        })
    }

    /// Adds the pipes of a rank, or those of a host whose first rank that is.
    pub fn add(
        &mut self,
        rank: usize,
        [stdout, stderr]: [OwnedFd; 2],
        labellers: Option<[Labeller; 2]>,
    ) {
        let [for_stdout, for_stderr] = labellers.map(|both| both.map(Some)).unwrap_or_default();
        let last = self.inlets.len() - 1;
        // Only rank 0 has a stdin to prompt for.
        self.inlets[0].add(stdout, for_stdout, rank == 0);
        self.inlets[last].add(stderr, for_stderr, rank == 0);
    }

    /// Call it once the first ranks have been added.
    pub fn start(&mut self) -> io::Result<()> {
        for relay in self.relays.drain(..) {
            let thread = thread::Builder::new().spawn(move || relay.run())?;
            self.threads.push(thread);
        }
        Ok(())
    }

    /// Prints a message of the launcher's on stderr, without ever blocking.
    pub fn say(&self, message: &str) {
        let line = format!("alcoll run: {message}\n");
        let _ = write(&self.inlets[self.inlets.len() - 1].notes, line.as_bytes());
    }

    /// From now on, output that has lost its reader is dropped. A broken pipe would make the
    /// `print` before a checkpoint raise.
    pub fn outlive_reader(&self) {
        self.outlive_reader.store(true, Ordering::Relaxed);
    }

    /// Has the relays write what is in the pipes now, whoever still holds those open.
    pub fn finish(self) -> Flushing {
        Flushing {
            threads: self.threads,
            done: self.done,
        }
    }
}

pub(super) struct Flushing {
    threads: Vec<JoinHandle<io::Result<()>>>,
    done: PipeReader,
}

impl Flushing {
    /// Becomes readable when the relays have ended.
    pub fn done(&self) -> &PipeReader {
        &self.done
    }

    /// The status of a job whose ranks all succeeded: a full disk must not pass for success.
    pub fn outcome(self) -> io::Result<u8> {
        for thread in self.threads {
            let panicked = |_| Err(io::Error::other("the relay panicked"));
            let outcome = thread.join().unwrap_or_else(panicked);
            outcome.map_err(|error| io::Error::other(format!("output was lost: {error}")))?;
        }
        Ok(0)
    }
}

struct Relay {
    sink: OwnedFd,
    /// Indexed as the merger's sources are. `None` once closed. The launcher's messages are last,
    /// so that one about a rank comes after that rank's own output.
    pipes: Vec<Option<Pipe>>,
    /// An error once output has been lost.
    outcome: io::Result<()>,
    arrivals: Receiver<(Pipe, bool)>,
    bell: OwnedFd,
    merger: Merger,
    outlive_reader: Arc<AtomicBool>,
    _busy: PipeWriter,
}

impl Relay {
    /// Takes in new pipes, in place of those that are spent.
    fn admit(&mut self) {
        let _ = read(&self.bell, &mut [0; 8]);
        for source in (0..self.pipes.len() - 1).rev() {
            if self.merger.remove_if_spent(source) {
                self.pipes.remove(source);
            }
        }
        for (pipe, may_prompt) in self.arrivals.try_iter() {
            let source = self.pipes.len() - 1;
            self.pipes.insert(source, Some(pipe));
            self.merger.insert_source(source, may_prompt);
        }
    }

    fn run(mut self) -> io::Result<()> {
        let mut scratch = vec![0; READ_SIZE];
        let mut merged = Vec::new();
        // The merger's clock stands still during writes: a slow reader is no reason to break lines.
        let mut origin = Instant::now();
        let mut timeout = None;
        loop {
            let Some(readable) = self.readable(timeout)? else {
                self.admit();
                timeout = Some(Duration::ZERO);
                continue;
            };
            for source in readable {
                self.read(source, &mut scratch, origin.elapsed());
            }
            let finished = self.pipes.last().is_none_or(Option::is_none);
            if finished {
                self.admit();
                self.read_the_rest(origin.elapsed());
            }
            timeout = self.merger.drain(origin.elapsed(), &mut merged);

            let before = Instant::now();
            match write_all(self.sink.as_fd(), &merged) {
                Ok(()) => {}
                // Dropping the pipes passes the news on to the ranks, as in any pipeline.
                Err(Errno::PIPE) if finished || !self.should_outlive_reader() => {
                    return self.outcome;
                }
                Err(Errno::PIPE) => {}
                Err(error) => self.outcome = Err(error.into()),
            }
            origin += before.elapsed();
            merged.clear();
            if finished {
                return self.outcome;
            }
        }
    }

    /// `None` if new pipes have come, which must be looked at too.
    fn readable(&self, timeout: Option<Duration>) -> io::Result<Option<Vec<usize>>> {
        let (sources, mut fds): (Vec<usize>, Vec<PollFd<'_>>) = (self.pipes.iter().enumerate())
            .filter(|&(source, _)| self.merger.has_room(source))
            .filter_map(|(source, pipe)| {
                Some((source, PollFd::new(&pipe.as_ref()?.fd, PollFlags::IN)))
            })
            .unzip();
        fds.push(PollFd::new(&self.bell, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let ready = sources.into_iter().zip(&fds);
        let ready = ready.filter_map(|(source, fd)| (!fd.revents().is_empty()).then_some(source));
        let is_quiet = fds.last().is_some_and(|bell| bell.revents().is_empty());
        Ok(is_quiet.then(|| ready.collect()))
    }

    fn read(&mut self, source: usize, scratch: &mut [u8], now: Duration) {
        let Some(pipe) = &mut self.pipes[source] else {
            return;
        };
        match (
            retry_on_intr(|| read(&pipe.fd, &mut *scratch)),
            &mut pipe.labeller,
        ) {
            (Ok(count @ 1..), None) => self.merger.push(source, &scratch[..count], now),
            (Ok(count @ 1..), Some(labeller)) => {
                self.merger
                    .push(source, &labeller.apply(&scratch[..count]), now);
                if let Some(error) = labeller.error.take() {
                    self.outcome = Err(error);
                }
            }
            _ => self.close(source),
        }
    }

    fn read_the_rest(&mut self, now: Duration) {
        for source in 0..self.pipes.len() {
            let pipe = self.pipes[source].as_ref();
            if let Some(Ok(count @ 1..)) = pipe.map(|it| ioctl_fionread(&it.fd)) {
                self.read(source, &mut vec![0; count as usize], now);
            }
            self.close(source);
        }
    }

    fn close(&mut self, source: usize) {
        self.pipes[source] = None;
        self.merger.close(source);
    }

    fn should_outlive_reader(&self) -> bool {
        if !self.outlive_reader.load(Ordering::Relaxed) {
            thread::sleep(INTERRUPT_DELAY);
        }
        self.outlive_reader.load(Ordering::Relaxed)
    }
}

fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match retry_on_intr(|| write(sink, bytes)) {
            Ok(count) => bytes = &bytes[count..],
            // Whoever shares the file can have made it non-blocking.
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
