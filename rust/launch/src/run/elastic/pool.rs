//! The hosts of an elastic job: which of their slots are in use, and where a newcomer may go.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Elasticity, Site};

/// After the first attempt to start a host has failed. It doubles with each further one.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// A job that is short of ranks waits for this many attempts.
const ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub host: usize,
    /// The `LOCAL_RANK`.
    pub slot: usize,
}

/// A slot that a newcomer has been given, and what to give back if its host does not start.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub place: Place,
    /// For a replacement: where the lost rank was, and which restart this is.
    pub replaces: Option<(Place, usize)>,
    former: Slot,
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Free,
    Busy,
    /// Its rank was lost, so it takes a restart to use it again.
    Spent,
    /// It becomes `Spent` at this time, if ever.
    Cooling(Option<Instant>),
}

impl Slot {
    fn is_usable(self) -> bool {
        matches!(self, Self::Free | Self::Spent)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    /// No agent has answered yet, and none has failed to.
    Untried,
    Up,
    Down {
        failures: u32,
        retry: Instant,
    },
}

struct Host {
    site: Site,
    /// Those from `listed` on only matter while they are busy.
    slots: Vec<Slot>,
    listed: usize,
    /// Among how many ranks its CPUs are divided.
    width: usize,
    link: Link,
    /// How many ranks each slot has lost, if the job has a cooldown.
    losses: HashMap<usize, u32>,
}

impl Host {
    fn idle(&self) -> impl Iterator<Item = (usize, Slot)> {
        let slots = self.slots[..self.listed].iter().copied().enumerate();
        slots.filter(|&(_, state)| state.is_usable())
    }

    fn is_down(&self) -> bool {
        matches!(self.link, Link::Down { .. })
    }

    fn may_be_tried(&self, now: Instant) -> bool {
        !matches!(self.link, Link::Down { retry, .. } if now < retry)
    }
}

pub(super) struct Pool {
    /// By a number that is never used again.
    hosts: BTreeMap<usize, Host>,
    by_key: HashMap<Option<String>, usize>,
    next_host: usize,
    /// Where ranks were lost that have not been replaced.
    vacancies: VecDeque<Place>,
    restarts: usize,
    limits: Elasticity,
}

impl Pool {
    /// `first` has each host's number of first ranks. They are numbered from 0 in that order.
    pub fn new(limits: Elasticity, first: impl Iterator<Item = (Site, usize)>) -> Self {
        let mut pool = Self {
            hosts: BTreeMap::new(),
            by_key: HashMap::new(),
            next_host: 0,
            vacancies: VecDeque::new(),
            restarts: 0,
            limits,
        };
        for (site, ranks) in first {
            pool.add(site, ranks);
        }
        pool
    }

    fn add(&mut self, site: Site, ranks: usize) -> usize {
        self.by_key.insert(site.key(), self.next_host);
        let host = Host {
            site,
            slots: vec![Slot::Busy; ranks],
            listed: ranks,
            width: ranks,
            link: Link::Untried,
            losses: HashMap::new(),
        };
        self.hosts.insert(self.next_host, host);
        self.next_host += 1;
        self.next_host - 1
    }

    pub fn find(&self, site: &Site) -> Option<usize> {
        self.by_key.get(&site.key()).copied()
    }

    pub fn site(&self, host: usize) -> &Site {
        &self.hosts[&host].site
    }

    pub fn width(&self, host: usize) -> usize {
        self.hosts[&host].width
    }

    pub fn is_listed(&self, place: Place) -> bool {
        (self.hosts.get(&place.host)).is_some_and(|host| place.slot < host.listed)
    }

    pub fn is_up(&self, host: usize) -> bool {
        self.hosts[&host].link == Link::Up
    }

    pub fn is_down(&self, host: usize) -> bool {
        self.hosts[&host].is_down()
    }

    /// From now on these are the hosts and their slots.
    pub fn list(&mut self, listing: &[(Site, usize)]) {
        let mut counts = BTreeMap::new();
        for (site, slots) in listing {
            let id = self.find(site).unwrap_or_else(|| self.add(site.clone(), 0));
            counts.insert(id, self.limits.most_slots().min(*slots));
        }
        let mut added = 0;
        for (id, host) in &mut self.hosts {
            let listed = counts.get(id).copied().unwrap_or(0);
            host.slots.resize(host.slots.len().max(listed), Slot::Free);
            for slot in host.slots.iter_mut().take(listed).skip(host.listed) {
                if *slot != Slot::Busy {
                    (*slot, added) = (Slot::Free, added + 1);
                }
            }
            host.listed = listed;
        }
        let mut vacancies = std::mem::take(&mut self.vacancies);
        vacancies.retain(|&place| self.is_listed(place));
        // New slots are filled at no cost, even if that uses the room that lost ranks have left.
        let excess = (self.busy() + vacancies.len() + added).saturating_sub(self.limits.max_ranks);
        vacancies.truncate(vacancies.len().saturating_sub(excess.min(added)));
        self.vacancies = vacancies;
    }

    /// Forgets the hosts that are neither listed nor in use.
    pub fn take_unused(&mut self) -> Vec<Site> {
        let mut unused = Vec::new();
        self.hosts.retain(|_, host| {
            let is_kept = host.listed > 0 || host.slots.contains(&Slot::Busy);
            if !is_kept {
                self.by_key.remove(&host.site.key());
                unused.push(host.site.clone());
            }
            is_kept
        });
        unused
    }

    /// Its process has ended, and needs no replacement.
    pub fn free(&mut self, place: Place) {
        self.set(place, Slot::Free);
    }

    pub fn lose(&mut self, place: Place, now: Instant) {
        let state = self.limits.cooldown.map_or(Slot::Spent, |cooldown| {
            let losses = self.host(place.host).losses.entry(place.slot).or_default();
            let time = cooldown.first.saturating_mul(1 << (*losses).min(30));
            *losses += 1;
            Slot::Cooling(now.checked_add(time.min(cooldown.longest)))
        });
        self.set(place, state);
        if self.is_listed(place) {
            self.vacancies.push_back(place);
        }
    }

    pub fn end_cooldowns(&mut self, now: Instant) {
        for slot in self.hosts.values_mut().flat_map(|host| &mut host.slots) {
            if matches!(*slot, Slot::Cooling(Some(until)) if until <= now) {
                *slot = Slot::Spent;
            }
        }
    }

    pub fn refund(&mut self, claim: Claim) {
        self.set(claim.place, claim.former);
        if let Some((vacancy, _)) = claim.replaces {
            self.restarts -= 1;
            if self.is_listed(vacancy) {
                self.vacancies.push_back(vacancy);
            }
        }
    }

    pub fn mark_up(&mut self, host: usize) {
        self.host(host).link = Link::Up;
    }

    /// Returns false if it is only one more attempt that has failed.
    pub fn mark_down(&mut self, host: usize, had_ranks: bool, now: Instant) -> bool {
        let host = self.host(host);
        let failures = match host.link {
            Link::Up => 0,
            // When the job starts, its name is most likely wrong.
            Link::Untried if had_ranks => ATTEMPTS,
            Link::Untried => 1,
            Link::Down { failures, .. } => failures.saturating_add(1),
        };
        let delay = failures.checked_sub(1).map_or(Duration::ZERO, |doublings| {
            LONGEST_RETRY.min(FIRST_RETRY * (1 << doublings.min(16)))
        });
        let retry = now + delay;
        let is_news = failures == 1 || !host.is_down();
        host.link = Link::Down { failures, retry };
        is_news
    }

    /// The first time after `now` at which a host or a slot may be tried again.
    pub fn next_retry(&self, now: Instant) -> Option<Instant> {
        let retries = self.hosts.values().filter_map(|host| match host.link {
            Link::Down { retry, .. } if retry > now => Some(retry),
            _ => None,
        });
        let slots = self.hosts.values().flat_map(|host| &host.slots);
        let cooldowns = slots.filter_map(|slot| match *slot {
            Slot::Cooling(until) => until,
            _ => None,
        });
        retries.chain(cooldowns).min()
    }

    /// Takes a slot for every newcomer that may start now.
    pub fn claim(&mut self, now: Instant) -> Vec<Claim> {
        let mut claims = Vec::new();
        let free = self.idle(now).filter(|&(_, state)| state == Slot::Free);
        for (place, _) in Vec::from_iter(free.take(self.room())) {
            claims.push(self.take(place, None));
        }
        for vacancy in std::mem::take(&mut self.vacancies) {
            let host = &self.hosts[&vacancy.host];
            let is_usable = !host.is_down() && host.slots[vacancy.slot].is_usable();
            match is_usable && self.restarts_left() > 0 {
                true => claims.push(self.take(vacancy, Some(vacancy))),
                false => self.vacancies.push_back(vacancy),
            }
        }
        let wanted = self.vacancies.len().min(self.restarts_left());
        for (place, _) in Vec::from_iter(self.idle(now).take(wanted)) {
            let vacancy = self.vacancies.pop_front();
            claims.push(self.take(place, vacancy));
        }
        claims
    }

    /// How many more newcomers could start once their hosts answer.
    pub fn prospects(&self) -> usize {
        let is_given_up =
            |host: &Host| matches!(host.link, Link::Down { failures, .. } if failures >= ATTEMPTS);
        let hosts = self.hosts.values().filter(|host| !is_given_up(host));
        let idle = Vec::from_iter(hosts.flat_map(Host::idle));
        let free = idle.iter().filter(|(_, state)| *state == Slot::Free);
        let added = free.count().min(self.room());
        let replaced = self.vacancies.len().min(self.restarts_left());
        added + replaced.min(idle.len() - added)
    }

    pub fn restarts_left(&self) -> usize {
        self.limits.max_restarts - self.restarts
    }

    /// The slots that could be used now, with those of hosts that have failed last.
    fn idle(&self, now: Instant) -> impl Iterator<Item = (Place, Slot)> {
        let hosts = move |is_down| {
            let hosts = self.hosts.iter();
            hosts.filter(move |(_, host)| host.is_down() == is_down && host.may_be_tried(now))
        };
        (hosts(false).chain(hosts(true))).flat_map(|(&id, host)| {
            (host.idle()).map(move |(slot, state)| (Place { host: id, slot }, state))
        })
    }

    /// For newcomers that replace nobody. Ranks on dropped hosts take none: they may have to stay
    /// until their successors have the state.
    fn room(&self) -> usize {
        (self.limits.max_ranks).saturating_sub(self.busy() + self.vacancies.len())
    }

    fn busy(&self) -> usize {
        let listed = self
            .hosts
            .values()
            .flat_map(|host| &host.slots[..host.listed]);
        listed.filter(|&&slot| slot == Slot::Busy).count()
    }

    fn take(&mut self, place: Place, vacancy: Option<Place>) -> Claim {
        self.restarts += usize::from(vacancy.is_some());
        let host = self.host(place.host);
        if place.slot >= host.width {
            host.width = host.listed;
        }
        Claim {
            place,
            former: std::mem::replace(&mut host.slots[place.slot], Slot::Busy),
            replaces: vacancy.map(|vacancy| (vacancy, self.restarts)),
        }
    }

    fn set(&mut self, place: Place, state: Slot) {
        self.host(place.host).slots[place.slot] = state;
    }

    fn host(&mut self, id: usize) -> &mut Host {
        self.hosts.get_mut(&id).expect("a host in use is kept")
    }
}
