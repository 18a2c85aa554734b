//! What becomes of device work when a rank leaves the job.

use std::sync::Arc;
use std::time::{Duration, Instant};

use alcoll_core::{Communicator, Error, ErrorKind, Interrupt, Result, Scope, Stopwatch, Waited};
use alcoll_plugin::vendor_comm::{is_any_closing, prepare_for_exit};

use crate::watchdog::{GRACE, Monitor, TO_NOTICE, Watchlist, is_known, others};
use crate::{comm::PeerSet, op::DeviceOp, state::STATE, wait::poll_until};

/// How long shutdown waits for libraries to let go.
const CLOSE_LIMIT: Duration = Duration::from_secs(8);
/// How long freed graphs must have been out of their collectives to count as ended.
const SETTLED: Duration = Duration::from_secs(1);

/// Why a rank leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaveReason {
    /// The program asks for it, and goes on.
    Shutdown,
    /// All ranks that go on have agreed on the next world.
    Regroup,
    /// The program has ended.
    Exit,
    /// It has ended with an exception, so nothing waits for its calls.
    Crash,
}

/// Whether the user has got this communicator's failure, and only a shutdown can free its streams.
pub fn needs_shutdown(comm: &Arc<Communicator>) -> bool {
    if !STATE.watchdog.is_running() || comm.failure().is_none() || !comm.is_told() {
        return false;
    }
    let is_stuck = |it: &Monitor| it.is_at_work() && it.has_consumers(&it.peer_sets());
    let is_free = || Ok(!STATE.watchdog.finds(comm, is_stuck));
    // Calls from before the failure may yet end by themselves.
    poll_until(Some(GRACE), &mut || false, is_free).is_ok_and(|waited| waited != Waited::Done)
}

/// Comes first when a rank leaves. Waits for the calls that are owed, and for the others while
/// they move. A shutdown would let stuck streams run on, so it fails if the user cannot know of
/// them.
pub fn await_calls(reason: LeaveReason, interrupt: Interrupt<'_>) -> Result<()> {
    if !STATE.watchdog.is_running() {
        return Ok(());
    }
    let (mut left, mut moved_at) = (usize::MAX, Instant::now());
    let _ = poll_until(None, interrupt, || {
        let list = STATE.watchdog.ticked();
        let alive = || list.monitors.iter().filter(|it| it.alive().is_some());
        let ops = || alive().flat_map(Monitor::ops);
        let count = ops().count();
        if count < std::mem::replace(&mut left, count) {
            moved_at = Instant::now();
        }
        // Any call may be queued behind one that is stuck.
        let is_bound = reason != LeaveReason::Crash
            && list.stuck_on().is_none()
            && ops().any(DeviceOp::is_owed);
        Ok(count == 0 || (!is_bound && moved_at.elapsed() >= GRACE))
    });
    if reason != LeaveReason::Shutdown {
        return Ok(());
    }
    let list = STATE.watchdog.list();
    let stuck: Vec<_> = list.stuck().collect();
    let news = stuck.iter().find(|(it, _)| !is_known(it));
    let outcome = news.map_or(Ok(()), |(_, failure)| {
        let text = format!(
            "{failure}\nWork on the device is stuck behind that. Call shutdown() again to let it run on, and discard its results."
        );
        Err(Error::new(failure.kind(), text))
    });
    stuck.iter().for_each(|(it, _)| it.mark_told());
    outcome
}

/// While there is one, the process is not ended for its stuck streams.
pub struct Hold(Arc<Communicator>);

impl Hold {
    /// For a regroup, when all communicators of `world` have failed.
    pub fn new(world: &Arc<Communicator>) -> Option<Self> {
        let mut list = STATE
            .watchdog
            .is_running()
            .then(|| STATE.watchdog.ticked())?;
        list.alarm.holds += 1;
        for monitor in &list.monitors {
            monitor.stuck().inspect(|(_, cause)| monitor.poison(cause));
        }
        drop(list);
        world.backend().peers().let_go(Scope::Job);
        Some(Self(world.clone()))
    }

    /// Lets the streams run on. All ranks must know of the failure by now, but for those that are `lost`.
    pub fn free(self, lost: &[usize], interrupt: Interrupt<'_>) {
        // One that is alive would get garbage too. It lets go in this time, or its watchdog ends it.
        if uses_library(&STATE.watchdog.list()) {
            let has_let_go = |&rank: &usize| self.0.backend().peers().has_let_go(rank, Scope::Job);
            let _ = poll_until(Some(TO_NOTICE + GRACE), interrupt, || {
                Ok(lost.iter().all(has_let_go))
            });
        }
        STATE.watchdog.list().free_failed(&self.0);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        STATE.watchdog.list().alarm.holds -= 1;
    }
}

/// Comes before the world's shutdown. Gives up the calls that are left, and tells their peers.
pub fn drain(world: &Communicator, reason: LeaveReason, interrupt: Interrupt<'_>) {
    if !STATE.watchdog.is_running() {
        return;
    }
    let mut list = STATE.watchdog.ticked();
    let cause = list.stuck_on();
    for monitor in &mut list.monitors {
        let Some(comm) = monitor.alive() else {
            continue;
        };
        if monitor.entries.is_empty() && !(cause.is_some() && monitor.is_at_work()) {
            monitor.is_closing = true;
            continue;
        }
        let who = comm.name_ranks(&[comm.rank()]);
        let text = format!(
            "{who} shut down while its device was in a call of communicator \"{}\". Wait for every call before that.",
            comm.name()
        );
        let error = Error::new(ErrorKind::Unusable, text);
        comm.end(cause.clone().unwrap_or(error));
        comm.mark_told();
    }
    let stuck = list.stuck_on();
    if let Some(cause) = &stuck {
        // To leave in good order would let the others abort.
        world.end(cause.clone());
        for monitor in &mut list.monitors {
            if let Some((comm, _)) = monitor.stuck() {
                monitor.failure.note_lost_call(&comm);
            }
        }
    }
    drop(list);
    match (stuck, reason) {
        (Some(_), LeaveReason::Shutdown) => free_with_all(world, interrupt),
        (_, LeaveReason::Regroup) => (),
        // Other threads and exit handlers may still read from the device, so it stays stuck.
        (Some(_), _) => return prepare_for_exit(),
        (None, _) if world.failure().is_some() => world.backend().peers().let_go(Scope::Job),
        (None, _) => return,
    }
    for monitor in &mut STATE.watchdog.list().monitors {
        let peer_sets = monitor.peer_sets();
        let graphs = peer_sets.iter().filter_map(|peers| peers.heartbeat.get());
        monitor.failure.graphs = graphs.copied().collect();
    }
}

/// Whether freeing the streams takes an abort, which other ranks feel.
fn uses_library(list: &Watchlist) -> bool {
    let has_vendor = |peers: &Arc<PeerSet>| peers.vendors().next().is_some();
    let is_its = |it: &Monitor| it.peer_sets().iter().any(has_vendor) && it.is_at_work();
    list.monitors.iter().any(is_its)
}

/// Frees the stuck streams, once no other rank can be fed garbage by that.
fn free_with_all(world: &Communicator, interrupt: Interrupt<'_>) {
    let mut list = STATE.watchdog.list();
    list.alarm.rendezvous_since = Some(Stopwatch::start());
    for monitor in &list.monitors {
        monitor.stuck().inspect(|(_, cause)| monitor.poison(cause));
    }
    let mut awaited: Vec<_> = others(world, None).collect();
    if !uses_library(&list) {
        awaited.clear();
    }
    drop(list);
    STATE.watchdog.wake();
    world.backend().peers().let_go(Scope::Job);
    let all_have = || {
        awaited.retain(|&rank| !world.backend().peers().has_let_go(rank, Scope::Job));
        Ok(awaited.is_empty())
    };
    if let Ok(Waited::Done) = poll_until(None, interrupt, all_have) {
        STATE.watchdog.list().free_failed(world);
    }
}

/// Comes after the world's shutdown, and frees the libraries' communicators. Gives a failure that
/// poisoned results and that no call has reported.
pub fn close(interrupt: Interrupt<'_>) -> Result<()> {
    if !STATE.watchdog.is_running() {
        return poll_until(Some(CLOSE_LIMIT), interrupt, || Ok(!is_any_closing())).map(drop);
    }
    let (started, mut was_at_work) = (Instant::now(), None);
    let _ = poll_until(Some(CLOSE_LIMIT), interrupt, || {
        let list = STATE.watchdog.ticked();
        if list.stuck_on().is_some() {
            return Ok(true);
        } else if list.monitors.iter().any(Monitor::is_at_work) {
            was_at_work = Some(Instant::now());
        }
        let has_graphs = list.monitors.iter().any(|it| !it.failure.graphs.is_empty());
        let is_settled = !has_graphs || was_at_work.unwrap_or(started).elapsed() >= SETTLED;
        let is_empty = list.monitors.iter().all(|it| it.entries.is_empty());
        // The library frees a communicator only after its graphs.
        Ok(is_settled
            && (has_graphs || !is_any_closing())
            && (is_empty || started.elapsed() >= GRACE))
    });
    let list = &mut *STATE.watchdog.list();
    list.alarm.rendezvous_since = None;
    let mut outcome = Ok(());
    for monitor in &mut list.monitors {
        let Some((comm, failure)) = monitor.failed() else {
            continue;
        };
        for heartbeat in std::mem::take(&mut monitor.failure.graphs) {
            heartbeat.block_replays();
            list.alarm.blocked.push((heartbeat, failure.clone()));
        }
        if monitor.failure.untold.take().is_some() && !comm.is_told() {
            comm.mark_told();
            outcome = outcome.and(Err(failure));
        }
    }
    STATE.watchdog.wake();
    outcome
}
