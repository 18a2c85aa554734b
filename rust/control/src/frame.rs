//! What travels on a transport, and its bytes.

use alcoll_core::{Error, ErrorKind, bail};

/// The length of the body, the kind, the group, the sender and the number.
const HEAD: usize = 4 + 1 + 8 + 4 + 8;
/// The longest body: the notes of all ranks of a large exchange.
pub const LIMIT: usize = 256 << 20;

/// What a frame says, and what its number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A round of an agreement, with the word agreed on so far.
    Step,
    /// An envelope with its data.
    Message,
    /// An envelope whose data follows as a body.
    Announcement,
    /// Asks for the receiver's goodbye, and makes a link whose end shows its death.
    Watch,
    /// Which ranks are known to have made the collective with that number.
    Arrivals,
    /// The sender has left, after that many collectives.
    Goodbye,
    /// Passes on another rank's failure, after that many collectives.
    Failure,
    /// The sender has let go of that scope.
    LetGo,
    /// A round of the closing, with whether any rank has left an operation unfinished.
    Closing,
    /// What ranks are blocked in, on the world.
    Bulletins,
    /// The sender has begun to receive that many more bodies.
    Ready,
    /// The next bytes of a body.
    Chunk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub kind: Kind,
    pub group: u64,
    /// Its rank in the group.
    pub sender: usize,
    pub number: u64,
}

/// Starts a frame whose body has `len` bytes.
pub fn begin(head: Head, len: usize, to: &mut Vec<u8>) {
    to.extend((len as u32).to_le_bytes());
    to.push(head.kind as u8);
    to.extend(head.group.to_le_bytes());
    to.extend((head.sender as u32).to_le_bytes());
    to.extend(head.number.to_le_bytes());
}

/// Bytes that make no sense.
#[derive(Debug, PartialEq, Eq)]
pub struct Garbled;

impl Garbled {
    pub fn by<T>(self, rank: usize) -> alcoll_core::Result<T> {
        bail!(
            Backend,
            "rank {rank} sent something unexpected. Use one version of alcoll on all ranks."
        )
    }
}

/// Takes the first bytes off `bytes`.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Garbled> {
    let first = bytes.split_off(..N).and_then(<[u8]>::first_chunk);
    first.copied().ok_or(Garbled)
}

/// Takes the first frame off `bytes`, if all of it is there.
pub fn read<'a>(bytes: &mut &'a [u8]) -> Result<Option<(Head, &'a [u8])>, Garbled> {
    use Kind::*;
    const KINDS: [Kind; 12] = [
        Step,
        Message,
        Announcement,
        Watch,
        Arrivals,
        Goodbye,
        Failure,
        LetGo,
        Closing,
        Bulletins,
        Ready,
        Chunk,
    ];
    let mut rest = *bytes;
    if rest.len() < HEAD {
        return Ok(None);
    }
    let len = u32::from_le_bytes(take(&mut rest)?) as usize;
    let kind = KINDS.get(usize::from(u8::from_le_bytes(take(&mut rest)?)));
    let head = Head {
        kind: *kind.filter(|_| len <= LIMIT).ok_or(Garbled)?,
        group: u64::from_le_bytes(take(&mut rest)?),
        sender: u32::from_le_bytes(take(&mut rest)?) as usize,
        number: u64::from_le_bytes(take(&mut rest)?),
    };
    Ok(rest.split_off(..len).map(|body| {
        *bytes = rest;
        (head, body)
    }))
}

/// The first little-endian words of `bytes`.
pub fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    Some(bytes.as_chunks().0.first_chunk()?.map(u64::from_le_bytes))
}

/// `failure` is as peers are to raise it. None takes no bytes.
pub fn write_failure(failure: Option<&Error>) -> Vec<u8> {
    let encode = |error: &Error| {
        let kind = ErrorKind::RELAYED
            .iter()
            .position(|&kind| kind == error.kind());
        [&[kind.unwrap_or(0) as u8], error.message().as_bytes()].concat()
    };
    failure.map(encode).unwrap_or_default()
}

pub fn read_failure(bytes: &[u8]) -> Option<Error> {
    let (&kind, text) = bytes.split_first()?;
    let kind = ErrorKind::RELAYED.get(usize::from(kind));
    Some(Error::new(
        *kind.unwrap_or(&ErrorKind::Peer),
        String::from_utf8_lossy(text),
    ))
}

#[cfg(test)]
mod fuzz;
