//! A transport that is as harsh as TCP and MPI together. It cuts writes into pieces, holds some back
//! until their sender polls, delays each link, and shows a death only to ranks that have a link.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use alcoll_control::{Lingering, Transport, TransportProperties, TransportStartup};
use alcoll_core::{Error, Result, Work, lock};

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % limit
    }
}

/// The most ticks that bytes take.
const DELAY: usize = 4;

#[derive(Default)]
pub struct Port {
    /// By when they are due and in which order they were sent: the sender and the bytes.
    inbox: BTreeMap<(usize, usize), (usize, Vec<u8>)>,
    /// By receiver: when the last bytes are due there.
    links: BTreeMap<usize, usize>,
    held: Vec<(usize, Vec<u8>)>,
    pub frames: usize,
    pub is_dead: bool,
    pub plane: Option<Arc<dyn Lingering>>,
    /// What the plane said when it closed the transport.
    pub is_drained: Option<bool>,
}

pub struct Network {
    pub random: Random,
    pub tick: usize,
    pub ports: Vec<Port>,
    /// As MPI does.
    pub lingers: bool,
    /// How far apart the ranks are whose link takes longer than any call.
    pub slow_link: Option<usize>,
    sent: usize,
}

impl Network {
    pub fn new(size: usize, seed: u64, lingers: bool) -> Arc<Mutex<Self>> {
        let ports = (0..size).map(|_| Port::default()).collect();
        Arc::new(Mutex::new(Self {
            random: Random(seed),
            tick: 0,
            ports,
            lingers,
            slow_link: None,
            sent: 0,
        }))
    }

    fn release(&mut self, from: usize) {
        for (to, bytes) in std::mem::take(&mut self.ports[from].held) {
            let (first, second) = bytes.split_at(self.random.below(bytes.len()));
            for part in [first, second] {
                let is_slow = self
                    .slow_link
                    .is_some_and(|distance| (from + distance) % self.ports.len() == to);
                let due =
                    self.tick + self.random.below(DELAY + 1) + 100 * DELAY * usize::from(is_slow);
                let last = self.ports[from].links.entry(to).or_default();
                *last = due.max(*last);
                self.sent += 1;
                let key = (*last, self.sent);
                assert!(
                    self.ports[to].is_drained != Some(true),
                    "a frame for closed rank {to}"
                );
                self.ports[to].inbox.insert(key, (from, part.to_vec()));
            }
        }
    }

    /// The ranks for which anything is on its way.
    pub fn with_mail(&self) -> BTreeSet<usize> {
        (0..self.ports.len())
            .filter(|&rank| !self.ports[rank].inbox.is_empty())
            .collect()
    }
}

#[derive(Clone)]
pub struct Socket(pub Arc<Mutex<Network>>, pub usize);

impl Transport for Socket {
    fn properties(&self) -> TransportProperties {
        TransportProperties {
            lingers: lock(&self.0).lingers,
            ..TransportProperties::default()
        }
    }

    fn write(&mut self, to: usize, bytes: &[u8]) {
        let (network, from) = (&mut *lock(&self.0), self.1);
        assert_ne!(to, from);
        if !network.ports[from].is_dead {
            network.ports[from].frames += 1;
            network.ports[from].held.push((to, bytes.to_vec()));
            if network.random.below(2) == 0 {
                network.release(from);
            }
        }
    }

    fn backlog(&mut self, to: usize) -> usize {
        let port = &lock(&self.0).ports[self.1];
        let held = port
            .held
            .iter()
            .filter(|held| held.0 == to && !port.is_dead);
        held.map(|(_, bytes)| bytes.len()).sum()
    }

    fn poll(&mut self, deliver: &mut dyn FnMut(usize, &[u8])) -> Result<bool> {
        let network = &mut *lock(&self.0);
        if network.ports[self.1].is_dead {
            return Ok(false);
        } else if network.random.below(4) == 0 {
            network.release(self.1);
        }
        let next = network.ports[self.1].inbox.first_entry();
        let due = next
            .filter(|next| next.key().0 <= network.tick)
            .map(|next| next.remove());
        Ok(due.inspect(|(from, bytes)| deliver(*from, bytes)).is_some())
    }

    /// As TCP's thread does. A rank asks for it by the real clock, so without it the outcome of a
    /// seed would depend on the machine's load.
    fn keep_sending(&mut self) {
        let network = &mut *lock(&self.0);
        if !network.ports[self.1].is_dead {
            network.release(self.1);
        }
    }

    fn loss(&mut self, rank: usize) -> Option<String> {
        let network = lock(&self.0);
        let (ours, theirs) = (&network.ports[self.1], &network.ports[rank]);
        let has_all = theirs
            .links
            .get(&self.1)
            .is_none_or(|&due| due <= network.tick);
        (theirs.is_dead && has_all && ours.links.contains_key(&rank)).then(|| "died.".into())
    }

    fn close(&mut self, is_drained: bool) -> bool {
        let port = &mut lock(&self.0).ports[self.1];
        port.is_drained = Some(is_drained);
        port.held.is_empty()
    }
}

impl TransportStartup for Socket {
    fn connect(&self) -> Work<'_, Box<dyn Transport>> {
        Box::pin(async { Ok(Box::new(self.clone()) as _) })
    }

    fn abandon(&self, _: &Error) {}

    fn linger(&self, plane: Arc<dyn Lingering>) {
        let mut network = lock(&self.0);
        network.ports[self.1].plane = Some(plane).filter(|_| network.lingers);
    }
}
