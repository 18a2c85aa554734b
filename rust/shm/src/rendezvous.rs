//! How ranks on one host come to share a segment.
//!
//! The first to bind an abstract Unix socket makes the segment and passes it to each that
//! connects; both ends check the other's user id. No file is made, so none can be left behind.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use alcoll_core::{
    Error, ErrorKind, MAX_LOCAL_RANKS, PollContext, Result, bail, mix_text, name_ranks, poll,
};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::geteuid;

use crate::segment::roster::State;
use crate::segment::{Segment, refused};
use crate::socket::{self, FLAGS, Socket, is_our_user, receive_file, send_file};

/// Connections that one poll takes, so that a flood of them cannot hold up the deadline.
const ACCEPTS_PER_POLL: usize = 64;

pub struct Rendezvous {
    address: SocketAddrUnix,
    pub rank: usize,
    size: usize,
    /// Each rank's number in the world, for messages. Empty if that is its own.
    pub world_ranks: Vec<usize>,
    /// Set from the moment that this rank has joined.
    pub segment: OnceLock<Arc<Segment>>,
}

enum Role {
    Undecided,
    /// Connected, and waiting for the segment.
    Asking(Socket),
    Guest,
    Host(Socket),
}

impl Rendezvous {
    /// `key` is the same on these ranks, and on no others of this user.
    pub fn new(key: &str, rank: usize, size: usize) -> Self {
        let name = format!(
            "alcoll/{}/{:016x}{:016x}",
            geteuid().as_raw(),
            mix_text(1, key),
            mix_text(2, key)
        );
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("a short name");
        Self {
            address,
            rank,
            size,
            world_ranks: Vec::new(),
            segment: OnceLock::new(),
        }
    }

    /// Waits until all ranks have joined. `lost` says why a rank that has not will never come,
    /// and `known_as` gives the number by which the caller's messages name a rank.
    pub async fn attend(
        &self,
        lost: &(dyn Fn(usize) -> Option<Error> + Sync),
        known_as: impl Fn(usize) -> usize + Sync,
    ) -> Result<Arc<Segment>> {
        if self.size > MAX_LOCAL_RANKS {
            bail!(
                Value,
                "one host takes at most {MAX_LOCAL_RANKS} ranks, not {}",
                self.size
            );
        }
        let mut role = Role::Undecided;
        if let Some(segment) = self.completed() {
            return Ok(segment.clone());
        } else if self.size == 1 {
            return self.enter(Segment::create(1)?).cloned();
        }
        poll::until(|cx| {
            cx.poll_again_soon();
            let step = self.step(&mut role, cx, lost).transpose();
            if cx.is_audit() {
                cx.awaits(self.awaited().into_iter().map(&known_as));
            }
            step
        })
        .await
    }

    /// The segment, once all ranks have joined.
    pub fn completed(&self) -> Option<&Arc<Segment>> {
        (self.segment.get()).filter(|it| self.size == 1 || it.header().complete.load(SeqCst) != 0)
    }

    fn awaited(&self) -> Vec<usize> {
        let Some(segment) = self.segment.get() else {
            return (0..self.size).filter(|&rank| rank != self.rank).collect();
        };
        let is_absent = |&rank: &usize| segment.state(rank) == State::Absent;
        match Vec::from_iter((0..self.size).filter(is_absent)) {
            absent if absent.is_empty() => vec![segment.header().host.load(SeqCst) as usize],
            absent => absent,
        }
    }

    fn step(
        &self,
        role: &mut Role,
        cx: &PollContext,
        lost: &dyn Fn(usize) -> Option<Error>,
    ) -> Result<Option<Arc<Segment>>> {
        if let Role::Undecided = role {
            *role = self.choose_role()?;
        }
        if let Role::Asking(socket) = role {
            match receive_file(&*socket) {
                Ok(Some(file)) => *role = self.accept(Segment::open(file)?)?,
                Err(Errno::AGAIN | Errno::INTR) => (),
                Ok(None) | Err(Errno::CONNRESET) => *role = Role::Undecided,
                Err(errno) => return Err(refused("receive shared memory", errno)),
            }
        }
        let Some(segment) = self.segment.get() else {
            return Ok(None);
        };
        let absent = || (0..self.size).filter(|&rank| segment.state(rank) == State::Absent);
        if let Role::Host(listener) = role {
            serve(listener, segment, cx)?;
            if absent().next().is_none() && !segment.has_trouble() {
                // The name is free before any rank goes on, so the next start-up can use it.
                *role = Role::Guest;
                segment.header().complete.store(1, SeqCst);
            }
        }
        if cx.is_audit() {
            (0..self.size)
                .filter(|&rank| rank != self.rank)
                .for_each(|rank| segment.probe(rank));
            // A rank can join, finish and exit between the two looks.
            if let Some(error) = absent()
                .find_map(|rank| lost(rank).filter(|_| segment.state(rank) == State::Absent))
            {
                return Err(error);
            }
        }
        let trouble = segment.has_trouble();
        match segment.header().complete.load(SeqCst) {
            0 if trouble => Err(segment.trouble(self.rank)),
            complete => Ok((complete != 0).then(|| segment.clone())),
        }
    }

    fn choose_role(&self) -> Result<Role> {
        let socket = socket::open().map_err(|errno| refused("open a Unix socket", errno))?;
        match net::bind(&socket, &self.address)
            .and_then(|()| net::listen(&socket, MAX_LOCAL_RANKS as i32))
        {
            Ok(()) => {
                let segment = self.enter(Segment::create(self.size)?)?;
                segment.header().host.store(self.rank as u32, SeqCst);
                return Ok(Role::Host(socket));
            }
            Err(Errno::ADDRINUSE) => (),
            Err(errno) => return Err(refused("listen on a Unix socket", errno)),
        }
        match net::connect(&socket, &self.address) {
            Ok(()) if is_our_user(&socket) => Ok(Role::Asking(socket)),
            Ok(()) => bail!(
                Backend,
                "another user's process holds this job's socket. Start the job with alcoll run, or with another MASTER_PORT."
            ),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(Role::Undecided),
            Err(errno) => Err(refused("connect to a Unix socket", errno)),
        }
    }

    fn accept(&self, segment: Segment) -> Result<Role> {
        // This rank is trying again, and the host has yet to see that the last attempt failed.
        if segment.size() == self.size && segment.is_out(self.rank) {
            return Ok(Role::Undecided);
        }
        self.enter(segment).map(|_| Role::Guest)
    }

    fn enter(&self, segment: Segment) -> Result<&Arc<Segment>> {
        let rank = name_ranks(&[self.rank]);
        let problem = if segment.size() != self.size {
            format!(
                "{rank} expects {} ranks, but an earlier one expects {}.",
                self.size,
                segment.size()
            )
        } else if let Err(error) = segment.allocate_areas(self.rank) {
            return Err(self.refuse(&segment, error));
        } else if !segment.join(self.rank) {
            format!("two processes claim to be {rank}.")
        } else {
            if !self.world_ranks.is_empty() {
                let _ = segment.world_ranks.set(self.world_ranks.clone());
            }
            return Ok(self.segment.get_or_init(|| Arc::new(segment)));
        };
        // Nobody can tell which processes belong together, so none may go on.
        let remedy = "Give each process its own RANK and the same WORLD_SIZE, and each job its own MASTER_PORT.";
        let error = Error::new(ErrorKind::Backend, format!("{problem} {remedy}"));
        Err(self.refuse(&segment, error))
    }

    /// Tells the other ranks why this one does not join, unless they are complete without it.
    fn refuse(&self, segment: &Segment, error: Error) -> Error {
        if segment.header().complete.load(SeqCst) == 0 {
            segment.report(self.rank, &error);
        }
        error
    }
}

fn serve(listener: &Socket, segment: &Segment, cx: &PollContext) -> Result<()> {
    for _ in 0..ACCEPTS_PER_POLL {
        match net::accept_with(listener, FLAGS) {
            // If sending fails the guest sees the connection close, and asks again.
            Ok(guest) if is_our_user(&guest) && send_file(&guest, segment.file()).is_ok() => {
                cx.progress()
            }
            Ok(_) => (),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
            Err(errno) => return Err(refused("accept a rank", errno)),
        }
    }
    Ok(())
}
