//! Dials all addresses of a rank, again and again, until one of them proves the secret.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use alcoll_core::Stopwatch;

use super::address::Target;
use super::connection::Connection;
use crate::handshake::{Key, Refusal};

pub const REDIAL: Duration = Duration::from_millis(50);
/// After a connection that was closed, which another program may have logged.
const REDIAL_SLOWLY: Duration = Duration::from_millis(500);
/// How long an address may be unreachable, since a host's network can be just coming up.
const UNREACHABLE: Duration = Duration::from_secs(5);
/// A busy listener drops connections for a while, which looks like silence.
const SILENT: Duration = Duration::from_secs(15);

/// Why there is no connection yet.
#[derive(Clone, Debug, PartialEq)]
pub enum Delay {
    NoAnswer,
    Unreachable(String),
    NoListener,
    /// A proxy does that until there is a listener behind it.
    HangsUp,
    SaysNothing,
}

/// Why there will be none.
pub enum Failure {
    Refused(Refusal),
    Foreign,
    Unreachable(String),
}

pub struct Dialler {
    key: Key,
    claim: [u64; 2],
    /// Whether the listener may be yet to open.
    is_patient: bool,
    /// A connection, or when to try for the next.
    attempts: BTreeMap<SocketAddr, Result<Connection, Instant>>,
    /// Runs from the last sign of the other host.
    silence: Option<Stopwatch>,
    pub delay: Delay,
}

impl Dialler {
    pub fn new(key: Key, claim: [u64; 2], is_patient: bool) -> Self {
        Self {
            key,
            claim,
            is_patient,
            attempts: BTreeMap::new(),
            silence: None,
            delay: Delay::NoAnswer,
        }
    }

    pub fn step(&mut self, targets: &[Target]) -> Result<Option<Connection>, Failure> {
        // A name can have an address that every host has for itself, such as docker0's.
        let has_remote = targets.iter().any(|target| !target.is_here);
        for &Target { address, is_here } in targets {
            let attempt = match self.attempts.remove(&address) {
                Some(Ok(connection)) => Ok(connection),
                Some(Err(due)) if due > Instant::now() => {
                    self.attempts.insert(address, Err(due));
                    continue;
                }
                _ => Connection::dial(address, &self.key, self.claim),
            };
            let counts = !(is_here && has_remote);
            let (delay, next) = match attempt.and_then(|mut it| Ok((it.prove()?, it))) {
                Ok((Some(_), connection)) => return Ok(Some(connection)),
                Ok((None, it)) => (it.is_connected().then_some(Delay::SaysNothing), Ok(it)),
                Err(error) => {
                    let (delay, pause) = match (Refusal::of(&error), error.kind()) {
                        (Some(refusal), _) if counts => return Err(Failure::Refused(refusal)),
                        (_, ErrorKind::InvalidData) if counts => return Err(Failure::Foreign),
                        (_, ErrorKind::ConnectionRefused) if self.is_patient => {
                            (Delay::NoListener, REDIAL)
                        }
                        (Some(_), _)
                        | (
                            _,
                            ErrorKind::InvalidData
                            | ErrorKind::UnexpectedEof
                            | ErrorKind::ConnectionReset
                            | ErrorKind::BrokenPipe,
                        ) => (Delay::HangsUp, REDIAL_SLOWLY),
                        _ => (Delay::Unreachable(error.to_string()), REDIAL),
                    };
                    (Some(delay), Err(Instant::now() + pause))
                }
            };
            self.attempts.insert(address, next);
            match delay.filter(|_| counts) {
                // One address that answers says more than another that is out of reach.
                Some(Delay::Unreachable(_)) if self.has_answered_lately() => (),
                Some(delay @ Delay::Unreachable(_)) => self.delay = delay,
                Some(delay) => (self.delay, self.silence) = (delay, None),
                None => (),
            }
        }
        let (limit, reason) = match &self.delay {
            _ if targets.is_empty() => return Ok(None),
            Delay::Unreachable(reason) => (UNREACHABLE, reason.as_str()),
            _ => (SILENT, "no answer"),
        };
        match self.silence.get_or_insert_with(Stopwatch::start).elapsed() >= limit {
            true => Err(Failure::Unreachable(reason.to_owned())),
            false => Ok(None),
        }
    }

    fn has_answered_lately(&mut self) -> bool {
        let silence = self.silence.as_mut().map(Stopwatch::elapsed);
        !matches!(self.delay, Delay::NoAnswer | Delay::Unreachable(_))
            && silence.is_none_or(|silence| silence < 2 * REDIAL_SLOWLY)
    }
}
