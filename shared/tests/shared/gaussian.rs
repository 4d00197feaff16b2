//! The discrete Gaussian's draws against its exact probabilities.

use covey_shared::privacy::{DiscreteGaussian, MAX_SIGMA};
use covey_shared::vector::{Layout, Width};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::noise::{DRAWS, assert_follows};

fn draws(sigma: u64) -> Vec<i64> {
    let (gaussian, rng) = (DiscreteGaussian::new(sigma).unwrap(), &mut StdRng::seed_from_u64(1));
    (0..DRAWS).map(|_| gaussian.sample(rng)).collect()
}

/// At σ = 1, a rounded normal draw is 0 in 38.3% of cases and this in 39.9%, which the test tells apart.
#[test]
fn each_integer_has_its_exact_probability() {
    for sigma in [1, 2, 3, 8, 37] {
        let reach = 10 * sigma as i64;
        let weight = |x: i64| (-((x * x) as f64) / (2 * sigma * sigma) as f64).exp();
        let total: f64 = (-reach..=reach).map(weight).sum();
        let chances = Vec::from_iter((-reach..=reach).map(|x| weight(x) / total));
        let bins = draws(sigma).into_iter().map(|draw| (draw + reach) as usize);
        assert_follows(bins, &chances, &format!("sigma {sigma}"));
    }
}

#[test]
fn the_widest_noise_is_normal_and_skips_no_integers() {
    for sigma in [1_000_003, (1 << 32) + 1, MAX_SIGMA] {
        let draws = draws(sigma);
        // Bins of a tenth of σ, each with the density at its middle.
        let density = |bin: usize| {
            let middle = (bin as f64 - 99.5) / 10.0;
            0.1 * (-middle * middle / 2.0).exp() / std::f64::consts::TAU.sqrt()
        };
        let bins = draws.iter().map(|&draw| (10.0 * draw as f64 / sigma as f64 + 100.0) as usize);
        assert_follows(bins, &Vec::from_iter((0..200).map(density)), &format!("sigma {sigma}"));
        let low_bits = draws.iter().map(|draw| (draw & 255) as usize);
        assert_follows(low_bits, &[1.0 / 256.0; 256], &format!("low bits at {sigma}"));
    }
    assert!(DiscreteGaussian::new(MAX_SIGMA + 1).is_none());
}

#[test]
fn a_vector_has_fresh_noise_in_every_lane_and_still_ends_with_zeros() {
    let layout = Layout { width: Width::Bits64, values: 5, totals: 2 };
    let lanes = |sigma| {
        let vector = DiscreteGaussian::new(sigma).unwrap().vector(layout);
        assert!(vector.ends_with_zeros());
        Vec::from_iter(vector.values().chain(vector.totals()))
    };
    // Two of these 15 numbers are equal in one run of 10¹⁰.
    let mut all = [lanes(MAX_SIGMA), lanes(MAX_SIGMA), vec![0]].concat();
    all.sort_unstable();
    all.dedup();
    assert_eq!(all.len(), 15);
    assert_eq!(lanes(0), [0; 7]);
}
