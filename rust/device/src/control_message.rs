//! Short messages between alcoll's own parts, over a backend's messages.

use alcoll_core::{Block, Buffer, Endpoint, Envelope, Kind, Result, TAG_LIMIT, bail};

/// How two ranks agree on their device messages. The portable algorithms have the tag before it.
const TAG: u64 = TAG_LIMIT + 1;

/// The side lane of a host phase that exchanges control messages with `from`.
pub fn lane(from: usize) -> Option<Kind> {
    Some(Kind::Recv { from, tag: TAG })
}

/// A few bytes in a block, which outlives a message that its backend cannot cancel.
pub struct ControlMessage {
    pub buffer: Buffer,
    block: Block,
}

impl ControlMessage {
    /// A copy of `bytes`.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let block = Block::new(bytes.len())?;
        // SAFETY: the block has that size, and lives as long as the buffer.
        let buffer = unsafe {
            block
                .data()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Buffer::of_block(&block, 0..bytes.len())
        };
        Ok(Self { buffer, block })
    }

    /// What it holds now.
    pub fn to_vec(&self) -> Vec<u8> {
        // SAFETY: `new` has filled the block, and no message is writing to it now.
        unsafe { std::slice::from_raw_parts(self.block.data(), self.block.size()) }.to_vec()
    }
}

/// A message between alcoll's own parts.
fn plain(tag: u64, data: &Buffer) -> Envelope {
    Envelope {
        tag,
        bytes: data.len() as u64,
        shape_hash: Envelope::PLAIN,
        ..Envelope::default()
    }
}

/// Sends a [`plain`] message.
pub async fn send_plain(at: Endpoint<'_>, to: usize, tag: u64, data: &Buffer) -> Result<()> {
    at.backend.messages().send(to, plain(tag, data), data).await
}

/// Receives a [`plain`] message.
pub async fn receive_plain(at: Endpoint<'_>, from: usize, tag: u64, into: &Buffer) -> Result<()> {
    let expected = plain(tag, into);
    let found = at.backend.messages().receive(from, expected, into).await?;
    if !found.fits(&expected) {
        bail!(
            Backend,
            "rank {from} sent something unexpected. Use one version of alcoll on all ranks."
        );
    }
    Ok(())
}

/// Sends a few bytes.
pub async fn send(at: Endpoint<'_>, to: usize, bytes: &[u8]) -> Result<()> {
    send_plain(at, to, TAG, &ControlMessage::new(bytes)?.buffer).await
}

/// Receives what [`send`] has sent.
pub async fn receive(at: Endpoint<'_>, from: usize, len: usize) -> Result<Vec<u8>> {
    let message = ControlMessage::new(&vec![0; len])?;
    receive_plain(at, from, TAG, &message.buffer).await?;
    Ok(message.to_vec())
}

/// Gives a peer `ours`, and takes as many bytes from it.
pub async fn swap(at: Endpoint<'_>, peer: usize, ours: &[u8]) -> Result<Vec<u8>> {
    send(at, peer, ours).await?;
    receive(at, peer, ours.len()).await
}
