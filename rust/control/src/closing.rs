//! Finds out when nothing of a group is on its way to this rank any more.
//!
//! A library may reuse a freed communicator's context, and would then take a stray message for a
//! new one. So ranks that have left run a barrier that nobody waits for. A rank enters it once it has
//! the goodbyes of its contacts, which shows that each of those knows of it in turn. So a rank that is
//! through the barrier, and has the goodbyes of any later contacts too, has had every frame.

use crate::frame::Kind;
use crate::membership::{Membership, distances};
use crate::transport::Links;

#[derive(Default)]
pub struct Closing {
    /// The distances of the rounds that have been sent and received, each of which is one bit.
    sent: usize,
    received: usize,
    /// Whether some rank is known to have failed, or to have left an operation unfinished.
    pub is_untidy: bool,
}

impl Closing {
    pub fn hear(&mut self, distance: usize, is_untidy: bool) {
        self.received |= distance;
        self.is_untidy |= is_untidy;
    }

    pub fn has_begun(&self) -> bool {
        self.sent != 0
    }

    /// For a rank that has left. Tells whether it is through.
    pub fn advance(&mut self, membership: &mut Membership, links: &mut Links) -> bool {
        if self.sent == 0 && !membership.has_all_goodbyes() {
            return false;
        }
        for distance in distances(membership.size()) {
            if self.sent & distance == 0 {
                self.sent |= distance;
                let to = (membership.rank + distance) % membership.size();
                membership.send(links, to, Kind::Closing, self.is_untidy.into(), &[]);
            }
            if self.received & distance == 0 {
                return false;
            }
        }
        membership.has_all_goodbyes()
    }
}
