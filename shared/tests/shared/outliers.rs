//! Rounds with and without wild updates, against the plain weighted mean of the others.

use covey_shared::encoding::{Aggregate, Bounded, Contribution, Failure, Outliers, allowance};
use covey_shared::task::Task;
use covey_shared::weights::{Shape, Tensor};
use covey_shared::{CohortId, ENCODING_REVISION};
use rand::RngExt;

use crate::encoding::Rounds;

const TRAINED: usize = 100;
const LENGTH: usize = TRAINED + 4;

/// A client's examples, and the lengths of its update's trained values and running statistics.
type Client = (u64, f64, f64);
const NORMAL: Client = (64, 1.0, 0.5);

struct Run {
    task: Task,
    rounds: Rounds,
    round: u32,
    revision: u16,
}

struct Closed {
    bounded: Bounded,
    aggregate: Aggregate,
    /// Each client's update.
    updates: Vec<Vec<f32>>,
}

impl Closed {
    /// The L2 distance of the mean from the plain one of these clients, and the length of that.
    fn distance(&self, clients: &[Client]) -> (f64, f64) {
        let total: u64 = clients.iter().map(|client| client.0).sum();
        let plain = |at: usize| {
            let each = clients.iter().zip(&self.updates);
            each.map(|(client, update)| client.0 as f64 * f64::from(update[at])).sum::<f64>()
                / total as f64
        };
        let gap = |at: usize| self.aggregate.sum[at] / self.aggregate.weight - plain(at);
        ((0..LENGTH).map(gap).fold(0.0, f64::hypot), (0..LENGTH).map(plain).fold(0.0, f64::hypot))
    }
}

impl Run {
    fn new(settings: &str, revision: u16) -> Self {
        let text = format!("name = 't'\nmodel = 'm'\n{settings}");
        let tensors = [(0..TRAINED, false), (TRAINED..LENGTH, true)];
        let shape = Shape(tensors.map(|(range, statistic)| Tensor { range, statistic }).into());
        let rounds = Rounds { shape, ..Rounds::new(1) };
        Self { task: Task::from_toml(&text).unwrap(), rounds, round: 1, revision }
    }

    fn update(&mut self, (_, trained, statistics): Client) -> Vec<f32> {
        let mut draw = |count: usize, length: f64| {
            let values = Vec::from_iter((0..count).map(|_| self.rounds.rng.random_range(0.0..1.0)));
            let norm = values.iter().copied().fold(0.0, f64::hypot);
            Vec::from_iter(values.iter().map(|value| (value / norm * length) as f32))
        };
        [draw(TRAINED, trained), draw(LENGTH - TRAINED, statistics)].concat()
    }

    fn close(&mut self, clients: &[Client]) -> Result<Closed, Outliers> {
        let updates = Vec::from_iter(clients.iter().map(|&client| self.update(client)));
        let (scale, statistics) = (self.rounds.scale, self.rounds.shape.statistics());
        let contribution = |(&(examples, ..), update): (&Client, &Vec<f32>)| {
            (Contribution::new(update.clone(), examples, None, Some(0.5), Some(0.5)).unwrap())
                .with_statistics(statistics.clone())
                .with_allowance(allowance(&self.task.train, examples.div_ceil(32)))
        };
        let contributions = Vec::from_iter(clients.iter().zip(&updates).map(contribution));
        let (cohort, size) = (CohortId(self.rounds.rng.random()), clients.len() as u32);
        let encoding = self.task.encoding(&self.rounds.shape, scale, cohort, size, self.revision);
        let mut aggregate = self.rounds.sum_in(encoding.unwrap(), &contributions).unwrap();
        let (task, round, weights) = (&self.task, self.round, &[1.0; LENGTH]);
        let bounded = aggregate.close_exact(task.closing(round, scale, weights, &statistics));
        self.rounds.scale = aggregate.next;
        self.round += u32::from(bounded.is_ok());
        Ok(Closed { bounded: bounded?, aggregate, updates })
    }

    fn assert_plain(&mut self, clients: &[Client]) {
        let closed = self.close(clients).unwrap();
        let (distance, length) = closed.distance(clients);
        assert_eq!(closed.bounded, Bounded::default(), "before round {}", self.round);
        assert!(distance <= 1e-3 * length, "{distance} before round {}", self.round);
    }
}

#[test]
fn a_client_with_far_more_data_is_no_outlier() {
    // Every gradient has the same direction, which makes the longest updates that there can be.
    let client = |examples: u64| {
        let steps = examples.div_ceil(32);
        (examples, 0.01 * steps as f64, 1.0 - 0.9f64.powi(steps as i32))
    };
    let mut run = Run::new("", ENCODING_REVISION);
    for counts in [[1, 20, 100_000], [5, 5, 5], [5, 5, 5], [40, 7, 30_000], [9000, 9000, 1]] {
        let closed = run.close(&counts.map(client)).unwrap();
        assert_eq!(closed.bounded, Bounded::default(), "{counts:?}");
    }
}

#[test]
fn the_bounds_follow_the_learning_rate_and_new_settings() {
    for revision in [0, ENCODING_REVISION] {
        let mut run = Run::new("[schedule]\nwarmup = 40", revision);
        (1..=40).for_each(|round| run.assert_plain(&[(64, f64::from(round), 0.5); 5]));
    }
    let mut run = Run::new("[schedule]\nwarmup = 1000", ENCODING_REVISION);
    run.assert_plain(&[(64, 0.001, 0.5); 5]);
    run.task.schedule.warmup = 0;
    run.assert_plain(&[NORMAL; 5]);
    run.task.train.epochs = 50;
    run.assert_plain(&[(64, 100.0, 1.0); 5]);
}

#[test]
fn the_few_clients_that_a_trained_model_still_gets_wrong_are_heard() {
    let (sure, wrong) = ((1, 1e-7, 0.0), (1, 0.05, 0.0));
    let mut run = Run::new("", ENCODING_REVISION);
    for round in 0..100 {
        let last = if round % 25 == 0 { wrong } else { sure };
        let closed = run.close(&[sure, sure, sure, (1, 0.0, 0.0), last]).unwrap();
        assert_eq!(closed.bounded, Bounded::default(), "round {round}");
    }
}

#[test]
fn outliers_move_the_mean_by_less_than_a_normal_step() {
    for factor in [100.0, 255.0, 1e6, 1e18, 1e36] {
        for wild in [(64, factor, 0.5), (64, 1.0, factor)] {
            for (history, normal) in [(0, 4), (0, 3), (10, 4), (10, 3)] {
                let mut run = Run::new("", ENCODING_REVISION);
                (0..history).for_each(|_| run.assert_plain(&[NORMAL; 5]));
                let clients: [Client; 5] =
                    std::array::from_fn(|at| if at < normal { NORMAL } else { wild });
                if history == 0 {
                    assert!(run.close(&clients).is_err(), "nobody knew a bound");
                }
                for _ in 0..30 {
                    let closed = run.close(&clients).unwrap();
                    let (distance, length) = closed.distance(&clients[..normal]);
                    assert!(distance < 2.0 * length, "{distance} for {wild:?} after {history}");
                    assert_eq!(closed.bounded.outliers as usize, 5 - normal);
                }
                run.assert_plain(&[NORMAL; 5]);
            }
        }
    }
}

#[test]
fn an_outliers_own_count_does_not_show_between_the_totals() {
    let mut run = Run::new("", ENCODING_REVISION);
    run.assert_plain(&[NORMAL; 3]);
    let Closed { aggregate, .. } = run.close(&[NORMAL, NORMAL, (37, 1e9, 0.5)]).unwrap();
    assert_eq!((aggregate.examples, aggregate.weight, aggregate.loss), (128, 128.0, Some(0.5)));
}

#[test]
fn the_mean_is_bounded_when_clients_keep_to_no_bound() {
    for factor in [255.0, 1e6, 1e18] {
        let mut run = Run::new("", 0);
        (0..10).for_each(|_| run.assert_plain(&[NORMAL; 5]));
        let mut scaled = 0;
        for _ in 0..30 {
            let closed = run.close(&[NORMAL, NORMAL, NORMAL, NORMAL, (64, factor, 0.5)]).unwrap();
            let step = closed.aggregate.sum.iter().map(|sum| sum / closed.aggregate.weight);
            assert!(step.fold(0.0, f64::hypot) < 2.0, "for {factor}");
            scaled += u32::from(closed.bounded.scaled_by.is_some());
        }
        // An update that is far beyond the encoding's range loses all its weight to that.
        assert!(scaled > 0 || factor > 1e6, "for {factor}");
        run.assert_plain(&[NORMAL; 5]);
    }
}

#[test]
fn a_lasting_rise_of_every_update_is_taken_after_a_few_rounds() {
    let mut run = Run::new("", ENCODING_REVISION);
    run.assert_plain(&[NORMAL; 3]);
    let risen = [(64, 1000.0, 0.5); 3];
    assert!(run.close(&risen).is_err());
    (0..4).for_each(|_| drop(run.close(&risen)));
    run.assert_plain(&risen);
}

#[test]
fn with_no_bound_known_a_mean_is_no_longer_than_the_model() {
    let step = |closed: Closed| {
        let mean = closed.aggregate.sum[..TRAINED].iter().map(|sum| sum / closed.aggregate.weight);
        mean.fold(0.0, f64::hypot)
    };
    for factor in [255.0, 1e4, 1e6, 1e18] {
        let mut run = Run::new("", 0);
        // The model's 100 trained values are all 1.
        assert!(step(run.close(&[NORMAL, NORMAL, (64, factor, 0.5)]).unwrap()) <= 10.0);
        (0..2).for_each(|_| drop(run.close(&[NORMAL; 3])));
        run.assert_plain(&[NORMAL; 3]);
    }
    let (mut run, large) = (Run::new("", 0), [(64, 1000.0, 0.5); 3]);
    (0..4).for_each(|_| drop(run.close(&large)));
    run.assert_plain(&large);
}

#[test]
fn noised_rounds_count_the_diverged_once_they_stand_out() {
    for mechanism in ["distributed", "central"] {
        let privacy = format!("epsilon = 4\nmechanism = '{mechanism}'");
        let Run { task, mut rounds, .. } =
            Run::new(&format!("[round]\nclients = 20\n[privacy]\n{privacy}"), ENCODING_REVISION);
        rounds.shape = Shape::flat(LENGTH);
        let mut diverged = |failure| {
            let (scale, all) =
                (rounds.scale, [(); 20].map(|()| Contribution::failed(LENGTH, failure)));
            let encoding =
                task.encoding(&rounds.shape, scale, CohortId([1; 16]), 20, ENCODING_REVISION);
            let mut aggregate = rounds.sum_in(encoding.unwrap(), &all).unwrap();
            let count = aggregate.count_diverged(scale).unwrap();
            rounds.scale = aggregate.next;
            count
        };
        // A round's noise has a deviation of about 7, so its 20 clients alone seldom stand out.
        let none = Vec::from_iter((0..16).map(|_| diverged(Failure::Other)));
        assert!(none.iter().filter(|&&count| count > 0).count() <= 1, "{none:?}");
        let all = Vec::from_iter((0..50).map(|_| diverged(Failure::Diverged)));
        assert!((650..1300).contains(&all.iter().sum::<u32>()), "{all:?}");
        assert!(all.iter().any(|count| count % 20 != 0), "the count has no noise");
    }
}
