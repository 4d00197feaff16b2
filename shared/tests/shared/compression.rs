//! Compressed sums and downloads against plain arithmetic.

use covey_shared::encoding::{Compression, Contribution, Overflow, Precision};
use covey_shared::weights::{self, Shape, Tensor};
use rand::RngExt;

use crate::encoding::{LENGTH, Rounds};

const TEN: [u64; 10] = [600; 10];

/// After the round that finds the scale.
fn settled(length: usize, bits: Option<u8>, keep: f64) -> Rounds {
    let compression = Compression { bits, keep, ..Compression::default() };
    let mut rounds = Rounds { compression, shape: Shape::flat(length), ..Rounds::new(1) };
    rounds.round(&TEN, 0.01);
    rounds
}

#[test]
fn each_bit_of_the_ring_halves_the_error() {
    for length in [64, 500, 4097, 16_383] {
        for bits in [6, 8, 11, 16] {
            let mut rounds = settled(length, Some(bits), 1.0);
            let upload = rounds.encoding(10).layout().upload_bytes();
            assert_eq!(upload, (length * usize::from(bits)).div_ceil(8) + 64);
            // The range is at most 10√2 deviations, and ten roundings have a variance of 10 ⁄ 6.
            let expected = 14.2 / f64::from(1 << (bits - 1)) * (10f64 / 6.0).sqrt();
            for _ in 0..4 {
                let (precision, error) = rounds.round(&TEN, 0.01);
                assert!(
                    precision == Precision::Compressed && error < 1.3 * expected,
                    "{length} {bits} {error}"
                );
            }
        }
    }
}

#[test]
fn the_mean_of_many_compressed_sums_is_the_true_one() {
    for (bits, keep) in [(None, 0.25), (None, 0.7), (Some(6), 1.0), (Some(8), 0.4)] {
        let mut rounds = settled(LENGTH, bits, keep);
        let update: Vec<f32> = (0..LENGTH).map(|_| rounds.rng.random_range(-0.01..0.01)).collect();
        let same = [(); 3]
            .map(|()| Contribution::new(update.clone(), 400, None, Some(0.0), Some(0.0)).unwrap());
        let total = (0..1000).map(|_| rounds.sum(&same)).reduce(|a, b| a.merge(b)).unwrap();
        assert_eq!(rounds.encoding(3).layout().values, (LENGTH as f64 * keep).ceil() as usize);
        let (mut error, mut norm) = (0.0, 0.0);
        for (sum, &value) in total.sum.iter().zip(&update) {
            error += (sum / total.weight - f64::from(value)).powi(2);
            norm += f64::from(value).powi(2);
        }
        // One sum has a relative variance of at most 3, so the mean of 1,000 has 0.003.
        assert!(error / norm < 0.004, "{bits:?} {keep} {}", error / norm);
    }
}

#[test]
fn one_large_value_does_not_overflow_the_ring() {
    let mut rounds = settled(1023, Some(8), 1.0);
    for place in [0, 511, 512, 1022] {
        let mut update = vec![0.0; 1023];
        update[place] = 0.03;
        let same = [(); 10]
            .map(|()| Contribution::new(update.clone(), 600, None, Some(0.0), Some(0.0)).unwrap());
        let aggregate = rounds.sum(&same);
        assert!((aggregate.sum[place] / aggregate.weight - 0.03).abs() < 0.003);
    }
}

#[test]
fn a_sum_that_wraps_is_refused_and_the_next_finds_the_scale() {
    let mut rounds = settled(LENGTH, Some(8), 1.0);
    let large = [(); 10]
        .map(|()| Contribution::new(vec![1.0; LENGTH], 600, None, Some(0.0), Some(0.0)).unwrap());
    let encoding = rounds.encoding(10);
    assert_eq!(rounds.sum_in(encoding, &large).err(), Some(Overflow));
    rounds.scale = rounds.scale.without_ring();
    let bits = [(); 2].map(|()| rounds.sum(&large).bits);
    assert_eq!((bits[0] >= 32, bits[1]), (true, 8));
}

#[test]
fn the_ring_follows_a_dominant_client_and_a_falling_scale() {
    let mut rounds = settled(LENGTH, Some(8), 1.0);
    let mut giant = TEN;
    giant[0] = 60_000;
    let rising: Vec<_> = (0..8).map(|_| rounds.round(&giant, 0.01)).collect();
    assert_eq!((rising[0].0, rising[7].0), (Precision::Saturated, Precision::Compressed));
    let falling: Vec<_> = (0..25).map(|_| rounds.round(&TEN, 1e-4)).collect();
    assert_eq!((falling[0].0, falling[24].0), (Precision::Coarse, Precision::Compressed));
    assert!(rising[7].1 < 0.25 && falling[24].1 < 0.25, "{rising:?} {falling:?}");
}

#[test]
fn cohorts_of_changing_size_fit_the_ring_and_a_noisy_sum_says_so() {
    let mut rounds = settled(LENGTH, Some(10), 1.0);
    for clients in [3, 40, 5, 100, 3, 3, 60] {
        let (precision, error) = rounds.round(&vec![600; clients], 0.01);
        assert!(
            precision == Precision::Coarse || (precision == Precision::Compressed && error < 1.1),
            "{clients} {precision:?} {error}"
        );
    }
}

fn with_statistics() -> Shape {
    let ranges = [0..2000, 2000..2004, 2004..2010, 2010..2012];
    Shape(
        ranges
            .into_iter()
            .zip([false, true, false, true])
            .map(|(range, statistic)| Tensor { range, statistic })
            .collect(),
    )
}

#[test]
fn running_statistics_are_not_compressed() {
    let mut rounds = Rounds { shape: with_statistics(), ..settled(2012, Some(6), 0.5) };
    let mut update: Vec<f32> = (0..2012).map(|_| rounds.rng.random_range(-0.002..0.002)).collect();
    let statistics = [(2000, 1e5), (2003, -0.25), (2011, 1e-3)];
    statistics.iter().for_each(|&(place, value)| update[place] = value);
    let plain = || Contribution::new(update.clone(), 600, None, Some(0.0), Some(0.0)).unwrap();
    let marked = [(); 10].map(|()| plain().with_statistics(with_statistics().statistics()));
    let encoding = rounds.encoding(10);
    assert!(encoding.suits(&marked[0]) && !encoding.suits(&plain()));
    let aggregate = rounds.sum(&marked);
    assert_eq!((aggregate.bits, aggregate.precision), (6, Precision::Compressed));
    for (place, value) in statistics {
        assert!((aggregate.sum[place] / 6000.0 - f64::from(value)).abs() < 1e-8);
    }
}

#[test]
fn a_download_is_within_half_a_step_of_each_tensor() {
    let rng = &mut Rounds::new(1).rng;
    let mut exact: Vec<f32> = (0..2012).map(|_| rng.random_range(-0.01..0.01)).collect();
    exact[2000] = 1e6;
    exact[2004..2010].fill(7.0);
    for bits in [8, 16] {
        let blob = with_statistics().quantize(&exact, bits);
        assert_eq!(blob.len(), 5 * 12 + 2006 * usize::from(bits / 8) + 6 * 4);
        let read = weights::from_blocks(&blob);
        let step = 0.02 / ((1 << bits) - 1) as f32;
        assert!(read.iter().zip(&exact).all(|(read, exact)| (read - exact).abs() <= 0.51 * step));
        assert_eq!(read[2000..], exact[2000..]);
        assert!(weights::from_blocks(&blob[..blob.len() - 1]).is_empty());
    }
}
