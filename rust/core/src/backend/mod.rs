//! The seam between core and whatever moves the bytes.
//!
//! Shared memory implements it in one piece. All other backends are a transport and a data backend,
//! which the control plane joins into one of these.
//!
//! It is at the level of whole collectives, because shared memory is fast by reducing all inputs
//! in one pass and vendor libraries bring their own algorithms. Every method returns steppable
//! [`Work`], so one implementation serves blocking and non-blocking calls, and ranks may choose
//! differently. Core has already checked the arguments and made every tensor dense.

mod failed;
mod layering;
mod shortcut;

pub(crate) use failed::Failed;
pub use layering::*;
pub use shortcut::{EvenExchange, Shortcut};

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::{Buffer, CallSignature, Error, Op, Result, Work};

/// The most that [`Messages::relieve`] takes in.
pub const UNASKED_BYTES: usize = 64 << 20;

/// One buffer for each rank.
pub type PerRank = SmallVec<[Buffer; 2]>;

/// One communicator's collectives on host memory.
///
/// Core runs one collective at a time, in the same order on every rank. Each compares its
/// [`CallSignature`] across ranks before it writes to any output. If they differ, every rank fails with
/// [`CallSignature::mismatch`] and the backend stays usable; after any other error it is not used again.
pub trait Backend: Send + Sync {
    /// What never changes about it.
    fn properties(&self) -> Properties;

    /// Refuses a call that this thread may not make now.
    fn check_caller(&self) -> Result<()> {
        Ok(())
    }

    /// What is known about the other ranks.
    fn peers(&self) -> &dyn Peers;

    /// Only compares the signatures, which makes every rank wait for all others.
    fn barrier<'a>(&'a self, signature: &'a CallSignature<'a>) -> Work<'a>;

    /// Reduces `input` into `output` on `root`, or on every rank if there is no root. The two
    /// have the same pieces, which may be the same memory; off the root `output` is empty.
    fn reduce<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a>;

    /// Reduces every rank's `inputs[r]` into rank `r`'s `output`.
    fn reduce_scatter<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        inputs: &'a [Buffer],
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a>;

    /// Copies `root`'s `input` into every rank's `output`. The input may be read-only or be the
    /// output, and is empty off the root.
    fn broadcast<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a>;

    /// Moves data whose sizes only the senders know. Every rank gets every rank's `note`, from
    /// which `receiver` says where the data goes, this rank's own included.
    fn exchange<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        note: &'a [u8],
        sends: &'a Sends,
        receiver: &'a mut dyn Receiver,
    ) -> Work<'a>;

    /// Makes the backend of a new communicator from `members`, in that order. Only they call
    /// this, and `serial` differs from that of any earlier split.
    fn split<'a>(&'a self, members: &'a [usize], serial: u64) -> Work<'a, Box<dyn Backend>>;

    /// The quicker way for small calls, if it has one.
    fn shortcut(&self) -> Option<&dyn Shortcut> {
        None
    }

    /// Point-to-point messages, which run beside the collectives.
    fn messages(&self) -> &dyn Messages;

    /// What wakes this process when any communicator of this world may be able to move.
    fn doorbell(&self) -> Arc<dyn Doorbell>;

    /// Tells the other ranks that this one takes no further part: because of `failure`, or
    /// because it is done. Core does so before it drops unfinished work.
    fn leave(&self, failure: Option<&Error>);
}

/// See [`Backend::properties`].
#[derive(Clone, Copy)]
pub struct Properties {
    /// The name that `ALCOLL_BACKEND` selects.
    pub name: &'static str,
    /// How many bytes a rank may get from all others with their signatures. A call within that is
    /// over after the comparison.
    pub inline_limit: usize,
    /// Whether calls are compared. Only a backend on which that costs an exchange may say no.
    pub compares: bool,
    /// Whether an exchange may bring a rank's data for all to the memory that it is in.
    pub gathers_in_place: bool,
    /// Whether work may advance on a thread of core's own, beside the user's code.
    pub allows_progress_thread: bool,
}

/// A communicator's membership. Any thread may ask, a few times a second.
pub trait Peers: Send + Sync {
    /// Why another rank takes no further part, if that is known.
    fn status(&self, rank: usize) -> Option<PeerStatus>;

    /// Makes sure that [`status`](Self::status) will learn of a rank that this one waits for.
    fn watch(&self, rank: usize);

    /// A failure that some rank has announced. This is cheap, and looks for no deaths.
    fn reported_failure(&self) -> Option<Error>;

    /// Tells the other ranks, after a failure, that this one will use no further result of a device
    /// within `scope`. They may then abort their own work. It also works after [`Backend::leave`].
    fn let_go(&self, scope: Scope);

    /// Whether another rank has [let go](Self::let_go) of that much, has left in good order, or is dead.
    fn has_let_go(&self, rank: usize, scope: Scope) -> bool;

    /// On the world, ten times a second while this rank is blocked and once afterwards: makes its
    /// bulletin known to the ranks that are blocked too. It also works after [`Backend::leave`].
    fn post(&self, _own: Bulletin, _audience: &Audience) {}

    /// The latest bulletins that have come, of those whose rank and version pass `is_new`.
    fn bulletins(&self, _is_new: &dyn Fn(usize, u64) -> bool) -> Vec<Bulletin> {
        Vec::new()
    }
}

/// What a rank says about the calls that it is blocked in.
#[derive(Clone)]
pub struct Bulletin {
    /// Its number in the world.
    pub rank: usize,
    /// Above 0, and greater whenever the bytes change.
    pub version: u64,
    /// None for a rank that is not blocked.
    pub bytes: Arc<[u8]>,
}

impl Bulletin {
    /// The most bytes.
    pub const LIMIT: usize = 16 << 10;
}

/// Who must get a [`Bulletin`], for a backend on which not all see everything.
#[derive(Default)]
pub struct Audience {
    /// The ranks that this one's messages wait for. Their bulletins count only if they come directly,
    /// which shows that the link is not what holds up the message.
    pub partners: Vec<usize>,
    /// Whether to pass on other ranks' bulletins.
    pub relays: bool,
}

/// How much a rank [lets go](Peers::let_go) of. The larger includes the smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// The calls of one communicator.
    Communicator = 1,
    /// All calls. This is said on the world.
    Job,
}

/// How a rank went away.
pub enum PeerStatus {
    /// In good order, so it has done its part in the calls that it made.
    Left,
    /// It failed or died.
    Lost(Error),
}

impl PeerStatus {
    /// The error for a rank that is lost.
    pub fn loss(self) -> Option<Error> {
        match self {
            Self::Left => None,
            Self::Lost(error) => Some(error),
        }
    }
}

/// What one rank contributes to an exchange.
pub enum Sends {
    /// Nothing.
    Nothing,
    /// The same data for every rank.
    ToAll(Buffer),
    /// Data for one rank.
    ToOne(usize, Buffer),
    /// Different data for each rank.
    ToEach(PerRank),
}

impl Sends {
    /// What goes to this rank.
    pub fn to(&self, rank: usize) -> Option<&Buffer> {
        match self {
            Self::Nothing => None,
            Self::ToAll(data) => Some(data),
            Self::ToOne(to, data) => (*to == rank).then_some(data),
            Self::ToEach(all) => Some(&all[rank]),
        }
    }
}

/// Turns the notes of an exchange into a place for the data.
pub trait Receiver: Send {
    /// Gives each sender's empty buffer the same pieces as the one that it sends here.
    /// A mismatch error arises on all ranks alike.
    fn place(&mut self, notes: &[&[u8]], buffers: &mut [Buffer]) -> Result<()>;
}

/// What travels ahead of a message.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Envelope {
    /// Messages with one tag arrive in the order sent.
    pub tag: u64,
    /// The size of the data.
    pub bytes: u64,
    /// A hash of the dtypes and shapes.
    pub shape_hash: u64,
    /// Enough to describe the data in an error.
    pub summary: [u64; 5],
}

impl Envelope {
    /// The shape hash of data that follows a call's own message, or belongs to no call.
    pub const PLAIN: u64 = !0;

    /// For a backend that sends it as data.
    pub fn to_bytes(self) -> [u8; 64] {
        // SAFETY: it is eight little-endian words, with no padding.
        unsafe { std::mem::transmute(self) }
    }

    /// The envelope at the start of `bytes`, and the rest.
    pub fn from_bytes(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = bytes.split_first_chunk()?;
        // SAFETY: any bits make an envelope.
        Some((
            unsafe { std::mem::transmute::<[u8; 64], Self>(*head) },
            rest,
        ))
    }

    /// Whether a message under this envelope is what a receiver of `expected` asked for.
    pub fn fits(&self, expected: &Self) -> bool {
        (self.bytes, self.shape_hash) == (expected.bytes, expected.shape_hash)
    }
}

/// Tagged messages between two ranks. For one peer and tag, core runs one send and one receive
/// at a time. A peer that is gone fails the message alone.
pub trait Messages: Send + Sync {
    /// Ends once `data` may be reused.
    fn send<'a>(&'a self, to: usize, envelope: Envelope, data: &'a Buffer) -> Work<'a>;

    /// [`send`](Self::send) for a caller that waits for a message of its own meanwhile.
    fn send_beside_receive<'a>(
        &'a self,
        to: usize,
        envelope: Envelope,
        data: &'a Buffer,
    ) -> Work<'a> {
        self.send(to, envelope, data)
    }

    /// Takes the next message with `expected`'s tag and gives its envelope. Unless that
    /// [`fits`](Envelope::fits), the data is discarded and `into` is untouched.
    fn receive<'a>(
        &'a self,
        from: usize,
        expected: Envelope,
        into: &'a Buffer,
    ) -> Work<'a, Envelope>;

    /// Whether a message with this tag has begun to arrive.
    fn has_begun(&self, from: usize, tag: u64) -> bool;

    /// Messages that have begun to arrive and that no receive has taken, with their senders. It may
    /// leave out those that are behind others.
    fn unreceived(&self) -> Vec<(usize, Envelope)>;

    /// Called when this process has nothing better to do: takes in messages that no receive has
    /// asked for yet, so that their senders can go on. Tells whether anything moved.
    fn relieve(&self) -> bool;

    /// Whether the next message from a rank is too large to be taken in without its receive.
    fn has_no_room_for(&self, _from: usize) -> bool {
        false
    }
}

/// How long to keep a core while blocked, before sleeping.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpinPolicy {
    /// Poll without a break for this long.
    pub spin: Duration,
    /// Then, until this long, offer the core to others between polls.
    pub yielding: Duration,
}

/// Sleep that a peer can end.
pub trait Doorbell: Send + Sync {
    /// Announces sleep. The caller then polls once more, and sleeps with the token.
    fn arm(&self) -> u32;

    /// Sleeps for at most `limit`, unless the bell rang since `token` was taken.
    fn sleep(&self, token: u32, limit: Duration);

    /// Wakes the sleepers of this process.
    fn ring(&self);

    /// What suits the number of ranks and cores.
    fn spin_policy(&self) -> SpinPolicy;
}

/// For a backend that moves only while it is polled, and wakes nobody.
pub struct PollingDoorbell {
    /// How long a waiter keeps polling before it naps.
    pub yielding: Duration,
}

impl Doorbell for PollingDoorbell {
    fn arm(&self) -> u32 {
        0
    }

    fn sleep(&self, _: u32, limit: Duration) {
        std::thread::sleep(limit.min(Duration::from_millis(1)));
    }

    fn ring(&self) {}

    fn spin_policy(&self) -> SpinPolicy {
        SpinPolicy {
            spin: Duration::from_micros(10),
            yielding: self.yielding,
        }
    }
}

/// How a world's first backend comes about.
pub trait Startup: Send + Sync {
    /// Meets the other ranks.
    fn connect(&self) -> Work<'_, Box<dyn Backend>>;

    /// Tells those met so far why this rank gives up.
    fn abandon(&self, failure: &Error);
}
