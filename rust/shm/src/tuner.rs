//! Finds the fastest route for calls of one kind and size, by timing them.
//!
//! Which that is depends on the CPU, on whether the cores share a cache, on the size of the pages,
//! and on who touched the data last. All of these can change while a job runs.

/// The calls that a route gets when it is tried, and by the fastest of which it is judged. The first
/// ones pay for the change of route, and any may be preempted.
const TRIAL: usize = 4;

/// The share of the time that may be lost to trying a slower route.
const BUDGET: f32 = 0.01;

/// The fewest and the most calls between two trials of a route.
const INTERVALS: (f32, f32) = (32.0, 1024.0);

#[derive(Clone, Copy)]
struct Record {
    /// The latest first.
    costs: [f32; TRIAL],
    /// Calls since the route was last taken.
    age: usize,
    /// Calls in a row on it.
    run: usize,
    /// Whether it was last taken for more than a trial. If a few slow calls have cost it the lead,
    /// it soon gets another.
    was_leader: bool,
}

/// Routes are numbers. A call's cost may come after the next call's route has been chosen.
pub struct Tuner {
    records: [Record; 3],
    trial: usize,
}

impl Tuner {
    /// Calls that leave nothing in the caches are long, and fewer say enough.
    pub fn new(is_beyond_cache: bool) -> Self {
        let untried = Record {
            costs: [f32::INFINITY; TRIAL],
            age: usize::MAX,
            run: 0,
            was_leader: false,
        };
        Self {
            records: [untried; 3],
            trial: if is_beyond_cache { 2 } else { TRIAL },
        }
    }

    fn cost(&self, route: usize) -> f32 {
        let costs = self.records[route].costs[..self.trial].iter();
        costs.copied().fold(f32::INFINITY, f32::min)
    }

    /// One of the first `routes`.
    pub fn choose(&mut self, routes: usize) -> usize {
        let route = self.next(routes);
        for (each, record) in self.records.iter_mut().enumerate() {
            if each == route {
                (record.age, record.run) = (0, record.run + 1);
                record.was_leader = record.run > self.trial;
            } else {
                (record.age, record.run) = (record.age.saturating_add(1), 0);
            }
        }
        route
    }

    fn next(&self, routes: usize) -> usize {
        let fastest = (0..routes).min_by(|&a, &b| self.cost(a).total_cmp(&self.cost(b)));
        let fastest = fastest.expect("there is a route");
        let is_on_trial = |&route: &usize| (1..self.trial).contains(&self.records[route].run);
        let is_due = |&route: &usize| {
            let Record {
                age, was_leader, ..
            } = self.records[route];
            let excess = self.cost(route) / self.cost(fastest) - 1.0;
            // Not a number while no route has been timed, which `max` drops.
            #[allow(clippy::manual_clamp)]
            let interval = (self.trial as f32 * excess / BUDGET)
                .max(INTERVALS.0)
                .min(INTERVALS.1);
            age as f32 >= interval || (was_leader && age >= 2 * self.trial)
        };
        ((0..routes).find(is_on_trial))
            .or_else(|| (0..routes).find(is_due))
            .unwrap_or(fastest)
    }

    /// `cost` is above zero, in any unit.
    pub fn record(&mut self, route: usize, cost: f32) {
        let costs = &mut self.records[route].costs;
        costs.rotate_right(1);
        costs[0] = cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean cost of that many calls.
    fn run(tuner: &mut Tuner, costs: &[f32], calls: usize) -> f32 {
        let call = |_| {
            let route = tuner.choose(costs.len());
            tuner.record(route, costs[route]);
            costs[route]
        };
        (0..calls).map(call).sum::<f32>() / calls as f32
    }

    #[test]
    fn it_follows_the_fastest_route_at_little_cost() {
        let mut tuner = Tuner::new(false);
        for costs in [[1.0, 1.1, 3.0], [4.0, 2.0, 1.0], [1.5, 1.0, 1.2]] {
            run(&mut tuner, &costs, 1100);
            let mean = run(&mut tuner, &costs, 10_000);
            assert!((1.0..1.025).contains(&mean), "{mean} for {costs:?}");
        }
    }

    #[test]
    fn a_trial_of_each_finds_it_and_slow_calls_do_not_lose_it_for_long() {
        let (mut tuner, costs) = (Tuner::new(false), [2.0, 1.0, 3.0]);
        run(&mut tuner, &costs, 3 * TRIAL);
        assert_eq!(run(&mut tuner, &costs, 5), 1.0);
        (1..TRIAL).for_each(|_| tuner.record(1, 100.0));
        assert_eq!(run(&mut tuner, &costs, 5), 1.0);
        (0..TRIAL).for_each(|_| tuner.record(1, 100.0));
        assert_eq!(run(&mut tuner, &costs, 2 * TRIAL), 2.0);
        assert_eq!(run(&mut tuner, &costs, TRIAL), 1.0);
    }

    #[test]
    fn a_route_that_is_not_offered_is_not_taken() {
        let mut tuner = Tuner::new(false);
        run(&mut tuner, &[2.0, 3.0, 1.0], 101);
        assert!(run(&mut tuner, &[2.0, 3.0], 1000) >= 2.0);
    }
}
