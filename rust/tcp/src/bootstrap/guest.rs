//! The part of every rank but 0 in the meeting.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use alcoll_core::{Error, ErrorKind, Result, Stopwatch};

use super::address::{Lookup, Target};
use super::connection::Connection;
use super::dialler::{Delay, Dialler, Failure};
use super::message::{ENTRY, Entry, Introduction, LIMIT, Message, garbled, lost};
use super::secret::REMEDY;
use super::tree::{self, Branch};
use super::{Listener, Met, Place, Rendezvous, Rival, Wait};
use crate::handshake::Refusal;

/// How long rank 0 may take to turn up on this host, when something else has its port here.
const BARRED: Duration = Duration::from_secs(10);
/// How long it may take to answer a rank that gives up.
const ANSWER: Duration = Duration::from_millis(500);

enum Stage {
    Dialling(Dialler),
    /// Rank 0 cannot be reached, but all ranks may yet turn up on this host.
    Barred(Error, Stopwatch),
    Introduced,
    Fetching(Box<Fetch>),
    Ready(Place, Branch, Vec<Entry>),
}

struct Fetch {
    place: Place,
    parent: Target,
    dialler: Dialler,
    connection: Option<Connection>,
}

/// What a rank has once it has reached rank 0.
struct Contact {
    connection: Connection,
    listener: Listener,
    outside: Option<IpAddr>,
}

pub struct Guest {
    rendezvous: Rendezvous,
    lookup: Lookup,
    stage: Stage,
    contact: Option<Contact>,
}

impl Fetch {
    fn step(&mut self, rank: usize, size: usize) -> Result<Option<Vec<Entry>>> {
        let parent = tree::parent(rank);
        let Some(connection) = &mut self.connection else {
            self.connection = self.dialler.step(&[self.parent]).map_err(|failure| {
                let reason = match &failure {
                    Failure::Unreachable(reason) => reason,
                    _ => "something else answers there",
                };
                let text = format!(
                    "rank {rank} cannot reach rank {parent} at {}: {reason}. Let the hosts connect to each other on any port, or on those of ALCOLL_PORTS.",
                    self.parent.address
                );
                Error::new(ErrorKind::Backend, text)
            })?;
            return Ok(None);
        };
        match connection.receive(LIMIT + size * ENTRY) {
            Ok(None) => Ok(None),
            Ok(Some(Message::Table(table))) if table.len() == size => Ok(Some(table)),
            Ok(Some(_)) => Err(garbled(parent)),
            Err(error) => Err(lost(parent, &error)),
        }
    }
}

impl Guest {
    pub fn new(rendezvous: Rendezvous) -> Self {
        let claim = [rendezvous.rank as u64, rendezvous.secret.is_given().into()];
        Self {
            lookup: Lookup::new(&rendezvous.address),
            stage: Stage::Dialling(Dialler::new(rendezvous.key(), claim, true)),
            contact: None,
            rendezvous,
        }
    }

    pub fn rival(&self) -> Rival {
        match self.stage {
            Stage::Fetching(_) | Stage::Ready(..) => Rival::Lost,
            _ if self.lookup.found.is_none() || self.lookup.is_elsewhere() => Rival::Doubtful,
            _ => Rival::Counts,
        }
    }

    pub fn step(&mut self, rival_has_rank_0: bool) -> Result<Option<Met>> {
        let Rendezvous { rank, size, .. } = self.rendezvous;
        let Some(contact) = &mut self.contact else {
            return self.dial(rival_has_rank_0).map(|()| None);
        };
        let message = (contact.connection.receive(LIMIT)).map_err(|error| lost(0, &error))?;
        let first = contact.connection.peer;
        let keys = |place: &Place| tree::keys(&self.rendezvous.key(), place);
        match (&mut self.stage, message) {
            (
                Stage::Introduced,
                Some(Message::Welcome {
                    place,
                    parent,
                    outside,
                }),
            ) if place.local_rank < place.local_size && place.local_size <= size => {
                contact.outside = outside;
                self.stage = Stage::Fetching(Box::new(Fetch {
                    place,
                    parent: tree::locate(parent, first).into(),
                    dialler: Dialler::new(keys(&place).0, [rank as u64, 0], false),
                    connection: None,
                }));
            }
            (Stage::Fetching(fetch), None) => {
                if let Some(table) = fetch.step(rank, size)? {
                    contact.connection.send(&Message::Ready.frame());
                    let place = fetch.place;
                    self.stage =
                        Stage::Ready(place, Branch::new(keys(&place).0, rank, &table), table);
                }
            }
            (Stage::Ready(place, _, table), Some(Message::Go)) => {
                let contact = self.contact.take().expect("checked above");
                let own = self.rendezvous.own.or(contact.outside);
                return Ok(Some(Met {
                    place: *place,
                    own: own.unwrap_or(contact.connection.own_ip()),
                    port: self.rendezvous.address.port,
                    listener: contact.listener,
                    rank,
                    key: keys(place).1,
                    addresses: table.iter().map(|&it| tree::locate(it, first)).collect(),
                }));
            }
            (Stage::Ready(_, branch, _), None) => branch.step(&contact.listener)?,
            (_, Some(other)) => return Err(other.into_error(0)),
            (_, None) => (),
        }
        Ok(None)
    }

    fn dial(&mut self, rival_has_rank_0: bool) -> Result<()> {
        if let Stage::Dialling(dialler) = &mut self.stage {
            self.lookup.step();
            match dialler.step(self.lookup.targets()) {
                Ok(None) => (),
                Ok(Some(connection)) => self.introduce(connection)?,
                Err(Failure::Refused(Refusal::OtherJob)) if self.rendezvous.is_port_reused => (),
                Err(failure) => {
                    self.stage = Stage::Barred(self.explain(failure), Stopwatch::start())
                }
            }
        }
        let may_come = self.rendezvous.rival.is_some() && !self.lookup.is_elsewhere();
        if let Stage::Barred(error, since) = &mut self.stage
            && !(rival_has_rank_0 || (may_come && since.elapsed() < BARRED))
        {
            return Err(error.clone());
        }
        Ok(())
    }

    fn introduce(&mut self, mut connection: Connection) -> Result<()> {
        let Rendezvous {
            rank,
            host,
            own,
            rival,
            settings,
            ..
        } = self.rendezvous;
        let listener = Listener::beside(&self.rendezvous.address, &self.rendezvous.ports)
            .inspect_err(|error| connection.send(&Message::failure(error, rank).frame()))?;
        let introduction = Introduction {
            port: listener.port,
            own,
            host,
            rival,
            settings,
        };
        connection.send(&Message::Introduction(introduction).frame());
        self.stage = Stage::Introduced;
        self.contact = Some(Contact {
            connection,
            listener,
            outside: None,
        });
        Ok(())
    }

    fn explain(&self, failure: Failure) -> Error {
        let Rendezvous {
            address,
            rank,
            secret,
            ..
        } = &self.rendezvous;
        let text = match failure {
            Failure::Refused(Refusal::OtherJob) => format!(
                "another job is starting at {address}, and has refused rank {rank} of this one, which has {}. Give each job its own MASTER_PORT, and all its ranks the same of those.",
                self.rendezvous.identifiers()
            ),
            Failure::Refused(Refusal::OtherSecret { .. }) => format!(
                "the job at {address} has refused rank {rank}, which does not share its secret and {}. {REMEDY}",
                secret.origin()
            ),
            Failure::Foreign => format!(
                "another program, or another version of alcoll, listens at {address}. Choose another MASTER_PORT."
            ),
            Failure::Unreachable(reason) => format!(
                "rank {rank} cannot reach rank 0 at {}: {reason}. Check the address, and that no firewall is in the way.",
                self.resolved()
            ),
        };
        Error::new(ErrorKind::Backend, text)
    }

    /// The address, and what it stands for if it is a name.
    fn resolved(&self) -> String {
        let address = &self.rendezvous.address;
        let ip = |it: &Target| it.address.ip().to_string();
        match self
            .lookup
            .targets()
            .iter()
            .map(ip)
            .collect::<Vec<_>>()
            .join(", ")
        {
            ips if ips == address.host() => address.to_string(),
            ips => format!("{address} ({ips})"),
        }
    }

    pub fn wait(&self) -> Wait {
        let (address, mut ranks) = (&self.rendezvous.address, vec![0]);
        let (state, obstacle) = match (&self.stage, &self.lookup.found) {
            (Stage::Barred(error, _), _) => (format!("No other host can be met: {error}"), true),
            (Stage::Dialling(_), None | Some(Err(_))) => {
                let reason = self.lookup.found.clone().and_then(Result::err);
                let reason = reason.as_deref().unwrap_or("the resolver has not answered");
                (
                    format!("Rank 0's address {address} does not resolve yet ({reason})."),
                    true,
                )
            }
            (Stage::Dialling(dialler), _) => {
                let (seen, obstacle) = match &dialler.delay {
                    Delay::NoListener => ("nothing listens there yet", false),
                    Delay::NoAnswer => ("nothing answers there", true),
                    Delay::Unreachable(reason) => (reason.as_str(), true),
                    Delay::HangsUp | Delay::SaysNothing => (
                        "what listens there does not answer as alcoll. If another program has the port, choose another MASTER_PORT",
                        true,
                    ),
                };
                (format!("It dials {}: {seen}.", self.resolved()), obstacle)
            }
            (Stage::Fetching(fetch), _) => {
                ranks = vec![tree::parent(self.rendezvous.rank)];
                (
                    format!("It asks {} for the ranks' addresses.", fetch.parent.address),
                    true,
                )
            }
            _ => (
                format!("It has reached rank 0 at {address}, which waits for others."),
                false,
            ),
        };
        Wait {
            ranks,
            state,
            obstacle,
        }
    }

    /// Only rank 0 knows who is missing, and says so to a rank whose time is up.
    pub fn abandon(self, failure: &Error) -> Option<Error> {
        let (mut connection, asked) = (self.contact?.connection, Instant::now());
        connection.send(&Message::failure(failure, self.rendezvous.rank).frame());
        while failure.kind() == ErrorKind::Timeout && asked.elapsed() < ANSWER {
            match connection.receive(LIMIT).ok()? {
                Some(answer @ Message::Failure { .. }) => return Some(answer.into_error(0)),
                _ => std::thread::sleep(ANSWER / 100),
            }
        }
        None
    }
}
