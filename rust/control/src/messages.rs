//! Point-to-point messages. An envelope goes first, so that a receive never meets data of the wrong
//! size, and so that tags can have 63 bits.

use std::sync::Arc;
use std::time::Instant;

use alcoll_core::{
    Block, Buffer, Envelope, Error, Messages, PeerStatus, PollContext, Result, Work, poll,
};

use crate::carrier::Carrier;
use crate::collectives::{Bodies, Collectives, Transfer};
use crate::frame::Kind;
use crate::matcher::Landing;
use crate::member::{GRACE, Member};
use crate::plane::State;
use crate::transport::Mark;

/// Data up to this size travels with its envelope. With that it stays below Open MPI's eager limit.
const INLINE: usize = 3968;

/// A member with its data backend.
pub struct Messenger {
    pub member: Member,
    pub data: Arc<dyn Collectives>,
}

fn to_vec(data: &Buffer) -> Vec<u8> {
    let mut bytes = Vec::new();
    data.append_to(&mut bytes);
    bytes
}

impl Messenger {
    fn error(&self, peer: usize, status: PeerStatus) -> Error {
        (status.loss()).unwrap_or_else(|| Error::left(&[peer], &self.member.world_ranks))
    }

    fn bodies<'a>(&'a self, carrier: &'a Carrier) -> &'a dyn Bodies {
        self.data.bodies().unwrap_or(carrier)
    }

    /// Moves the bodies that the transport carries. Those of a data backend move when tested.
    fn carry(&self) -> Result<()> {
        if self.data.bodies().is_some() {
            return Ok(());
        }
        self.member.pumped(|state| {
            let (group, links) = state.group(self.member.id);
            group.carrier.advance(&mut group.membership, links);
            Ok(())
        })
    }

    /// At an audit, names the peer as awaited and gives its status.
    fn audit(&self, state: &mut State, cx: &PollContext, peer: usize) -> Option<PeerStatus> {
        cx.is_audit().then(|| cx.awaits([peer]))?;
        let (group, links) = state.group(self.member.id);
        group.membership.watch(links, peer);
        state.status(self.member.id, peer)
    }

    async fn send_message(&self, to: usize, envelope: Envelope, data: &Buffer) -> Result<()> {
        let member = &self.member;
        if to == member.rank {
            let bytes = to_vec(data);
            member.with(|group, _| group.matcher.arrive(to, envelope, Some(bytes)));
            return Ok(());
        }
        let is_carried = self.data.bodies().is_none();
        let is_inline = data.len() <= INLINE
            || is_carried && member.with(|group, _| group.carrier.admits(to, data.len()));
        let inline = if is_inline { to_vec(data) } else { Vec::new() };
        let packed = (!is_inline && data.pieces().len() > 1)
            .then(|| Block::new(data.len()))
            .transpose()?;
        // SAFETY: the block has the data's length.
        packed
            .iter()
            .for_each(|block| unsafe { data.read(0..data.len(), block.data()) });
        // A receiver that lingers reports a message that comes too late, which spares the sender two looks.
        if !member.plane.properties.lingers {
            let status = member.pumped(|state| Ok(state.status(member.id, to)))?;
            status.map_or(Ok(()), |status| Err(self.error(to, status)))?;
        }
        // Under one lock, so that bodies leave in the order of their envelopes.
        let (unsent, body) = member.with(|group, links| {
            Member::check_open(group)?;
            (group.membership.status(to)).map_or(Ok(()), |status| Err(self.error(to, status)))?;
            let kind = if is_inline {
                Kind::Message
            } else {
                Kind::Announcement
            };
            let mark = group
                .membership
                .send(links, to, kind, 0, &[&envelope.to_bytes(), &inline]);
            group.unfinished += usize::from(!is_inline);
            let start = || packed.as_ref().map_or(data.pieces()[0].data, Block::data);
            let bodies = (!is_inline).then(|| self.bodies(&group.carrier));
            // SAFETY: the block or the one piece has the data, and outlives the transfer.
            let body = bodies.map(|it| unsafe { it.begin_send(to, start(), data.len()) });
            let is_over = member.plane.properties.lingers && links.is_past(mark);
            Ok::<_, Error>(((!is_over).then_some(mark), body))
        })?;
        let mut body = member.blame(Some(to), body.transpose()).await?;
        if let Some(mark) = unsent {
            self.flush(to, mark).await?;
        }
        if let Some(transfer) = &mut body {
            self.complete(&mut **transfer, to, true).await?;
            is_carried.then(|| member.with(|group, _| group.carrier.renew(to)));
        }
        Ok(())
    }

    /// Waits until the envelope needs no more of this rank. A rank that leaves looks for messages
    /// afterwards, so one of the two sees a message that is lost.
    async fn flush(&self, to: usize, mark: Mark) -> Result<()> {
        let member = &self.member;
        let flushed = poll::until(|cx| {
            cx.poll_again_soon();
            let look = member.pumped(|state| {
                let gone = self.audit(state, cx, to);
                let (group, links) = state.group(member.id);
                match group.membership.status(to).or(gone) {
                    _ if group.membership.has_acknowledged(to) => Ok(Some(())),
                    Some(status) => Err(self.error(to, status)),
                    None => Ok(links.is_past(mark).then_some(())),
                }
            });
            look.transpose()
        });
        flushed.await
    }

    /// Waits for a body that is counted as unfinished.
    async fn complete(
        &self,
        transfer: &mut dyn Transfer,
        peer: usize,
        is_sending: bool,
    ) -> Result<()> {
        let member = &self.member;
        let mut deserted = None;
        let mut audit = |cx: &PollContext| {
            member.pumped(|state| {
                let Some(status) = self.audit(state, cx, peer) else {
                    return Ok(());
                };
                let departure = state.group(member.id).0.membership.departure_of(peer);
                // A tidy rank has handed over all its bodies, and no send outlasts its receive by much.
                let may_end = departure.is_some_and(|departure| departure.is_tidy)
                    && (!is_sending || deserted.get_or_insert_with(Instant::now).elapsed() < GRACE);
                if may_end {
                    Ok(())
                } else {
                    Err(self.error(peer, status))
                }
            })
        };
        let ended = poll::until(|cx| {
            cx.poll_again_soon();
            let mut step = || {
                self.carry()?;
                if !is_sending {
                    member.with(|group, _| group.matcher.advance(peer))?;
                }
                let has_ended = transfer.test()?;
                transfer.has_moved().then(|| cx.progress());
                match has_ended {
                    false if cx.is_audit() => audit(cx).map(|()| None),
                    has_ended => Ok(has_ended.then_some(())),
                }
            };
            step().transpose()
        });
        member.blame(Some(peer), ended.await).await?;
        member.with(|group, _| group.unfinished -= 1);
        Ok(())
    }

    async fn receive_message(
        &self,
        from: usize,
        expected: Envelope,
        into: &Buffer,
    ) -> Result<Envelope> {
        let member = &self.member;
        let found = member.until(|state, cx| {
            // Looked at first, so that all that the peer sent before it left is seen below.
            let gone = self.audit(state, cx, from);
            let (group, links) = state.group(member.id);
            Member::check_open(group)?;
            let bodies = self.bodies(&group.carrier);
            let gone = gone.or_else(|| group.membership.status(from));
            // SAFETY: core passes the call's tensors or blocks, which outlive this future.
            let found = unsafe { group.matcher.take(from, &expected, into, bodies) }?;
            group.carrier.advance(&mut group.membership, links);
            group.unfinished += usize::from(!matches!(found, None | Some((_, Landing::Inline(_)))));
            match (found, gone) {
                (None, Some(status)) => Err(self.error(from, status)),
                (found, _) => Ok(found),
            }
        });
        let (envelope, mut landing) = member.blame(Some(from), found.await).await?;
        if let Landing::Direct(transfer) | Landing::Fetched(transfer, _) = &mut landing {
            self.complete(&mut **transfer, from, false).await?;
        }
        let data = match &landing {
            Landing::Inline(bytes) => bytes.as_ptr(),
            Landing::Fetched(_, block) => block.data(),
            Landing::Direct(_) => return Ok(envelope),
        };
        if envelope.fits(&expected) {
            // SAFETY: all of the data is there, and has the buffer's length.
            unsafe { into.write(0..into.len(), data) };
        }
        Ok(envelope)
    }
}

impl Messages for Messenger {
    fn send<'a>(&'a self, to: usize, envelope: Envelope, data: &'a Buffer) -> Work<'a> {
        Box::pin(self.send_message(to, envelope, data))
    }

    fn receive<'a>(
        &'a self,
        from: usize,
        expected: Envelope,
        into: &'a Buffer,
    ) -> Work<'a, Envelope> {
        Box::pin(self.receive_message(from, expected, into))
    }

    fn has_begun(&self, from: usize, tag: u64) -> bool {
        let Member { id, .. } = self.member;
        let look = self
            .member
            .pumped(|state| Ok(state.group(id).0.matcher.has(from, tag)));
        look.unwrap_or(false)
    }

    fn unreceived(&self) -> Vec<(usize, Envelope)> {
        let list = self
            .member
            .pumped(|state| Ok(state.group(self.member.id).0.matcher.unreceived().collect()));
        list.unwrap_or_default()
    }

    fn has_no_room_for(&self, from: usize) -> bool {
        (self.member).with(|group, _| group.matcher.has_no_room_for(from))
    }

    fn relieve(&self) -> bool {
        let is_busy = self.member.pumped(|state| {
            let (group, links) = state.group(self.member.id);
            Member::check_open(group)?;
            let senders = group.matcher.relieve(self.bodies(&group.carrier));
            group.carrier.advance(&mut group.membership, links);
            let is_there = |from| state.status(self.member.id, from).is_none();
            Ok(senders.into_iter().any(is_there))
        });
        // A body moves only while it is polled, and its sender may need this core.
        is_busy
            .unwrap_or(false)
            .then(std::thread::yield_now)
            .is_some()
    }
}
