//! The sampler's distribution, and what a noised sum holds.

use covey_shared::encoding::{Aggregate, Contribution, Encoding, Scale};
use covey_shared::privacy::{Mechanism, Noise};
use covey_shared::secagg::Step;
use covey_shared::weights::Shape;
use covey_shared::{CohortId, Digest};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::accounting::{calibrate, task};
use crate::encoding::Rounds;
use crate::harness::Harness;

pub const DRAWS: usize = 200_000;

fn draws(variance: f64) -> Vec<i64> {
    let noise = Noise { mechanism: Mechanism::Distributed, steps: 1.0, variance, votes: false };
    let rng = &mut StdRng::seed_from_u64(1);
    (0..DRAWS).map(|_| noise.of_client(rng)).collect()
}

/// Pearson's test, five deviations wide. Bins that expect under 20 draws are left out.
pub fn assert_follows(bins: impl Iterator<Item = usize>, chances: &[f64], what: &str) {
    let mut counts = vec![0.0; chances.len()];
    bins.for_each(|bin| counts[bin] += 1.0);
    let pairs = counts.iter().zip(chances).map(|(seen, chance)| (seen, chance * DRAWS as f64));
    let terms: Vec<f64> = pairs
        .filter(|&(_, due)| due >= 20.0)
        .map(|(seen, due)| (seen - due).powi(2) / due)
        .collect();
    let (statistic, freedom) = (terms.iter().sum::<f64>(), terms.len() as f64);
    assert!(statistic < freedom + 5.0 * (2.0 * freedom).sqrt(), "{what}: {statistic} on {freedom}");
}

#[test]
fn small_noise_has_the_skellam_probabilities() {
    // The library changes its method at a mean of 12.
    for mean in [0.25f64, 11.0, 12.0, 40.0, 200.0] {
        let mut poisson = vec![(-mean).exp()];
        (1..400).for_each(|k| poisson.push(poisson[k - 1] * mean / k as f64));
        let chance =
            |k: usize| poisson.iter().zip(&poisson[k.abs_diff(200)..]).map(|(a, b)| a * b).sum();
        let chances: Vec<f64> = (0..=400).map(chance).collect();
        let bins = draws(2.0 * mean).into_iter().map(|draw| (draw + 200) as usize);
        assert_follows(bins, &chances, &format!("mean {mean}"));
    }
}

#[test]
fn large_noise_is_normal_and_skips_no_integers() {
    // The last is the most that an encoding allows.
    for variance in [1e6, 1e10, 2f64.powi(45)] {
        let draws = draws(variance);
        // Bins of a whole width, near a tenth of a deviation.
        let width = (variance.sqrt() / 10.0).round();
        let density = |bin: usize| {
            let middle = (bin as f64 - 99.5) * width - 0.5;
            width * (-middle * middle / (2.0 * variance)).exp()
                / (std::f64::consts::TAU * variance).sqrt()
        };
        let bins = draws.iter().map(|draw| (draw.div_euclid(width as i64) + 100) as usize);
        assert_follows(
            bins,
            &Vec::from_iter((0..200).map(density)),
            &format!("shape at {variance}"),
        );
        let low_bits = draws.iter().map(|draw| draw.rem_euclid(64) as usize);
        assert_follows(low_bits, &[1.0 / 64.0; 64], &format!("low bits at {variance}"));
    }
}

fn encoding(settings: &str, length: usize, clients: u32) -> Encoding {
    calibrate(settings, length).unwrap().encoding(Scale::FIRST, CohortId([7; 16]), clients)
}

fn contribution(update: Vec<f32>) -> Contribution {
    Contribution::new(update, 500, None, Some(2.0), Some(0.5)).unwrap()
}

fn sum(encoding: Encoding, contributions: &[Contribution]) -> Aggregate {
    let shape = Shape::flat(encoding.parameters());
    Rounds { shape, ..Rounds::new(1) }.sum_in(encoding, contributions).unwrap()
}

fn mean_square(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64
}

#[test]
fn a_masked_sum_has_its_noise_at_the_most_dropouts() {
    const LENGTH: usize = 100_000;
    // Of 10 clients 3 may leave and 1 may collude, so each adds a sixth. A short cohort of 4 loses 1.
    for (mechanism, clients, survivors, excess) in [
        ("distributed", 10, 7, 7.0 / 6.0),
        ("distributed", 4, 3, 3.0 / 2.0),
        ("central", 10, 7, 1.0),
    ] {
        let settings = format!("mechanism = '{mechanism}'\nnoise_multiplier = 3\nclip_norm = 0.5");
        let encoding = encoding(&settings, LENGTH, clients as u32);
        let mut cohort = Harness::with_layout(clients, encoding.layout(), 1);
        cohort.step(Step::Share, 0..clients);
        for i in 0..survivors {
            let input =
                encoding.encode(&contribution(vec![0.0; LENGTH]), clients as u32, &mut cohort.rng);
            let masked = cohort.make_upload(i, input);
            cohort.upload(i, masked.as_bytes()).unwrap();
        }
        cohort.step(Step::Upload, []);
        cohort.step(Step::Unmask, 0..survivors);
        let vector = cohort.sum().unwrap();
        assert_eq!(vector.totals().count(), 0);
        let aggregate = encoding.decode(&vector, clients as u32, survivors as u32, &[]).unwrap();
        // The estimate's own deviation is 0.45%.
        let ratio = mean_square(&aggregate.sum) / (1.5f64.powi(2) * excess);
        assert!((ratio - 1.0).abs() < 0.03, "{mechanism} {clients}: {ratio}");
    }
}

#[test]
fn updates_are_clipped_and_weigh_the_same_over_a_fixed_denominator() {
    let settings = "noise_multiplier = 1e-6\nclip_norm = 2";
    let updates = [
        Contribution::new(vec![0.3, 0.0, -0.4], 60_000, None, Some(0.0), Some(0.0)).unwrap(),
        Contribution::new(vec![0.0, 3e37, 4e37], 1, None, Some(0.0), Some(0.0)).unwrap(),
        contribution(vec![0.0; 3]),
        contribution(vec![-80.0, 0.0, 0.0]).discounted(0.25),
    ];
    let mut aggregate = sum(encoding(settings, 3, 4), &updates);
    aggregate.close_noised(&task(settings).unwrap().privacy.unwrap(), 10);
    for (value, expected) in aggregate.sum.iter().zip([0.3 - 0.5, 1.2, 1.6 - 0.4]) {
        assert!((value - expected).abs() < 1e-4, "{:?}", aggregate.sum);
    }
    assert_eq!((aggregate.weight, aggregate.examples, aggregate.loss), (10.0, 0, None));
}

#[test]
fn no_input_is_longer_than_the_accountant_assumes() {
    let rng = &mut StdRng::seed_from_u64(2);
    for (length, keep) in [(1, 1.0), (77, 1.0), (5000, 1.0), (5000, 0.3)] {
        let settings = format!(
            "mechanism = 'central'\nnoise_multiplier = 1\nclip_quantile = 0.5\n[compression]\nkeep = {keep}"
        );
        let encoding = encoding(&settings, length, 10);
        let noise = encoding.noise().unwrap();
        let assumed = noise.cost(encoding.layout().values, 1) * 2.0 * noise.variance;
        for size in [1e-30, 1.0, f32::MAX] {
            let update = (0..length).map(|_| size * rng.random_range(-1.0..1.0)).collect();
            let input = encoding.encode(&contribution(update), 10, rng);
            let squares: f64 =
                input.values().chain(input.totals()).map(|lane| (lane as f64).powi(2)).sum();
            assert!(squares <= assumed, "{length} {size}");
            assert!(size < 2.0 || squares > 0.99 * assumed, "{length} {size}");
        }
    }
}

#[test]
fn a_narrow_ring_holds_equal_updates_and_a_subset_has_no_bias() {
    let updates = [(); 10].map(|()| contribution(vec![0.01; 3000]));
    for compression in ["bits = 14", "keep = 0.25", "bits = 14\nkeep = 0.25"] {
        let settings = format!("noise_multiplier = 0.01\n[compression]\n{compression}");
        let sum = sum(encoding(&settings, 3000, 10), &updates).sum;
        let mean = sum.iter().sum::<f64>() / 3000.0;
        assert!((mean - 0.1).abs() < 0.002, "{compression}: {mean}");
    }
}

#[test]
fn the_clipping_norm_finds_its_quantile_from_noised_votes() {
    let settings = "noise_multiplier = 1\nclip_norm = 0.1\nclip_quantile = 0.75\n[round]\nclients = 200\ncohort_size = 100";
    let (calibration, privacy) =
        (calibrate(settings, 1).unwrap(), task(settings).unwrap().privacy.unwrap());
    let updates: Vec<_> = (1..=200).map(|i| contribution(vec![i as f32 / 10.0])).collect();
    let (mut rounds, mut norms) = (Rounds { shape: Shape::flat(1), ..Rounds::new(3) }, Vec::new());
    for _ in 0..150 {
        let encoding = calibration.encoding(rounds.scale, CohortId([0; 16]), 100);
        let [low, high] =
            [0, 100].map(|at| rounds.sum_in(encoding, &updates[at..at + 100]).unwrap());
        let mut aggregate = low.merge(high);
        aggregate.close_noised(&privacy, 200);
        rounds.scale = aggregate.next;
        norms.push(encoding.range());
    }
    let settled = norms[100..].iter().sum::<f64>() / 50.0;
    assert!((settled - 15.0).abs() < 0.5, "{settled}");

    // The votes' lane has the same noise as any other.
    let encoding = calibration.encoding(Scale::FIRST, CohortId([0; 16]), 100);
    let noise = encoding.noise().unwrap();
    let vote =
        |_| encoding.encode(&updates[199], 100, &mut rounds.rng).totals().sum::<i64>() as f64;
    let errors: Vec<f64> = (0..5000).map(vote).map(|vote| vote + 0.2 * noise.steps).collect();
    assert!((mean_square(&errors) / noise.variance - 1.0).abs() < 0.1);
}

#[test]
fn the_clipping_norm_falls_when_all_fit_however_noisy_the_votes() {
    let settings = "noise_multiplier = 2\nclip_quantile = 0.9\n[round]\nclients = 10";
    let (calibration, privacy) =
        (calibrate(settings, 1).unwrap(), task(settings).unwrap().privacy.unwrap());
    let updates = [(); 10].map(|()| contribution(vec![0.0]));
    let encoding = calibration.encoding(Scale::FIRST, CohortId([0; 16]), 10);
    let mut rounds = Rounds { shape: Shape::flat(1), ..Rounds::new(3) };
    let step = |_| {
        let mut aggregate = rounds.sum_in(encoding, &updates).unwrap();
        aggregate.close_noised(&privacy, 10);
        calibration.encoding(aggregate.next, CohortId([0; 16]), 10).range().ln()
    };
    // Without noise, it would be 0.2 × (0.9 − 1).
    let drift = (0..5000).map(step).sum::<f64>() / 5000.0;
    assert!((-0.03..-0.01).contains(&drift), "{drift}");
}

#[test]
fn clients_that_disagree_on_the_noise_derive_different_keys() {
    let encoding = encoding("noise_multiplier = 1", 10, 10);
    let noise = encoding.noise().unwrap();
    let binding = |noise| {
        let digest = Digest::of(b"");
        encoding.with_noise(noise).map(|encoding| encoding.binding("t", 0, digest, digest))
    };
    for other in [
        Noise { variance: noise.variance / 2.0, ..noise },
        Noise { steps: noise.steps + 1.0, ..noise },
        Noise { mechanism: Mechanism::Central, ..noise },
        Noise { votes: true, ..noise },
    ] {
        assert_ne!(binding(other).unwrap(), binding(noise).unwrap());
    }
    for variance in [0.0, -1.0, f64::NAN, 2f64.powi(46)] {
        assert_eq!(binding(Noise { variance, ..noise }), None);
    }
}
