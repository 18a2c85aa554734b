//! What the supervisor and an agent say to each other, and how it is framed.
//!
//! A login script, or a process that it left running, may write to the same stream. So every frame
//! starts with a mark, and what lies between frames is skipped. It also ends with a mark, which
//! shows that nothing got into it.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Terms;
use crate::run::ranks::{Order, Report, Stage};

/// What both ends must agree on. The last number counts changes to `Message`.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

/// Not valid in any text.
const MARK: &[u8; 8] = b"\0\xffalcoll";
const END: &[u8; 4] = b"\0\xfe\0\xfd";
const HEADER: usize = MARK.len() + size_of::<u32>();
/// Far more than the arguments and variables that Linux lets a program have.
const LARGEST: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    /// The agent's first, with its `VERSION`. It keeps its place and form in every version.
    Hello(String),
    Setup(Setup),
    Ready(Ready),
    /// With `MASTER_ADDR` and `MASTER_PORT`.
    Start(String, String),
    Order(Order),
    Report(Report),
    Stage(Stage),
    /// The agent answers each.
    Heartbeat,
    Flow(Stream, Flow),
}

/// A host's part in the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Setup {
    /// As the job's list of hosts has it.
    pub name: String,
    pub description: Vec<u8>,
    pub id: String,
    pub size: usize,
    pub ranks: Vec<usize>,
    pub timeout: Duration,
    /// The launcher's stdin, for an agent that has inherited it.
    pub stdin: Option<i32>,
    /// For rank 0's host.
    pub master: Option<MasterQuery>,
    /// Of an elastic job.
    pub terms: Option<Terms>,
    /// For a host with no first ranks: among how many newcomers it is divided.
    pub slots: Option<usize>,
}

/// What rank 0's host needs to choose `MASTER_ADDR` and `MASTER_PORT`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MasterQuery {
    pub name: String,
    /// A few of the other hosts.
    pub peers: Vec<String>,
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Ready {
    /// The answers to a `MasterQuery`.
    pub address: Option<String>,
    pub port: Option<String>,
    /// Where sshd saw the launcher come from.
    pub client: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Stream {
    Stdin,
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Flow {
    Data(Vec<u8>),
    /// There is no more data.
    End,
    /// This many bytes have been passed on, so as many more may come.
    Credit(usize),
    /// The reader is gone.
    Broken,
}

impl Message {
    pub fn frame(&self) -> Vec<u8> {
        let header = [&MARK[..], &[0; 4]].concat();
        let mut frame = postcard::to_extend(self, header).expect("a vector has room");
        frame.extend(END);
        let length = u32::try_from(frame.len() - HEADER).unwrap_or(u32::MAX);
        frame[MARK.len()..HEADER].copy_from_slice(&length.to_le_bytes());
        frame
    }
}

/// Takes the whole frames from the front of `bytes`.
pub(super) fn unframe(bytes: &mut Vec<u8>) -> io::Result<Vec<Message>> {
    let garbled = || io::Error::other("its messages are garbled");
    let (mut messages, mut rest) = (Vec::new(), &bytes[..]);
    while let Some((header, after)) = rest.split_first_chunk::<HEADER>() {
        let [mark @ .., a, b, c, d] = *header;
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        if mark != *MARK {
            rest = &rest[1..];
        } else if length > LARGEST {
            return Err(garbled());
        } else if let Some((body, after)) = after.split_at_checked(length) {
            let body = body.strip_suffix(END).ok_or_else(garbled)?;
            messages.push(postcard::from_bytes(body).map_err(|_| garbled())?);
            rest = after;
        } else {
            break;
        }
    }
    bytes.drain(..bytes.len() - rest.len());
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn frames_are_found_in_noise_however_the_stream_is_cut(
            parts in vec((vec(any::<u8>(), 0..30), vec(any::<u8>(), 0..30)), 0..6),
            cut in 1..50_usize,
        ) {
            let (mut stream, mut sent) = (Vec::new(), Vec::new());
            for (noise, data) in parts {
                // A rank may print anything, a mark included.
                let data = [&data[..], MARK, &data].concat();
                sent.push(Message::Flow(Stream::Stdout, Flow::Data(data)));
                stream.extend([&noise[..], &MARK[..5], &sent[sent.len() - 1].frame()].concat());
            }
            let (mut unread, mut received) = (Vec::new(), Vec::new());
            for piece in stream.chunks(cut) {
                unread.extend(piece);
                received.extend(unframe(&mut unread).unwrap());
            }
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn any_body_is_one_message_or_an_error(body in vec(0..12_u8, 0..40)) {
            let body = [&body[..], END].concat();
            let mut frame = [MARK, &(body.len() as u32).to_le_bytes()[..], &body].concat();
            prop_assert_eq!(unframe(&mut frame).map_or(1, |messages| messages.len()), 1);
        }
    }

    #[test]
    fn noise_inside_a_frame_is_not_taken_for_output() {
        let mut frame = Message::Flow(Stream::Stdout, Flow::Data(vec![b'x'; 50])).frame();
        frame.splice(30..30, *b"tick\n");
        assert!(unframe(&mut frame).is_err());
    }

    #[test]
    fn an_absurd_length_is_not_waited_for() {
        assert!(unframe(&mut [&MARK[..], &[0xff; 4]].concat()).is_err());
    }

    #[test]
    fn every_version_can_read_the_greeting() {
        let frame = Message::Hello("9".into()).frame();
        assert_eq!(frame, b"\0\xffalcoll\x07\0\0\0\0\x019\0\xfe\0\xfd");
    }
}
