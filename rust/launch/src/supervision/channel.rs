//! Messages over a Unix stream, at either end, without ever blocking.
//!
//! Every message states how things are now. So one that a frozen peer has yet to take gives way to
//! the next of its kind, and the queue cannot grow.

use std::collections::VecDeque;
use std::mem::{self, Discriminant};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

const READ_SIZE: usize = 4096;

/// Sends `T`.
pub(super) struct Channel<T> {
    socket: OwnedFd,
    is_open: bool,
    unread: Vec<u8>,
    /// The rest of a frame that has been begun.
    begun: Vec<u8>,
    unsent: VecDeque<(Discriminant<T>, Vec<u8>)>,
}

impl<T: Serialize> Channel<T> {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            is_open: true,
            unread: Vec::new(),
            begun: Vec::new(),
            unsent: VecDeque::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn has_unsent(&self) -> bool {
        !self.begun.is_empty()
    }

    pub fn send(&mut self, message: &T) {
        let kind = mem::discriminant(message);
        let mut frame = postcard::to_extend(message, vec![0; 4]).expect("a vector has room");
        let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
        frame[..4].copy_from_slice(&length.to_le_bytes());
        self.unsent.retain(|(other, _)| *other != kind);
        self.unsent.push_back((kind, frame));
        self.flush();
    }

    /// Sends what the socket has room for.
    pub fn flush(&mut self) {
        loop {
            if self.begun.is_empty() {
                let Some((_, frame)) = self.unsent.pop_front() else {
                    return;
                };
                self.begun = frame;
            }
            let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
            match send(&self.socket, &self.begun, flags) {
                Ok(count) => drop(self.begun.drain(..count)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return,
                // What the peer said before it left can still be read.
                Err(_) => self.begun.clear(),
            }
        }
    }

    /// The next message, if all of it has come. One over `largest` bytes closes the channel.
    pub fn receive<M: DeserializeOwned>(&mut self, largest: usize) -> Option<M> {
        while self.is_open {
            if let Some((length, rest)) = self.unread.split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > largest {
                    self.is_open = false;
                    break;
                }
                if let Some(body) = rest.get(..length) {
                    let message = postcard::from_bytes(body).ok();
                    self.unread.drain(..4 + length);
                    self.is_open = message.is_some();
                    return message;
                }
            }
            self.unread.reserve(READ_SIZE);
            let room = spare_capacity(&mut self.unread);
            match recv(&self.socket, room, RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Ok(_) | Err(_) => self.is_open = false,
            }
        }
        None
    }
}

impl<T> AsFd for Channel<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
