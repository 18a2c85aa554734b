//! This process's place among the job's members, which lasts from one world to the next.

mod enrolment;
mod watcher;

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use alcoll_core::{Result, bail, link_timeout, lock};
use alcoll_regroup::{Agent, Card, Door, Endpoint, Seat};
use alcoll_tcp::{Address, Key, Listener, Ports, TcpStartup};

pub use enrolment::{Enrolment, Reach};
pub use watcher::Watcher;

pub struct Membership {
    pub agent: Agent,
    key: Key,
    /// Where its worlds listen, if they may use TCP.
    listener: Mutex<Option<Listener>>,
}

/// A process's listeners, before it has a key.
pub struct Premises {
    door: Door,
    listener: Option<Listener>,
    pub card: Card,
}

impl Premises {
    pub fn open(reach: Reach) -> Result<Self> {
        let host = alcoll_algos::host_label();
        let (door, endpoint, listener) = match reach {
            Reach::Local => Door::local().map(|(door, endpoint)| (door, endpoint, None))?,
            Reach::Tcp {
                own,
                reserved,
                listener,
            } => {
                let listen = || listen(own, reserved);
                let (listener, door) = (listener.map_or_else(listen, Ok)?, listen()?);
                let endpoint = Endpoint::Tcp {
                    door: SocketAddr::new(own, door.port),
                    data_port: listener.port,
                };
                (Door::Tcp(door), endpoint, Some(listener))
            }
        };
        let card = Card { host, endpoint };
        Ok(Self {
            door,
            listener,
            card,
        })
    }
}

fn listen(own: IpAddr, reserved: u16) -> Result<Listener> {
    let address = Address::new(&own.to_string(), reserved).expect("an IP address");
    Listener::beside(&address, &Ports::from_environment()?)
}

/// The cards of a seat's members.
pub fn cards(seat: &Seat) -> Result<Vec<Card>> {
    let cards = seat.view.members.iter().map(|it| Card::read(&it.card));
    match cards.collect() {
        Some(cards) => Ok(cards),
        None => bail!(
            Backend,
            "a new rank runs a different version of alcoll. Install the same on every host."
        ),
    }
}

/// Where a member's worlds listen.
pub fn data_address(card: &Card) -> Option<SocketAddr> {
    let Endpoint::Tcp {
        mut door,
        data_port,
    } = card.endpoint
    else {
        return None;
    };
    door.set_port(data_port);
    Some(door)
}

impl Membership {
    pub fn new(premises: Premises, id: u64, key: Key) -> Result<Self> {
        let own = premises.card.of(id);
        Ok(Self {
            agent: Agent::new(own, premises.door, key.clone(), link_timeout()?),
            key,
            listener: premises.listener.into(),
        })
    }

    fn key_of(&self, seat: &Seat) -> Key {
        self.key.derive(&seat.view.epoch.to_le_bytes())
    }

    /// Text that the ranks of a seat's world share, and no others.
    pub fn name_of(&self, seat: &Seat) -> String {
        format!("epoch {:?}", self.key_of(seat).token(u64::MAX))
    }

    /// Start-up for a seat's world, over TCP.
    pub fn tcp(&self, seat: &Seat, cards: &[Card]) -> Result<TcpStartup> {
        let addresses: Option<_> = cards.iter().map(data_address).collect();
        let (Some(listener), Some(addresses)) = (&*lock(&self.listener), addresses) else {
            bail!(Regroup, "this rank has left the job.");
        };
        let key = self.key_of(seat);
        Ok(TcpStartup::new(
            listener.duplicate()?,
            seat.rank,
            key,
            addresses,
        ))
    }

    /// From now on the other members take this process for dead.
    pub fn close(&self) {
        self.agent.close();
        lock(&self.listener).take();
    }
}
