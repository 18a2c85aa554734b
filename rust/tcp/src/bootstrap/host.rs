//! Rank 0's part in the meeting.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use alcoll_core::{Error, ErrorKind, Result, Stopwatch, bail, name_ranks, random};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::address::Lookup;
use super::connection::Connection;
use super::dialler::{Dialler, REDIAL};
use super::door::Door;
use super::message::{Entry, Introduction, LIMIT, Message, garbled, lost};
use super::secret::REMEDY;
use super::tree::{self, Branch};
use super::{Listener, Met, Place, Rendezvous, Rival, Wait};
use crate::handshake::{Refusal, nonce};
use crate::mesh::refused;

/// How long the door stays open after the last rank. Any process that was dialling by then is
/// heard, so that of two with one rank the faster does not simply win.
const SETTLE: Duration = REDIAL.saturating_mul(2);
/// How often those who have nothing more to say are checked for having gone.
const AUDIT: Duration = Duration::from_millis(50);
/// How long a rank that was refused a secret which no other host can have may take to show that
/// it was a stranger.
const DOOMED: Duration = Duration::from_secs(10);

struct Member {
    connection: Connection,
    introduction: Introduction,
    is_ready: bool,
}

/// The last process that named this job and a rank that is missing, and had another secret.
struct Suspect {
    rank: usize,
    ip: IpAddr,
    /// Runs if the job cannot span hosts, whoever that was.
    doom: Option<Stopwatch>,
}

/// Looks for a second rank 0 at the job's address, if that is not this host's.
struct Probe {
    lookup: Lookup,
    number: u64,
    dialler: Option<Dialler>,
    connection: Option<Connection>,
}

struct Gathering {
    listener: Listener,
    door: Door,
    /// Those who have proved the secret and are yet to speak, with their ranks.
    admitted: Vec<(Connection, u64)>,
    is_complete_since: Option<Instant>,
}

struct Spreading {
    met: Met,
    branch: Branch,
}

pub struct Host {
    rendezvous: Rendezvous,
    gathering: Option<Gathering>,
    spreading: Option<Spreading>,
    members: BTreeMap<usize, Member>,
    audited_at: Instant,
    probe: Probe,
    suspect: Option<Suspect>,
    /// Where a rank of another job has last come from.
    other_job: Option<IpAddr>,
    /// Why the port could not be had.
    unopened: Option<Error>,
}

fn claimed_twice(rank: usize, first: IpAddr, second: IpAddr) -> Error {
    let text = format!(
        "two processes claim to be rank {rank}, at {first} and {second}. Give each process its own RANK, and each job its own MASTER_PORT."
    );
    Error::new(ErrorKind::Backend, text)
}

/// For a rank that is to have a connection with every rank at once: the usual soft limit is 1,024
/// descriptors.
pub fn make_room(ranks: usize) -> Result<()> {
    let (limit, needed) = (getrlimit(Resource::Nofile), ranks as u64);
    if let Some(most) = limit.maximum.filter(|&most| most < needed) {
        bail!(
            Backend,
            "rank 0 needs a connection with each of {ranks} ranks, but may open only {most} files. Raise the limit (ulimit -Hn)."
        );
    } else if limit.current.is_some_and(|soft| soft < 2 * needed) {
        let current = limit.maximum.into_iter().chain([2 * needed]).min();
        // If this fails, accepting does, and says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    Ok(())
}

impl Probe {
    fn step(&mut self) -> Result<()> {
        if let Some(dialler) = &mut self.dialler {
            self.lookup.step();
            if self.lookup.is_elsewhere() {
                // The address may be a proxy's, which this host need not be able to reach.
                match dialler.step(self.lookup.targets()) {
                    Ok(None) => (),
                    ended => (self.dialler, self.connection) = (None, ended.ok().flatten()),
                }
                let probe = Message::Probe(self.number).frame();
                self.connection.iter_mut().for_each(|it| it.send(&probe));
            }
        }
        match self.connection.as_mut().map(|it| it.receive(LIMIT)) {
            Some(Ok(Some(message))) => return Err(message.into_error(0)),
            Some(Err(_)) => self.connection = None,
            _ => (),
        }
        Ok(())
    }
}

impl Host {
    pub fn new(rendezvous: Rendezvous, listener: Option<Listener>) -> Result<Self> {
        make_room(rendezvous.size)?;
        let (gathering, unopened) =
            match listener.map_or_else(|| Listener::at(&rendezvous.address), Ok) {
                Ok(listener) => {
                    let gathering = Gathering {
                        listener,
                        door: Door::new(rendezvous.key(), rendezvous.size),
                        admitted: Vec::new(),
                        is_complete_since: None,
                    };
                    (Some(gathering), None)
                }
                Err(error) if rendezvous.rival.is_some() => (None, Some(error)),
                Err(error) => return Err(error),
            };
        let probe = Probe {
            lookup: Lookup::new(&rendezvous.address),
            number: random(),
            dialler: Some(Dialler::new(rendezvous.key(), [0, 1], true)),
            connection: None,
        };
        Ok(Self {
            rendezvous,
            gathering,
            spreading: None,
            members: BTreeMap::new(),
            audited_at: Instant::now(),
            probe,
            suspect: None,
            other_job: None,
            unopened,
        })
    }

    pub fn step(&mut self) -> Result<Option<Met>> {
        self.hear_members()
            .map_err(|error| self.name_the_missing(error))?;
        if let Some(mut gathering) = self.gathering.take() {
            let is_over = self.gather(&mut gathering);
            if let Ok(true) = is_over {
                // The port is free before any rank goes on, for torch or the next start-up.
                drop(gathering);
                self.spreading = Some(self.welcome()?);
            } else {
                self.gathering = Some(gathering);
            }
            is_over?;
        }
        let Some(Spreading { met, branch }) = &mut self.spreading else {
            return Ok(None);
        };
        branch.step(&met.listener)?;
        if !self.members.values().all(|member| member.is_ready) {
            return Ok(None);
        }
        // It fits, since each has read all that came before.
        let go = Message::Go.frame();
        (std::mem::take(&mut self.members).into_values())
            .for_each(|mut it| it.connection.send(&go));
        Ok(self.spreading.take().map(|spreading| spreading.met))
    }

    pub fn rival(&self) -> Rival {
        match (&self.gathering, &self.unopened) {
            (None, None) => Rival::Lost,
            _ => Rival::Counts,
        }
    }

    /// Adds to a member's timeout what that rank could not know.
    fn name_the_missing(&self, error: Error) -> Error {
        let Wait { ranks, state, .. } = self.wait();
        match error.message().split_once('\n') {
            Some((first, rest)) if error.kind() == ErrorKind::Timeout && !ranks.is_empty() => {
                let missing = name_ranks(&ranks);
                let text = format!("{first}, and rank 0 for {missing} at start-up\n{state} {rest}");
                Error::new(ErrorKind::Timeout, text)
            }
            _ => error,
        }
    }

    fn hear_members(&mut self) -> Result<()> {
        let (is_audit, is_spreading) =
            (self.audited_at.elapsed() >= AUDIT, self.spreading.is_some());
        if is_audit {
            self.audited_at = Instant::now();
        } else if !is_spreading {
            return Ok(());
        }
        for (&rank, member) in self
            .members
            .iter_mut()
            .filter(|(_, it)| is_audit || !it.is_ready)
        {
            match member.connection.receive(LIMIT) {
                Ok(None) => (),
                Ok(Some(Message::Ready)) if is_spreading => member.is_ready = true,
                Ok(Some(other)) => return Err(other.into_error(rank)),
                Err(error) => return Err(lost(rank, &error)),
            }
        }
        Ok(())
    }

    /// Whether all have come, and are to be welcomed.
    fn gather(&mut self, gathering: &mut Gathering) -> Result<bool> {
        self.probe.step()?;
        for (connection, claim) in gathering.door.step(&gathering.listener)? {
            match claim {
                Ok([rank, _]) => gathering.admitted.push((connection, rank)),
                Err(refusal) => self.note(&connection, refusal),
            }
        }
        let mut outcome = Ok(());
        for (mut connection, rank) in std::mem::take(&mut gathering.admitted) {
            let rank = rank as usize;
            let twin = match (connection.receive(LIMIT), self.members.get(&rank)) {
                (Ok(Some(Message::Probe(number))), _) if number != self.probe.number => {
                    Some(connection.own_ip())
                }
                (Ok(Some(Message::Introduction(_))), Some(first)) => {
                    Some(first.connection.peer_ip())
                }
                (Ok(Some(Message::Introduction(introduction))), None)
                    if (1..self.rendezvous.size).contains(&rank) =>
                {
                    let member = Member {
                        connection,
                        introduction,
                        is_ready: false,
                    };
                    self.members.insert(rank, member);
                    continue;
                }
                (Ok(None), _) => None,
                (Ok(Some(failure @ Message::Failure { .. })), _) => {
                    outcome = Err(failure.into_error(rank));
                    continue;
                }
                (Err(error), _) if error.kind() == std::io::ErrorKind::InvalidData => {
                    outcome = Err(garbled(rank));
                    None
                }
                // A rank dials all of a name's addresses, and keeps one.
                _ => continue,
            };
            if let Some(first) = twin {
                outcome = Err(claimed_twice(rank, first, connection.peer_ip()));
            }
            gathering.admitted.push((connection, rank as u64));
        }
        outcome?;

        self.suspect
            .take_if(|it| self.members.contains_key(&it.rank));
        let doom = self.suspect.as_mut().and_then(|it| it.doom.as_mut());
        if doom.is_some_and(|doom| doom.elapsed() >= DOOMED) {
            bail!(Backend, "{}", self.suspicion().unwrap_or_default());
        }
        if self.members.len() + 1 < self.rendezvous.size {
            return Ok(false);
        }
        let Rendezvous { host, rival, .. } = self.rendezvous;
        let has_our_rival =
            |it: &Member| (it.introduction.host, it.introduction.rival) == (host, rival);
        if rival.is_some() && self.members.values().all(has_our_rival) {
            return Ok(false);
        }
        let since = gathering.is_complete_since.get_or_insert_with(Instant::now);
        Ok(self.members.is_empty() || since.elapsed() >= SETTLE)
    }

    /// Nothing in a refusal is proved, so it only explains a wait. It ends one only where no rank
    /// on another host could ever be admitted.
    fn note(&mut self, connection: &Connection, refusal: Refusal) {
        let ip = connection.peer_ip();
        let Refusal::OtherSecret {
            claim: [rank, is_given],
        } = refusal
        else {
            return self.other_job = Some(ip);
        };
        let rank = rank as usize;
        if (1..self.rendezvous.size).contains(&rank) && !self.members.contains_key(&rank) {
            // With no secret at all, rank 0's neighbours are refused too. That settles nothing.
            if connection.is_within_host() && self.suspect.is_some() {
                return;
            }
            let is_doomed = self.rendezvous.secret.is_confined()
                && is_given == 0
                && !connection.is_within_host()
                && self
                    .members
                    .values()
                    .all(|it| it.connection.is_within_host());
            let earlier = self.suspect.take().and_then(|it| it.doom);
            let doom = is_doomed.then(|| earlier.unwrap_or_else(Stopwatch::start));
            self.suspect = Some(Suspect { rank, ip, doom });
        }
    }

    fn suspicion(&self) -> Option<String> {
        let Suspect { rank, ip, .. } = self.suspect.as_ref()?;
        Some(format!(
            "a process at {ip} came to {} as rank {rank}, and does not share rank 0's secret. Rank 0 {}. {REMEDY}",
            self.rendezvous.address,
            self.rendezvous.secret.origin()
        ))
    }

    fn welcome(&mut self) -> Result<Spreading> {
        let Rendezvous {
            address,
            ports,
            host,
            own,
            settings,
            ..
        } = &self.rendezvous;
        let differs = |(_, it): &(_, &Member)| it.introduction.settings != *settings;
        if let Some((rank, _)) = self.members.iter().find(differs) {
            bail!(
                Backend,
                "ranks 0 and {rank} differ in ALCOLL_BACKEND, in ALCOLL_CHECK or in their version of alcoll. Make those the same on every host."
            );
        }
        let listener = Listener::beside(address, ports)?;
        let nonce = nonce().map_err(|error| refused("draw a random number", &error))?;
        let is_here = |it: &Member| it.introduction.host == *host || it.connection.is_within_host();
        let entry = |it: &Member| {
            let seen = (!is_here(it)).then(|| it.connection.peer_ip());
            Entry(it.introduction.own.or(seen), it.introduction.port)
        };
        let table: Vec<_> = [Entry(*own, listener.port)]
            .into_iter()
            .chain(self.members.values().map(entry))
            .collect();
        let remote = self.members.values().find(|it| !is_here(it));
        let (outside, scope) = remote
            .map(|it| (it.connection.own_ip(), it.connection.own))
            .unzip();

        let mut counts = HashMap::new();
        let hosts = [*host]
            .into_iter()
            .chain(self.members.values().map(|it| it.introduction.host));
        let numbered: Vec<_> = hosts
            .map(|host| {
                (
                    host,
                    *counts.entry(host).and_modify(|it| *it += 1).or_insert(1) - 1,
                )
            })
            .collect();
        let place = |rank: usize| {
            let (host, local_rank) = numbered[rank];
            Place {
                local_rank,
                local_size: counts[&host],
                nonce,
            }
        };
        for (&rank, member) in &mut self.members {
            let (parent, outside) = (
                table[tree::parent(rank)],
                outside.filter(|_| is_here(member)),
            );
            let welcome = Message::Welcome {
                place: place(rank),
                parent,
                outside,
            };
            member.connection.send(&welcome.frame());
        }

        let loopback = address.loopback().unwrap_or(Ipv4Addr::LOCALHOST.into());
        let locate = |&entry: &Entry| match (entry, scope) {
            (Entry(Some(_), _), Some(scope)) => tree::locate(entry, scope),
            (Entry(ip, port), _) => SocketAddr::new(ip.unwrap_or(loopback), port),
        };
        let (tree_key, key) = tree::keys(&self.rendezvous.key(), &place(0));
        let met = Met {
            place: place(0),
            own: own.or(outside).unwrap_or(loopback),
            port: self.rendezvous.address.port,
            listener,
            rank: 0,
            key,
            addresses: table.iter().map(locate).collect(),
        };
        Ok(Spreading {
            met,
            branch: Branch::new(tree_key, 0, &table),
        })
    }

    pub fn wait(&self) -> Wait {
        let Rendezvous { address, size, .. } = &self.rendezvous;
        let is_done = |it: &Member| it.is_ready || self.spreading.is_none();
        let ranks = (1..*size).filter(|rank| !self.members.get(rank).is_some_and(is_done));
        let mut obstacles = Vec::new();
        if let Some(text) = self.suspicion() {
            obstacles.push(format!("A{}", &text[1..]));
        }
        if let Some(ip) = self.other_job {
            obstacles.push(format!(
                "It has refused a rank of another job from {ip}. This job has {}.",
                self.rendezvous.identifiers()
            ));
        }
        let mut state = format!("Rank 0 listens at {address}.");
        if let Some(error) = &self.unopened {
            state = "No other host can join:".to_owned();
            obstacles.push(error.to_string());
        } else if self.probe.lookup.is_elsewhere() && self.members.is_empty() {
            state += " That is not an address of its host.";
        }
        Wait {
            ranks: ranks.collect(),
            obstacle: !obstacles.is_empty(),
            state: [state]
                .into_iter()
                .chain(obstacles)
                .collect::<Vec<_>>()
                .join(" "),
        }
    }

    pub fn abandon(self, failure: &Error) {
        let frame = Message::failure(failure, 0).frame();
        let admitted = self
            .gathering
            .into_iter()
            .flat_map(|it| it.admitted)
            .map(|(it, _)| it);
        let members = self.members.into_values().map(|it| it.connection);
        admitted
            .chain(members)
            .for_each(|mut connection| connection.send(&frame));
    }
}
