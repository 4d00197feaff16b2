//! The arithmetic that all encodings of updates share.

use rand::{Rng, RngExt};

pub(super) const fn power(exponent: i64) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

pub(super) fn peak(values: &[f32]) -> f64 {
    values.iter().fold(0.0, |peak, value| value.abs().max(peak)).into()
}

pub(super) fn norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// Up or down, with no bias.
pub(super) fn round(exact: f64, rng: &mut impl Rng) -> i64 {
    let below = exact.floor();
    let up = f64::from(rng.random::<u32>()) < (exact - below) * power(32);
    (below as i64).saturating_add(up.into())
}
