//! Makes new communicators from the ranks of an existing one.

use crate::lower::Endpoint;
use crate::{
    Buffer, CallSignature, Communicator, Kind, Outcome, Receiver, Result, Sends, mix_text, split,
};

/// The colour and key of each rank that gave a colour.
struct Choices(Vec<Option<(i64, i64)>>);

impl Receiver for Choices {
    fn place(&mut self, notes: &[&[u8]], _: &mut [Buffer]) -> Result<()> {
        let read = |note: &&[u8]| {
            Some((
                i64::from_le_bytes(*note.first_chunk()?),
                i64::from_le_bytes(*note.last_chunk()?),
            ))
        };
        self.0 = notes.iter().map(read).collect();
        Ok(())
    }
}

pub(crate) async fn run(
    parent: &Communicator,
    at: Endpoint<'_>,
    signature: &CallSignature<'_>,
) -> Result<Outcome> {
    let (color, key, label) = match signature.call.kind {
        Kind::Split { color, key } => (
            color,
            key,
            format!("split{}:{}", signature.sequence, color.unwrap_or(0)),
        ),
        _ => (Some(0), 0, format!("dup{}", signature.sequence)),
    };
    let note = color
        .map(|color| [color.to_le_bytes(), key.to_le_bytes()].concat())
        .unwrap_or_default();
    let mut choices = Choices(Vec::new());
    at.backend
        .exchange(signature, &note, &Sends::Nothing, &mut choices)
        .await?;

    let alike = |&rank: &usize| choices.0[rank].is_some_and(|(theirs, _)| Some(theirs) == color);
    let mut members: Vec<usize> = (0..at.size).filter(alike).collect();
    members.sort_by_key(|&rank| choices.0[rank]);
    let Some(rank) = members.iter().position(|&member| member == at.rank) else {
        return Ok(Outcome::Done);
    };
    let backend = split(at.backend, &members, signature.sequence).await?;
    let name = format!("{}/{label}", parent.name);
    Ok(Outcome::Communicator(Communicator::new(
        parent.engine.clone(),
        parent.schedules,
        (mix_text(parent.id, &label), name),
        backend,
        rank,
        members
            .iter()
            .map(|&member| parent.world_ranks[member])
            .collect(),
    )))
}
