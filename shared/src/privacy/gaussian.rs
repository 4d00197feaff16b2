//! The discrete Gaussian, drawn exactly: Canonne, Kamath and Steinke 2020, Algorithms 1 to 3.
//!
//! It uses only integers, since the gaps between floats can show where noise began. How long a
//! draw takes depends on its value.

use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use rand::{CryptoRng, Rng, SeedableRng};
use zeroize::Zeroizing;

use super::noise::MAX_SIGMA;
use crate::vector::{Layout, Vector};

/// Gives each integer x a probability in proportion to exp(−x² ⁄ 2σ²).
#[derive(Clone, Copy, Debug)]
pub struct DiscreteGaussian {
    sigma: u64,
}

impl DiscreteGaussian {
    /// `None` above [`MAX_SIGMA`]. With a `sigma` of 0, every draw is 0.
    pub fn new(sigma: u64) -> Option<Self> {
        (sigma <= MAX_SIGMA).then_some(Self { sigma })
    }

    /// A draw in each value and each total, from a generator that the system seeds.
    pub fn vector(self, layout: Layout) -> Vector {
        let rng = &mut StdRng::from_rng(&mut UnwrapErr(SysRng));
        let totals = Zeroizing::new(Vec::from_iter((0..layout.totals).map(|_| self.sample(rng))));
        Vector::new(layout, std::iter::repeat_with(|| self.sample(rng)), &totals)
    }

    /// Algorithm 3. Its proof holds for any scale t of the Laplace draws. The paper takes ⌊σ⌋ + 1
    /// to have a whole number; σ is one here, and t = σ makes σ² ⁄ t whole too.
    pub fn sample(self, rng: &mut impl CryptoRng) -> i64 {
        if self.sigma == 0 {
            return 0;
        }
        let twice_variance = 2 * u128::from(self.sigma).pow(2);
        loop {
            let draw = laplace(self.sigma, rng);
            let distance = u128::from(draw.unsigned_abs().abs_diff(self.sigma));
            if bernoulli_exp(distance * distance, twice_variance, rng) {
                return draw;
            }
        }
    }
}

/// Algorithm 2, with s = 1: each integer x in proportion to exp(−|x| ⁄ `scale`).
fn laplace(scale: u64, rng: &mut impl Rng) -> i64 {
    loop {
        let mut size = uniform(scale, rng);
        if !bernoulli_exp(size.into(), scale.into(), rng) {
            continue;
        }
        // To pass 2⁶³ would take 2²³ successes in a row, each with a chance of 1 ⁄ e.
        while bernoulli_exp(1, 1, rng) {
            size += scale;
        }
        match rng.next_u32() & 1 {
            0 => return size as i64,
            // Zero would otherwise come twice as often as it should.
            _ if size == 0 => {}
            _ => return -(size as i64),
        }
    }
}

/// Algorithm 1: true with probability exp(−`above` ⁄ `below`).
#[inline]
fn bernoulli_exp(mut above: u128, below: u128, rng: &mut impl Rng) -> bool {
    loop {
        let factor = above.min(below);
        // `below` is at most 2⁸¹, and a run of k successes has a chance of at most 1 ⁄ k!.
        let (mut divisor, mut is_odd) = (below, true);
        while bernoulli(factor, divisor, rng) {
            (divisor, is_odd) = (divisor + below, !is_odd);
        }
        above -= factor;
        if !is_odd || above == 0 {
            return is_odd;
        }
    }
}

/// True with probability `above` ⁄ `below`, where `below` is under 2⁹⁶. It compares that with a
/// uniform real, of which it draws only as many 32-bit digits as decide the matter.
#[inline]
fn bernoulli(mut above: u128, below: u128, rng: &mut impl Rng) -> bool {
    while above < below {
        let digit = u128::from(rng.next_u32());
        match (above << 32).checked_sub(digit * below) {
            None | Some(0) => return false,
            Some(rest) => above = rest,
        }
    }
    true
}

/// Each number below `bound` is as likely as the next. `rand`'s quick ranges have a slight bias.
fn uniform(bound: u64, rng: &mut impl Rng) -> u64 {
    let mask = bound.next_power_of_two() - 1;
    loop {
        let draw = rng.next_u64() & mask;
        if draw < bound {
            return draw;
        }
    }
}
