//! Broadcast and allgather in stages. Each byte enters a host once.

use super::{Hierarchy, pipeline, window_for};
use alcoll_core::{Buffer, CallSignature, PerRank, Places, Receiver, Result, Sends, Work};

/// Has the receiver place the data, and gives the backend only the buffers of the ranks whose data
/// is inline. Each note ends in a byte that says so.
struct Detour<'a> {
    receiver: &'a mut dyn Receiver,
    buffers: PerRank,
    is_all_inline: bool,
}

impl Receiver for Detour<'_> {
    fn place(&mut self, notes: &[&[u8]], buffers: &mut [Buffer]) -> Result<()> {
        let bare: Vec<_> = notes.iter().map(|note| &note[..note.len() - 1]).collect();
        self.receiver.place(&bare, &mut self.buffers)?;
        for ((note, buffer), place) in notes.iter().zip(buffers).zip(&self.buffers) {
            match note.last() {
                Some(0) => self.is_all_inline = false,
                _ => *buffer = Buffer::joined([place]),
            }
        }
        Ok(())
    }
}

impl Hierarchy {
    pub(super) async fn spread(
        &self,
        signature: &CallSignature<'_>,
        input: &Buffer,
        output: &Buffer,
        root: usize,
    ) -> Result<()> {
        let (origin, nothing) = (self.hosts.of[root], &Buffer::default());
        let is_origin = self.hosts.of[self.rank] == origin;
        let step = window_for(output.len());
        let range = |window: usize| window * step..(window + 1) * step;
        let up = |window| -> Work<'_> {
            Box::pin(async move {
                if !is_origin {
                    return Ok(());
                }
                let (from, to) = (input.part(range(window)), output.part(range(window)));
                self.locally(self.local.broadcast(
                    signature,
                    &from,
                    &to,
                    self.hosts.local_rank(root),
                ))
                .await
            })
        };
        let across = |window| -> Work<'_> {
            Box::pin(async move {
                let Some(across) = &self.across else {
                    return Ok(());
                };
                let part = output.part(range(window));
                self.between_hosts(across.broadcast(
                    signature,
                    if is_origin { &part } else { nothing },
                    &part,
                    origin,
                ))
                .await
            })
        };
        let down = |window| -> Work<'_> {
            Box::pin(async move {
                if is_origin {
                    return Ok(());
                }
                let part = output.part(range(window));
                let from = if self.across.is_some() {
                    &part
                } else {
                    nothing
                };
                self.locally(self.local.broadcast(signature, from, &part, 0))
                    .await
            })
        };
        pipeline(output.len().div_ceil(step), up, across, down).await
    }

    pub(super) async fn allgather(
        &self,
        signature: &CallSignature<'_>,
        note: &[u8],
        data: &Buffer,
        receiver: &mut dyn Receiver,
    ) -> Result<()> {
        let mut detour = Detour {
            receiver,
            buffers: self.hosts.of.iter().map(|_| Buffer::default()).collect(),
            is_all_inline: true,
        };
        let is_inline = self.is_inline(data.len());
        let sends = match is_inline {
            true => Sends::ToAll(Buffer::joined([data])),
            false => Sends::Nothing,
        };
        let note = [note, &[is_inline.into()]].concat();
        self.flat
            .exchange(signature, &note, &sends, &mut detour)
            .await?;
        if detour.is_all_inline {
            return Ok(());
        }
        self.in_stages(self.gather_everywhere(&signature.compared(), data, &detour.buffers))
            .await
    }

    /// Each rank's data goes straight to its place among `results`, at the leaders first.
    async fn gather_everywhere(
        &self,
        signature: &CallSignature<'_>,
        data: &Buffer,
        results: &[Buffer],
    ) -> Result<()> {
        let of = |ranks: &[usize]| Buffer::joined(ranks.iter().map(|&rank| &results[rank]));
        let ours = self.hosts.beside(self.rank);
        let mut places = Places {
            first: 0,
            buffers: self
                .across
                .iter()
                .flat_map(|_| ours.chunks(1).map(of))
                .collect(),
        };
        self.locally(self.local.exchange(
            signature,
            &[],
            &Sends::ToOne(0, Buffer::joined([data])),
            &mut places,
        ))
        .await?;
        if let Some(across) = &self.across {
            // A leader's own part is in place, so it sends that to the others alone.
            let host = self.hosts.of[self.rank];
            let unless_ours = |other: usize, ranks| of(if other == host { &[] } else { ranks });
            let sends = Sends::ToEach(
                (0..self.hosts.ranks.len())
                    .map(|other| unless_ours(other, ours))
                    .collect(),
            );
            let mut places = Places {
                first: 0,
                buffers: self
                    .hosts
                    .ranks
                    .iter()
                    .enumerate()
                    .map(|(other, ranks)| unless_ours(other, ranks))
                    .collect(),
            };
            self.between_hosts(across.exchange(signature, &[], &sends, &mut places))
                .await?;
        }
        let (all, nothing) = (Buffer::joined(results), Buffer::default());
        self.locally(self.local.broadcast(
            signature,
            if self.across.is_some() {
                &all
            } else {
                &nothing
            },
            &all,
            0,
        ))
        .await
    }
}
