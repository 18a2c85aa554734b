//! How the ranks of a job's first world learn to reach each other without it.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};

use alcoll_algos::AbortOnDrop;
use alcoll_core::{
    Backend, CallSignature, Error, ErrorKind, Result, Startup, Work, bail, lock, share_notes,
};
use alcoll_regroup::{Card, Endpoint, View};
use alcoll_tcp::{Key, Listener, Secret};
use serde::{Deserialize, Serialize};

use super::{Membership, Premises};

/// How far a job's members may be from each other.
pub enum Reach {
    /// They stay in shared memory.
    Local,
    Tcp {
        /// This host's address.
        own: IpAddr,
        /// A port that is not to be taken.
        reserved: u16,
        /// That of the first world, if it has one.
        listener: Option<Listener>,
    },
}

/// Wraps the first world's start-up.
pub struct Enrolment {
    pub inner: Arc<dyn Startup>,
    pub rank: usize,
    pub id: u64,
    /// That of this process's last world, which a later one must not fall behind.
    pub epoch: u64,
    pub reach: Mutex<Option<Result<Reach>>>,
    /// Without one, rank 0 draws a secret, which then does not leave the host.
    pub key: Option<Key>,
    /// Where this rank has found each one, if they have met over TCP.
    pub addresses: Vec<SocketAddr>,
    /// The error says why the job cannot regroup. It can do all else.
    pub outcome: OnceLock<Result<Arc<Membership>>>,
}

#[derive(Serialize, Deserialize)]
struct Note {
    id: u64,
    epoch: u64,
    card: Result<Card, String>,
    secret: Option<String>,
}

impl Enrolment {
    async fn enrol(&self) -> Result<Box<dyn Backend>> {
        let backend = AbortOnDrop::new(self.inner.connect().await?);
        // Only now, so that no rank takes a port that another needs for the world itself.
        let reach = lock(&self.reach).take().expect("a start-up connects once");
        let premises = reach.and_then(Premises::open);
        let draws = self.rank == 0 && self.key.is_none();
        let note = Note {
            id: self.id,
            epoch: self.epoch,
            card: (premises.as_ref().map(|it| it.card)).map_err(Error::to_string),
            secret: draws.then(Secret::draw).and_then(Result::ok),
        };
        let note = serde_json::to_vec(&note).expect("a note has no map");
        let notes = share_notes(&*backend, &CallSignature::at_start(), &note).await;
        let notes = backend.or_leave(notes)?;
        let _ = self.outcome.set(self.settle(premises, &notes));
        Ok(backend.confirm())
    }

    fn settle(&self, premises: Result<Premises>, notes: &[Vec<u8>]) -> Result<Arc<Membership>> {
        let refusal = |rank: usize, reason: &dyn std::fmt::Display| {
            let text = format!("this job cannot regroup, because of rank {rank}: {reason}");
            Error::new(ErrorKind::Regroup, text)
        };
        let premises = premises.map_err(|error| refusal(self.rank, &error))?;
        let (mut members, mut epoch, mut key) = (Vec::new(), 0, self.key.clone());
        for (rank, note) in notes.iter().enumerate() {
            let note: Note = serde_json::from_slice(note).map_err(|it| refusal(rank, &it))?;
            let mut card = note.card.map_err(|reason| refusal(rank, &reason))?;
            // A host may have several addresses, of which this one has worked.
            if let Endpoint::Tcp { door, .. } = &mut card.endpoint
                && let Some(found) = self.addresses.get(rank)
                && card.host != premises.card.host
            {
                let port = std::mem::replace(door, *found).port();
                door.set_port(port);
            }
            members.push(card.of(note.id));
            epoch = epoch.max(note.epoch);
            key = key.or(note.secret.map(|it| Key::new(it.as_bytes(), "")));
        }
        let Some(key) = key else {
            bail!(
                Regroup,
                "this job cannot regroup, because rank 0's system gives no random numbers."
            );
        };
        let membership = Membership::new(premises, self.id, key)?;
        let members = members.into();
        let view = View { epoch, members };
        (membership.agent).with(|node, now| node.settle(now, view, Arc::default()));
        Ok(Arc::new(membership))
    }
}

impl Startup for Enrolment {
    fn connect(&self) -> Work<'_, Box<dyn Backend>> {
        Box::pin(self.enrol())
    }

    fn abandon(&self, failure: &Error) {
        self.inner.abandon(failure);
    }
}
