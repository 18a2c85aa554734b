//! How the two ends of a connection prove to each other that they have the job's secret.
//!
//! | From | Message | Bytes |
//! |---|---|---|
//! | dialler | hello: the magic, the job's tag and a fresh nonce | 56 |
//! | acceptor | the same | 56 |
//! | dialler | its claim, and its proof | 48 |
//! | acceptor | its proof, or zeros to refuse | 32 |
//!
//! A proof is an HMAC-SHA-256 of the prover's role, both hellos and the claim, so it serves on no
//! other connection and in no other direction. The dialler proves first, so a stranger who dials
//! gets nothing to test guesses against. What follows the handshake is not protected.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

#[cfg(test)]
mod fuzz;

const MAGIC: [u8; 8] = *b"alcoll\0\x02";
const TAG: usize = 16;
/// The bytes of a nonce.
pub const NONCE: usize = 32;
const HELLO: usize = MAGIC.len() + TAG + NONCE;
const CLAIM: usize = 16;
const PROOF: usize = 32;

/// Bytes that nobody can foresee.
pub fn nonce() -> io::Result<[u8; NONCE]> {
    let mut nonce = [0; NONCE];
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    Ok(nonce)
}

/// What a job's ranks share. It cannot be printed.
#[derive(Clone)]
pub struct Key {
    secret: [u8; 32],
    /// Public. It tells a rank of another job from one with another secret.
    tag: [u8; TAG],
}

/// Each part follows its length, so that no two lists give the same input.
fn mac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
    for part in parts {
        mac.update(&(part.len() as u64).to_le_bytes());
        mac.update(part);
    }
    mac
}

impl Key {
    /// `job` is text that the job's ranks share, and no other job's.
    pub fn new(secret: &[u8], job: &str) -> Self {
        let digest = Sha256::digest(job);
        Self {
            secret: (mac(secret, &[b"job", job.as_bytes()])
                .finalize()
                .into_bytes())
            .into(),
            tag: *digest.first_chunk().expect("a digest is longer"),
        }
    }

    /// 32 bits that follow from the key, and may be public.
    pub(crate) fn label(&self) -> u32 {
        u32::from_le_bytes(
            *self
                .derive(b"label")
                .secret
                .first_chunk()
                .expect("it is longer"),
        )
    }

    /// Shows to one receiver that its sender has the key, where there is no time for a handshake.
    /// Whoever has seen it can show the same.
    pub fn token(&self, receiver: u64) -> [u8; 32] {
        let mac = mac(&self.secret, &[b"token", &receiver.to_le_bytes()]);
        mac.finalize().into_bytes().into()
    }

    /// Whether that is the receiver's [`token`](Self::token). The comparison takes constant time.
    pub fn accepts(&self, receiver: u64, token: &[u8]) -> bool {
        let mac = mac(&self.secret, &[b"token", &receiver.to_le_bytes()]);
        mac.verify_slice(token).is_ok()
    }

    /// The key of one start-up of the job. The nonce may be public.
    pub fn derive(&self, nonce: &[u8]) -> Self {
        Self {
            secret: (mac(&self.secret, &[b"start-up", nonce])
                .finalize()
                .into_bytes())
            .into(),
            tag: self.tag,
        }
    }
}

/// What is inside a handshake's `PermissionDenied`. Nothing in it is proved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The other end names another job.
    OtherJob,
    /// It names this job, and has another secret.
    OtherSecret {
        /// What the dialler claimed.
        claim: [u64; 2],
    },
}

impl Refusal {
    /// The refusal that `error` is, if it is one.
    pub fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherJob => "the other end belongs to another job",
            Self::OtherSecret { .. } => "the other end has another secret",
        })
    }
}

impl std::error::Error for Refusal {}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Dialler,
    Acceptor,
}

#[derive(Clone, Copy)]
enum Step {
    Start,
    AwaitHello,
    AwaitProof,
    Ended(Result<(), Refusal>),
}

/// One end's part in a handshake.
pub struct Handshake {
    key: Key,
    role: Role,
    step: Step,
    claim: [u64; 2],
    /// By role.
    hellos: [[u8; HELLO]; 2],
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

/// `None` if it would block.
fn transfer(mut attempt: impl FnMut() -> io::Result<usize>) -> io::Result<Option<usize>> {
    loop {
        return match attempt() {
            Ok(0) => Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "the connection was closed",
            )),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            other => other.map(Some),
        };
    }
}

impl Handshake {
    /// For the end that dialled. `claim` says who it is.
    pub fn dialling(key: &Key, claim: [u64; 2]) -> Self {
        Self {
            key: key.clone(),
            role: Role::Dialler,
            step: Step::Start,
            claim,
            hellos: [[0; HELLO]; 2],
            incoming: Vec::new(),
            outgoing: Vec::new(),
        }
    }

    /// For the end that accepted.
    pub fn accepting(key: &Key) -> Self {
        Self {
            role: Role::Acceptor,
            ..Self::dialling(key, [0; 2])
        }
    }

    /// Goes on until the stream would block, and gives the dialler's claim once both ends are
    /// proved. It reads nothing past the handshake, so more may be waiting in the stream then.
    ///
    /// Fails with `PermissionDenied` and a [`Refusal`] for a wrong proof, and with `InvalidData` if
    /// the other end is another program or another version. Close the stream after any error.
    pub fn advance(&mut self, stream: &mut (impl Read + Write)) -> io::Result<Option<[u64; 2]>> {
        loop {
            let flushed = self.flush(stream);
            self.step = match self.step {
                // Whether or not the other end could be told.
                Step::Ended(Err(refusal)) => {
                    return Err(io::Error::new(ErrorKind::PermissionDenied, refusal));
                }
                _ if !flushed? => return Ok(None),
                Step::Ended(Ok(())) => return Ok(Some(self.claim)),
                Step::Start => self.start()?,
                Step::AwaitHello => {
                    let is_whole = self.fill(stream, HELLO);
                    if self.incoming.iter().zip(MAGIC).any(|(&a, b)| a != b) {
                        let text = "the other end is not alcoll, or another version of it";
                        return Err(io::Error::new(ErrorKind::InvalidData, text));
                    } else if !is_whole? {
                        return Ok(None);
                    }
                    self.take_hello()
                }
                Step::AwaitProof => {
                    let claim = if self.role == Role::Acceptor {
                        CLAIM
                    } else {
                        0
                    };
                    if !self.fill(stream, claim + PROOF)? {
                        return Ok(None);
                    }
                    self.take_proof()
                }
            };
        }
    }

    fn flush(&mut self, stream: &mut impl Write) -> io::Result<bool> {
        while !self.outgoing.is_empty() {
            match transfer(|| stream.write(&self.outgoing))? {
                Some(sent) => drop(self.outgoing.drain(..sent)),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    fn fill(&mut self, stream: &mut impl Read, whole: usize) -> io::Result<bool> {
        let mut buffer = [0; HELLO];
        while self.incoming.len() < whole {
            let room = &mut buffer[self.incoming.len()..whole];
            match transfer(|| stream.read(room))? {
                Some(len) => self.incoming.extend(&room[..len]),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    fn start(&mut self) -> io::Result<Step> {
        let hello = [&MAGIC[..], &self.key.tag, &nonce()?].concat();
        self.hellos[self.role as usize].copy_from_slice(&hello);
        if self.role == Role::Dialler {
            self.outgoing = hello;
        }
        Ok(Step::AwaitHello)
    }

    fn take_hello(&mut self) -> Step {
        let theirs = std::mem::take(&mut self.incoming);
        self.hellos[1 - self.role as usize].copy_from_slice(&theirs);
        let is_our_job = theirs[MAGIC.len()..].starts_with(&self.key.tag);
        match self.role {
            Role::Acceptor => self.outgoing.extend(self.hellos[Role::Acceptor as usize]),
            Role::Dialler if is_our_job => {
                (self.outgoing).extend(self.claim.map(u64::to_le_bytes).as_flattened());
                (self.outgoing).extend(self.proof(Role::Dialler).finalize().into_bytes());
            }
            Role::Dialler => (),
        }
        match is_our_job {
            true => Step::AwaitProof,
            false => Step::Ended(Err(Refusal::OtherJob)),
        }
    }

    fn take_proof(&mut self) -> Step {
        let theirs = std::mem::take(&mut self.incoming);
        let (claim, proof) = theirs.split_at(theirs.len() - PROOF);
        let prover = match self.role {
            Role::Dialler => Role::Acceptor,
            Role::Acceptor => {
                self.claim = alcoll_control::words(claim).expect("the claim was read whole");
                Role::Dialler
            }
        };
        // The comparison takes constant time.
        let verdict = self.proof(prover).verify_slice(proof);
        match (self.role, verdict) {
            (Role::Dialler, _) => (),
            (Role::Acceptor, Ok(())) => {
                (self.outgoing).extend(self.proof(Role::Acceptor).finalize().into_bytes());
            }
            (Role::Acceptor, Err(_)) => self.outgoing.extend([0; PROOF]),
        }
        Step::Ended(verdict.map_err(|_| Refusal::OtherSecret { claim: self.claim }))
    }

    fn proof(&self, prover: Role) -> Hmac<Sha256> {
        let claim = self.claim.map(u64::to_le_bytes);
        let (hellos, claim) = (self.hellos.as_flattened(), claim.as_flattened());
        mac(
            &self.key.secret,
            &[b"proof", &[prover as u8], hellos, claim],
        )
    }
}
