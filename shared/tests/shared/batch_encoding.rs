//! Encodings in a batch: the bound on a report, the noise of both servers, and very many reports.

use covey_shared::CohortId;
use covey_shared::batch::MAX_REPORTS;
use covey_shared::encoding::{
    Capacity, Compression, Contribution, Encoding, Failure, Rows, Scale, Sketch,
};
use covey_shared::privacy::{DiscreteGaussian, Mechanism, Noise};
use covey_shared::vector::Vector;
use covey_shared::weights::Shape;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

fn noised(length: u32, kept: u32, steps: f64, variance: f64) -> Encoding {
    let noise = Noise { mechanism: Mechanism::Helper, steps, variance, votes: true };
    let encoding =
        Encoding::new(64, 0.5, length, Some(Sketch { seed: [3; 16], kept, statistics: 0 }));
    encoding.unwrap().with_noise(noise).unwrap().counting_diverged().unwrap()
}

fn update(values: Vec<f32>, examples: u64) -> Contribution {
    Contribution::new(values, examples, None, Some(2.0), Some(0.5)).unwrap()
}

/// The sum of that many equal reports, which wraps as a real one would.
fn times(vector: &Vector, reports: u32) -> Vector {
    let times = |lane: i64| lane.wrapping_mul(reports.into());
    let totals = Vec::from_iter(vector.totals().map(times));
    Vector::new(vector.layout(), vector.values().map(times), &totals)
}

#[test]
fn nothing_that_a_client_encodes_is_longer_than_the_bound() {
    let rng = &mut StdRng::seed_from_u64(1);
    for (length, kept) in [(1, 1), (2, 2), (7, 7), (64, 64), (300, 41)] {
        for steps in [1.0, 4.999, 32.5, 1e4, f64::from(i32::MAX)] {
            let encoding = noised(length, kept, steps, 1.0);
            let (bound, length) = (encoding.noise().unwrap().bound(kept as usize), length as usize);
            let mut inputs = Vec::from_iter(
                [Failure::Diverged, Failure::Other].map(|why| Contribution::failed(length, why)),
            );
            for size in [0.0, f32::MIN_POSITIVE, 0.01, 0.5, 1e6, f32::MAX] {
                let spike = (0..length).map(|place| if place == 0 { size } else { 0.0 }).collect();
                let random = (0..length).map(|_| size * rng.random_range(-1.0..1.0)).collect();
                inputs.extend([vec![size; length], spike, random].map(|own| update(own, 1 << 30)));
            }
            let longest = inputs.iter().map(|input| {
                let vector = encoding.encode(input, 100, rng);
                let squares = vector.values().chain(vector.totals());
                squares.map(|lane| i128::from(lane).pow(2)).sum::<i128>()
            });
            let longest = longest.max().unwrap();
            assert!(longest <= i128::from(bound).pow(2), "{longest} with {kept} and {steps}");
            // A looser bound would waste the budget.
            assert!(steps < 1e4 || (longest as f64).sqrt() > 0.998 * bound as f64);
        }
    }
}

#[test]
fn a_client_adds_no_noise_and_each_server_adds_sigma() {
    const LANES: u32 = 1 << 15;
    let encoding = noised(LANES, LANES, 1000.0, 89_500.0);
    let noise = encoding.noise().unwrap();
    assert_eq!((noise.sigma(), noise.variance_in_sum(100)), (300, 180_000.0));
    let zeros = Contribution::failed(LANES as usize, Failure::Other);
    let report = encoding.encode(&zeros, 100, &mut StdRng::seed_from_u64(1));
    assert!(report.values().chain(report.totals()).all(|lane| lane == 0));

    // In steps. The estimate has a deviation of 0.8%, so 5% is over six of them.
    let variance = |released: &Vector| {
        let sum = encoding.decode(released, 200, 100, &[]).unwrap().sum;
        sum.iter().map(|value| (value * 1000.0 / 0.5).powi(2)).sum::<f64>() / f64::from(LANES)
    };
    let of_helper = DiscreteGaussian::new(noise.sigma()).unwrap().vector(encoding.layout());
    assert!((variance(&report) / 90_000.0 - 1.0).abs() < 0.05);
    assert!((variance(&of_helper) / 180_000.0 - 1.0).abs() < 0.05);
}

#[test]
fn the_heaviest_reports_of_the_largest_batches_have_an_exact_mean() {
    let (values, rng) = ([0.25, -0.125, 0.5], &mut StdRng::seed_from_u64(1));
    let encoding = Encoding::new(64, 2f64.powi(24), 3, None).unwrap();
    let encoding = encoding.with_bounds([f64::INFINITY; 2]).unwrap();
    for reports in [10_000, 65_535, 100_000, MAX_REPORTS] {
        let report = encoding.encode(&update(values.into(), 1 << 24), reports, rng);
        let sum = encoding.decode(&times(&report, reports), reports, reports, &[]).unwrap();
        for (found, value) in sum.sum.iter().zip(values) {
            assert!((found / sum.weight - f64::from(value)).abs() < 1e-9, "{reports}: {found}");
        }
        assert_eq!(sum.examples, u64::from(reports) << 24);
        assert_eq!(sum.sizes.is_some(), reports <= 65_535, "a bin's count has 16 bits");
    }
}

#[test]
fn a_row_that_a_whole_large_batch_changed_is_read_back() {
    const REPORTS: u32 = 200_000;
    let capacity = Capacity { clients: REPORTS, ..Capacity::guess([(2, 4)].into_iter(), 1) };
    let scale = Scale::FIRST.with_capacity(Some(capacity));
    let encoding =
        scale.encoding(&Shape::flat(1), Compression::default(), CohortId([1; 16]), REPORTS);
    let sparse = encoding.sparse().unwrap();
    assert!(Encoding::new(64, 1.0, 1, None).unwrap().with_tables(sparse).is_some());

    let rows = Rows { dim: 2, keys: vec![u64::MAX].into(), values: vec![0.5, -2.0].into() };
    let contribution = update(vec![1.0], 1).with_rows(vec![rows]).unwrap();
    let report = encoding.encode(&contribution, REPORTS, &mut StdRng::seed_from_u64(1));
    let sum = encoding.decode_sparse(sparse, &times(&report, REPORTS), REPORTS, &[]).unwrap();
    for (found, value) in sum.tables[0].rows[&u64::MAX].iter().zip([0.5, -2.0]) {
        assert!((found / sum.weight - value).abs() < 1e-6, "{found}");
    }
}
