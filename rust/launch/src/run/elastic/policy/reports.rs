//! What each report means for the policy's picture of the job.

use std::collections::HashMap;
use std::time::Instant;

use super::{Action, Cause, Course, LEFT_OUT_GRACE, Policy, Process, RETIREMENT_GRACE, Role};
use crate::run::Site;
use crate::run::ranks::{Order, Report};
use crate::run::verdict::{Failure, Verdict};

impl Policy {
    /// Gives back a report that is not the policy's business.
    pub fn hear(&mut self, report: Report, now: Instant) -> Option<Report> {
        match report {
            Report::Exited {
                process,
                failure,
                lost_peer,
            } => self.exited(process, failure, lost_peer, now),
            Report::Offer(process, card) => self.offered(process, card),
            Report::World(epoch, members) => self.regrouped(epoch, &members, now),
            Report::HostUp(site) => self.host_up(&site),
            Report::HostDown(site, verdict) => self.host_down(&site, verdict, now),
            Report::Discovered(listing) => self.pool.list(&listing),
            other => return Some(other),
        }
        self.has_news = true;
        None
    }

    fn exited(&mut self, id: usize, failure: Option<Failure>, lost_peer: bool, now: Instant) {
        let Some(process) = self.remove(id) else {
            return;
        };
        let name = self.describe(&process);
        let is_member = process.role == Role::Member;
        // The others can regroup sooner than a rank that has left them can exit.
        let has_left = matches!(process.role, Role::LeftOut(_)) && !lost_peer;
        if (is_member || has_left) && failure.is_none() && !process.is_retiring {
            self.finished += usize::from(is_member);
            if self.course == Course::Training {
                self.course = Course::Ending;
            }
            return self.pool.free(process.place);
        }
        if self.course == Course::Over {
            if let Some(failure) = failure.filter(|_| is_member && !process.is_retiring) {
                (self.actions).push(Action::Fail(failure.verdict(&name), lost_peer));
            }
            return self.pool.free(process.place);
        }
        // For what it has left running.
        self.order_at(process.place.host, Order::Dismiss(id));
        if process.is_retiring || process.role == Role::Dismissed {
            return self.pool.free(process.place);
        }
        let failure = match (failure, process.role) {
            (Some(Failure::Signal(libc::SIGKILL)), Role::Overdue) => Failure::Other(format!(
                "the other ranks went on without it, and it was killed {} s later",
                LEFT_OUT_GRACE.as_secs()
            )),
            (Some(failure), _) => failure,
            (None, Role::Newcomer) => Failure::Other("it exited before it had joined".into()),
            (None, _) => Failure::Other("the other ranks went on without it".into()),
        };
        self.say(format!("lost {name}: {failure}"));
        self.pool.lose(process.place, now);
        // As when rank 0 cannot save the result.
        let is_own_error = matches!(failure, Failure::Status(_)) && self.epoch.is_some();
        let cause = Cause {
            verdict: failure.verdict(&name),
            is_secondary: lost_peer,
            epoch: self.epoch_of(&process),
        };
        self.blame(cause, is_member, is_own_error);
    }

    /// Forgets a process. Ranks that wait for it at the first start-up are told.
    fn remove(&mut self, id: usize) -> Option<Process> {
        let process = self.processes.remove(&id)?;
        self.mark_exit(id, process.claim.is_none());
        Some(process)
    }

    fn mark_exit(&mut self, id: usize, is_first_rank: bool) {
        let is_starting = self.epoch.is_none_or(|it| it == 0) && self.bulletin.founders.is_empty();
        // At the end of a job, each host would hear of every rank.
        let is_ending = self.course == Course::Over || (self.finished > 0 && self.epoch.is_some());
        if is_first_rank && is_starting && !is_ending {
            self.actions.push(Action::Order(Order::MarkExit(id)));
        }
    }

    /// The last world that the process was in, or waited to join.
    fn epoch_of(&self, process: &Process) -> u64 {
        process.last_epoch.or(self.epoch).unwrap_or(0)
    }

    fn blame(&mut self, cause: Cause, is_member: bool, is_own_error: bool) {
        let is_short = self.finished + self.count(Process::is_member) < self.limits.min_ranks;
        if is_member && self.finished > 0 && (is_own_error || is_short) {
            self.late_failure
                .get_or_insert_with(|| cause.verdict.clone());
        }
        let weight = |it: &Cause| (it.epoch, !it.is_secondary);
        if self.cause.as_ref().map(weight) < Some(weight(&cause)) {
            self.cause = Some(cause);
        }
    }

    fn offered(&mut self, id: usize, card: Option<String>) {
        if let Some(process) = self.processes.get_mut(&id) {
            process.card = card;
            // It has given up on the first start-up, where others may still wait for it.
            let is_first_rank = process.claim.is_none();
            self.mark_exit(id, is_first_rank);
        }
    }

    fn regrouped(&mut self, epoch: u64, members: &[u64], now: Instant) {
        if self.epoch >= Some(epoch) || (epoch == 0 && !self.bulletin.founders.is_empty()) {
            return;
        }
        let previous = self.epoch.replace(epoch).unwrap_or(0);
        if epoch > 0 {
            (self.finished, self.late_failure) = (0, None);
        }
        let ranks: HashMap<u64, usize> = members.iter().copied().zip(0..).collect();
        for (&id, process) in &mut self.processes {
            match (ranks.get(&(id as u64)), process.role) {
                (Some(&rank), Role::Newcomer | Role::Member) => {
                    (process.role, process.rank) = (Role::Member, Some(rank));
                    process.is_reported = true;
                }
                (None, Role::Member) => {
                    let grace = match process.is_retiring {
                        true => RETIREMENT_GRACE,
                        false => LEFT_OUT_GRACE,
                    };
                    process.role = Role::LeftOut(now + grace);
                    process.last_epoch = Some(previous);
                }
                _ => {}
            }
        }
    }

    fn host_up(&mut self, site: &Site) {
        let Some(host) = self.pool.find(site) else {
            return;
        };
        if self.pool.is_down(host) && self.course < Course::Over {
            self.say(format!("reached {}, and starting ranks there", site.name));
        }
        self.pool.mark_up(host);
    }

    fn host_down(&mut self, site: &Site, verdict: Verdict, now: Instant) {
        let Some(host) = self.pool.find(site) else {
            return;
        };
        let was_up = self.pool.is_up(host);
        let is_there = |(&id, it): (&usize, &Process)| (it.place.host == host).then_some(id);
        let (mut lost_in, mut has_lost_member) = (None, false);
        for id in Vec::from_iter(self.processes.iter().filter_map(is_there)) {
            let Some(process) = self.remove(id) else {
                continue;
            };
            match process.claim {
                Some(claim) if !was_up => self.pool.refund(claim),
                _ if process.is_retiring || process.role == Role::Dismissed => {
                    self.pool.free(process.place);
                }
                _ => {
                    self.pool.lose(process.place, now);
                    lost_in = lost_in.max(Some(self.epoch_of(&process)));
                    has_lost_member |= process.is_member();
                }
            }
        }
        let is_news = self.pool.mark_down(host, lost_in.is_some(), now);
        if self.course == Course::Over {
            if has_lost_member {
                self.actions.push(Action::Fail(verdict, false));
            }
            return;
        }
        if is_news {
            self.say(verdict.message.clone());
        }
        if let Some(epoch) = lost_in {
            let cause = Cause {
                verdict,
                is_secondary: false,
                epoch,
            };
            self.blame(cause, has_lost_member, false);
        }
    }
}
