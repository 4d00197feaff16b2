//! The encoded sum against the plain weighted mean.

use covey_shared::CohortId;
use covey_shared::encoding::{
    Aggregate, Compression, Contribution, ContributionError, Encoding, Overflow, Precision, Scale,
};
use covey_shared::vector::{Sign, Vector, Width, combine};
use covey_shared::weights::Shape;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub const LENGTH: usize = 500;

/// Carries the scale from round to round, as the aggregator does.
pub struct Rounds {
    pub scale: Scale,
    pub shape: Shape,
    pub compression: Compression,
    pub rng: StdRng,
}

impl Rounds {
    pub fn new(seed: u64) -> Self {
        let (shape, rng) = (Shape::flat(LENGTH), StdRng::seed_from_u64(seed));
        Self { scale: Scale::FIRST, shape, compression: Compression::default(), rng }
    }

    pub fn encoding(&mut self, clients: usize) -> Encoding {
        self.scale.encoding(
            &self.shape,
            self.compression,
            CohortId(self.rng.random()),
            clients as u32,
        )
    }

    pub fn sum(&mut self, contributions: &[Contribution]) -> Aggregate {
        let encoding = self.encoding(contributions.len());
        self.sum_in(encoding, contributions).unwrap()
    }

    pub fn sum_in(
        &mut self,
        encoding: Encoding,
        contributions: &[Contribution],
    ) -> Result<Aggregate, Overflow> {
        let clients = contributions.len() as u32;
        let mut sum = Vector::zeros(encoding.layout());
        for contribution in contributions {
            let mut input = encoding.encode(contribution, clients, &mut self.rng);
            for (target, source) in sum.segments(1 << 20).zip(input.segments(1 << 20)) {
                combine(target.bytes, source.bytes, target.width, Sign::Plus);
            }
        }
        assert!(sum.ends_with_zeros());
        let aggregate = encoding.decode(&sum, clients, clients, &self.shape.statistics())?;
        self.scale = aggregate.next;
        Ok(aggregate)
    }

    /// The precision that the round reports, and its true relative L2 error.
    pub fn round(&mut self, counts: &[u64], scale: f32) -> (Precision, f64) {
        let total = counts.iter().sum::<u64>() as f64;
        let mut mean = vec![0.0; self.shape.len()];
        let mut contribute = |&count: &u64| {
            // Cubing makes most values far smaller than the largest, as in a real update.
            let update: Vec<f32> = (0..mean.len())
                .map(|_| self.rng.random_range(-1f32..1.0).powi(3) * scale)
                .collect();
            mean.iter_mut()
                .zip(&update)
                .for_each(|(mean, &value)| *mean += f64::from(value) * count as f64 / total);
            Contribution::new(update, count, None, Some(0.5), Some(0.25)).unwrap()
        };
        let contributions: Vec<_> = counts.iter().map(&mut contribute).collect();
        let aggregate = self.sum(&contributions);
        assert_eq!(aggregate.examples, total as u64);
        let error: f64 = mean
            .iter()
            .zip(&aggregate.sum)
            .map(|(mean, sum)| (sum / aggregate.weight - mean).powi(2))
            .sum();
        (aggregate.precision, (error / mean.iter().map(|mean| mean * mean).sum::<f64>()).sqrt())
    }

    fn assert_right(&mut self, counts: &[u64], scale: f32) {
        let (precision, error) = self.round(counts, scale);
        assert!(
            precision == Precision::Ok && error <= 1e-3,
            "{precision:?}, error {error} at scale {scale}"
        );
    }
}

#[test]
fn any_counts_give_the_weighted_mean_without_tuning() {
    let mut one_giant = vec![1; 1000];
    one_giant[0] = 60_000;
    let cases = [
        vec![1; 3],
        vec![60_000; 3],
        vec![1, 7, 300, 5_000, 60_000],
        vec![60_000; 1000],
        one_giant,
    ];
    for counts in cases {
        for scale in [1e-4, 1e-2, 10.0] {
            let mut rounds = Rounds::new(1);
            (0..3).for_each(|_| rounds.assert_right(&counts, scale));
        }
    }
}

#[test]
fn steady_rounds_use_32_bits() {
    let mut rounds = Rounds::new(1);
    for _ in 0..3 {
        rounds.assert_right(&[600; 10], 0.01);
        assert_eq!(rounds.encoding(10).layout().width, Width::Bits32);
    }
}

#[test]
fn a_sudden_change_of_scale_is_reported_and_the_next_round_is_right() {
    let changes = [
        (1e4, Precision::Saturated),
        (1e12, Precision::Saturated),
        (1e-5, Precision::Coarse),
        (1e-10, Precision::Coarse),
    ];
    for (factor, reported) in changes {
        for next_factor in [factor, 1.0] {
            let mut rounds = Rounds::new(2);
            rounds.assert_right(&[50; 5], 0.01);
            assert_eq!(rounds.round(&[50; 5], 0.01 * factor).0, reported);
            // Only a return from the most extreme jump is itself too sudden.
            if factor < 1e12 || next_factor == factor {
                rounds.assert_right(&[50; 5], 0.01 * next_factor);
            }
        }
    }
}

#[test]
fn a_first_round_of_extreme_scale_is_followed_by_a_right_one() {
    for (scale, reported) in [(1e-14, Precision::Coarse), (1e9, Precision::Saturated)] {
        let mut rounds = Rounds::new(3);
        assert_eq!(rounds.round(&[10; 5], scale).0, reported);
        rounds.assert_right(&[10; 5], scale);
    }
}

#[test]
fn a_round_that_reports_nothing_is_right() {
    let mut rounds = Rounds::new(4);
    let mut quiet = 0;
    for _ in 0..400 {
        let most = 60_000f64.powf(rounds.rng.random()) as u64;
        let counts: Vec<u64> = (0..rounds.rng.random_range(3..12))
            .map(|_| rounds.rng.random_range(1..=most))
            .collect();
        let scale = 10f32.powf(rounds.rng.random_range(-6.0..1.0));
        if let (Precision::Ok, error) = rounds.round(&counts, scale) {
            assert!(error <= 1e-3, "{error}");
            quiet += 1;
        }
    }
    assert!(quiet > 200, "{quiet}");
}

#[test]
fn a_thousand_clients_at_the_edge_of_the_range_do_not_overflow() {
    for bits in [32, 64] {
        let encoding = Encoding::new(bits, 1.0, 2, None).unwrap();
        let contributions: Vec<_> = (0..1000)
            .map(|_| {
                Contribution::new(vec![4.0, -4.0], 60_000, None, Some(0.0), Some(0.0)).unwrap()
            })
            .collect();
        let aggregate = Rounds::new(5).sum_in(encoding, &contributions).unwrap();
        assert_eq!((aggregate.saturated_clients, aggregate.weight), (1000, 250.0));
        assert!(
            (aggregate.sum[0] - 1000.0).abs() < 1e-6 && (aggregate.sum[1] + 1000.0).abs() < 1e-6
        );
    }
}

#[test]
fn max_weight_caps_the_weight_and_metrics_follow_the_examples() {
    let client = |value, count, loss| {
        Contribution::new(vec![value; LENGTH], count, Some(10), Some(loss), Some(loss / 4.0))
            .unwrap()
    };
    let aggregate =
        Rounds::new(6).sum(&[client(1.0, 5, 4.0), client(2.0, 10, 1.0), client(3.0, 85, 2.0)]);
    assert_eq!(
        (aggregate.weight, aggregate.examples, aggregate.loss, aggregate.accuracy),
        (25.0, 100, Some(2.0), Some(0.5))
    );
    assert!((aggregate.sum[0] - 55.0).abs() < 1e-9);
}

#[test]
fn a_sum_has_a_mean_only_if_every_client_gave_it() {
    let client = |value, loss, accuracy| {
        Contribution::new(vec![value; LENGTH], 10, None, loss, accuracy).unwrap()
    };
    let whole = || client(1.0, Some(2.0), Some(0.5));
    for (loss, accuracy) in [(None, Some(0.5)), (Some(2.0), None), (None, None)] {
        // The last is too large for the first range, so its flag is set too.
        let clients = [whole(), client(2.0, loss, accuracy), client(1e30, loss, accuracy)];
        let mixed = Rounds::new(6).sum(&clients);
        assert_eq!((mixed.loss, mixed.accuracy), (loss.map(f64::from), accuracy.map(f64::from)));
        assert_eq!((mixed.examples, mixed.saturated_clients), (30, 1));

        let round = Rounds::new(6).sum(&[whole(), whole(), whole()]).merge(mixed.clone());
        assert_eq!((round.loss, round.accuracy), (mixed.loss, mixed.accuracy));
    }
}

#[test]
fn a_client_without_a_loss_hides_that_of_the_others() {
    let mut rounds = Rounds::new(6);
    let silent = Contribution::new(vec![1.0; LENGTH], 10, None, None, Some(0.5)).unwrap();
    let encoding = rounds.encoding(2);
    let mut ones = [0; 64];
    for _ in 0..400 {
        let totals = Vec::from_iter(encoding.encode(&silent, 2, &mut rounds.rng).totals());
        assert_eq!(totals[3..5], [5 << 20, -1 << 20]);
        (0..64).for_each(|bit| ones[bit] += totals[2] >> bit & 1);
    }
    // Seven deviations to either side of a fair coin's count.
    assert!(ones.iter().all(|count| (130..=270).contains(count)), "{ones:?}");
}

#[test]
fn large_running_statistics_do_not_drown_the_trained_values() {
    let mut update = vec![1e-4; LENGTH];
    update[0] = 1e4;
    let contribution = Contribution::new(update, 1, None, Some(0.0), Some(0.0)).unwrap();
    let first = Rounds::new(1).encoding(3);
    let sum = first.encode(&contribution, 3, &mut StdRng::seed_from_u64(1));
    let statistics = std::slice::from_ref(&(0..1));
    let next_width = |statistics| {
        let scale = first.decode(&sum, 3, 1, statistics).unwrap().next;
        Rounds { scale, ..Rounds::new(1) }.encoding(3).layout().width
    };
    assert_eq!((next_width(&[]), next_width(statistics)), (Width::Bits32, Width::Bits64));
}

#[test]
fn updates_of_zero_divide_by_nothing_and_do_not_strand_the_range() {
    let mut rounds = Rounds::new(7);
    for _ in 0..5 {
        let zeros = [(); 3]
            .map(|()| Contribution::new(vec![0.0; LENGTH], 9, None, Some(0.0), Some(0.0)).unwrap());
        let aggregate = rounds.sum(&zeros);
        assert!(aggregate.weight == 27.0 && aggregate.sum.iter().all(|&value| value == 0.0));
    }
    assert_eq!(rounds.round(&[9; 3], 0.01).0, Precision::Saturated);
    rounds.assert_right(&[9; 3], 0.01);
}

#[test]
fn a_client_without_examples_or_with_nan_has_no_contribution() {
    let error = |value, examples, loss| {
        Contribution::new(vec![0.0, value], examples, None, Some(loss), Some(0.0)).err()
    };
    assert_eq!(error(1.0, 0, 1.0), Some(ContributionError::NoExamples));
    assert_eq!(error(f32::NAN, 1, 1.0), Some(ContributionError::NotFinite));
    assert_eq!(error(f32::NEG_INFINITY, 1, 1.0), Some(ContributionError::NotFinite));
    assert_eq!(error(1.0, 1, f32::INFINITY), Some(ContributionError::NotFinite));
}

#[test]
fn the_weighted_sum_of_steps_arrives_beside_a_sketch_too() {
    let mut rounds = Rounds::new(1);
    let contributions = [(10, 1.0), (20, 2.5), (70, 7.0)].map(|(examples, steps)| {
        Contribution::new(vec![0.5; LENGTH], examples, None, Some(0.0), Some(0.0))
            .unwrap()
            .with_steps(Some(steps))
    });
    for keep in [1.0, 0.5] {
        rounds.compression.keep = keep;
        let encoding = rounds.encoding(3);
        assert!(!encoding.suits(&contributions[0]));
        let sum = rounds.sum_in(encoding.with_steps(true), &contributions).unwrap();
        assert_eq!(sum.clone().merge(sum).steps, Some(2.0 * (10.0 + 50.0 + 490.0)));
    }
}
