//! Takes a job through its stages, and decides when ranks must end and which one is to blame.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::elastic::{Action, Policy};
use super::inbox::{Event, Inbox, Watch};
use super::output::Output;
use super::ranks::{Order, Ranks, Report, Stage};
use super::signals::{self, ENDING};
use super::verdict::Verdict;

/// After a rank fails, for the others to raise their own error or to handle it.
const FAILURE_GRACE: Duration = Duration::from_secs(2);
/// From the SIGTERM that follows a failure to SIGKILL.
const TERMINATION_GRACE: Duration = Duration::from_secs(3);
/// After Ctrl-C, SIGTERM or a hangup, to save a checkpoint.
pub(super) const CHECKPOINT_GRACE: Duration = Duration::from_secs(30);
/// For a slow reader to take the rest of the output, once the user has asked the job to end.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// For the verdict to be written even then: stderr may have a quicker reader than stdout.
const VERDICT_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// A rank has failed. SIGTERM follows at this time.
    Failed(Instant),
    /// Ranks were asked to end. SIGKILL follows at this time.
    Ending(Instant),
    /// Nothing is waited for any longer.
    Killing,
    /// Only output is left. After a signal, it is given up at this time.
    Flushing(Option<(Signal, Instant)>),
}

struct Supervisor<'a, R> {
    ranks: R,
    /// Of an elastic job. It hears of losses first.
    policy: Option<Policy>,
    inbox: Inbox<'a>,
    output: Output,
    phase: Phase,
    /// The latest signal by which the user asked the job to end.
    interrupted: Option<Signal>,
    front_died: bool,
    verdict: Option<Verdict>,
    /// Whether the verdict is on a secondary failure: that of a rank which had lost a peer.
    blames_secondary: bool,
}

/// Runs the job and returns its status. `front` brings signals, one a byte.
pub(super) fn run(
    ranks: impl Ranks,
    policy: Option<Policy>,
    output: Output,
    front: &UnixStream,
) -> io::Result<u8> {
    let mut supervisor = Supervisor {
        ranks,
        policy,
        inbox: Inbox::new(front)?,
        output,
        phase: Phase::Running,
        interrupted: None,
        front_died: false,
        verdict: None,
        blames_secondary: false,
    };
    supervisor.supervise()?;
    supervisor.sweep()?;
    supervisor.flush()
}

impl<R: Ranks> Supervisor<'_, R> {
    fn supervise(&mut self) -> io::Result<()> {
        while self.ranks.stage() < Stage::Ended {
            let now = Instant::now();
            match self.phase {
                Phase::Killing | Phase::Flushing(_) => break,
                Phase::Running => self.handle_events(None)?,
                Phase::Failed(deadline) if now >= deadline => {
                    let survivors = self.survivors();
                    self.output.say(&format!(
                        "a rank has failed; sending SIGTERM to {survivors}"
                    ));
                    self.ranks.order(Order::End(libc::SIGTERM));
                    self.phase = Phase::Ending(now + TERMINATION_GRACE);
                }
                Phase::Ending(deadline) if now >= deadline => self.stop_waiting(),
                Phase::Failed(deadline) | Phase::Ending(deadline) => {
                    self.handle_events(Some(deadline))?;
                }
            }
        }
        Ok(())
    }

    /// Ends every descendant that is left.
    fn sweep(&mut self) -> io::Result<()> {
        self.ranks.order(Order::Sweep);
        while self.ranks.stage() < Stage::Swept {
            self.handle_events(None)?;
        }
        Ok(())
    }

    /// Gives the verdict and waits until the output is written, or the user gives up.
    fn flush(mut self) -> io::Result<u8> {
        let limit = |signal| (signal, Instant::now() + FLUSH_TIMEOUT);
        self.phase = Phase::Flushing(self.interrupted.map(limit));
        let mut give_up = None;
        while let Phase::Flushing(limit) = self.phase {
            give_up = limit;
            let deadline = limit.map(|(_, deadline)| deadline);
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if is_late || self.front_died || self.ranks.stage() == Stage::Done {
                break;
            }
            self.handle_events(deadline)?;
        }
        // Output that is still on another host is lost.
        let cut_short = give_up.filter(|_| self.ranks.stage() < Stage::Done);
        let cut_short = cut_short.map(|(signal, _)| Verdict::cut_short(signal).status);
        drop(self.ranks);

        if let Some(verdict) = &self.verdict {
            self.output.say(&verdict.message);
        }
        let status = self.verdict.map(|verdict| verdict.status).or(cut_short);
        let flushing = self.output.finish();
        give_up = give_up.map(|(signal, at)| (signal, at.max(Instant::now() + VERDICT_TIMEOUT)));
        while !self.front_died {
            let deadline = give_up.map(|(_, deadline)| deadline);
            let done = Watch::readable(0, flushing.done());
            for event in self.inbox.wait(deadline, vec![done])? {
                match event {
                    Event::Ready(_) => return status.map_or_else(|| flushing.outcome(), Ok),
                    Event::FrontDied => self.front_died = true,
                    Event::Signal(signal) if ends_flush(signal) => {
                        give_up = Some((signal, Instant::now()));
                    }
                    Event::Signal(_) | Event::Child(_) => {}
                }
            }
            if let Some((signal, _)) = give_up.filter(|&(_, at)| Instant::now() >= at) {
                return Ok(status.unwrap_or(Verdict::cut_short(signal).status));
            }
        }
        Ok(1)
    }

    fn handle_events(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let decision = self.policy.as_ref().and_then(Policy::due);
        let deadline = [deadline, self.ranks.due(), decision]
            .into_iter()
            .flatten()
            .min();
        let events = self.inbox.wait(deadline, self.ranks.watched())?;
        for event in &events {
            match (event, self.phase) {
                (&Event::Signal(signal), Phase::Flushing(_)) if ends_flush(signal) => {
                    self.phase = Phase::Flushing(Some((signal, Instant::now())));
                }
                (&Event::Signal(signal), _) if ENDING.contains(&signal) => self.interrupt(signal),
                (Event::Signal(signal), _) => self.ranks.order(Order::Signal(signal.as_raw())),
                (Event::FrontDied, _) => {
                    self.front_died = true;
                    self.kill();
                }
                (Event::Child(_) | Event::Ready(_), _) => {}
            }
        }
        for report in self.ranks.advance(&events, &mut self.output)? {
            match &mut self.policy {
                Some(policy) => policy.hear(report, Instant::now()),
                None => Some(report),
            }
            .into_iter()
            .for_each(|report| self.consider(report));
        }
        let actions = (self.policy.as_mut()).map(|policy| policy.decide(Instant::now()));
        actions.into_iter().flatten().for_each(|it| self.act(it));
        Ok(())
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Say(text) => self.output.say(&text),
            Action::Order(order) => self.ranks.order(order),
            Action::OrderAt(site, order) => self.ranks.order_at(site, order),
            Action::Fail(verdict, is_secondary) => self.rank_failed(verdict, is_secondary),
        }
    }

    fn consider(&mut self, report: Report) {
        match report {
            Report::Exited { failure: None, .. } => {}
            Report::Exited {
                process,
                failure: Some(failure),
                lost_peer,
            } => self.rank_failed(failure.verdict(&format!("rank {process}")), lost_peer),
            // Ranks can miss a silent host sooner than its link does.
            Report::HostDown(_, verdict) => self.judge(verdict, false, true),
            Report::NotStarted(verdict) => {
                self.verdict.get_or_insert(verdict);
                self.kill();
            }
            Report::CutShort(verdict) => drop(self.verdict.get_or_insert(verdict)),
            // One `kill` of many processes is one request, however many hosts report it.
            Report::Interrupted(_) if self.interrupted.is_some() => {}
            Report::Interrupted(number) => {
                (Signal::from_named_raw(number).into_iter()).for_each(|it| self.interrupt(it));
            }
            Report::Note(note) => self.output.say(&note),
            Report::HostUp(_) | Report::Offer(..) | Report::World(..) | Report::Discovered(_) => {}
        }
    }

    fn rank_failed(&mut self, verdict: Verdict, lost_peer: bool) {
        // In later phases a rank may have failed of the supervisor's own signal.
        let is_cause = matches!(self.phase, Phase::Failed(_)) && !lost_peer;
        self.judge(verdict, lost_peer, is_cause);
    }

    /// `is_cause` says whether this failure may explain a secondary one that came before it.
    fn judge(&mut self, verdict: Verdict, is_secondary: bool, is_cause: bool) {
        if self.verdict.is_none() || (self.blames_secondary && is_cause) {
            (self.verdict, self.blames_secondary) = (Some(verdict), is_secondary);
        }
        if self.phase == Phase::Running {
            self.phase = Phase::Failed(Instant::now() + FAILURE_GRACE);
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        let previous = self.interrupted.replace(signal);
        self.policy.iter_mut().for_each(Policy::stop);
        if matches!(self.phase, Phase::Killing | Phase::Flushing(_)) {
            return;
        }
        if signal == Signal::INT && previous == Some(Signal::INT) {
            return self.stop_waiting();
        }
        if previous.is_none() {
            self.phase = Phase::Ending(Instant::now() + CHECKPOINT_GRACE);
            self.output.outlive_reader();
            let (name, seconds) = (signals::name(signal.as_raw()), CHECKPOINT_GRACE.as_secs());
            let hint = match signal {
                Signal::INT => " (Ctrl-C again kills them)",
                _ => "",
            };
            self.output
                .say(&format!("{name}: ranks have {seconds} s to finish{hint}"));
        }
        self.ranks.order(Order::End(signal.as_raw()));
    }

    fn stop_waiting(&mut self) {
        let survivors = self.survivors();
        self.output.say(&format!("sending SIGKILL to {survivors}"));
        if let Some(signal) = self.interrupted {
            self.verdict.get_or_insert(Verdict::cut_short(signal));
        }
        self.kill();
    }

    fn kill(&mut self) {
        self.policy.iter_mut().for_each(Policy::stop);
        self.ranks.order(Order::Kill);
        if !matches!(self.phase, Phase::Flushing(_)) {
            self.phase = Phase::Killing;
        }
    }

    fn survivors(&self) -> String {
        match self.ranks.running()[..] {
            [] => "the ranks' child processes".into(),
            [only] => match &self.policy {
                Some(policy) => policy.name(only),
                None => format!("rank {only}"),
            },
            ref ranks => format!("{} ranks", ranks.len()),
        }
    }
}

fn ends_flush(signal: Signal) -> bool {
    ENDING.contains(&signal) || signal == Signal::QUIT
}
