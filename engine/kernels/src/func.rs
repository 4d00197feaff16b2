//! The elementwise functions that the back ends implement.
//!
//! Those on a model's hot path are written without calls or branches, so that a loop over one of
//! them is vectorized. They also give the same bits natively and in wasm.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// A function of `a`, or of `a` and `b`. `map.wgsl` switches on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Func {
    Copy = 0,
    Neg = 1,
    Abs = 2,
    Sign = 3,
    Relu = 4,
    Sigmoid = 5,
    Tanh = 6,
    Exp = 7,
    Log = 8,
    Sqrt = 9,
    Erf = 10,
    Add = 11,
    Sub = 12,
    Mul = 13,
    Div = 14,
    Pow = 15,
    /// 0 where `b` is at most 0, else `a`: the gradient of Relu.
    Gate = 16,
    /// `a` where `b` is at most 0, else 0.
    Unless = 17,
    /// Comparisons give 1 or 0, and 0 if either side is NaN.
    Less = 18,
    AtMost = 19,
    Equal = 20,
    /// At a tie the gradient goes to `b`.
    Max = 21,
    Min = 22,
    Floor = 23,
    /// Halves go to the even neighbour.
    Round = 24,
    Sin = 25,
    Cos = 26,
    Softplus = 27,
    Gelu = 28,
    /// `a` times the slope of Gelu at `b`.
    GeluSlope = 29,
    /// `a` times the slope of Sigmoid where its result is `b`.
    SigmoidSlope = 30,
    /// `a` times the slope of Tanh where its result is `b`.
    TanhSlope = 31,
}

impl Func {
    /// The definition, for the CPU. NaN in `a` gives NaN, but for gates and comparisons.
    #[inline(always)]
    pub fn apply(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Copy => a,
            Self::Neg => -a,
            Self::Abs => a.abs(),
            Self::Sign => pick(a == 0.0, 0.0, a.signum()),
            Self::Relu => pick(a < 0.0, 0.0, a),
            Self::Sigmoid => 1.0 / (1.0 + exp(-a)),
            Self::Tanh => tanh(a),
            Self::Exp => exp(a),
            Self::Log => a.ln(),
            Self::Sqrt => a.sqrt(),
            Self::Erf => erf(a),
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
            Self::Gate => pick(b <= 0.0, 0.0, a),
            Self::Unless => pick(b <= 0.0, a, 0.0),
            Self::Less => pick(a < b, 1.0, 0.0),
            Self::AtMost => pick(a <= b, 1.0, 0.0),
            Self::Equal => pick(a == b, 1.0, 0.0),
            Self::Max => pick((a > b) | a.is_nan(), a, b),
            Self::Min => pick((a < b) | a.is_nan(), a, b),
            Self::Floor => a.floor(),
            Self::Round => a.round_ties_even(),
            Self::Sin => a.sin(),
            Self::Cos => a.cos(),
            Self::Softplus => pick(a < 0.0, 0.0, a) + exp(-a.abs()).ln_1p(),
            Self::Gelu => a * normal(a).0,
            Self::GeluSlope => {
                let (below, density) = normal(b);
                a * (below + b * density)
            }
            Self::SigmoidSlope => a * (b - b * b),
            Self::TanhSlope => a * (1.0 - b * b),
        }
    }
}

/// Both values are computed first, which leaves the compiler no branch to keep.
#[inline(always)]
pub fn pick(condition: bool, then: f32, otherwise: f32) -> f32 {
    if condition { then } else { otherwise }
}

/// Writes `x` as `n ln 2 + r`, and gives 2ⁿ times the Taylor series of `r`. Results that would be
/// subnormal, which many processors compute a hundred times slower, are 0.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// The first part of ln 2 has so few bits that its products with `n` are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let rounded = x * LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let tail = 1.0 / 12.0 + r * (1.0 / 60.0 + r * (1.0 / 360.0));
    let doubled = 2.0 + r * (2.0 + r * (1.0 + r * (1.0 / 3.0 + r * tail)));
    // 2ⁿ⁻¹ has a representation even where 2ⁿ has none.
    let power = f32::from_bits(rounded.to_bits().wrapping_add(126) << 23);
    pick(x < -86.0, 0.0, pick(x > 88.75, f32::INFINITY, doubled * power))
}

/// Near 0 the quotient would lose its digits to cancellation, so a series takes over.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    let (decay, square) = (exp(-2.0 * x.abs()), x * x);
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * 17.0 / 315.0)));
    pick(square < 0.04, series, ((1.0 - decay) / (1.0 + decay)).copysign(x))
}

/// `(1 - erf(|x|)) / exp(-x²)`, by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7.
#[inline(always)]
fn erf_tail(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * x.abs());
    t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152 + t * 1.061_405_4))))
}

#[inline(always)]
fn erf(x: f32) -> f32 {
    let square = x * x;
    let series = FRAC_2_SQRT_PI * x * (1.0 + square * (-1.0 / 3.0 + square / 10.0));
    pick(square < 0.01, series, (1.0 - erf_tail(x) * exp(-square)).copysign(x))
}

/// The standard normal distribution's share below `x`, and its density there.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let bell = exp(-0.5 * x * x);
    let tail = 0.5 * erf_tail(x * FRAC_1_SQRT_2) * bell;
    (pick(x < 0.0, tail, 1.0 - tail), bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
}
