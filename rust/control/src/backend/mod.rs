//! Joins a transport and a data backend into what core calls a backend.

mod shortcut;

use std::sync::Arc;

use alcoll_core::{
    Backend, Buffer, CallSignature, Doorbell, Error, Messages, Op, Peers, PerRank, PollingDoorbell,
    Properties, Receiver, Result, Sends, Shortcut, Startup, Work, bail, mix_text,
};
use smallvec::SmallVec;

use crate::collectives::{Collectives, Connector, Exchange};
use crate::inline::Offer;
use crate::member::Member;
use crate::messages::Messenger;
use crate::notes::Notes;
use crate::plane::{Plane, WORLD};
use crate::transport::{Lingering, Monitor, Transport, TransportStartup};

/// Start-up for any pair of a transport and a data backend.
pub struct ControlStartup {
    /// What the control plane runs over.
    pub transport: Arc<dyn TransportStartup>,
    /// What moves host tensors, unless that is the [transport's own](Transport::connector).
    pub data: Option<Arc<dyn Connector>>,
    /// On all ranks or on none.
    pub monitor: Option<Arc<dyn Monitor>>,
    /// This process's number in the world.
    pub rank: usize,
    /// The number of ranks there.
    pub size: usize,
    /// Whether to compare calls that have no sizes to exchange.
    pub checks: bool,
}

impl Startup for ControlStartup {
    fn connect(&self) -> Work<'_, Box<dyn Backend>> {
        Box::pin(async {
            let transport = self.transport.connect().await?;
            let data = self.data.clone().or_else(|| transport.connector());
            let data = data.expect("the registry pairs a transport with a data backend");
            let plane = Arc::new(Plane::new(transport));
            let all: Vec<_> = (0..self.size).collect();
            let member = Member::open(plane.clone(), WORLD, self.rank, all[..].into());
            self.transport.linger(plane);
            let made = Controlled::connect(member, &all, &*data, self.checks).await?;
            if let Some(monitor) = &self.monitor {
                let enlisted = made.enlist(monitor).await;
                enlisted.inspect_err(|error| made.leave(Some(error)))?;
            }
            Ok(made as _)
        })
    }

    fn abandon(&self, failure: &Error) {
        self.transport.abandon(failure);
    }
}

/// For a transport that came about after this rank had given up. Tells the others, which have it too.
pub fn decline(transport: Box<dyn Transport>, rank: usize, size: usize) -> Arc<dyn Lingering> {
    let plane = Arc::new(Plane::new(transport));
    drop(Member::open(
        plane.clone(),
        WORLD,
        rank,
        (0..size).collect(),
    ));
    plane
}

struct Controlled {
    messenger: Messenger,
    checks: bool,
    inline_limit: usize,
}

impl Controlled {
    /// The ranks meet before the data backend is made, since a library may wait there for ever.
    async fn connect(
        member: Member,
        members: &[usize],
        connector: &dyn Connector,
        checks: bool,
    ) -> Result<Box<Self>> {
        let connect = async {
            let note = connector.introduce(member.rank)?;
            let own = Notes::of(member.rank, 0, |bytes| bytes.extend(note));
            let settings = mix_text(checks.into(), env!("CARGO_PKG_VERSION")).max(1);
            let (is_agreed, notes) = member.collective(member.allgather(settings, own)).await?;
            if !is_agreed {
                bail!(
                    Backend,
                    "ranks differ in ALCOLL_CHECK or in their version of alcoll. Make both the same on every rank."
                );
            }
            // A rank that has given up meanwhile would leave this one stuck in the library.
            let gone = member
                .pumped(|state| Ok(state.group(member.id).0.membership.obstacle(2, false)))?;
            gone.map_or(Ok(()), Err)?;
            let notes = notes.by_rank(member.size());
            let made = async {
                member
                    .blame(None, connector.connect(members, member.rank, &notes).await)
                    .await
            };
            member.collective(made).await
        };
        let data = connect
            .await
            .inspect_err(|error| member.leave(Some(error), None))?;
        Ok(Box::new(Self {
            inline_limit: data.inline_limit(),
            messenger: Messenger { member, data },
            checks,
        }))
    }

    /// For all ranks of the world, once they have met. Has `monitor` watch the neighbours.
    async fn enlist(&self, monitor: &Arc<dyn Monitor>) -> Result<()> {
        let member = self.member();
        let own = Notes::of(member.rank, 0, |note| {
            note.extend(monitor.introduce(member.rank))
        });
        let (_, notes) = member.collective(member.allgather(0, own)).await?;
        monitor.start(member.rank, &notes.by_rank(member.size()));
        member.with(|group, links| {
            (group.membership.neighbours().into_iter()).for_each(|rank| monitor.watch(rank));
            links.monitor = Some(monitor.clone());
        });
        Ok(())
    }

    fn member(&self) -> &Member {
        &self.messenger.member
    }

    /// Whether that many bytes from each rank travel with the signatures.
    fn is_inline(&self, bytes: usize) -> bool {
        (1..=self.inline_limit).contains(&bytes.saturating_mul((self.member().size() - 1).max(1)))
    }

    /// A collective that is compared first, where that is asked for.
    fn checked<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        work: impl FnOnce(&'a dyn Collectives) -> Work<'a> + Send + 'a,
    ) -> Work<'a> {
        Box::pin(self.member().collective(async move {
            let data = &*self.messenger.data;
            if self.checks && !signature.is_compared() {
                self.member().agree(signature, Notes::default()).await?;
            }
            self.member().blame(None, work(data).await).await
        }))
    }

    async fn swap(
        &self,
        signature: &CallSignature<'_>,
        note: &[u8],
        sends: &Sends,
        receiver: &mut dyn Receiver,
    ) -> Result<()> {
        let (member, size) = (self.member(), self.member().size());
        let own = Notes::of(member.rank, note.len() + 64, |bytes| {
            bytes.extend(note);
            Offer::write(sends, size, self.inline_limit / (size - 1).max(1), bytes);
        });
        let notes = member.agree(signature, own).await?;
        let mut notes = notes.by_rank(size);
        let offers = (notes.iter_mut().enumerate())
            .map(|(rank, note)| Offer::read(note, size).or_else(|garbled| garbled.by(rank)))
            .collect::<Result<SmallVec<[_; 4]>>>()?;
        let mut places: PerRank = notes.iter().map(|_| Buffer::default()).collect();
        receiver.place(&notes, &mut places)?;
        if offers.iter().all(Offer::is_inline) {
            return (0..size).try_for_each(|from| {
                let delivered = offers[from].deliver(member.rank, &places[from]);
                delivered.or_else(|garbled| garbled.by(from))
            });
        }
        let exchange = Exchange {
            sends,
            places: &places,
            longest: offers.iter().map(|offer| offer.longest).max().unwrap_or(0),
            is_to_all: offers.iter().all(Offer::is_to_all),
            is_allgather: offers.iter().all(Offer::is_one_piece),
        };
        member
            .blame(None, self.messenger.data.exchange(exchange).await)
            .await
    }
}

impl Backend for Controlled {
    fn properties(&self) -> Properties {
        Properties {
            name: self.messenger.data.name(),
            inline_limit: self.inline_limit,
            compares: self.checks,
            gathers_in_place: false,
            allows_progress_thread: self.member().plane.properties.allows_progress_thread,
        }
    }

    fn check_caller(&self) -> Result<()> {
        (self.member().plane.properties.check_caller)()
    }

    fn peers(&self) -> &dyn Peers {
        self.member()
    }

    fn shortcut(&self) -> Option<&dyn Shortcut> {
        Some(self)
    }

    fn messages(&self) -> &dyn Messages {
        &self.messenger
    }

    fn barrier<'a>(&'a self, signature: &'a CallSignature<'a>) -> Work<'a> {
        Box::pin(self.member().collective(async {
            if signature.fingerprint == CallSignature::REJECTED && !self.checks {
                bail!(
                    Backend,
                    "with ALCOLL_CHECK=off, later calls cannot pair after {}",
                    signature.describe_call()
                );
            }
            self.member()
                .agree(signature, Notes::default())
                .await
                .map(drop)
        }))
    }

    fn reduce<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        root: Option<usize>,
    ) -> Work<'a> {
        if self.is_inline(input.len()) {
            let (member, inputs) = (self.member(), std::slice::from_ref(input));
            let work = member.reduce_inline(signature, inputs, (output, 0), op);
            return Box::pin(member.collective(work));
        }
        self.checked(signature, move |data| data.reduce(input, output, op, root))
    }

    fn reduce_scatter<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        inputs: &'a [Buffer],
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a> {
        let (member, len) = (self.member(), |all: &[Buffer]| {
            all.iter().map(Buffer::len).sum()
        });
        if self.is_inline(len(inputs)) {
            let start = len(&inputs[..member.rank]);
            let work = member.reduce_inline(signature, inputs, (output, start), op);
            return Box::pin(member.collective(work));
        }
        self.checked(signature, move |data| {
            data.reduce_scatter(inputs, output, op)
        })
    }

    fn broadcast<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a> {
        // With nothing to compare, the root need not hear from anybody.
        if self.checks
            && !signature.is_compared()
            && (1..=self.inline_limit).contains(&output.len())
        {
            let member = self.member();
            return Box::pin(
                member.collective(member.broadcast_inline(signature, input, output, root)),
            );
        }
        self.checked(signature, move |data| {
            if self.member().rank != root {
                return data.broadcast(output, root);
            }
            // A library may write to the root's buffer too, so it never gets the input.
            Box::pin(async move {
                output.copy_from(input).await;
                data.broadcast(output, root).await
            })
        })
    }

    fn exchange<'a>(
        &'a self,
        signature: &'a CallSignature<'a>,
        note: &'a [u8],
        sends: &'a Sends,
        receiver: &'a mut dyn Receiver,
    ) -> Work<'a> {
        Box::pin(
            self.member()
                .collective(self.swap(signature, note, sends, receiver)),
        )
    }

    fn split<'a>(&'a self, members: &'a [usize], serial: u64) -> Work<'a, Box<dyn Backend>> {
        Box::pin(async move {
            let parent = self.member();
            let id = mix_text(parent.id, &format!("{serial} {}", members[0]));
            let rank = members.iter().position(|&member| member == parent.rank);
            let world_ranks = members
                .iter()
                .map(|&member| parent.world_ranks[member])
                .collect();
            // A parent that is left meanwhile must not be freed under its connector.
            parent.with(|group, _| Member::check_open(group).map(|()| group.unfinished += 1))?;
            let member = Member::open(
                parent.plane.clone(),
                id,
                rank.expect("only members split"),
                world_ranks,
            );
            let connector: &dyn Connector = &*self.messenger.data;
            let made = Self::connect(member, members, connector, self.checks).await?;
            parent.with(|group, _| group.unfinished -= 1);
            Ok(made as _)
        })
    }

    fn doorbell(&self) -> Arc<dyn Doorbell> {
        let of_data = self.messenger.data.yielding();
        let yielding = self.member().plane.properties.yielding.max(of_data);
        Arc::new(PollingDoorbell { yielding })
    }

    fn leave(&self, failure: Option<&Error>) {
        self.member().leave(failure, Some(&self.messenger.data));
    }
}
