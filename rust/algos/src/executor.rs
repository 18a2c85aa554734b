//! Runs the schedule that a call names, over the backend's messages.

use alcoll_core::{
    Block, Buffer, CallSignature, Endpoint, Envelope, Error, Op, Result, Schedules, TAG_LIMIT,
    Work, bail, poll,
};

use crate::schedule::plan;
use crate::window::{Carrier, Reduction, WINDOW, run};

/// How far a broadcast's root may get ahead. Some transports never make a sender wait, and keep what
/// it sends in the receiver's memory.
const LEAD: usize = 16 * WINDOW;

/// Runs the schedule that a call names.
pub struct Executor;

impl Schedules for Executor {
    fn allreduce<'a>(
        &self,
        at: Endpoint<'a>,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
    ) -> Work<'a> {
        Box::pin(allreduce(at, signature, input, output, op))
    }

    fn broadcast<'a>(
        &self,
        at: Endpoint<'a>,
        signature: &'a CallSignature<'a>,
        input: &'a Buffer,
        output: &'a Buffer,
        root: usize,
    ) -> Work<'a> {
        Box::pin(broadcast(at, signature, input, output, root))
    }
}

async fn allreduce(
    at: Endpoint<'_>,
    signature: &CallSignature<'_>,
    input: &Buffer,
    output: &Buffer,
    op: Op,
) -> Result<()> {
    let algorithm = signature.call().algorithm.expect("the call names one");
    at.backend.barrier(signature).await?;
    let reduction = Reduction {
        algorithm,
        op,
        rank: at.rank,
        size: at.size,
    };
    let mut scratch = None;
    for window in reduction.windows(input) {
        (reduction.run(&at, (input, window), (output, 0), &mut scratch)).await?;
        poll::pause().await;
    }
    Ok(())
}

async fn broadcast(
    at: Endpoint<'_>,
    signature: &CallSignature<'_>,
    input: &Buffer,
    output: &Buffer,
    root: usize,
) -> Result<()> {
    let algorithm = signature.call().algorithm.expect("the call names one");
    at.backend.barrier(signature).await?;
    let work = Block::new(output.len().min(WINDOW))?;
    for start in (0..output.len()).step_by(WINDOW) {
        let range = start..output.len().min(start + WINDOW);
        if start > 0 && start.is_multiple_of(LEAD) {
            at.backend.barrier(signature).await.map_err(Error::midway)?;
        }
        if at.rank == root {
            // SAFETY: the window is our own memory, and no shorter than the range.
            unsafe { input.read(range.clone(), work.data()) };
        }
        let rounds = plan(algorithm, at.rank, at.size, root, range.len());
        run(&at, &rounds, &work, None).await?;
        if at.rank != root {
            // SAFETY: as above, and the schedule has filled it.
            unsafe { output.write(range, work.data()) };
        }
        poll::pause().await;
    }
    if at.rank == root {
        output.copy_from(input).await;
    }
    Ok(())
}

impl Carrier for Endpoint<'_> {
    async fn transfer(
        &self,
        sends: &[(usize, Buffer)],
        receives: &[(usize, Buffer)],
    ) -> Result<()> {
        let transport = self.backend.messages();
        let envelope = |data: &Buffer| Envelope {
            tag: TAG_LIMIT,
            bytes: data.len() as u64,
            ..Envelope::default()
        };
        let mut works: Vec<Work<'_>> = Vec::new();
        for (list, sending) in [(sends, true), (receives, false)] {
            for (index, &(peer, _)) in list.iter().enumerate() {
                if list[..index].iter().any(|earlier| earlier.0 == peer) {
                    continue;
                }
                works.push(Box::pin(async move {
                    for (_, data) in list.iter().filter(|message| message.0 == peer) {
                        if sending {
                            transport.send(peer, envelope(data), data).await?;
                        } else if !transport.receive(peer, envelope(data), data).await?.fits(&envelope(data)) {
                            bail!(Backend, "rank {peer} runs a different schedule. Use one version of alcoll on all ranks.");
                        }
                    }
                    Ok(())
                }));
            }
        }
        poll::join(works).await
    }
}
