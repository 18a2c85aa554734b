//! Whole jobs in one thread, which lose ranks and links at steps that come from a seed.
//!
//! `REGROUP_SCHEDULES` says how many random ones to run, and `REGROUP_SEED` where to begin.

mod job;
mod network;

use std::time::Duration;

use fastrand::Rng;
use job::{Fault, Job, Victim};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

/// The steps of a regroup among that many ranks, of which one has been killed.
fn steps(size: usize) -> usize {
    let mut job = Job::new(size, 0, vec![(0, Fault::Kill(Victim::Process(1)))]);
    job.run();
    job.steps
}

#[test]
fn a_rank_is_killed_at_every_step() {
    for size in 3..=6 {
        for step in 0..steps(size) + 4 {
            for (victim, seed) in (0..size).flat_map(|it| [0, 1, 2].map(|seed| (it, seed))) {
                let kill = |process| Fault::Kill(Victim::Process(process));
                let mut job = Job::new(size, seed, vec![(0, kill(1)), (step, kill(victim))]);
                job.run();
                job.check_that_only_the_dead_are_lost();
            }
        }
    }
}

#[test]
fn every_partition_at_every_step_leaves_the_right_side() {
    for size in 3..=6 {
        for step in 0..steps(size) {
            for side in 1..1usize << (size - 1) {
                let side: Vec<_> = (0..size).map(|it| side >> it & 1 == 1).collect();
                let faults = vec![(0, Fault::Alarm), (step, Fault::Partition(side.clone()))];
                let mut job = Job::new(size, step as u64, faults);
                job.run();
                let with_first: Vec<_> = (0..size).filter(|&it| side[it] == side[0]).collect();
                let winners = match 2 * with_first.len() >= size {
                    true => with_first,
                    false => (0..size).filter(|&it| side[it] != side[0]).collect(),
                };
                assert_eq!(job.members(), winners, "{side:?} at step {step}");
            }
        }
    }
}

#[test]
fn of_two_followers_that_cannot_reach_each_other_one_is_dropped() {
    let mut job = Job::new(5, 0, vec![(0, Fault::Cut(2, 3))]);
    job.run();
    assert_eq!(job.members(), [0, 1, 2, 4]);
}

/// Each side outnumbers the ranks that it cannot reach, once those that reach both have died.
#[test]
fn voters_that_die_do_not_hand_a_quorum_to_the_other_side() {
    for (step, seed) in (0..120).flat_map(|it| [0, 1, 2].map(|seed| (it, seed))) {
        let cuts = [0, 1]
            .into_iter()
            .flat_map(|a| [4, 5, 6].map(|b| (0, Fault::Cut(a, b))));
        let kills = [2, 3].map(|it| (step, Fault::Kill(Victim::Process(it))));
        Job::new(7, seed, cuts.chain(kills).collect()).run();
    }
}

/// They may have gone on by themselves before they died, and before the link came back.
#[test]
fn deaths_do_not_count_if_any_rank_was_cut_off_from_the_dead() {
    for witness in [3, 4] {
        let faults = [
            Fault::WasCutOff(witness, vec![0, 1, 2]),
            Fault::KillRange(0..3),
        ];
        let mut job = Job::new(5, 0, faults.map(|it| (0, it)).into());
        job.run();
        assert!(job.members().is_empty());
    }
}

#[test]
fn a_regroup_takes_few_letters_and_no_timeout() {
    for size in [4, 64, 1024] {
        let mut job = Job::new(size, 0, vec![(0, Fault::Kill(Victim::Process(0)))]);
        job.run();
        assert!(job.steps < 12 * size, "{} letters for {size}", job.steps);
        assert!(job.settled_at < Duration::from_millis(200));
    }
}

fn random_fault(random: &mut Rng, size: usize, kinds: u32) -> Fault {
    let victim = match random.u32(..4) {
        0 => Victim::Sender,
        1 => Victim::Receiver,
        2 => Victim::Lowest,
        _ => Victim::Process(random.usize(..size)),
    };
    let pause = Duration::from_millis([300, 3_000, 12_000, 60_000][random.usize(..4)]);
    let (a, b) = (random.usize(..size), random.usize(..size));
    match random.u32(..kinds) {
        0..=2 => Fault::Kill(victim),
        3 => Fault::KillRange(a..(a + 1 + b / 2).min(size)),
        4 => Fault::Newcomer,
        5 => Fault::Freeze(victim, pause),
        6 => Fault::Dawdle(victim, pause),
        7 => Fault::Cut(a, b),
        8 => Fault::Partition(
            (0..size)
                .map(|it| (a.min(b)..=a.max(b)).contains(&it))
                .collect(),
        ),
        _ => Fault::Barrier((0..size).map(|_| random.u8(..3)).collect()),
    }
}

#[test]
fn random_schedules_give_one_world_and_no_hang() {
    let first = setting("REGROUP_SEED", 0);
    let (mut going_on, mut count) = (0, 0);
    for seed in first..first + setting("REGROUP_SCHEDULES", 1_000) {
        let mut random = Rng::with_seed(seed);
        let size = match seed % 1_000 {
            0 => 1_024,
            1..=4 => random.usize(65..=300),
            5..=50 => random.usize(10..=64),
            _ => random.usize(2..=9),
        };
        let has_only_deaths = random.u32(..3) == 0;
        let kinds = if has_only_deaths { 5 } else { 10 };
        let (mut faults, mut step) = (vec![(0, Fault::Alarm)], 0);
        for _ in 0..random.usize(1..=6) {
            faults.push((step, random_fault(&mut random, size, kinds)));
            step += random.usize(..4 * size);
        }
        let mut job = Job::new(size, seed, faults);
        job.run();
        if has_only_deaths {
            job.check_that_only_the_dead_are_lost();
        }
        (going_on, count) = (going_on + usize::from(!job.members().is_empty()), count + 1);
    }
    println!("{going_on} of {count} jobs went on");
    assert!(count < 100 || going_on > count * 3 / 4);
}
