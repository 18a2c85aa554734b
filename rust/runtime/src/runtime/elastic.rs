//! A process's part in a job that `alcoll run` lets shrink and grow.

use std::sync::Arc;

use alcoll_core::{Error, ErrorKind, Result, Settings, bail, lock};
use alcoll_launch::{Notices, Supervision};
use alcoll_regroup::{Member, Seat, View};
use alcoll_tcp::Key;

use super::regroup::Heritage;
use super::{Runtime, mark};
use crate::frontend::{Frontend, block};
use crate::job::{Job, Options};
use crate::membership::{Membership, Premises};
use crate::registry::{Backends, reach_without_meeting};

fn members(offers: Vec<(u64, String)>) -> impl Iterator<Item = Member> {
    offers.into_iter().map(|(id, card)| Member {
        id,
        card: card.into(),
    })
}

/// What all processes of the job have, whenever they start.
pub(super) fn key_of(supervision: &Supervision) -> Key {
    Key::new(supervision.terms.secret.as_bytes(), "")
}

impl Runtime {
    /// The connection to the launcher, if this process is a rank of an elastic job.
    pub(super) fn supervision(&self, frontend: &dyn Frontend) -> Result<Option<&Supervision>> {
        if !self.made_in.is_current() {
            return Ok(None);
        } else if let Some(known) = self.supervision.get() {
            return Ok(known.as_ref());
        }
        let Ok(identity) = alcoll_launch::identify() else {
            return Ok(None);
        };
        let mut made = None;
        if !self.is_worker(&identity) {
            made = Supervision::connect()
                .map_err(|error| Error::new(ErrorKind::Backend, error.to_string()))?;
        }
        let supervision = self.supervision.get_or_init(|| made).as_ref();
        if supervision.is_some_and(|it| it.terms.is_newcomer) {
            mark::set(frontend, mark::place(&identity), &[])?;
        }
        Ok(supervision)
    }

    /// Whether this process was started into a running job, and has yet to be admitted.
    pub fn is_newcomer(&self, frontend: &dyn Frontend) -> Result<bool> {
        let supervision = self.supervision(frontend)?;
        Ok(supervision.is_some_and(|it| it.terms.is_newcomer) && self.slots.get().is_none())
    }

    /// `--min-ranks`.
    pub fn min_ranks(&self, frontend: &dyn Frontend) -> Result<usize> {
        Ok((self.supervision(frontend)?).map_or(1, |it| it.terms.min_ranks))
    }

    /// What the launcher has said last. It never waits.
    pub fn notices(&self, frontend: &dyn Frontend) -> Result<Notices> {
        let supervision = self.supervision(frontend)?;
        let mut notices = supervision.map(Supervision::notices).unwrap_or_default();
        // The launcher may not have heard of the last regroup yet.
        if let Some(Ok(membership)) = self.with_job(|job| job.membership.clone())
            && !notices.waiting.is_empty()
            && let Some(seat) = membership.agent.with(|node, _| node.seat().cloned())
        {
            (notices.waiting).retain(|(id, _)| seat.view.rank_of(*id).is_none());
        }
        Ok(notices)
    }

    /// Tells the launcher who the members are.
    pub(super) fn report(&self, seat: &Seat) {
        if let Some(Some(supervision)) = self.supervision.get() {
            let ids: Vec<_> = seat.view.members.iter().map(|it| it.id).collect();
            supervision.report(seat.view.epoch, &ids);
        }
    }

    /// [`join`](Self::join), which a newcomer leaves until it is [admitted](Self::admit).
    pub fn init(&self, frontend: &dyn Frontend, options: Options) -> Result<()> {
        if !self.is_newcomer(frontend)? {
            return self.join(frontend, options).map(drop);
        }
        let deferred = &mut lock(&self.state).deferred;
        deferred.backend = options.backend.or(deferred.backend);
        deferred.timeout = options.timeout.or(deferred.timeout);
        Ok(())
    }

    /// On a member, a regroup that takes in the newcomers that are waiting. On a newcomer, the wait for
    /// that.
    pub fn admit(&self, frontend: &dyn Frontend) -> Result<Arc<Job>> {
        if self.is_newcomer(frontend)? {
            let options = lock(&self.state).deferred.clone();
            return self.exclusively(frontend, |_| true, || self.apply(frontend, &options));
        }
        let newcomers = members(self.notices(frontend)?.waiting).collect();
        self.regroup_with(frontend, None, newcomers)
    }

    /// Waits until members take this process in, or the launcher makes it one of the first.
    pub(super) fn apply(&self, frontend: &dyn Frontend, options: &Options) -> Result<Arc<Job>> {
        let Some(supervision) = self.supervision(frontend)? else {
            bail!(Unusable, "only a rank of an elastic job can be admitted.");
        };
        let settings = options.settings(self.identify()?.local_rank)?;
        let backends = Backends::new(frontend, options.choice(&settings)?, &settings)?;
        backends.check_regroups()?;
        let premises = Premises::open(reach_without_meeting(&supervision.terms, backends)?)?;
        let own = premises.card.of(supervision.terms.process);
        let membership = Arc::new(Membership::new(premises, own.id, key_of(supervision))?);
        lock(&self.state).timeout = Some(settings.timeout);
        supervision.offer(&own.card);
        let admitted = block(frontend, |interrupt| {
            membership.agent.wait(interrupt, |node, now| {
                let members: Arc<[_]> = members(supervision.notices().founders).collect();
                node.settle(now, View { epoch: 1, members }, Arc::default());
                node.seat().cloned()
            })
        });
        let start = |seat| {
            self.report(&seat);
            let heritage = Heritage {
                membership: membership.clone(),
                backends,
                settings: Settings {
                    continues_trace: true,
                    ..settings
                },
            };
            self.start_epoch(frontend, heritage, &seat, None)
        };
        (admitted.flatten().and_then(start)).inspect_err(|_| membership.close())
    }
}
