//! How a rank leaves a communicator, and what it says about messages that it leaves behind.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Communicator;
use crate::call::signature::Summary;
use crate::{CallSignature, Envelope, Error, ErrorKind, Kind, TAG_LIMIT, lock, lost};

impl Envelope {
    /// Whether it stands for a user's data, and not for a refused send or a message of alcoll's.
    pub fn is_users(&self) -> bool {
        self.tag < TAG_LIMIT && self.shape_hash != CallSignature::REJECTED
    }

    /// Whether it is the one envelope that each send of a user's has, even a refused one.
    pub(super) fn stands_for_send(&self) -> bool {
        self.tag < TAG_LIMIT && self.shape_hash != Self::PLAIN
    }

    /// The report of a message that nobody has received.
    pub fn unreceived(&self, sender: &str, receiver: &str) -> String {
        format!(
            "{receiver} left without receiving a message from {sender} with tag {}: {}. Every send needs a recv.",
            self.tag,
            Summary(self.summary)
        )
    }
}

impl Communicator {
    /// The messages that are here and that no receive has asked for.
    fn unasked(&self) -> Vec<(usize, Envelope)> {
        let mut messages = self.backend.messages().unreceived();
        messages.retain(|(from, envelope)| {
            envelope.is_users() && !self.lanes.is_receiving(*from, envelope.tag)
        });
        messages
    }

    fn note_unreceived(&self, (from, envelope): &(usize, Envelope)) {
        let receiver = format!(
            "{} of communicator \"{}\"",
            self.name_ranks(&[self.rank]),
            self.name
        );
        let text = envelope.unreceived(&self.name_ranks(&[*from]), &receiver);
        lost::note(&text, Some(&self.engine.is_failure_known));
    }

    /// For a rank that is on its way out: frees the senders that may be waiting for it in turn.
    pub(crate) fn discard_unreceived(self: &Arc<Self>) {
        let messages = self.unasked();
        messages.first().inspect(|it| self.note_unreceived(it));
        for (from, Envelope { tag, .. }) in messages {
            self.reject(Kind::Recv { from, tag }, "its rank is shutting down");
        }
    }

    /// `is_orderly` unless something else is wrong already, which explains what is left behind.
    fn leave(&self, blame: Option<&Error>, is_orderly: bool) {
        let looks = is_orderly && self.failure.get().is_none();
        let look = || looks.then(|| self.unasked().pop()).flatten();
        // Some transports forget their messages as they leave. Others get more until then.
        let early = look();
        self.backend.leave(blame);
        // The sender of a message that was cut short has had the error.
        let unexplained = |_: &_| self.backend.peers().reported_failure().is_none();
        (early.or_else(look).filter(unexplained)).inspect(|it| self.note_unreceived(it));
    }

    pub(crate) fn close_for_shutdown(&self, is_orderly: bool) {
        // A rank that lost a peer is most likely leaving for that reason, so it passes the blame on.
        // Not if it has gone on: a failure makes peers distrust their devices' latest results.
        // The same goes for a rank that was in a deadlock, and ends with an exception.
        let deadlock = lock(&self.engine.deadlock).clone().filter(|_| !is_orderly);
        let blame = deadlock.as_ref().or(self.engine.first_loss.get());
        self.leave(
            blame.filter(|_| !self.has_gone_on.load(Relaxed)),
            is_orderly,
        );
        let message = format!(
            "communicator \"{}\" was closed by shutdown. Wait for every call before that, and \
             make new communicators after a new init.",
            self.name
        );
        let _ = self.failure.set(Error::new(ErrorKind::Unusable, message));
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.engine.process.is_current() {
            self.leave(None, true);
        }
    }
}
