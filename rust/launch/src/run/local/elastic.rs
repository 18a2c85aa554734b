//! What the ranks of one host need besides in an elastic job.

use std::collections::VecDeque;
use std::io;

use super::{LEFTOVER_GRACE, LocalRanks};
use crate::run::output::Output;
use crate::run::ranks::{Newcomer, Report};
use crate::run::remains::Remains;
use crate::run::spawn::Seat;
use crate::run::verdict::Failure;
use crate::supervision::{Heard, Listener};
use crate::{Plan, Terms};

pub(super) struct Elastic {
    terms: Terms,
    pub listener: Listener,
    pub remains: Remains,
    /// Whether newcomers may still come.
    pub is_open: bool,
    /// Those that have yet to be started.
    pub newcomers: VecDeque<Newcomer>,
    /// For those on slots that the first plan lacks.
    wider_plan: Option<Plan>,
}

impl Elastic {
    pub fn new(terms: Terms, plan: &Plan) -> io::Result<Self> {
        Ok(Self {
            terms,
            listener: Listener::new(&plan.job)?,
            remains: Remains::default(),
            is_open: true,
            newcomers: VecDeque::new(),
            wider_plan: None,
        })
    }

    /// Gives `seat` its ticket, and returns the plan that has its slot.
    pub fn prepare<'a>(
        &'a mut self,
        process: usize,
        seat: &mut Seat,
        first: &'a Plan,
    ) -> io::Result<&'a Plan> {
        let terms = Terms {
            process: process as u64,
            is_newcomer: process >= first.size,
            ..self.terms.clone()
        };
        seat.ticket = Some(
            self.listener
                .issue(terms, first.job_at(seat.size), seat.rank)?,
        );
        if seat.local_rank < first.ranks.len() {
            return Ok(first);
        }
        let kept = (self.wider_plan.take()).filter(|it| it.ranks.len() == seat.local_size);
        let wider = kept.map_or_else(|| first.divided(seat.local_size), Ok)?;
        Ok(self.wider_plan.insert(wider))
    }
}

impl LocalRanks {
    pub(super) fn start_newcomer(&mut self, newcomer: &Newcomer, output: &mut Output) {
        let seat = Seat {
            rank: newcomer.rank,
            size: newcomer.size,
            local_rank: newcomer.slot,
            local_size: newcomer.slots,
            ticket: None,
        };
        if let Err(error) = self.spawn(newcomer.process, seat, output) {
            let program = self.plan.program.display();
            let failure = Failure::Other(format!("cannot start {program}: {error}"));
            self.exited(newcomer.process, Some(failure));
        }
    }

    pub(super) fn pass_on_statements(&mut self) {
        let heard = (self.elastic.as_mut()).map(|elastic| elastic.listener.take_heard());
        for heard in heard.into_iter().flatten() {
            self.reports.push(match heard {
                Heard::Offer(process, card) => Report::Offer(process, card),
                Heard::World(epoch, members) => Report::World(epoch, members),
            });
        }
    }

    pub(super) fn dismiss(&mut self, process: usize) {
        let Some(elastic) = &mut self.elastic else {
            return;
        };
        let unstarted = (elastic.newcomers.iter()).position(|it| it.process == process);
        if let Some(at) = unstarted {
            elastic.newcomers.remove(at);
            return self.exited(process, None);
        }
        match self.running.iter().find(|&(_, &it)| it == process) {
            Some((&pid, _)) => elastic.remains.kill(process, pid),
            None => elastic.remains.sweep(process, LEFTOVER_GRACE),
        }
    }

    pub(super) fn end_remains(&mut self) {
        let Some(elastic) = &mut self.elastic else {
            return;
        };
        let is_rank = |pid| self.running.contains_key(&pid);
        for process in elastic.remains.advance(&elastic.listener, is_rank) {
            let note = "some processes of a lost rank outlasted SIGKILL";
            self.reports.push(Report::Note(note.into()));
            // The job cannot wait for one that is stuck in a driver.
            if self.running.extract_if(|_, it| *it == process).count() > 0 {
                self.exited(process, Some(Failure::Signal(libc::SIGKILL)));
            }
        }
    }

    pub(super) fn close(&mut self) {
        if let Some(elastic) = &mut self.elastic {
            elastic.is_open = false;
            elastic.newcomers.clear();
        }
    }
}
