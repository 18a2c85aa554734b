//! Processes that regroup whenever their world is broken, as a program's loop does.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use alcoll_regroup::{Entry, Member, News, Node, View};

use crate::network::{Input, Network, SILENCE};

const TIMEOUT: Duration = Duration::from_secs(20);
const TICK: Duration = Duration::from_millis(50);
/// How often a call looks at its links.
const AUDIT: Duration = Duration::from_secs(1);
/// Far more than all timeouts of a schedule.
const FOR_EVER: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    /// Of the letter that is this step.
    Sender,
    Receiver,
    /// The one that most likely leads.
    Lowest,
    Process(usize),
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// One rank begins a regroup.
    Alarm,
    Kill(Victim),
    KillRange(Range<usize>),
    Freeze(Victim, Duration),
    /// Its program is busy, and its agent is not.
    Dawdle(Victim, Duration),
    Cut(usize, usize),
    Partition(Vec<bool>),
    /// See `Network::barriers`.
    Barrier(Vec<u8>),
    /// From now on, that process knows that its links to these ranks have timed out.
    WasCutOff(usize, Vec<usize>),
    Newcomer,
}

struct Process {
    node: Node,
    inbox: Vec<Input>,
    frozen_until: Duration,
    busy_until: Duration,
    /// Its clock stands still while it is frozen.
    lag: Duration,
    /// The last epoch that it has installed, and whether it has entered that epoch's regroup.
    epoch: Option<u64>,
    has_entered: bool,
    /// Since when its world has been waiting for ranks, and those whose links have timed out.
    stalled_since: Option<Duration>,
    cut_off: Vec<usize>,
    is_killed: bool,
}

pub struct Job {
    processes: Vec<Process>,
    network: Network,
    now: Duration,
    faults: VecDeque<(usize, Fault)>,
    story: String,
    /// The one view of each epoch.
    views: BTreeMap<u64, View>,
    /// The letters that have arrived.
    pub steps: usize,
    pub settled_at: Duration,
}

fn member(id: usize) -> Member {
    let (id, card) = (id as u64, "".into());
    Member { id, card }
}

fn ids(view: &View) -> impl Iterator<Item = usize> {
    view.members.iter().map(|it| it.id as usize)
}

impl Process {
    fn new(id: usize) -> Self {
        Self {
            node: Node::new(member(id)),
            inbox: Vec::new(),
            frozen_until: Duration::ZERO,
            busy_until: Duration::ZERO,
            lag: Duration::ZERO,
            epoch: None,
            has_entered: false,
            stalled_since: None,
            cut_off: Vec::new(),
            is_killed: false,
        }
    }
}

impl Job {
    /// Each fault comes once that many letters have arrived, or when nothing else is left to happen.
    pub fn new(size: usize, seed: u64, faults: Vec<(usize, Fault)>) -> Self {
        let members = (0..size).map(member).collect();
        let view = View { epoch: 0, members };
        let mut processes: Vec<_> = (0..size).map(Process::new).collect();
        for process in &mut processes {
            (process.node).settle(Duration::ZERO, view.clone(), Arc::default());
            process.epoch = Some(0);
        }
        Self {
            processes,
            network: Network::new(size, seed),
            now: Duration::ZERO,
            story: format!("{size} ranks with seed {seed} and {faults:?}")
                .chars()
                .take(900)
                .collect(),
            faults: faults.into(),
            views: [(0, view)].into(),
            steps: 0,
            settled_at: Duration::ZERO,
        }
    }

    fn running(&self) -> impl Iterator<Item = usize> + use<> {
        let open = (0..self.processes.len()).filter(|&it| !self.network.is_closed[it]);
        Vec::from_iter(open).into_iter()
    }

    fn kill(&mut self, id: usize) {
        if !self.network.is_closed[id] {
            self.processes[id].is_killed = true;
            self.network.close(self.now, id, false);
        }
    }

    fn strike(&mut self, fault: Fault, sender: usize, receiver: usize) {
        let (now, lowest) = (self.now, self.running().next().unwrap_or(0));
        let find = |victim| match victim {
            Victim::Sender => sender,
            Victim::Receiver => receiver,
            Victim::Lowest => lowest,
            Victim::Process(id) => id,
        };
        match fault {
            Fault::Alarm => self.processes[lowest].node.summon(now, &News::default()),
            Fault::Kill(victim) => self.kill(find(victim)),
            Fault::KillRange(range) => range.for_each(|id| self.kill(id)),
            Fault::Freeze(victim, pause) => {
                let process = &mut self.processes[find(victim)];
                if process.frozen_until <= now {
                    (process.frozen_until, process.lag) = (now + pause, process.lag + pause);
                }
            }
            Fault::Dawdle(victim, pause) => self.processes[find(victim)].busy_until = now + pause,
            Fault::Cut(a, b) => self.network.cut(now, a, b),
            Fault::Partition(sides) => {
                (self.network).divide(now, sides.into_iter().map(u8::from).collect())
            }
            Fault::Barrier(sides) => self.network.divide(now, sides),
            Fault::WasCutOff(id, ranks) => self.processes[id].cut_off = ranks,
            Fault::Newcomer => {
                self.processes.push(Process::new(self.processes.len()));
                self.network.is_closed.push(false);
            }
        }
    }

    /// The members of a process's world that keep its calls from ending: those that are gone, those that
    /// it cannot reach, and those that take no part.
    fn missing(&self, id: usize, view: &View) -> (bool, Vec<usize>, Vec<usize>) {
        let (mut is_any_gone, mut cut, mut late) = (false, Vec::new(), Vec::new());
        for (rank, other) in ids(view).enumerate() {
            let process = &self.processes[other];
            if self.network.is_cut(id, other) {
                cut.push(rank);
            } else if self.network.is_closed[other] {
                is_any_gone = true;
            } else if process.frozen_until.max(process.busy_until) > self.now
                || process.epoch != Some(view.epoch)
                || process.has_entered
            {
                late.push(rank);
            }
        }
        (is_any_gone, cut, late)
    }

    /// What the program does. Tells whether its world works.
    fn run_program(&mut self, id: usize, is_audit: bool) -> bool {
        let (now, process) = (self.now, &self.processes[id]);
        let Some(view) = process.node.seat().map(|it| it.view.clone()) else {
            return true;
        };
        let is_summoned = process.node.summons().is_some();
        if process.has_entered || process.busy_until > now || !(is_audit || is_summoned) {
            return false;
        }
        let (is_any_gone, cut, late) = self.missing(id, &view);
        let is_waiting =
            |it: &usize| self.processes[*it].epoch.is_none() && !self.network.is_closed[*it];
        let first = self.views[&0].members.len();
        let newcomers = (first..self.processes.len()).filter(is_waiting);
        let newcomers = newcomers.filter(|it| {
            !self
                .views
                .values()
                .any(|view| view.rank_of(*it as u64).is_some())
        });
        let newcomers: Vec<_> = newcomers.map(member).collect();
        let process = &mut self.processes[id];
        let is_stalled = !cut.is_empty() || !late.is_empty();
        process.stalled_since = is_stalled.then(|| process.stalled_since.unwrap_or(now));
        let waited = now - process.stalled_since.unwrap_or(now);
        if waited >= SILENCE {
            process.cut_off = cut;
        }
        let overdue = if waited >= TIMEOUT { late } else { Vec::new() };
        if is_summoned || is_any_gone || !process.cut_off.is_empty() || !overdue.is_empty() {
            let entry = Entry {
                timeout: TIMEOUT,
                silence: SILENCE,
                news: News {
                    cut_off: std::mem::take(&mut process.cut_off),
                    overdue,
                    newcomers,
                    ..News::default()
                },
            };
            process.node.enter(now - process.lag, entry);
            process.has_entered = true;
        }
        !process.has_entered && !is_stalled
    }

    /// What the agent does.
    fn run_agent(&mut self, id: usize) {
        let process = &mut self.processes[id];
        let (now, epoch) = (self.now - process.lag, process.epoch);
        let mut links = Vec::new();
        for input in std::mem::take(&mut process.inbox) {
            match input {
                Input::Letter(letter) => process.node.receive(now, letter),
                Input::Link(of, other, link) => links.push((of, other, link)),
            }
        }
        for (of, other, link) in links {
            if process.node.seat().is_some_and(|it| it.view.epoch == of) {
                process.node.link(other as u64, link);
            }
        }
        process.node.advance(now);
        for parcel in process.node.take_parcels() {
            (self.network).send(self.now, id, parcel.to.id as usize, parcel.letter);
        }
        if let Some(seat) = process
            .node
            .seat()
            .filter(|it| Some(it.view.epoch) != epoch)
        {
            let known = (self.views.entry(seat.view.epoch)).or_insert_with(|| seat.view.clone());
            assert!(ids(known).eq(ids(&seat.view)), "two worlds: {}", self.story);
            (process.epoch, process.has_entered) = (Some(seat.view.epoch), false);
            (process.stalled_since, self.settled_at) = (None, self.now);
        }
        if process.node.exit().is_some() {
            self.network.close(self.now, id, true);
        }
    }

    /// Runs until the processes that are left have a world that works, and no fault is left.
    pub fn run(&mut self) {
        let (mut tick_at, mut audit_at) = (Duration::ZERO, Duration::ZERO);
        let mut struck_at = Duration::ZERO;
        let mut parties = (0, 0);
        loop {
            let mut woken = BTreeSet::new();
            loop {
                while self
                    .faults
                    .front()
                    .is_some_and(|(step, _)| *step <= self.steps)
                {
                    let (_, fault) = self.faults.pop_front().expect("just seen");
                    self.strike(fault, parties.0, parties.1);
                    (struck_at, audit_at) = (self.now, self.now);
                }
                let Some((from, to, input)) = self.network.receive(self.now) else {
                    break;
                };
                if matches!(input, Input::Letter(_)) {
                    (self.steps, parties) = (self.steps + 1, (from, to));
                }
                self.processes[to].inbox.push(input);
                woken.insert(to);
            }
            let is_audit = self.now >= audit_at.max(tick_at);
            if self.now >= tick_at {
                woken.extend(self.running());
                tick_at = self.now + TICK;
            }
            let mut is_well = is_audit;
            for id in woken {
                if self.network.is_closed[id] {
                    continue;
                } else if self.processes[id].frozen_until > self.now {
                    is_well = false;
                    continue;
                }
                self.run_agent(id);
                if !self.network.is_closed[id] {
                    let had_entered = self.processes[id].has_entered;
                    is_well &= self.run_program(id, is_audit);
                    if self.processes[id].has_entered != had_entered {
                        self.run_agent(id);
                    }
                } else {
                    (is_well, audit_at) = (false, self.now);
                }
            }
            if is_audit {
                let is_hasty = !self.network.has_cuts() && self.now - struck_at < AUDIT;
                audit_at = self.now + if is_hasty { TICK } else { AUDIT };
            }
            if is_well && self.network.next_due().is_none() {
                match self.faults.front_mut() {
                    Some((step, _)) => *step = 0,
                    None => return,
                }
            }
            assert!(self.now - struck_at < FOR_EVER, "a hang: {}", self.story);
            self.now = self
                .network
                .next_due()
                .map_or(tick_at, |due| due.min(tick_at));
        }
    }

    /// The processes that go on.
    pub fn members(&self) -> Vec<usize> {
        let members: Vec<_> = self
            .running()
            .filter(|&it| self.processes[it].epoch.is_some())
            .collect();
        let last = BTreeSet::from_iter(ids(self.views.values().last().expect("the first")));
        assert!(
            members.is_empty() || last.iter().eq(&members),
            "a world apart: {}",
            self.story
        );
        members
    }

    pub fn check_that_only_the_dead_are_lost(&self) {
        self.members();
        for (id, process) in self.processes.iter().enumerate() {
            assert!(
                process.is_killed || !self.network.is_closed[id],
                "{id} was dropped: {}",
                self.story
            );
        }
        assert!(
            self.settled_at < SILENCE,
            "a wait for the dead: {}",
            self.story
        );
    }
}
