//! The backend of a world that lost a rank while it started.

use std::sync::Arc;
use std::time::Duration;

use super::{
    Backend, Doorbell, Envelope, Messages, PeerStatus, Peers, PollingDoorbell, Properties,
    Receiver, Scope, Sends,
};
use crate::{Buffer, CallSignature, Error, Op, Work};

/// Answers everything with the failure.
pub struct Failed(pub Error);

impl Failed {
    fn work<T>(&self) -> Work<'_, T> {
        Box::pin(async { Err(self.0.clone()) })
    }
}

impl Backend for Failed {
    fn properties(&self) -> Properties {
        Properties {
            name: "none",
            inline_limit: 0,
            gathers_in_place: false,
            compares: true,
            allows_progress_thread: false,
        }
    }

    fn peers(&self) -> &dyn Peers {
        self
    }

    fn barrier<'a>(&'a self, _: &'a CallSignature<'a>) -> Work<'a> {
        self.work()
    }

    fn reduce<'a>(
        &'a self,
        _: &'a CallSignature<'a>,
        _: &'a Buffer,
        _: &'a Buffer,
        _: Op,
        _: Option<usize>,
    ) -> Work<'a> {
        self.work()
    }

    fn reduce_scatter<'a>(
        &'a self,
        _: &'a CallSignature<'a>,
        _: &'a [Buffer],
        _: &'a Buffer,
        _: Op,
    ) -> Work<'a> {
        self.work()
    }

    fn broadcast<'a>(
        &'a self,
        _: &'a CallSignature<'a>,
        _: &'a Buffer,
        _: &'a Buffer,
        _: usize,
    ) -> Work<'a> {
        self.work()
    }

    fn exchange<'a>(
        &'a self,
        _: &'a CallSignature<'a>,
        _: &'a [u8],
        _: &'a Sends,
        _: &'a mut dyn Receiver,
    ) -> Work<'a> {
        self.work()
    }

    fn split<'a>(&'a self, _: &'a [usize], _: u64) -> Work<'a, Box<dyn Backend>> {
        self.work()
    }

    fn messages(&self) -> &dyn Messages {
        self
    }

    fn doorbell(&self) -> Arc<dyn Doorbell> {
        let yielding = Duration::ZERO;
        Arc::new(PollingDoorbell { yielding })
    }

    fn leave(&self, _: Option<&Error>) {}
}

impl Peers for Failed {
    fn status(&self, _: usize) -> Option<PeerStatus> {
        Some(PeerStatus::Lost(self.0.clone()))
    }

    fn watch(&self, _: usize) {}

    fn reported_failure(&self) -> Option<Error> {
        Some(self.0.clone())
    }

    fn let_go(&self, _: Scope) {}

    fn has_let_go(&self, _: usize, _: Scope) -> bool {
        true
    }
}

impl Messages for Failed {
    fn send<'a>(&'a self, _: usize, _: Envelope, _: &'a Buffer) -> Work<'a> {
        self.work()
    }

    fn receive<'a>(&'a self, _: usize, _: Envelope, _: &'a Buffer) -> Work<'a, Envelope> {
        self.work()
    }

    fn has_begun(&self, _: usize, _: u64) -> bool {
        false
    }

    fn unreceived(&self) -> Vec<(usize, Envelope)> {
        Vec::new()
    }

    fn relieve(&self) -> bool {
        false
    }
}
