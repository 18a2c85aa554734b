//! What ranks say to each other once they have proved the secret: a length of 32 bits, then JSON.

use std::io::{self, ErrorKind::InvalidData, Read};
use std::net::IpAddr;

use alcoll_core::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use super::Place;

/// The most bytes in any message but the table.
pub const LIMIT: usize = 16 << 10;
/// The most bytes of a failure's text. JSON can make six of each.
const TEXT: usize = 2048;
/// The most bytes that the table takes for each rank.
pub const ENTRY: usize = 64;

/// Where a rank listens. It has no IP address if it is on rank 0's host, which each rank reaches
/// by the address that it has found to work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry(pub Option<IpAddr>, pub u16);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Introduction {
    pub port: u16,
    pub own: Option<IpAddr>,
    pub host: u64,
    pub rival: Option<u64>,
    pub settings: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Introduction(Introduction),
    /// From a rank 0 that has dialled the job's address, with a number that it drew.
    Probe(u64),
    Welcome {
        place: Place,
        parent: Entry,
        /// Where the other hosts reach this rank's, if that is rank 0's.
        outside: Option<IpAddr>,
    },
    Table(Vec<Entry>),
    Ready,
    Go,
    Failure {
        /// An index into `ErrorKind::RELAYED`.
        kind: usize,
        text: String,
    },
}

impl Message {
    /// Tells of the failure of `rank`.
    pub fn failure(error: &Error, rank: usize) -> Self {
        let error = error.relayed_by(rank, &[]);
        let kind = ErrorKind::RELAYED.iter().position(|&it| it == error.kind());
        let text = error.message().as_bytes();
        Self::Failure {
            kind: kind.unwrap_or(0),
            text: String::from_utf8_lossy(&text[..text.len().min(TEXT)]).into_owned(),
        }
    }

    /// What to raise for this message from `rank`, where it is a failure or out of turn.
    pub fn into_error(self, rank: usize) -> Error {
        match self {
            Self::Failure { kind, text } => Error::new(
                *ErrorKind::RELAYED.get(kind).unwrap_or(&ErrorKind::Peer),
                text,
            ),
            _ => garbled(rank),
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        let body = serde_json::to_vec(self).expect("a message has no map");
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }
}

pub fn garbled(rank: usize) -> Error {
    let text = format!(
        "rank {rank} sent something unexpected at start-up. Install the same version of alcoll on every host."
    );
    Error::new(ErrorKind::Backend, text)
}

/// What to raise when the connection with `rank` has failed.
pub fn lost(rank: usize, error: &io::Error) -> Error {
    if error.kind() == InvalidData {
        return garbled(rank);
    }
    let text = format!("rank {rank} went away at start-up ({error}). Look at its output.");
    Error::new(ErrorKind::Peer, text)
}

/// As much of the next message as has come.
#[derive(Default)]
pub struct Inbox(Vec<u8>);

impl Inbox {
    /// Reads no further than one message, and refuses one of more than `limit` bytes by its length.
    pub fn receive(&mut self, stream: &mut impl Read, limit: usize) -> io::Result<Option<Message>> {
        loop {
            let len = self
                .0
                .first_chunk()
                .map(|&it| u32::from_le_bytes(it) as usize);
            let lacking = match len {
                Some(len) if len > limit => return Err(InvalidData.into()),
                Some(len) if self.0.len() == 4 + len => {
                    let message = serde_json::from_slice(&std::mem::take(&mut self.0)[4..]);
                    return message.map(Some).map_err(|_| InvalidData.into());
                }
                _ => 4 + len.unwrap_or(0) - self.0.len(),
            };
            match stream.take(lacking as u64).read_to_end(&mut self.0) {
                Ok(read) if read == lacking => (),
                Ok(_) => {
                    let text = "the connection was closed";
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, text));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}
