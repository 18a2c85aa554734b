//! One end of the pair of pipes between the supervisor and an agent. It carries messages and the
//! three standard streams, and never blocks.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio, read, write};

use super::message::{Flow, Message, Stream, unframe};
use crate::run::inbox::Watch;

/// Between heartbeats. Silence is counted in these, so that a process does not hold the time for
/// which it was itself stopped against its peer.
pub(super) const BEAT: Duration = Duration::from_millis(500);
/// The most of one stream that is on its way, or waits at the other end.
const WINDOW: usize = 256 << 10;
/// A frame of this much fits PIPE_BUF, so no other writer gets into the middle of it.
const CHUNK: usize = 4000;
/// A pipe's default capacity.
const READ_SIZE: usize = 64 << 10;

/// A stream that goes to the other end.
struct Source {
    stream: Stream,
    pipe: OwnedFd,
    credit: usize,
}

/// A stream that comes from the other end.
struct Sink {
    stream: Stream,
    pipe: OwnedFd,
    unwritten: Vec<u8>,
    has_ended: bool,
}

#[derive(Default)]
pub(super) struct Link {
    /// `None` before `open` and once closed.
    reader: Option<OwnedFd>,
    writer: Option<OwnedFd>,
    unread: Vec<u8>,
    unsent: VecDeque<Vec<u8>>,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    has_read: bool,
    silent_beats: u32,
}

impl Link {
    pub fn open(&mut self, reader: OwnedFd, writer: OwnedFd) -> io::Result<()> {
        ioctl_fionbio(&reader, true)?;
        ioctl_fionbio(&writer, true)?;
        (self.reader, self.writer) = (Some(reader), Some(writer));
        Ok(())
    }

    /// What has come already is still written to the sinks.
    pub fn close(&mut self) {
        (self.reader, self.writer) = (None, None);
        self.unsent.clear();
        self.sources.clear();
        self.sinks.retain(|sink| !sink.unwritten.is_empty());
        self.sinks.iter_mut().for_each(|sink| sink.has_ended = true);
    }

    /// What is written to the returned pipe goes to the other end.
    pub fn source(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        ioctl_fionbio(&reader, true)?;
        self.sources.push(Source {
            stream,
            pipe: reader.into(),
            credit: WINDOW,
        });
        Ok(writer.into())
    }

    /// The returned pipe brings what the other end sends.
    pub fn sink(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        ioctl_fionbio(&writer, true)?;
        self.sinks.push(Sink {
            stream,
            pipe: writer.into(),
            unwritten: Vec::new(),
            has_ended: false,
        });
        Ok(reader.into())
    }

    pub fn send(&mut self, message: &Message) {
        self.send_bytes(message.frame());
    }

    pub fn send_bytes(&mut self, bytes: Vec<u8>) {
        self.unsent.push_back(bytes);
        self.send_unsent();
    }

    pub fn is_open(&self) -> bool {
        self.reader.is_some()
    }

    /// Whether any byte has come, if only noise.
    pub fn has_read(&self) -> bool {
        self.has_read
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether a stream to the other end has yet to end.
    pub fn has_sources(&self) -> bool {
        !self.sources.is_empty()
    }

    /// Whether a stream from the other end has yet to be passed on to its end.
    pub fn has_sinks(&self) -> bool {
        !self.sinks.is_empty()
    }

    /// Call it every `BEAT`. Returns for how long no message has come.
    pub fn beat(&mut self) -> Duration {
        self.silent_beats += 1;
        BEAT * (self.silent_beats - 1)
    }

    pub fn watched(&self, token: usize) -> impl Iterator<Item = Watch<'_>> {
        let sources = self.sources.iter().filter(|source| source.credit > 0);
        let sinks = self.sinks.iter().filter(|sink| !sink.unwritten.is_empty());
        let readable = self.reader.iter().chain(sources.map(|source| &source.pipe));
        let writer = self.writer.iter().filter(|_| self.has_unsent());
        let writable = writer.chain(sinks.map(|sink| &sink.pipe));
        (readable.map(move |fd| Watch::readable(token, fd)))
            .chain(writable.map(move |fd| Watch::writable(token, fd)))
    }

    /// Moves what can be moved, and returns the messages that have come.
    pub fn pump(&mut self) -> io::Result<Vec<Message>> {
        let has_ended = self.receive();
        let mut messages = Vec::new();
        for message in unframe(&mut self.unread)? {
            self.silent_beats = 0;
            match message {
                Message::Flow(stream, flow) => self.take(stream, flow),
                message => messages.push(message),
            }
        }
        self.write_sinks();
        self.read_sources();
        self.send_unsent();
        if has_ended {
            self.close();
        }
        Ok(messages)
    }

    /// Returns whether the other end has closed.
    fn receive(&mut self) -> bool {
        let Some(reader) = &self.reader else {
            return false;
        };
        // All that credit allows to be under way, and an end to noise that has none.
        for _ in 0..4 * WINDOW / READ_SIZE {
            self.unread.reserve(READ_SIZE);
            match read(reader, spare_capacity(&mut self.unread)) {
                Ok(1..) => self.has_read = true,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(0) | Err(_) => return true,
            }
        }
        false
    }

    fn take(&mut self, stream: Stream, flow: Flow) {
        let sink = self.sinks.iter_mut().find(|sink| sink.stream == stream);
        let source = self.sources.iter_mut().find(|it| it.stream == stream);
        match (flow, sink, source) {
            (Flow::Data(bytes), Some(sink), _) => sink.unwritten.extend(bytes),
            (Flow::End, Some(sink), _) => sink.has_ended = true,
            (Flow::Credit(count), _, Some(source)) => {
                source.credit = source.credit.saturating_add(count);
            }
            (Flow::Broken, ..) => self.sources.retain(|source| source.stream != stream),
            // It crossed the news that this stream is over.
            _ => {}
        }
    }

    fn write_sinks(&mut self) {
        self.sinks.retain_mut(|sink| {
            let mut tell = |flow| (self.unsent).push_back(Message::Flow(sink.stream, flow).frame());
            if !sink.unwritten.is_empty() {
                match write(&sink.pipe, &sink.unwritten) {
                    Ok(count) => {
                        sink.unwritten.drain(..count);
                        tell(Flow::Credit(count));
                    }
                    Err(Errno::AGAIN | Errno::INTR) => {}
                    Err(_) => {
                        tell(Flow::Broken);
                        return false;
                    }
                }
            }
            !(sink.has_ended && sink.unwritten.is_empty())
        });
    }

    fn read_sources(&mut self) {
        self.sources.retain_mut(|source| {
            let stream = source.stream;
            let mut tell = |flow| self.unsent.push_back(Message::Flow(stream, flow).frame());
            let mut chunk = [0; CHUNK];
            while source.credit > 0 {
                match read(&source.pipe, &mut chunk[..source.credit.min(CHUNK)]) {
                    Ok(count @ 1..) => {
                        source.credit -= count;
                        tell(Flow::Data(chunk[..count].to_vec()));
                    }
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    Ok(0) | Err(_) => {
                        tell(Flow::End);
                        return false;
                    }
                }
            }
            true
        });
    }

    fn send_unsent(&mut self) {
        while let (Some(writer), Some(bytes)) = (&self.writer, self.unsent.front_mut()) {
            match write(writer, bytes) {
                Ok(count) if count == bytes.len() => drop(self.unsent.pop_front()),
                Ok(count) => drop(bytes.drain(..count)),
                Err(Errno::AGAIN | Errno::INTR) => return,
                // The other end's last words may still be on their way.
                Err(_) => self.writer = None,
            }
        }
        self.unsent.clear();
    }
}
