//! Which processes an elastic job starts and ends, and when the job itself is over.

mod reports;

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use super::pool::{Claim, Place, Pool};
use super::{Elasticity, Site};
use crate::run::ranks::{Newcomer, Order};
use crate::run::verdict::Verdict;
use crate::supervision::Bulletin;

/// For a process that a world has left out to raise its own error.
pub(super) const LEFT_OUT_GRACE: Duration = Duration::from_secs(5);
/// The same for one that was asked to retire, which may have files to close.
pub(super) const RETIREMENT_GRACE: Duration = Duration::from_secs(30);
/// For too few ranks to finish as well, once another has. They may have regrouped only to learn that
/// they are done.
pub(super) const FINISHING_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub(in crate::run) enum Action {
    Say(String),
    /// For all hosts.
    Order(Order),
    OrderAt(Site, Order),
    /// The job has failed. The flag marks a secondary failure: that of a rank which lost a peer.
    Fail(Verdict, bool),
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Newcomer,
    /// Of the last world. Before there is one, the first ranks are.
    Member,
    /// By a later world. It is killed at this time.
    LeftOut(Instant),
    /// It has been, and is lost as soon as its slot is free.
    Overdue,
    /// It is being killed because the job has no use for it.
    Dismissed,
}

struct Process {
    place: Place,
    role: Role,
    /// In the last world that had it.
    rank: Option<usize>,
    /// Of that world, once a later one has left it out.
    last_epoch: Option<u64>,
    card: Option<String>,
    is_reported: bool,
    is_retiring: bool,
    /// `None` for a first rank.
    claim: Option<Claim>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Course {
    Training,
    /// A member has finished, so nothing more is started.
    Ending,
    /// The outcome is settled, or the user has asked for the end. Failures count as in any job.
    Over,
}

/// The loss to blame, should the job end now.
struct Cause {
    verdict: Verdict,
    is_secondary: bool,
    /// Of the world that lost it. The next one can be reported sooner than the loss itself.
    epoch: u64,
}

pub(in crate::run) struct Policy {
    limits: Elasticity,
    pool: Pool,
    names_hosts: bool,
    /// Those that run, or are on their way to a host.
    processes: BTreeMap<usize, Process>,
    next_process: usize,
    /// Of the last reported world.
    epoch: Option<u64>,
    /// How many of its members have exited with status 0, unasked.
    finished: usize,
    course: Course,
    cause: Option<Cause>,
    /// A failure after others had finished. It gives the job's status, but ends no other rank.
    late_failure: Option<Verdict>,
    /// When `FINISHING_GRACE` ends.
    last_call: Option<Instant>,
    /// Since when the job has had too few slots.
    short_since: Option<Instant>,
    bulletin: Bulletin,
    actions: Vec<Action>,
    has_news: bool,
    due: Option<Instant>,
}

impl Policy {
    /// `first` has each host's first ranks, and `listing` all hosts with their slots.
    pub fn new(
        limits: Elasticity,
        first: &[(Site, Vec<usize>)],
        listing: Option<&[(Site, usize)]>,
    ) -> Self {
        let counts = (first.iter()).map(|(site, ranks)| (site.clone(), ranks.len()));
        let mut pool = Pool::new(limits.clone(), counts);
        let mut processes = BTreeMap::new();
        for (host, (_, ranks)) in first.iter().enumerate() {
            for (slot, &rank) in ranks.iter().enumerate() {
                let process = Process {
                    role: Role::Member,
                    rank: Some(rank),
                    ..Process::new(Place { host, slot }, None)
                };
                processes.insert(rank, process);
            }
        }
        listing.inspect(|listing| pool.list(listing));
        Self {
            limits,
            pool,
            names_hosts: listing.is_some(),
            next_process: processes.len(),
            processes,
            epoch: None,
            finished: 0,
            course: Course::Training,
            cause: None,
            late_failure: None,
            last_call: None,
            short_since: None,
            bulletin: Bulletin::default(),
            actions: Vec::new(),
            has_news: false,
            due: None,
        }
    }

    /// The job is being ended for a reason of the supervisor's.
    pub fn stop(&mut self) {
        self.course = Course::Over;
        self.has_news = true;
    }

    /// When to call `decide` even if nothing is heard.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// What follows from all that has been heard.
    pub fn decide(&mut self, now: Instant) -> Vec<Action> {
        if !mem::take(&mut self.has_news) && self.due.is_none_or(|due| now < due) {
            return Vec::new();
        }
        self.pool.end_cooldowns(now);
        if self.course < Course::Over {
            self.check_survival(now);
        }
        self.end_the_unwanted(now);
        if self.course == Course::Training {
            self.start_newcomers(now);
            self.retire();
        }
        for site in self.pool.take_unused() {
            self.actions.push(Action::OrderAt(site, Order::Release));
        }
        self.publish();
        let deadlines = self.processes.values().filter_map(|it| match it.role {
            Role::LeftOut(deadline) => Some(deadline),
            _ => None,
        });
        let shortage = (self.short_since).and_then(|it| it.checked_add(self.limits.wait_for_slots));
        let last_calls = self
            .last_call
            .into_iter()
            .chain(shortage)
            .filter(|&it| it > now);
        self.due = (deadlines.chain(last_calls).chain(self.pool.next_retry(now))).min();
        mem::take(&mut self.actions)
    }

    /// What the user knows a running process as.
    pub fn name(&self, process: usize) -> String {
        (self.processes.get(&process)).map_or_else(|| "a rank".into(), |it| self.describe(it))
    }

    fn describe(&self, process: &Process) -> String {
        let who = (process.rank).map_or_else(|| "a newcomer".into(), |it| format!("rank {it}"));
        who + &self.on(process.place.host)
    }

    fn on(&self, host: usize) -> String {
        match self.names_hosts {
            true => format!(" on {}", self.pool.site(host).name),
            false => String::new(),
        }
    }

    fn check_survival(&mut self, now: Instant) {
        let members = self.count(Process::is_member);
        if members == 0 && self.finished > 0 {
            let failure = self.late_failure.take();
            (self.actions).extend(failure.map(|verdict| Action::Fail(verdict, false)));
            return self.close();
        }
        if members == 0 {
            return self.fail("no rank that had the job's state is left".into());
        }
        if let Some(most) = (self.limits.max_regroups).filter(|&it| self.epoch > Some(it)) {
            return self.fail(format!(
                "the number of resets during the elastic job exceeded its limit of {most}"
            ));
        }
        if self.finished > 0 && !self.awaits_founding() {
            return;
        }
        // One that is left out counts until it has ended, when the cause is known.
        let mut ranks = self.count(|it| !it.is_retiring && it.role != Role::Dismissed);
        if self.course == Course::Training {
            ranks += self.pool.prospects();
        }
        let Elasticity {
            min_ranks,
            max_restarts,
            wait_for_slots,
            ..
        } = self.limits;
        let was_short = self.short_since.take();
        if ranks < min_ranks {
            if self.course == Course::Training {
                let since = *self.short_since.insert(was_short.unwrap_or(now));
                if now - since < wait_for_slots {
                    if was_short.is_none() {
                        let (left, seconds) = (plural(ranks), wait_for_slots.as_secs_f64());
                        self.say(format!(
                            "the job is down to {left}, and waits up to {seconds} s for {min_ranks}"
                        ));
                    }
                    return;
                }
            }
            let may_finish = self.course == Course::Ending && !self.awaits_founding();
            if may_finish && now < *self.last_call.get_or_insert(now + FINISHING_GRACE) {
                return;
            }
            let why = match (self.course, self.pool.restarts_left()) {
                (Course::Ending, _) => ", and a rank has finished".into(),
                _ if max_restarts == 0 => String::new(),
                (_, 0) => format!(", and --max-restarts {max_restarts} is used up"),
                _ => ", and no host has room for more".into(),
            };
            let left = plural(ranks);
            self.fail(format!(
                "the job is down to {left}, below --min-ranks {min_ranks}{why}"
            ));
        }
    }

    fn fail(&mut self, why: String) {
        // A loss that the job did not survive is the verdict, which is said last.
        let cause = self.cause.take();
        if let Some(Cause { verdict, .. }) = &cause {
            let repeats = Action::Say(verdict.message.clone());
            self.actions.retain(|action| *action != repeats);
            self.say(why.clone());
        }
        self.actions.push(match cause {
            Some(cause) => Action::Fail(cause.verdict, cause.is_secondary),
            None => Action::Fail(Verdict::failure(why), false),
        });
        self.close();
    }

    fn close(&mut self) {
        self.course = Course::Over;
        self.actions.push(Action::Order(Order::Close));
    }

    fn end_the_unwanted(&mut self, now: Instant) {
        let is_over = self.course == Course::Over && self.count(Process::is_member) == 0;
        for (&id, process) in &mut self.processes {
            process.role = match process.role {
                Role::LeftOut(deadline) if now >= deadline => Role::Overdue,
                Role::LeftOut(_) if is_over && !process.is_retiring => Role::Dismissed,
                Role::Newcomer if is_over || !self.pool.is_listed(process.place) => Role::Dismissed,
                _ => continue,
            };
            let site = self.pool.site(process.place.host).clone();
            self.actions.push(Action::OrderAt(site, Order::Dismiss(id)));
        }
    }

    fn start_newcomers(&mut self, now: Instant) {
        let claims = self.pool.claim(now);
        // What they will be if all are admitted. Only the state can tell who is rank 0.
        let first = self.count(|it| matches!(it.role, Role::Member | Role::Newcomer));
        let size = first + claims.len();
        let mut added = BTreeMap::new();
        for (rank, claim) in (first..).zip(claims) {
            let Place { host, slot } = claim.place;
            match claim.replaces {
                _ if self.pool.is_down(host) => {}
                Some(_) if self.limits.max_restarts == usize::MAX => {
                    self.say(format!("starting a replacement{}", self.on(host)));
                }
                Some((_, restart)) => self.say(format!(
                    "starting a replacement{} (restart {restart} of {})",
                    self.on(host),
                    self.limits.max_restarts
                )),
                None => *added.entry(host).or_default() += 1,
            }
            let (process, slots) = (self.next_process, self.pool.width(host));
            self.next_process += 1;
            (self.processes).insert(process, Process::new(claim.place, Some(claim)));
            let newcomer = Newcomer {
                process,
                rank,
                size: size.max(slots),
                slot,
                slots,
            };
            self.order_at(host, Order::Start(newcomer));
        }
        for (host, ranks) in added {
            self.say(format!("adding {}{}", plural(ranks), self.on(host)));
        }
    }

    fn retire(&mut self) {
        let may_stay = |it: &Process| it.is_member() && !it.is_retiring;
        if self.count(|it| may_stay(it) && self.pool.is_listed(it.place)) < self.limits.min_ranks {
            return;
        }
        let mut asked = BTreeMap::new();
        for (&id, process) in &mut self.processes {
            if may_stay(process) && !self.pool.is_listed(process.place) {
                process.is_retiring = true;
                *asked.entry(process.place.host).or_default() += 1;
                let site = self.pool.site(process.place.host).clone();
                self.actions.push(Action::OrderAt(site, Order::Retire(id)));
            }
        }
        for (host, ranks) in asked {
            self.say(format!("retiring {}{}", plural(ranks), self.on(host)));
        }
    }

    /// Whether the first start-up has failed for every first rank that still runs.
    fn awaits_founding(&self) -> bool {
        let mut members = self.processes.values().filter(|it| it.is_member());
        self.epoch.is_none_or(|epoch| epoch == 0)
            && self.bulletin.founders.is_empty()
            && members.all(|it| it.card.is_some())
    }

    fn publish(&mut self) {
        let offers = |wanted: fn(&Process) -> bool| -> Vec<(u64, String)> {
            let processes = self.processes.iter().filter(|(_, it)| wanted(it));
            let offering = processes.filter(|(_, it)| it.is_member() || it.role == Role::Newcomer);
            (offering.filter_map(|(&id, it)| Some((id as u64, it.card.clone()?)))).collect()
        };
        let mut bulletin = Bulletin {
            waiting: offers(|it| !it.is_reported),
            founders: self.bulletin.founders.clone(),
        };
        // Newcomers follow as usual: they would not make the calls that come before training.
        if self.course < Course::Over && self.awaits_founding() {
            (bulletin.founders, self.finished) = (offers(Process::is_member), 0);
        }
        if bulletin != self.bulletin {
            self.bulletin = bulletin.clone();
            self.actions.push(Action::Order(Order::Publish(bulletin)));
        }
    }

    fn count(&self, test: impl Fn(&Process) -> bool) -> usize {
        self.processes.values().filter(|it| test(it)).count()
    }

    fn say(&mut self, text: String) {
        self.actions.push(Action::Say(text));
    }

    fn order_at(&mut self, host: usize, order: Order) {
        let site = self.pool.site(host).clone();
        self.actions.push(Action::OrderAt(site, order));
    }
}

impl Process {
    fn new(place: Place, claim: Option<Claim>) -> Self {
        Self {
            place,
            role: Role::Newcomer,
            rank: None,
            last_epoch: None,
            card: None,
            is_reported: false,
            is_retiring: false,
            claim,
        }
    }

    fn is_member(&self) -> bool {
        self.role == Role::Member
    }
}

fn plural(ranks: usize) -> String {
    match ranks {
        1 => "1 rank".into(),
        _ => format!("{ranks} ranks"),
    }
}
