use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;

use super::policy::{FINISHING_GRACE, LEFT_OUT_GRACE, RETIREMENT_GRACE};
use super::*;
use crate::run::ranks::{Order, Report};
use crate::run::verdict::{Failure, Verdict};

const KILLED: Option<Failure> = Some(Failure::Signal(libc::SIGKILL));
const NOTHING: [&str; 0] = [];

fn site(name: &str) -> Site {
    let (name, is_here) = (name.into(), false);
    Site { name, is_here }
}

/// Reads "a2 b1".
fn listing(text: &str) -> Vec<(Site, usize)> {
    let host = |word: &str| (site(&word[..1]), word[1..].parse().unwrap());
    text.split_whitespace().map(host).collect()
}

fn limits([min_ranks, max_ranks, max_restarts]: [usize; 3]) -> Elasticity {
    Elasticity {
        min_ranks,
        max_ranks,
        max_restarts,
        max_regroups: None,
        wait_for_slots: Duration::ZERO,
        cooldown: None,
    }
}

struct Job {
    policy: Policy,
    now: Instant,
    said: Vec<String>,
}

impl Job {
    /// `first` has the first ranks and `all` the slots. No host has answered yet.
    fn planned(first: &str, all: &str, counts: [usize; 3]) -> Self {
        Self::with_limits(first, all, limits(counts))
    }

    fn with_limits(first: &str, all: &str, limits: Elasticity) -> Self {
        let mut ranks = 0..;
        let first = listing(first).into_iter();
        let first = Vec::from_iter(first.map(|(site, n)| (site, ranks.by_ref().take(n).collect())));
        Self {
            policy: Policy::new(limits, &first, Some(&listing(all))),
            now: Instant::now(),
            said: Vec::new(),
        }
    }

    fn starting(first: &str, all: &str, limits: [usize; 3]) -> Self {
        let mut job = Self::planned(first, all, limits);
        for (site, _) in listing(first) {
            assert_eq!(job.hear(Report::HostUp(site)), NOTHING);
        }
        job
    }

    /// In epoch 1.
    fn running(first: &str, all: &str, limits: [usize; 3]) -> Self {
        let mut job = Self::starting(first, all, limits);
        let size: usize = listing(first).iter().map(|(_, ranks)| ranks).sum();
        assert_eq!(job.world(1, &Vec::from_iter(0..size as u64)), NOTHING);
        job
    }

    fn hear(&mut self, report: Report) -> Vec<String> {
        assert_eq!(self.policy.hear(report, self.now), None);
        self.after(Duration::ZERO)
    }

    /// The orders in brief. What is for the user goes to `said`.
    fn after(&mut self, time: Duration) -> Vec<String> {
        self.now += time;
        let ids = |cards: &[(u64, String)]| Vec::from_iter(cards.iter().map(|it| it.0));
        let brief = |action| match action {
            Action::Say(text) => {
                self.said.push(text);
                None
            }
            Action::OrderAt(site, Order::Start(it)) => {
                Some(format!("start {} in {}{}", it.process, site.name, it.slot))
            }
            Action::OrderAt(site, Order::Release) => Some(format!("release {}", site.name)),
            Action::Order(Order::Publish(it)) if it.founders.is_empty() => {
                Some(format!("waiting {:?}", ids(&it.waiting)))
            }
            Action::Order(Order::Publish(it)) => Some(format!("founders {:?}", ids(&it.founders))),
            Action::Order(order) | Action::OrderAt(_, order) => Some(format!("{order:?}")),
            Action::Fail(it, _) => Some(format!("{}: {}", it.status, it.message)),
        };
        let actions = self.policy.decide(self.now);
        actions.into_iter().filter_map(brief).collect()
    }

    /// Leaves out the order to end what the process has left.
    fn end(&mut self, process: usize, failure: Option<Failure>, lost_peer: bool) -> Vec<String> {
        let mut orders = self.hear(Report::Exited {
            process,
            failure,
            lost_peer,
        });
        orders.retain(|order| *order != format!("Dismiss({process})"));
        orders
    }

    fn exit(&mut self, process: usize, status: u8) -> Vec<String> {
        let failure = (status != 0).then_some(Failure::Status(status));
        self.end(process, failure, false)
    }

    fn kill(&mut self, process: usize) -> Vec<String> {
        self.end(process, KILLED, false)
    }

    fn world(&mut self, epoch: u64, members: &[u64]) -> Vec<String> {
        self.hear(Report::World(epoch, members.to_vec()))
    }

    fn offer(&mut self, process: usize) -> Vec<String> {
        self.hear(Report::Offer(process, Some("card".into())))
    }

    fn down(&mut self, name: &str) -> Vec<String> {
        let verdict = Verdict::failure(format!("no {name}"));
        self.hear(Report::HostDown(site(name), verdict))
    }

    fn discover(&mut self, hosts: &str) -> Vec<String> {
        self.hear(Report::Discovered(listing(hosts)))
    }

    fn last_said(&self) -> &str {
        self.said.last().unwrap()
    }
}

/// In epoch 1, with no limit on restarts, and a cooldown from `first` to `longest` seconds.
fn cooling(hosts: [&str; 2], ranks: [usize; 2], [first, longest, wait]: [u64; 3]) -> Job {
    let [first, longest, wait_for_slots] = [first, longest, wait].map(Duration::from_secs);
    let limits = Elasticity {
        cooldown: Some(Cooldown { first, longest }),
        wait_for_slots,
        ..limits([ranks[0], ranks[1], usize::MAX])
    };
    let mut job = Job::with_limits(hosts[0], hosts[1], limits);
    job.hear(Report::HostUp(site("a")));
    job.world(1, &[0, 1]);
    job
}

#[test]
fn a_slot_cools_down_for_longer_after_each_loss() {
    let mut job = cooling(["a2", "a2"], [1, 2], [10, 30, 0]);
    for (process, seconds) in [(1, 10), (2, 20), (3, 30), (4, 30)] {
        assert_eq!(job.kill(process), NOTHING);
        assert_eq!(
            job.policy.due(),
            Some(job.now + Duration::from_secs(seconds))
        );
        assert_eq!(job.after(Duration::from_secs(seconds - 1)), NOTHING);
        assert_eq!(
            job.after(Duration::from_secs(1)),
            [format!("start {} in a1", process + 1)]
        );
    }
}

#[test]
fn without_an_end_to_the_cooldown_only_spare_slots_are_used() {
    let mut job = cooling(["a2", "a3"], [1, 2], [u64::MAX, u64::MAX, 0]);
    assert_eq!(job.kill(1), ["start 2 in a2"]);
    assert_eq!(job.kill(2), NOTHING);
    assert_eq!(job.policy.due(), None);
}

#[test]
fn a_job_that_is_short_waits_for_slots_anew_each_time() {
    let mut job = cooling(["a2", "a2"], [2, 9], [u64::MAX, u64::MAX, 60]);
    assert_eq!(job.kill(1), NOTHING);
    assert_eq!(job.after(Duration::from_secs(59)), NOTHING);
    assert_eq!(
        job.hear(Report::Discovered(listing("a3"))),
        ["start 2 in a2"]
    );
    assert_eq!(job.kill(2), NOTHING);
    assert_eq!(job.policy.due(), Some(job.now + Duration::from_secs(60)));
    let end = ["137: rank 1 on a failed first: killed by SIGKILL", "Close"];
    assert_eq!(job.after(Duration::from_secs(60)), end);
}

#[test]
fn one_regroup_too_many_ends_the_job() {
    let limits = Elasticity {
        max_regroups: Some(1),
        ..limits([1, 2, 0])
    };
    let mut job = Job::with_limits("a2", "a2", limits);
    assert_eq!(job.world(1, &[0, 1]), NOTHING);
    assert!(job.world(2, &[0, 1])[0].starts_with("1: the number of resets"));
}

#[test]
fn a_job_shrinks_to_its_least_and_then_ends_with_the_last_loss() {
    let mut job = Job::running("a4", "a4", [3, 4, 0]);
    assert_eq!(job.kill(1), NOTHING);
    assert_eq!(job.said, ["lost rank 1 on a: killed by SIGKILL"]);
    job.world(2, &[0, 2, 3]);
    let failed = "3: rank 2 on a failed first: exit status 3";
    assert_eq!(job.exit(3, 3), [failed, "Close"]);
    assert_eq!(
        job.last_said(),
        "the job is down to 2 ranks, below --min-ranks 3"
    );
}

#[test]
fn a_loss_that_is_heard_after_the_world_that_survived_it_is_not_the_cause() {
    let losses: [fn(&mut Job) -> Vec<String>; 3] = [
        |job| job.kill(1),
        |job| [job.after(LEFT_OUT_GRACE), job.kill(1)].concat(),
        |job| job.down("b"),
    ];
    for lose in losses {
        let mut job = Job::running("a1 b1 c1", "a1 b1 c1", [2, 3, 0]);
        job.world(2, &[0, 2]);
        lose(&mut job);
        let failed = "3: rank 1 on c failed first: exit status 3";
        assert_eq!(job.exit(2, 3), [failed, "Close"]);
    }
}

#[test]
fn the_cause_is_the_first_loss_of_the_last_world_in_whichever_order_they_end() {
    for order in [[1, 3, 4], [3, 1, 4], [3, 4, 1]] {
        let mut job = Job::running("a5", "a5", [3, 5, 0]);
        job.world(2, &[0, 2, 3, 4]);
        job.world(3, &[0, 2]);
        let orders = order.map(|process| job.exit(process, process as u8));
        let failed = "3: rank 2 on a failed first: exit status 3";
        assert_eq!(orders[2], [failed, "Close"], "{order:?}");
    }
}

#[test]
fn a_rank_that_lost_a_peer_is_not_the_cause() {
    let mut job = Job::running("a4", "a4", [2, 4, 0]);
    job.end(0, Some(Failure::Status(1)), true);
    job.exit(2, 7);
    let orders = job.end(1, Some(Failure::Status(1)), true);
    assert_eq!(orders[0], "7: rank 2 on a failed first: exit status 7");
}

#[test]
fn replacements_take_the_same_slot_until_they_are_used_up() {
    let mut job = Job::running("a2 b1", "a2 b2", [3, 3, 2]);
    assert_eq!(job.kill(1), ["start 3 in a1"]);
    assert_eq!(
        job.last_said(),
        "starting a replacement on a (restart 1 of 2)"
    );
    assert_eq!(job.offer(3), ["waiting [3]"]);
    assert_eq!(job.world(2, &[0, 2]), NOTHING);
    assert_eq!(job.exit(3, 0), ["start 4 in a1", "waiting []"]);
    assert_eq!(job.offer(4), ["waiting [4]"]);
    assert_eq!(job.world(3, &[0, 2, 4]), ["waiting []"]);
    assert_eq!(
        job.kill(0)[0],
        "137: rank 0 on a failed first: killed by SIGKILL"
    );
    assert!(job.last_said().ends_with("--max-restarts 2 is used up"));
}

#[test]
fn newcomers_do_not_carry_on_by_themselves() {
    let mut job = Job::running("a2", "a2", [1, 2, 100]);
    assert_eq!(job.exit(0, 5), ["start 2 in a0"]);
    let failed = "5: rank 0 on a failed first: exit status 5";
    assert_eq!(job.exit(1, 5), [failed, "Close", "Dismiss(2)"]);
    assert_eq!(job.kill(2), NOTHING);
}

#[test]
fn once_a_member_has_finished_nothing_starts_and_newcomers_end_quietly() {
    let mut job = Job::running("a4", "a4", [2, 4, 9]);
    assert_eq!(job.kill(3), ["start 4 in a3"]);
    assert_eq!(job.exit(0, 0), NOTHING);
    assert_eq!(job.kill(1), NOTHING);
    assert_eq!(job.exit(2, 0), ["Close", "Dismiss(4)"]);
    let said = job.said.len();
    assert_eq!((job.kill(4).len(), job.said.len()), (0, said));
}

#[test]
fn an_error_after_others_have_finished_gives_the_status_but_ends_no_rank() {
    let mut job = Job::running("a3", "a3", [1, 3, 9]);
    job.exit(1, 0);
    assert_eq!(job.exit(0, 4), NOTHING);
    let failed = "4: rank 0 on a failed first: exit status 4";
    assert_eq!(job.exit(2, 0), [failed, "Close"]);
}

#[test]
fn ranks_do_not_wait_for_a_successor_to_one_that_finished() {
    let mut job = Job::running("a3", "a3", [3, 3, 9]);
    job.exit(1, 0);
    let failed = "1: the job is down to 2 ranks, below --min-ranks 3, and a rank has finished";
    assert_eq!(job.world(2, &[0, 2]), NOTHING);
    assert_eq!(job.after(FINISHING_GRACE), [failed, "Close"]);
}

#[test]
fn a_rank_that_left_has_finished_but_one_that_was_dropped_is_lost() {
    let mut job = Job::running("a4", "a4", [4, 4, 9]);
    job.world(2, &[0, 1]);
    assert_eq!(job.end(2, None, true), ["start 4 in a2"]);
    assert_eq!(job.exit(3, 0), NOTHING);
    assert_eq!(job.exit(0, 0), NOTHING);
    assert_eq!(job.after(FINISHING_GRACE), NOTHING);
    assert_eq!(job.exit(1, 0), ["Close", "Dismiss(4)"]);
}

#[test]
fn a_process_that_is_left_out_is_killed_and_replaced() {
    let mut job = Job::running("a3", "a3", [3, 3, 1]);
    assert_eq!(job.world(2, &[0, 2]), NOTHING);
    assert_eq!(job.world(1, &[0, 1, 2]), NOTHING);
    assert_eq!(job.policy.due(), Some(job.now + LEFT_OUT_GRACE));
    assert_eq!(job.after(LEFT_OUT_GRACE), ["Dismiss(1)"]);
    assert_eq!(job.kill(1), ["start 3 in a1"]);
    assert!(job.said[0].starts_with("lost rank 1 on a: the other ranks went on without it"));
}

#[test]
fn a_process_that_is_left_out_does_not_keep_the_job_from_ending() {
    let mut job = Job::running("a2", "a2", [1, 2, 0]);
    job.world(2, &[1]);
    assert_eq!(job.exit(1, 0), ["Close", "Dismiss(0)"]);
}

#[test]
fn after_an_interrupt_failures_count_as_in_any_job() {
    let mut job = Job::running("a3", "a3", [1, 3, 9]);
    job.kill(2);
    job.policy.stop();
    assert_eq!(job.exit(3, 130), NOTHING);
    assert_eq!(
        job.exit(0, 2),
        ["2: rank 0 on a failed first: exit status 2"]
    );
}

#[test]
fn the_first_ranks_that_are_left_become_founders_once_all_have_offered() {
    let mut job = Job::starting("a3", "a3", [3, 3, 1]);
    assert_eq!(job.kill(0), ["MarkExit(0)", "start 3 in a0"]);
    assert_eq!(job.offer(2), ["MarkExit(2)", "waiting [2]"]);
    assert_eq!(job.offer(3), ["waiting [2, 3]"]);
    assert_eq!(job.offer(1), ["MarkExit(1)", "founders [1, 2]"]);
    assert_eq!(job.world(0, &[0, 1, 2]), NOTHING);

    let mut job = Job::starting("a3", "a3", [1, 3, 1]);
    job.kill(0);
    job.offer(1);
    assert_eq!(job.kill(2), ["MarkExit(2)", "founders [1]"]);
}

#[test]
fn a_first_world_that_started_only_for_a_lost_rank_is_founded_anew() {
    let mut job = Job::starting("a2", "a2", [1, 2, 0]);
    job.world(0, &[0, 1]);
    assert_eq!(job.offer(1), ["MarkExit(1)"]);
    assert_eq!(job.kill(0), ["MarkExit(0)", "founders [1]"]);
}

#[test]
fn a_lost_hosts_ranks_go_to_free_slots_and_the_rest_through_a_new_connection() {
    let mut job = Job::running("a1 b2", "a2 b2", [3, 3, 2]);
    assert_eq!(job.down("b"), ["start 3 in a1", "start 4 in b0"]);
}

#[test]
fn a_host_that_does_not_start_costs_no_restart_and_is_tried_less_and_less() {
    let mut job = Job::running("a1 b1", "a1 b1", [1, 2, 1]);
    assert_eq!(job.down("b"), ["start 2 in b0"]);
    for (process, seconds) in (3..).zip([1, 2, 4, 8, 16, 32, 60, 60]) {
        assert_eq!(job.down("b"), NOTHING);
        let delay = Duration::from_secs(seconds);
        assert_eq!(job.policy.due(), Some(job.now + delay));
        assert_eq!(job.after(delay), [format!("start {process} in b0")]);
    }
    assert_eq!(job.said, ["no b", "no b"]);
    job.hear(Report::HostUp(site("b")));
    assert_eq!(job.down("b"), NOTHING);
}

#[test]
fn a_job_that_is_short_waits_for_three_attempts_but_not_for_a_host_that_never_started() {
    let mut job = Job::running("a1 b1", "a1 b1", [2, 2, 1]);
    job.down("b");
    for _ in 0..2 {
        assert_eq!(job.down("b"), NOTHING);
        assert_eq!(job.after(Duration::from_secs(2)).len(), 1);
    }
    assert_eq!(job.down("b"), ["1: no b", "Close"]);

    let mut job = Job::planned("a1 b1", "a1 b1", [2, 2, 1]);
    assert_eq!(job.down("b"), ["MarkExit(1)", "1: no b", "Close"]);
}

#[test]
fn added_slots_are_filled_up_to_the_most_ranks_and_cost_no_restart() {
    let mut job = Job::running("a1", "a1", [1, 4, 1]);
    let started = ["start 1 in a1", "start 2 in b0", "start 3 in b1"];
    assert_eq!(job.discover("a2 b4"), started);
    assert_eq!(job.said, ["adding 1 rank on a", "adding 2 ranks on b"]);
    assert_eq!(job.kill(1), ["start 4 in a1"]);
    assert_eq!(job.kill(4), NOTHING);
    assert_eq!(job.discover("a2 b4"), NOTHING);
    assert_eq!(job.discover("a2 b4 c1").len(), 1);
}

#[test]
fn a_spent_slot_is_new_again_once_it_has_been_dropped_and_added() {
    let mut job = Job::running("a1 b1", "a1 b1", [1, 99, 0]);
    assert_eq!(job.down("b"), NOTHING);
    assert_eq!(job.discover("a1"), ["release b"]);
    assert_eq!(job.discover("a1 b1"), ["start 2 in b0"]);
}

#[test]
fn ranks_retire_only_when_enough_others_are_members() {
    let mut job = Job::running("a2", "a2", [2, 2, 0]);
    assert_eq!(job.discover("b2"), ["start 2 in b0", "start 3 in b1"]);
    assert_eq!(job.world(2, &[0, 1, 2]), NOTHING);
    assert_eq!(job.world(3, &[0, 1, 2, 3]), ["Retire(0)", "Retire(1)"]);
    assert_eq!(job.exit(0, 0), NOTHING);
    assert_eq!(job.world(4, &[2, 3]), NOTHING);
    assert_eq!(job.after(LEFT_OUT_GRACE), NOTHING);
    assert_eq!(job.after(RETIREMENT_GRACE), ["Dismiss(1)"]);
    assert_eq!(job.kill(1), ["release a"]);
    assert_eq!(job.said, ["adding 2 ranks on b", "retiring 2 ranks on a"]);
    assert_eq!(job.discover("b2 c1"), NOTHING);
    assert_eq!(job.discover("b1 c1"), ["start 4 in c0"]);
}

#[test]
fn a_newcomer_on_a_dropped_host_is_ended_quietly() {
    let mut job = Job::running("a1", "a1", [1, 9, 9]);
    job.discover("a1 b1");
    job.offer(1);
    assert_eq!(job.discover("A1"), ["Dismiss(1)", "waiting []"]);
    assert_eq!(job.kill(1), ["release b"]);
    assert_eq!(job.said, ["adding 1 rank on b"]);
}

proptest! {
    #[test]
    fn whatever_happens_no_slot_is_shared_no_limit_is_passed_and_the_job_ends(
        limits in (1..=3_usize, 3..7_usize, 0..5_usize),
        events in vec((0..9_u8, any::<u16>()), 0..80),
    ) {
        let mut job = Job::running("a2 b1", "a2 b1", limits.into());
        let mut running = BTreeMap::from([(0, ("a", 0)), (1, ("a", 1)), (2, ("b", 0))]);
        let (mut up, mut members) = (BTreeSet::from(["a", "b"]), vec![0, 1, 2]);
        let (mut restarts, mut is_closed, mut has_finished) = (0, false, false);
        let last = std::iter::repeat_n((0, 0), 200);
        for (epoch, (kind, pick)) in (2..).zip(events.into_iter().chain(last)) {
            let Some(&process) = running.keys().nth(pick as usize % running.len().max(1)) else {
                break;
            };
            let host = running[&process].0;
            let report = match kind {
                5 => {
                    running.retain(|_, place| place.0 != host);
                    up.remove(host);
                    Report::HostDown(site(host), Verdict::failure("down"))
                }
                6 | 7 => {
                    let hosts = format!("a{} b{} c{}", pick % 3, pick / 3 % 3, pick / 9 % 3);
                    Report::Discovered(listing(&hosts).into_iter().filter(|it| it.1 > 0).collect())
                }
                _ if up.insert(host) => Report::HostUp(site(host)),
                0 | 1 => {
                    running.remove(&process);
                    let failure = KILLED.filter(|_| kind == 0 || pick % 8 != 0);
                    has_finished |= failure.is_none();
                    Report::Exited { process, failure, lost_peer: false }
                }
                2 => Report::Offer(process, Some("card".into())),
                _ => {
                    members.retain(|&it| running.contains_key(&(it as usize)));
                    if !members.is_empty() && !members.contains(&(process as u64)) {
                        members.push(process as u64);
                    }
                    Report::World(epoch, members.clone())
                }
            };
            job.now += Duration::from_millis(u64::from(pick) / 16);
            job.policy.hear(report, job.now);
            let actions = job.policy.decide(job.now);
            let has_failed = actions.iter().any(|it| matches!(it, Action::Fail(..)));
            for action in actions {
                match action {
                    Action::OrderAt(site, Order::Start(it)) => {
                        let host = ["a", "b", "c"].into_iter().find(|&it| it == site.name).unwrap();
                        prop_assert!(!is_closed && !running.values().any(|&at| at == (host, it.slot)));
                        prop_assert!(0 < it.rank && it.rank < it.size);
                        prop_assert!(it.slot < it.slots && it.slots <= it.size);
                        prop_assert!(running.insert(it.process, (host, it.slot)).is_none());
                    }
                    Action::OrderAt(site, Order::Release) => {
                        prop_assert!(running.values().all(|place| place.0 != site.name));
                        up.remove(&*site.name);
                    }
                    Action::Order(Order::Close) => {
                        prop_assert!(has_failed || has_finished);
                        is_closed = true;
                    }
                    Action::Say(text) if text.contains("(restart ") => restarts += 1,
                    _ => {}
                }
            }
            // Attempts on a host that did not start are announced too, but cost nothing.
            prop_assert!(limits.2 > 0 || restarts == 0);
            prop_assert!(job.policy.due().is_none_or(|due| due > job.now));
        }
        prop_assert!(is_closed && running.is_empty());
    }
}
