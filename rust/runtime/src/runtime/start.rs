//! How a process joins a job's first world.

use std::sync::{Arc, OnceLock};

use alcoll_core::{Error, ErrorKind, Result, Startup, World, bail, lock};
use alcoll_launch::{Identity, Launcher, Supervision};

use super::elastic::key_of;
use super::{Runtime, mark};
use crate::frontend::{Frontend, block};
use crate::job::{Change, Job, Options};
use crate::membership::{Enrolment, Watcher};
use crate::registry::{Selection, Site};

impl Runtime {
    pub(super) fn start(&self, frontend: &dyn Frontend, options: &Options) -> Result<Arc<Job>> {
        if let Some(seat) = &options.seat {
            let state = &mut *lock(&self.state);
            (state.adopted, state.regrouped, state.seat) = (None, None, Some(seat.clone()));
        }
        let identity = self.identify()?;
        let (Identity { rank, size, .. }, place) = (identity.clone(), mark::place(&identity));
        if self.is_exiting() {
            bail!(
                Unusable,
                "alcoll has shut down because Python is exiting. Make this call earlier."
            );
        } else if self.is_worker(&identity) {
            bail!(
                Unusable,
                "this process was forked or started by rank {rank}, and is not part of the job. Call collectives in the rank itself, not in its workers."
            );
        } else if self.is_newcomer(frontend)? {
            bail!(
                Unusable,
                "this process was started into a running job, which it joins only at alcoll.elastic.run. Move this call into the function that runs there."
            );
        }
        let supervision = self.supervision(frontend)?;
        let job = match self.connect(frontend, options, identity, supervision) {
            Ok(job) => Arc::new(job),
            // The launcher knows who is left.
            Err(error)
                if error.kind() == ErrorKind::Peer
                    && supervision.is_some()
                    && self.slots.get().is_none() =>
            {
                return self.apply(frontend, options);
            }
            Err(error) => return Err(error).inspect_err(|_| _ = mark::clear(frontend)),
        };
        let Identity {
            local_rank,
            local_size,
            ..
        } = job.identity;
        if options.comm.is_none() {
            lock(&self.state).found = Some((place, local_rank, local_size));
            if job.change.epoch > 0 {
                mark::update(frontend, &job.identity)?;
            } else if size > 1 {
                mark::set(frontend, place, &[local_rank, local_size])?;
            }
        }
        self.install(&job, place);
        Ok(job)
    }

    /// Meets the other ranks, and corrects `identity` by what that shows.
    fn connect(
        &self,
        frontend: &dyn Frontend,
        options: &Options,
        mut identity: Identity,
        supervision: Option<&Supervision>,
    ) -> Result<Job> {
        let is_placed = identity.is_placed();
        let mut settings = options.settings(if is_placed { identity.local_rank } else { 0 })?;
        let choice = options.choice(&settings)?;
        let mut state = lock(&self.state);
        let address = match identity.launcher {
            Launcher::Init => state.seat.clone().map(|seat| seat.address),
            Launcher::Regroup => state.regrouped.clone().and_then(|it| it.1),
            _ => None,
        };
        state.timeout = Some(settings.timeout);
        drop(state);
        // Before the wait, during which another thread may start a worker.
        if identity.size > 1 {
            mark::set(frontend, mark::place(&identity), &[])?;
        }
        let site = Site {
            frontend,
            comm: options.comm,
            address: address.as_ref(),
            identity: &mut identity,
            settings: &settings,
        };
        let selection = Selection::new(choice, site)?;
        if !is_placed {
            settings = options.settings(identity.local_rank)?;
        }
        let inner = selection.startup(frontend, &identity)?;
        let enrolment = (selection.check_regroups(identity.launcher))
            .map(|()| self.enrolment(&inner, &selection, identity.rank, supervision));
        let startup = enrolment.clone().map_or(inner, |it| it as _);
        let trace = settings.trace.clone();
        settings.continues_trace = trace.is_some_and(|path| !lock(&self.state).traces.insert(path));
        let (rank, size, schedules) = (identity.rank, identity.size, &alcoll_algos::Executor);
        let watcher = Watcher::new();
        let world = Arc::new(block(frontend, |interrupt| {
            let observer = Some(watcher.clone() as _);
            World::start(
                &settings, rank, size, startup, observer, schedules, interrupt,
            )
        })??);
        selection.after_start(&world, &mut identity);
        let membership = enrolment.and_then(|it| it.outcome.get().expect("it has started").clone());
        let mut change = Change::default();
        match (&membership, supervision) {
            (Ok(membership), _) => {
                let seat = membership.agent.with(|node, _| node.seat().cloned());
                let seat = seat.expect("enrolment has settled it");
                change.epoch = seat.view.epoch;
                watcher.attach(membership, change.epoch);
                self.report(&seat);
            }
            (Err(error), Some(_)) => {
                world.shutdown(false, &mut || false);
                return Err(Error::new(ErrorKind::Backend, error.message()));
            }
            (Err(_), None) => (),
        }
        watcher.note_started();
        Ok(Job {
            world,
            selection,
            settings,
            membership,
            watcher,
            change,
            identity,
            is_rescued: false.into(),
            attachment: OnceLock::new(),
        })
    }

    fn enrolment(
        &self,
        inner: &Arc<dyn Startup>,
        selection: &Selection,
        rank: usize,
        supervision: Option<&Supervision>,
    ) -> Arc<Enrolment> {
        let (terms, tcp) = (supervision.map(|it| &it.terms), selection.tcp());
        Arc::new(Enrolment {
            inner: inner.clone(),
            rank,
            id: terms.map_or(rank as u64, |it| it.process),
            epoch: self.epoch(),
            reach: Some(selection.reach(terms)).into(),
            key: (supervision.map(key_of)).or_else(|| Some(tcp?.key.derive(b"regroup"))),
            addresses: tcp.map_or_else(Vec::new, |it| it.addresses.clone()),
            outcome: OnceLock::new(),
        })
    }
}
