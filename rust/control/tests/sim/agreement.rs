//! Calls give right results, and ranks that differ all hear how.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use alcoll_core::{ErrorKind, Kind, Op, Result};

use crate::calls::*;
use crate::job::{Job, Options};

async fn every_call(world: Comm) -> Result<()> {
    sum(&world, 5).await?;
    gather(&world).await?;
    broadcast(&world, world.size() / 2).await?;
    let third = split(&world, world.rank() % 3, -(world.rank() as i64)).await?;
    assert_eq!(third.rank(), (world.size() - 1 - world.rank()) / 3);
    sum(&third, 2).await?;
    barrier(&world).await
}

#[test]
fn calls_are_right_at_every_size() {
    for size in (1..=35).chain([1024]) {
        Job::new(Options::new(size, size as u64), every_call).succeed();
    }
}

#[test]
fn calls_are_right_across_hosts() {
    for (size, hosts) in [(3, 2), (4, 2), (7, 3), (9, 8), (40, 5), (1024, 128)] {
        Job::new(
            Options {
                hosts,
                ..Options::new(size, 1)
            },
            every_call,
        )
        .succeed();
    }
}

#[test]
fn small_calls_travel_with_their_signatures() {
    let main = |world: Comm| async move {
        sum(&world, 5).await?;
        let odd = usize::from(world.rank() == 1);
        assert!(sum(&world, 4 + odd).await.unwrap_err().is_harmless());
        gather(&world).await?;
        broadcast(&world, world.size() / 2).await
    };
    for (size, hosts) in (2..=20)
        .map(|size| (size, 0))
        .chain([(7, 3), (100, 0), (256, 8)])
    {
        let options = Options {
            hosts,
            ..Options::new(size, size as u64)
        };
        // At the first, only some ranks' part of the allgather is inline.
        let [mixed, all] = [4, 20].map(|bytes| {
            let mut job = Job::new(options, main);
            job.fabric.inline_limit.store(bytes * (size - 1), SeqCst);
            job.succeed();
            job.fabric.collectives()
        });
        let communicators = 1 + if hosts > 0 { hosts + 1 } else { 0 };
        assert!(
            all == communicators && mixed > all,
            "{size} ranks: {all}, {mixed}"
        );
    }
}

#[test]
fn every_rank_hears_of_one_that_differs_and_goes_on() {
    let small = (2..=13).flat_map(|size| (0..size).map(move |odd| (size, odd)));
    for (size, odd) in small.chain([(1024, 700)]) {
        let main = move |world: Comm| async move {
            let error = sum(&world, 4 + usize::from(world.rank() == odd))
                .await
                .unwrap_err();
            let line = error
                .message()
                .lines()
                .find(|line| line.contains("int32[5]"));
            assert!(
                error.is_harmless() && line.unwrap().contains(&format!("rank {odd}:")),
                "{error}"
            );
            sum(&world, 4).await
        };
        Job::new(Options::new(size, odd as u64), main).succeed();
    }
}

#[test]
fn a_rank_that_rejects_its_call_and_leaves_has_said_why() {
    for (size, seed) in [2, 3, 8, 50].into_iter().zip(0..) {
        let main = |world: Comm| async move {
            if world.rank() == 1 {
                world.reject(Kind::Barrier, "allreduce got a banana");
                world.backend().leave(None);
                return Ok(());
            }
            sum(&world, 1).await
        };
        let mut job = Job::new(Options::new(size, seed), main);
        job.run_until(Job::has_ended);
        job.outcomes.remove(1);
        for outcome in &job.outcomes {
            let error = outcome.clone().unwrap().unwrap_err();
            assert!(
                error.kind() == ErrorKind::Mismatch && error.message().contains("banana"),
                "{error}"
            );
        }
    }
}

#[test]
fn the_engine_advances_calls_that_ranks_have_queued_in_different_orders() {
    let main = |world: Comm| async move {
        let mut comms = [split(&world, 0, 0).await?, world.clone()];
        comms.rotate_left(world.rank() % 2);
        let mut values = [[1], [2], [3], [4]];
        let mut requests = Vec::new();
        for (comm, values) in comms.iter().cycle().zip(&mut values) {
            // SAFETY: the values outlive the wait below.
            requests
                .push(unsafe { submit(comm, Kind::Allreduce { op: Op::Sum }, values) }?.attend());
        }
        sleep(|| requests.iter().all(|request| request.test())).await;
        requests
            .iter()
            .try_for_each(|request| request.take().map(drop))?;
        let half = world.size() as i32 / 2;
        assert_eq!(values, [[3 * half], [3 * half], [7 * half], [7 * half]]);
        Ok(())
    };
    for size in [2, 10, 1024] {
        Job::new(Options::new(size, 3), main).succeed();
    }
}

#[test]
fn a_call_that_has_ended_needs_no_more_of_its_rank() {
    for seed in 0..20 {
        let through = Arc::new(AtomicUsize::new(0));
        let main = move |world: Comm| {
            let through = through.clone();
            async move {
                barrier(&world).await?;
                through.fetch_add(1, SeqCst);
                sleep(|| through.load(SeqCst) == world.size()).await;
                Ok(())
            }
        };
        Job::new(Options::new(11, seed), main).succeed();
    }
}
