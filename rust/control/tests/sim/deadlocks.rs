//! Ranks that are blocked on each other raise, and no others do.

use std::collections::HashMap;
use std::sync::Arc;

use alcoll_core::{ErrorKind, Kind, Result, Task, poll, set_census};

use crate::calls::{Comm, split, submit};
use crate::job::{Job, Options};
use crate::network::Random;

/// Ten seconds.
const DEADLINE_AUDITS: usize = 200;
/// An audit comes about as often as bytes arrive, which makes every link a slow one.
const AUDIT_TICKS: usize = 4;

/// The communicators of each program: the world, a dup, and the ranks of one parity.
const WORLD: usize = 0;
const DUP: usize = 1;
const HALF: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Step {
    Call(usize, Kind),
    /// Reads nothing for that many audits.
    Compute(usize),
    /// A barrier that stays in flight after a signal has ended the wait, that many audits later.
    Interrupted(usize, usize),
}

type Programs = Vec<Vec<Step>>;

fn barrier(comm: usize) -> Step {
    Step::Call(comm, Kind::Barrier)
}

fn send(to: usize, tag: u64) -> Step {
    Step::Call(WORLD, Kind::Send { to, tag })
}

fn recv(from: usize, tag: u64) -> Step {
    Step::Call(WORLD, Kind::Recv { from, tag })
}

/// Waits as a thread with no time limit does, until a signal comes after that many audits.
async fn wait(comm: &Comm, task: &mut Task<'_>, mut audits: usize) -> Result<()> {
    let mut waiting = comm.waiting();
    poll::until(|cx| {
        let result = task.poll(cx).map(|result| result.map(drop));
        if result.is_none() && cx.is_audit() {
            waiting.tick(cx.take_stall());
            audits -= 1;
        }
        result.or((audits == 0).then_some(Ok(())))
    })
    .await
}

async fn run(world: Comm, programs: Arc<Programs>) -> Result<()> {
    let (dup, half) = (
        split(&world, 0, 0).await?,
        split(&world, world.rank() % 2, 0).await?,
    );
    let (comms, mut value) = ([world.clone(), dup, half], [7]);
    let mut in_flight = Vec::new();
    for &step in &programs[world.rank()] {
        match step {
            Step::Call(comm, kind) => {
                // SAFETY: the value outlives the task.
                let mut task = unsafe { submit(&comms[comm], kind, &mut value) }?;
                wait(&comms[comm], &mut task, usize::MAX).await?;
            }
            Step::Compute(mut audits) => {
                poll::until(|cx| {
                    audits -= usize::from(cx.is_audit());
                    (audits == 0).then_some(())
                })
                .await;
            }
            Step::Interrupted(comm, audits) => {
                // SAFETY: a barrier has no values.
                let mut task = unsafe { submit(&comms[comm], Kind::Barrier, &mut []) }?;
                wait(&comms[comm], &mut task, audits).await?;
                in_flight.push(task);
            }
        }
    }
    for task in &mut in_flight {
        wait(&world, task, usize::MAX).await?;
    }
    Ok(())
}

fn start(options: Options, programs: &Programs) -> Job {
    set_census(|_| true);
    let programs = Arc::new(programs.clone());
    let mut job = Job::new(options, move |world| run(world, programs.clone()));
    job.audit_ticks = AUDIT_TICKS;
    job
}

/// Gives the error of each of `ranks`, which must all name a deadlock in time.
fn errors(job: &mut Job, ranks: &[usize]) -> Vec<String> {
    let has_raised = |job: &Job| ranks.iter().all(|&rank| job.outcomes[rank].is_some());
    for _ in 0..DEADLINE_AUDITS * AUDIT_TICKS {
        (!has_raised(job)).then(|| job.tick());
    }
    let error = |&rank: &usize| match &job.outcomes[rank] {
        Some(Err(error)) if error.kind() == ErrorKind::Deadlock => error.to_string(),
        other => panic!("rank {rank}, seed {}: {other:?}", job.options.seed),
    };
    ranks.iter().map(error).collect()
}

/// The ranks that never end, by running the programs on paper. Sends do not wait.
fn stuck(programs: &Programs) -> Vec<usize> {
    let size = programs.len();
    let (mut places, mut mail) = (vec![0; size], HashMap::<_, usize>::new());
    loop {
        let before = places.clone();
        for rank in 0..size {
            match programs[rank].get(places[rank]) {
                Some(&Step::Call(_, Kind::Send { to, tag })) => {
                    *mail.entry((rank, to, tag)).or_default() += 1
                }
                Some(&Step::Call(_, Kind::Recv { from, tag })) => {
                    match mail.get_mut(&(from, rank, tag)) {
                        Some(count @ 1..) => *count -= 1,
                        _ => continue,
                    }
                }
                Some(&Step::Call(comm, _)) => {
                    let members = (0..size).filter(|other| comm != HALF || other % 2 == rank % 2);
                    let is_there = |other: usize| matches!(programs[other].get(places[other]), Some(&Step::Call(at, Kind::Barrier)) if at == comm);
                    if members.clone().all(is_there) {
                        members.for_each(|member| places[member] += 1);
                    }
                    continue;
                }
                Some(_) => (),
                None => continue,
            }
            places[rank] += 1;
        }
        if places == before {
            return (0..size)
                .filter(|&it| places[it] < programs[it].len())
                .collect();
        }
    }
}

/// Calls that all ranks make in one order, until a few swap two of theirs.
fn random_programs(size: usize, random: &mut Random) -> Programs {
    let mut programs = vec![Vec::new(); size];
    for _ in 0..3 + random.below(8) {
        match random.below(5) {
            comm @ (WORLD | DUP | HALF) => {
                programs.iter_mut().for_each(|it| it.push(barrier(comm)))
            }
            _ => {
                for _ in 0..size.min(12) {
                    let (from, to, tag) = (
                        random.below(size),
                        random.below(size),
                        random.below(2) as u64,
                    );
                    programs[from].push(send(to, tag));
                    programs[to].push(recv(from, tag));
                }
            }
        }
    }
    for _ in 0..random.below(4) {
        let program = &mut programs[random.below(size)];
        if program.len() > 1 {
            let place = random.below(program.len() - 1);
            program.swap(place, place + 1);
        }
    }
    programs
}

fn random_options(size: usize, seed: u64) -> Options {
    Options {
        lingers: seed.is_multiple_of(3),
        hosts: if seed % 4 == 1 && size > 3 { 2 } else { 0 },
        ..Options::new(size, seed)
    }
}

#[test]
fn exactly_the_ranks_that_are_stuck_raise() {
    let mut deadlocks = 0;
    for seed in 0..160 {
        let size = [1, 2, 3, 4, 5, 7, 9, 24][seed as usize % 8];
        let programs = random_programs(size, &mut Random(seed));
        let (mut job, stuck) = (
            start(random_options(size, seed / 8 + seed), &programs),
            stuck(&programs),
        );
        errors(&mut job, &stuck);
        job.run_until(Job::has_ended);
        for rank in (0..size).filter(|rank| !stuck.contains(rank)) {
            assert!(
                matches!(job.outcomes[rank], Some(Ok(()))),
                "seed {seed}, rank {rank}"
            );
        }
        deadlocks += usize::from(!stuck.is_empty());
    }
    assert!((30..130).contains(&deadlocks), "{deadlocks}");
}

#[test]
fn ranks_that_compute_cause_no_alarm_and_hide_no_deadlock() {
    for seed in 0..80 {
        let (size, random) = ([2, 3, 4, 6, 20][seed as usize % 5], &mut Random(!seed));
        let mut programs = random_programs(size, random);
        for _ in 0..3 {
            let program = &mut programs[random.below(size)];
            program.insert(
                random.below(program.len() + 1),
                Step::Compute(30 + random.below(150)),
            );
        }
        let mut job = start(random_options(size, seed), &programs);
        if stuck(&programs).is_empty() {
            job.succeed();
            continue;
        }
        job.run_until(Job::has_ended);
        let mut errors = job
            .outcomes
            .iter()
            .flatten()
            .filter_map(|it| it.as_ref().err());
        assert!(
            errors.any(|it| it.kind() == ErrorKind::Deadlock),
            "seed {seed}"
        );
    }
}

/// Ranks 0 and 1 wait in opposite orders, but rank 0 stops waiting, and its news may never leave.
#[test]
fn a_stale_report_causes_no_alarm() {
    for seed in 0..60 {
        let first = [
            Step::Interrupted(DUP, 44 + seed as usize / 2),
            Step::Compute(200),
            barrier(WORLD),
        ];
        let programs = vec![first.into(), vec![barrier(WORLD), barrier(DUP)]];
        start(Options::new(2, seed), &programs).succeed();
    }
}

/// With three ranks, reports go round the link that holds up the message.
#[test]
fn a_message_on_a_slow_link_causes_no_alarm() {
    let programs = vec![
        vec![send(1, 0), recv(2, 0)],
        vec![recv(0, 0), send(2, 0)],
        vec![recv(1, 0), send(0, 0)],
    ];
    for seed in 0..5 {
        let (options, programs) = (Options::new(3, seed), Arc::new(programs.clone()));
        set_census(|_| true);
        let mut job = Job::new(options, move |world| run(world, programs.clone()));
        alcoll_core::lock(&job.network).slow_link = Some(1);
        job.audit_ticks = 2;
        job.patience *= 4;
        job.succeed();
    }
}

#[test]
fn a_cycle_is_found_among_ranks_that_compute_or_have_left() {
    let ring = [3, 40, 21];
    let mut programs: Programs = (0..60)
        .map(|rank| vec![Step::Compute(5000); rank % 2])
        .collect();
    for (place, &rank) in ring.iter().enumerate() {
        programs[rank] = vec![recv(ring[(place + 1) % 3], 5)];
    }
    programs[52] = vec![recv(21, 0)];
    for error in errors(&mut start(Options::new(60, 1), &programs), &[3, 21, 40, 52]) {
        let lines: Vec<_> = error.lines().take(5).collect();
        assert_eq!(
            lines,
            [
                "deadlock: ranks 3, 21, 40, 52 wait for each other",
                "  rank 3:  recv(int32[1], src=40, tag=5) on communicator \"world\", waits for rank 40",
                "  rank 21: recv(int32[1], src=3, tag=5) on communicator \"world\", waits for rank 3",
                "  rank 40: recv(int32[1], src=21, tag=5) on communicator \"world\", waits for rank 21",
                "  rank 52: recv(int32[1], src=21, tag=0) on communicator \"world\", waits for rank 21",
            ]
        );
    }
}

#[test]
fn a_long_cycle_has_a_short_error() {
    let size = 100;
    let programs = (0..size)
        .map(|rank| vec![recv((rank + 37) % size, 0)])
        .collect();
    let all: Vec<_> = (0..size).collect();
    for error in errors(&mut start(Options::new(size, 2), &programs), &all) {
        assert!(error.starts_with("deadlock: ranks 0-99 wait"), "{error}");
        assert!(
            error.contains("more calls") && error.len() < 2048,
            "{error}"
        );
    }
}

/// The frames that the busiest rank sends in a job with those programs, beyond those of an idle one.
fn most_frames(job: &Job, size: usize) -> usize {
    let mut idle = start(Options::new(size, 0), &vec![Vec::new(); size]);
    idle.succeed();
    let pairs = job.frames().into_iter().zip(idle.frames());
    pairs
        .map(|(all, idle)| all.saturating_sub(idle))
        .max()
        .unwrap_or(0)
}

/// Rank 70 is on another communicator than the rest. Each rank has that many `neighbours`.
fn one_rank_is_named(size: usize, neighbours: usize) {
    let programs = (0..size).map(|rank| vec![barrier(if rank == 70 { DUP } else { WORLD })]);
    let mut job = start(Options::new(size, 3), &programs.collect());
    let rest = format!("ranks 0-69, 71-{}", size - 1);
    for error in errors(&mut job, &(0..size).collect::<Vec<_>>()) {
        let lines: Vec<_> = error.lines().collect();
        assert_eq!(
            lines[0],
            format!("deadlock: ranks 0-{} wait for each other", size - 1)
        );
        assert_eq!(
            lines[1],
            format!("  {rest}: barrier(), call 3 of communicator \"world\", waits for rank 70")
        );
        let odd = format!("barrier(), call 1 of communicator \"world/split1:0\", waits for {rest}");
        assert_eq!(
            lines[2].strip_prefix("  rank 70:").map(str::trim),
            Some(&*odd)
        );
    }
    let frames = most_frames(&job, size);
    assert!(frames <= neighbours * 30, "{frames}");
}

#[test]
fn one_rank_of_128_is_named_with_few_frames() {
    one_rank_is_named(128, 21);
}

#[test]
#[ignore = "takes a minute"]
fn one_rank_of_1024_is_named_with_few_frames() {
    one_rank_is_named(1024, 27);
}

#[test]
fn waiting_for_a_late_rank_costs_the_same_however_long_it_takes() {
    let size = 64;
    let frames = [130, 500].map(|audits| {
        let mut programs = vec![vec![barrier(WORLD)]; size];
        programs[9].insert(0, Step::Compute(audits));
        let mut job = start(Options::new(size, 4), &programs);
        job.succeed();
        most_frames(&job, size)
    });
    // A rank has 19 neighbours, and also tells them who is late.
    assert!(frames.iter().all(|&it| it <= 19 * 12), "{frames:?}");
    assert!(frames[1] <= frames[0] + 19, "{frames:?}");
}
