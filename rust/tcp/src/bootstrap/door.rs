//! A listener that anyone may connect to, and that lets in only those who prove the secret.

use std::collections::VecDeque;
use std::io::ErrorKind;

use alcoll_core::Result;

use super::Listener;
use super::connection::Connection;
use crate::handshake::{Key, Refusal};
use crate::mesh::refused;

/// Connections that have proved nothing, beyond one for each rank. The oldest gives way.
pub const STRANGERS: usize = 256;
/// So that a flood of them cannot hold up the rest, or push a rank out before it can answer.
const ACCEPTS_PER_STEP: usize = 32;

/// A connection, with its claim or the reason why that is not believed.
pub type Arrival = (Connection, Result<[u64; 2], Refusal>);

pub struct Door {
    key: Key,
    strangers: VecDeque<Connection>,
    room: usize,
}

impl Door {
    pub fn new(key: Key, expected: usize) -> Self {
        Self {
            key,
            strangers: VecDeque::new(),
            room: expected + STRANGERS,
        }
    }

    /// Those whose handshakes have ended since the last step.
    pub fn step(&mut self, listener: &Listener) -> Result<Vec<Arrival>> {
        for _ in 0..ACCEPTS_PER_STEP {
            match listener.accept() {
                Ok(stream) => self
                    .strangers
                    .extend(Connection::accepted(stream, &self.key)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    if self.strangers.is_empty() {
                        return Err(refused("accept a connection", &error));
                    }
                    // This leaves descriptors for the rest of the meeting too.
                    self.room = self.strangers.len().div_ceil(2);
                    self.strangers.drain(..self.room);
                    break;
                }
                // Linux reports a failure of the new connection here.
                Err(_) => (),
            }
        }
        let mut arrivals = Vec::new();
        for mut stranger in std::mem::take(&mut self.strangers) {
            match stranger.prove() {
                Ok(None) => self.strangers.push_back(stranger),
                Ok(Some(claim)) => arrivals.push((stranger, Ok(claim))),
                Err(error) => arrivals.extend(Refusal::of(&error).map(|it| (stranger, Err(it)))),
            }
        }
        self.strangers
            .drain(..self.strangers.len().saturating_sub(self.room));
        Ok(arrivals)
    }
}
