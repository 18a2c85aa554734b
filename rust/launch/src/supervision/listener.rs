//! The launcher's end: it gives a host's processes their tickets, and serves their connections.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use super::channel::Channel;
use super::{Bulletin, LARGEST, Notices, Reply, Statement, Terms, Ticket};
use crate::random::random_id;

/// Connections that have yet to show a password. A rank's does so at once.
const MOST_STRANGERS: usize = 128;
const LARGEST_GREETING: usize = 64;

/// What the processes have said.
#[derive(Debug, PartialEq)]
pub(crate) enum Heard {
    /// A process and its card, or `None` once it has hung up.
    Offer(usize, Option<String>),
    World(u64, Vec<u64>),
}

struct Holder {
    password: String,
    is_retiring: bool,
}

/// A process has several if its workers connect too, or if it is a script of several programs.
struct Client {
    channel: Channel<Reply>,
    process: Option<usize>,
    has_offered: bool,
}

pub(crate) struct Listener {
    socket: UnixListener,
    address: String,
    /// The key under which this host takes reports of lost peers.
    host_job: String,
    holders: HashMap<usize, Holder>,
    clients: Vec<Client>,
    bulletin: Bulletin,
    /// Every member reports each world, and once is enough.
    epoch: Option<u64>,
    heard: Vec<Heard>,
}

impl Listener {
    pub fn new(host_job: &str) -> io::Result<Self> {
        let address = format!("alcoll-supervision-{}", random_id()?);
        let socket = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&address)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            address,
            host_job: host_job.to_owned(),
            holders: HashMap::new(),
            clients: Vec::new(),
            bulletin: Bulletin::default(),
            epoch: None,
            heard: Vec::new(),
        })
    }

    /// The value of `TICKET_VARIABLE` for a process whose identity has `job` and `rank`.
    pub fn issue(&mut self, terms: Terms, job: String, rank: usize) -> io::Result<String> {
        let holder = Holder {
            password: random_id()?,
            is_retiring: false,
        };
        let ticket = Ticket {
            address: self.address.clone(),
            password: holder.password.clone(),
            job,
            rank,
            host_job: self.host_job.clone(),
            terms,
        };
        self.holders.insert(ticket.terms.process as usize, holder);
        Ok(serde_json::to_string(&ticket)?)
    }

    /// The process that this listener gave `ticket` to.
    pub fn holder_of(&self, ticket: &str) -> Option<usize> {
        let ticket = Ticket::parse(ticket.as_bytes()).filter(|it| it.address == self.address)?;
        Some(ticket.terms.process as usize)
    }

    /// Hears the last words of a process that has ended, and hangs up on what it has left running.
    pub fn revoke(&mut self, process: usize) {
        self.accept();
        self.serve(|client| client.process.is_none_or(|it| it == process));
        self.holders.remove(&process);
        self.clients.retain(|it| it.process != Some(process));
    }

    pub fn publish(&mut self, bulletin: Bulletin) {
        self.bulletin = bulletin;
        self.notify(|_| true);
    }

    pub fn retire(&mut self, process: usize) {
        (self.holders.entry(process)).and_modify(|it| it.is_retiring = true);
        self.notify(|it| it == process);
    }

    /// The descriptors to read from, and whether there is something to write to each.
    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, bool)> {
        let clients = (self.clients.iter()).map(|it| (it.channel.as_fd(), it.channel.has_unsent()));
        clients.chain([(self.socket.as_fd(), false)])
    }

    /// One of `descriptors` is ready.
    pub fn pump(&mut self, fd: RawFd) {
        if fd == self.socket.as_raw_fd() {
            self.accept();
        }
        self.serve(|client| client.channel.as_fd().as_raw_fd() == fd);
    }

    pub fn take_heard(&mut self) -> Vec<Heard> {
        std::mem::take(&mut self.heard)
    }

    fn accept(&mut self) {
        // Bounded, so that a flood of connections holds up nothing else.
        for _ in 0..MOST_STRANGERS + self.holders.len() {
            let Ok((socket, _)) = self.socket.accept() else {
                return;
            };
            let fd = socket.as_raw_fd();
            self.clients.push(Client {
                channel: Channel::new(socket.into()),
                process: None,
                has_offered: false,
            });
            self.serve(|client| client.channel.as_fd().as_raw_fd() == fd);
            let strangers =
                || (0..self.clients.len()).filter(|&it| self.clients[it].process.is_none());
            if let Some(oldest) = strangers().rev().nth(MOST_STRANGERS) {
                self.clients.remove(oldest);
            }
        }
    }

    fn serve(&mut self, is_ready: impl Fn(&Client) -> bool) {
        let mut clients = std::mem::take(&mut self.clients);
        clients.retain_mut(|client| !is_ready(client) || self.listen_to(client));
        self.clients = clients;
    }

    /// Returns whether to keep the connection.
    fn listen_to(&mut self, client: &mut Client) -> bool {
        client.channel.flush();
        let largest = |client: &Client| client.process.map_or(LARGEST_GREETING, |_| LARGEST);
        while let Some(statement) = client.channel.receive(largest(client)) {
            match (statement, client.process) {
                (Statement::Hello { process, password }, None) => {
                    let process = process as usize;
                    let holder = self.holders.get(&process);
                    let Some(holder) = holder.filter(|it| it.password == password) else {
                        return false;
                    };
                    client.process = Some(process);
                    client.channel.send(&notices(&self.bulletin, holder));
                }
                (Statement::Offer(card), Some(process)) => {
                    client.has_offered = true;
                    self.heard.push(Heard::Offer(process, Some(card)));
                }
                (Statement::World { epoch, members }, Some(_)) => {
                    if self.epoch < Some(epoch) {
                        self.epoch = Some(epoch);
                        self.heard.push(Heard::World(epoch, members));
                    }
                }
                _ => return false,
            }
        }
        let is_open = client.channel.is_open();
        // A wrapper script can outlive the program that waited.
        if let Some(process) = client.process.filter(|_| client.has_offered && !is_open) {
            self.heard.push(Heard::Offer(process, None));
        }
        is_open
    }

    fn notify(&mut self, wanted: impl Fn(usize) -> bool) {
        for client in &mut self.clients {
            let process = client.process.filter(|&it| wanted(it));
            if let Some(holder) = process.and_then(|it| self.holders.get(&it)) {
                client.channel.send(&notices(&self.bulletin, holder));
            }
        }
    }
}

fn notices(bulletin: &Bulletin, holder: &Holder) -> Reply {
    Reply::Notices(Notices {
        waiting: bulletin.waiting.clone(),
        is_retiring: holder.is_retiring,
        founders: bulletin.founders.clone(),
    })
}
