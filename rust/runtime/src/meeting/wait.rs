//! Drives a rank's meetings until one ends, and says what it is waiting for meanwhile.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use alcoll_core::{
    Error, ErrorKind, Interrupt, Level, PollContext, Process, Result, Startup, Stopwatch, bail,
    log, name_ranks,
};
use alcoll_launch::Identity;
use alcoll_shm::LocalStartup;
use alcoll_tcp::{Meeting, Rival, Wait};

use super::Found;

/// How often signals, the deadline and the peers are checked.
const AUDIT: Duration = Duration::from_millis(50);
/// The first warning comes after this long, and each further one after twice the wait before.
const WARN_AFTER: Duration = Duration::from_secs(60);
/// One comes earlier if there is more to it than a late rank.
const WARN_OF_OBSTACLE: Duration = Duration::from_secs(5);

pub struct Attendance {
    pub identity: Identity,
    /// One of these two at least.
    pub local: Option<Arc<LocalStartup>>,
    pub meeting: Option<Meeting>,
    /// Why no other host can join, or nothing.
    pub remark: String,
    pub expects_other_hosts: bool,
    pub timeout: Duration,
}

impl Attendance {
    pub fn wait(mut self, interrupt: Interrupt<'_>) -> Result<Found> {
        let (process, local) = (Process::current(), self.local.clone());
        self.attend(interrupt).map_err(|error| {
            if !process.is_current() {
                return error;
            }
            local.inspect(|local| local.abandon(&error));
            (self.meeting.and_then(|it| it.abandon(&error))).unwrap_or(error)
        })
    }

    fn attend(&mut self, interrupt: Interrupt<'_>) -> Result<Found> {
        // Held to the end, since those that are still in its meeting would take this rank for dead.
        let (process, local) = (Process::current(), self.local.clone());
        let mut gathering = local.as_ref().map(|local| local.gather());
        let (mut local_failure, mut absent) = (None, vec![0]);
        let (mut watch, mut audited_at) = (Stopwatch::start(), Instant::now());
        let (mut warn_at, mut has_warned) = (WARN_AFTER, false);
        loop {
            let cx = PollContext::new(audited_at.elapsed() >= AUDIT);
            if let Some(Poll::Ready(result)) = gathering.as_mut().map(|work| cx.poll(work)) {
                (gathering, local_failure) = (None, result.err());
            } else if cx.is_audit() && gathering.is_some() {
                absent = cx.awaited();
            }
            let met = self
                .meeting
                .as_mut()
                .map(|it| it.step(!absent.contains(&0)));
            // Ranks that have all met here hang up over TCP, which is no failure.
            if let Some(local) = local.as_ref().filter(|local| local.has_gathered()) {
                return Ok(Found::OneHost(local.clone()));
            }
            let rival = self.meeting.as_ref().map_or(Rival::Counts, Meeting::rival);
            match (rival, &local_failure) {
                (Rival::Counts, Some(error)) => return Err(error.clone()),
                (Rival::Lost, _) => gathering = None,
                _ => (),
            }
            if let Some(met) = met.transpose()?.flatten() {
                return Ok(Found::Tcp(met));
            }

            if cx.progressed() {
                watch = Stopwatch::start();
            }
            let waited = watch.elapsed();
            if cx.is_audit() {
                audited_at = Instant::now();
                if interrupt() || !process.is_current() {
                    bail!(
                        PeerInterrupted,
                        "rank {} was interrupted at start-up.",
                        self.identity.rank
                    );
                } else if waited >= self.timeout {
                    return Err(self.timed_out(&absent));
                }
                let mut awaited = self.meeting.iter().flat_map(|it| it.wait().ranks);
                if let Some(rank) = awaited.find(|&it| self.identity.has_exited(it)) {
                    bail!(
                        Peer,
                        "rank {rank} exited without joining the job. Look at its output; every rank must join."
                    );
                }
                let is_blocked = || self.meeting.is_some() && self.state(&absent).obstacle;
                if waited >= warn_at || (!has_warned && waited >= WARN_OF_OBSTACLE && is_blocked())
                {
                    self.warn(waited, &absent);
                    has_warned = true;
                    warn_at *= 1 + u32::from(waited >= warn_at);
                }
            }
            std::thread::sleep(
                (waited / 64).clamp(Duration::from_micros(100), Duration::from_millis(5)),
            );
        }
    }

    /// `absent` are the ranks that the meeting on this host lacks.
    fn state(&self, absent: &[usize]) -> Wait {
        let alone = || Wait {
            ranks: absent.to_vec(),
            state: String::new(),
            obstacle: false,
        };
        let mut wait = self.meeting.as_ref().map_or_else(alone, Meeting::wait);
        // Those that are here may be kept from the address by the same obstacle as this rank.
        if self.local.is_some() {
            wait.ranks.retain(|rank| absent.contains(rank));
        }
        if wait.ranks.is_empty() {
            wait.ranks = absent.to_vec();
        }
        wait.obstacle |= self.expects_other_hosts && !self.remark.is_empty();
        wait.state = format!("{} {}", wait.state, self.remark).trim().to_owned();
        wait
    }

    fn describe(&self, seconds: f64, absent: &[usize]) -> (String, String) {
        let Wait { ranks, state, .. } = self.state(absent);
        let whom = name_ranks(&ranks);
        (
            format!(
                "rank {} waited {seconds} s for {whom} at start-up",
                self.identity.rank
            ),
            state,
        )
    }

    fn warn(&self, waited: Duration, absent: &[usize]) {
        let (what, why) = self.describe(waited.as_secs() as f64, absent);
        let limit = self.timeout.as_secs_f64();
        log(Level::Warn, || {
            format!("warning: {what}. It gives up at {limit} s (ALCOLL_TIMEOUT). {why}")
        });
    }

    fn timed_out(&self, absent: &[usize]) -> Error {
        let (what, why) = self.describe(self.timeout.as_secs_f64(), absent);
        let text = format!(
            "{what}\n{why}\nEach rank joins at its first call of alcoll, as one user, with the same WORLD_SIZE, MASTER_ADDR, MASTER_PORT, ALCOLL_SECRET and scheduler's job id. Check that every rank makes this call, or raise ALCOLL_TIMEOUT if it is only slow."
        );
        Error::new(ErrorKind::Timeout, text)
    }
}
