//! How a process goes from one world to the next.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use alcoll_core::{
    Error, ErrorKind, Level, Result, Settings, World, bail, link_timeout, lock, log, name_ranks,
};
use alcoll_device::{Hold, LeaveReason};
use alcoll_launch::{Identity, Launcher};
use alcoll_regroup::{Card, Entry, Exit, Member, News, Node, Seat};
use alcoll_tcp::{Address, TcpStartup, make_room};

use super::{Runtime, mark};
use crate::frontend::{Frontend, Standalone, block};
use crate::job::{Change, Job, Options};
use crate::membership::{Membership, Watcher, cards, data_address};
use crate::registry::{Backends, Selection};

/// The descriptors that a rank may need beside those for its peers.
const SPARE: usize = 64;

/// What a world takes over from the one before.
pub(super) struct Heritage {
    pub membership: Arc<Membership>,
    pub backends: Backends,
    pub settings: Settings,
}

fn explain(exit: &Exit, rank: usize) -> Error {
    let text = match exit {
        Exit::Dropped => format!(
            "rank {rank} was dropped: the other ranks have regrouped without it, because it came late or could not be reached. End this process, and save nothing from it."
        ),
        Exit::Outnumbered(side) => format!(
            "{} cannot go on without {}, which did not come to the regroup and may be alive: cut off, frozen or late. A side must outnumber those, or be as many and have the lowest rank. End this process, and save nothing from it.",
            name_ranks(&side.present),
            name_ranks(&side.elsewhere)
        ),
    };
    Error::new(ErrorKind::Regroup, text)
}

impl Runtime {
    /// Agrees with the other survivors on the next world, and starts it. `timeout` is how long a rank
    /// that is alive may take to come.
    pub fn regroup(&self, frontend: &dyn Frontend, timeout: Option<Duration>) -> Result<Arc<Job>> {
        self.regroup_with(frontend, timeout, Vec::new())
    }

    /// For a program that waits for a blocked device, and so cannot come to a regroup. If `interrupt`
    /// says that the program will get the failure before anything else, a thread goes in its place as
    /// far as the freeing of the device, once `confirm` has said so too. This does not block.
    pub fn rescue(&self, interrupt: impl FnOnce() -> bool, confirm: fn() -> bool) {
        let Some(job) = self.with_job(Arc::clone) else {
            return;
        };
        let Ok(membership) = job.membership.clone() else {
            return;
        };
        if job.is_rescued.load(Relaxed) || !interrupt() {
            return;
        }
        job.is_rescued.store(true, Relaxed);
        let timeout = job.communicator().timeout();
        // If either fails, the device stays blocked, and the watchdog ends the process.
        let go = move || {
            confirm().then(|| agree(&Standalone, &job, &membership, timeout, Vec::new()));
        };
        let _ = thread::Builder::new()
            .name("alcoll-rescue".into())
            .spawn(go);
    }

    pub(super) fn regroup_with(
        &self,
        frontend: &dyn Frontend,
        timeout: Option<Duration>,
        newcomers: Vec<Member>,
    ) -> Result<Arc<Job>> {
        let has_tried = lock(&self.state).timeout.is_some();
        let old = match self.with_job(Arc::clone) {
            Some(job) => job,
            None if has_tried && !self.is_child_of_rank() => bail!(
                Regroup,
                "this rank is in no job that could regroup: its start-up has failed, or it has shut down. Call regroup() in place of shutdown()."
            ),
            None => self.join(frontend, Options::default())?,
        };
        let membership = old.membership.clone()?;
        // Of several threads that have met the same failure, one regroups for all.
        let is_replaced = |job: &Arc<Job>| !Arc::ptr_eq(job, &old);
        self.exclusively(frontend, is_replaced, || {
            let timeout = timeout.unwrap_or(old.communicator().timeout());
            let agreed = agree(frontend, &old, &membership, timeout, newcomers);
            (agreed.and_then(|seat| self.succeed(frontend, &old, membership.clone(), &seat)))
                .inspect_err(|_| membership.close())
        })
    }

    fn succeed(
        &self,
        frontend: &dyn Frontend,
        old: &Arc<Job>,
        membership: Arc<Membership>,
        seat: &Seat,
    ) -> Result<Arc<Job>> {
        self.report(seat);
        old.selection.tcp().inspect(|tcp| tcp.hang_up());
        block(frontend, |interrupt| {
            alcoll_device::drain(old.communicator(), LeaveReason::Regroup, interrupt);
            old.world.shutdown(false, interrupt);
            alcoll_device::close(interrupt)
        })??;
        // What a framework still has queued must fail on the old world, and not run on the new one.
        frontend.before_regrouping()?;
        lock(&self.state).has_failed_requests |= old.world.has_failed_requests();
        let heritage = Heritage {
            membership,
            backends: old.selection.backends(),
            settings: Settings {
                timeout: old.communicator().timeout(),
                continues_trace: true,
                ..old.settings.clone()
            },
        };
        let job = self.start_epoch(frontend, heritage, seat, Some(old))?;
        frontend.after_leaving(None);
        Ok(job)
    }

    /// Starts the world of a view, and makes it this process's in place of `old`.
    pub(super) fn start_epoch(
        &self,
        frontend: &dyn Frontend,
        heritage: Heritage,
        seat: &Seat,
        old: Option<&Arc<Job>>,
    ) -> Result<Arc<Job>> {
        let Heritage {
            membership,
            backends,
            settings,
        } = heritage;
        let (cards, epoch) = (cards(seat)?, seat.view.epoch);
        let identity = identity_of(seat, &cards, membership.name_of(seat));
        let Identity { rank, size, .. } = identity;
        let own = data_address(&cards[rank]).map(|it| it.ip());
        let tcp = || membership.tcp(seat, &cards);
        let selection = Selection::regrouped(frontend, backends, &identity, own, tcp)?;
        let startup = selection.startup(frontend, &identity)?;
        let (watcher, schedules) = (Watcher::new(), &alcoll_algos::Executor);
        watcher.attach(&membership, epoch);
        let started = block(frontend, |interrupt| {
            let observer = Some(watcher.clone() as _);
            World::start(
                &settings, rank, size, startup, observer, schedules, interrupt,
            )
        })?;
        watcher.note_started();
        let world = match started {
            Ok(world) => world,
            // Other ranks may have returned from the regroup, so this one does too.
            Err(error) if is_anothers(&error) => {
                let news = News {
                    cause: error.message().into(),
                    overdue: watcher.overdue(),
                    ..News::default()
                };
                membership.agent.with(|node, now| node.summon(now, &news));
                let world = World::failed(error, rank, size, schedules);
                world.set_timeout(settings.timeout);
                world
            }
            Err(error) => return Err(error),
        };
        let change = Change {
            epoch,
            lost: seat.change.lost.clone(),
            joined: (size - seat.change.joined.len()..size).collect(),
        };
        log(Level::Info, || {
            format!("rank {rank} of {size} has regrouped: {change:?}")
        });
        let job = Arc::new(Job {
            world: Arc::new(world),
            selection,
            settings,
            membership: Ok(membership),
            watcher,
            identity,
            change,
            is_rescued: false.into(),
            attachment: Default::default(),
        });
        if self.is_exiting() || self.with_job(Arc::as_ptr) != old.map(Arc::as_ptr) {
            job.world.shutdown(false, &mut || false);
            bail!(
                Regroup,
                "this rank was shut down in the middle of a regroup."
            );
        }
        self.take_place(frontend, &job, &cards[0])?;
        Ok(job)
    }

    /// From now on the job's identity counts in place of the launcher's: for workers, and for a start-up
    /// after a shutdown.
    fn take_place(&self, frontend: &dyn Frontend, job: &Arc<Job>, first: &Card) -> Result<()> {
        let address = data_address(first);
        let address = address.and_then(|it| Address::new(&it.ip().to_string(), it.port()));
        let mut state = lock(&self.state);
        (state.adopted, state.regrouped) = (None, Some((job.identity.clone(), address)));
        drop(state);
        let place = mark::place(&job.identity);
        self.epoch.store(job.change.epoch, Relaxed);
        self.install(job, place);
        mark::update(frontend, &job.identity)
    }
}

/// Whether a start-up has failed for another rank's sake.
fn is_anothers(error: &Error) -> bool {
    use ErrorKind::{Peer, PeerInterrupted, Timeout};
    matches!(error.kind(), Peer | PeerInterrupted | Timeout)
}

fn identity_of(seat: &Seat, cards: &[Card], job: String) -> Identity {
    let beside = |cards: &[Card], host| cards.iter().filter(|it| it.host == host).count();
    let host = cards[seat.rank].host;
    Identity {
        launcher: Launcher::Regroup,
        rank: seat.rank,
        size: cards.len(),
        local_rank: beside(&cards[..seat.rank], host),
        local_size: beside(cards, host),
        job,
    }
}

/// Ends the world's communicators, waits for the next view, and frees the device. It may be repeated.
fn agree(
    frontend: &dyn Frontend,
    old: &Job,
    membership: &Membership,
    timeout: Duration,
    newcomers: Vec<Member>,
) -> Result<Seat> {
    let Identity { rank, size, .. } = old.identity;
    let call = format!("Rank {rank} has begun a regroup. Call alcoll.regroup() on every rank.");
    // The leader has a connection each way with every rank. If there is no room, opening one says so.
    let _ = make_room(2 * size + SPARE);
    let silence = link_timeout()?;
    block(frontend, |interrupt| {
        let loss = old.world.abandon(&Error::new(ErrorKind::Peer, &call));
        let hold = Hold::new(old.communicator());
        let entry = Entry {
            timeout,
            silence,
            news: News {
                cut_off: (old.selection.tcp()).map_or_else(Vec::new, TcpStartup::stop_listening),
                cause: match loss.message().ends_with("on every rank.") {
                    true => loss.message().into(),
                    false => format!("{loss}\n{call}").into(),
                },
                overdue: old.watcher.overdue(),
                newcomers,
                ..News::default()
            },
        };
        let next =
            |node: &Node| (node.seat().filter(|it| it.view.epoch > old.change.epoch)).cloned();
        (membership.agent).with(|node, now| next(node).is_none().then(|| node.enter(now, entry)));
        let exit = |node: &Node| node.exit().map(|exit| explain(exit, rank));
        let look = |node: &mut Node, _| next(node).map(Ok).or_else(|| exit(node).map(Err));
        // The agent of a rank that has been dropped is closed.
        let seat = (membership.agent.wait(interrupt, look))
            .map_err(|error| membership.agent.with(|node, _| exit(node)).unwrap_or(error))??;
        if let Some(hold) = hold {
            hold.free(&seat.change.lost, interrupt);
        }
        Ok(seat)
    })?
}
