//! Model updates in fixed point, with a range that follows the training.
//!
//! A client sends weight × (new − old). The first round uses 64-bit lanes, which hold almost any
//! scale. Each sum then tells the next round's range, and whether 32 bits are enough for it.

use std::ops::{Range, RangeInclusive};

use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::Digest;
use crate::vector::{Layout, Vector, Width};

/// The most trained parameters that a task may have.
pub const MAX_PARAMETERS: u32 = 50_000_000;

/// The relative L2 error of a sum above which it is [`Precision::Coarse`].
const TOLERANCE: f64 = 1e-3;
/// 32 bits are used only if the next sum may be this much smaller and still be within tolerance.
const NARROW_MARGIN: f64 = 8.0;
/// The range over the mean contribution's largest value, in 32-bit and in 64-bit lanes.
const NARROW_HEADROOM: f64 = (1 << 8) as f64;
const WIDE_HEADROOM: f64 = (1 << 20) as f64;
const FIRST_EXPONENT: i16 = 24;
/// Covers every finite `f32` times any weight, and ends the search when updates are truly zero.
const EXPONENTS: RangeInclusive<i16> = -40..=160;

/// With these, a count or weight stays under 2⁴⁸ and fits its lane in the largest cohort.
const MAX_EXAMPLES: u64 = 1 << 24;
const WEIGHT_UNIT: f64 = (1 << 24) as f64;
const METRIC_UNIT: f64 = (1 << 20) as f64;
/// Weight, examples, loss, accuracy, and whether the client had to lower its weight.
const TOTALS: usize = 5;

/// One client's result of training, known to be finite.
pub struct Contribution {
    update: Zeroizing<Vec<f32>>,
    peak: f64,
    examples: u64,
    weight: u64,
    loss: f32,
    accuracy: f32,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ContributionError {
    #[error("there are no examples to train on")]
    NoExamples,
    #[error("training reached NaN or infinity; scale the inputs or lower the learning rate")]
    NotFinite,
}

impl Contribution {
    /// `update` is the new parameters minus the old. Checks what nobody can once it is masked.
    pub fn new(
        update: Vec<f32>,
        examples: u64,
        max_weight: Option<u32>,
        loss: f32,
        accuracy: f32,
    ) -> Result<Self, ContributionError> {
        if examples == 0 {
            return Err(ContributionError::NoExamples);
        }
        if !update.iter().chain([&loss, &accuracy]).all(|value| value.is_finite()) {
            return Err(ContributionError::NotFinite);
        }
        let peak = update.iter().fold(0.0, |peak, value| value.abs().max(peak)).into();
        let examples = examples.min(MAX_EXAMPLES);
        let weight = examples.min(max_weight.map_or(u64::MAX, u64::from));
        Ok(Self { update: update.into(), peak, examples, weight, loss, accuracy })
    }

    pub fn parameters(&self) -> usize {
        self.update.len()
    }
}

/// How well a round's encoding suited its updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    /// The weighted mean, to a relative L2 error of 10⁻³.
    Ok,
    /// Some clients did not fit the range, and lowered their weights.
    Saturated,
    /// The sum was so small that rounding may have cost more than 10⁻³ of it.
    Coarse,
}

/// What a cohort's sum says. It is all that the aggregator learns of the clients' data.
#[derive(Debug)]
pub struct Aggregate {
    /// The sum of weight × update.
    pub sum: Vec<f64>,
    pub weight: f64,
    pub examples: u64,
    pub loss: f64,
    pub accuracy: f64,
    pub saturated_clients: u32,
    pub precision: Precision,
    /// The encoding that suits the next round.
    pub next: Encoding,
}

/// Maps `length` reals in ±2^`exponent` onto lanes of one width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    width: Width,
    exponent: i16,
    length: u32,
}

impl Encoding {
    /// For a task whose scale is not known yet.
    pub fn first(length: u32) -> Self {
        Self { width: Width::Bits64, exponent: FIRST_EXPONENT, length }
    }

    pub fn new(bits: u8, exponent: i16, length: u32) -> Option<Self> {
        let width = Width::from_bits(bits)?;
        (EXPONENTS.contains(&exponent) && length <= MAX_PARAMETERS).then_some(Self {
            width,
            exponent,
            length,
        })
    }

    pub fn exponent(self) -> i16 {
        self.exponent
    }

    pub fn parameters(self) -> usize {
        self.length as usize
    }

    pub fn layout(self) -> Layout {
        Layout { width: self.width, values: self.length as usize, totals: TOTALS }
    }

    /// Names what a cohort sums. Clients that disagree on any of it derive different keys.
    pub fn subject(self, task: &str, version: u32, graph: Digest, weights: Digest) -> Digest {
        let (version, exponent) = (version.to_le_bytes(), self.exponent.to_le_bytes());
        Digest::of_parts(
            "covey update",
            &[task.as_bytes(), &version, &graph.0, &weights.0, &exponent],
        )
    }

    fn range(self) -> f64 {
        2f64.powi(self.exponent.into())
    }

    fn step(self, clients: u32) -> f64 {
        self.range() / self.width.bound(clients) as f64
    }

    /// A client's input to a cohort of `clients`.
    pub fn encode(self, contribution: &Contribution, clients: u32, rng: &mut impl Rng) -> Vector {
        let wanted = contribution.weight as f64;
        let fitting = self.range() / contribution.peak;
        // The values are scaled by the weight as it is sent, so that the mean stays a true one.
        let weight_units = (wanted.min(fitting) * WEIGHT_UNIT).floor();
        let scale = weight_units / WEIGHT_UNIT / self.step(clients);

        let bound = self.width.bound(clients);
        let values = contribution.update.iter().map(|&value| {
            let exact = f64::from(value) * scale;
            let below = exact.floor();
            let up = f64::from(rng.random::<u32>()) < (exact - below) * (1u64 << 32) as f64;
            (below as i64).saturating_add(up.into()).clamp(-bound, bound)
        });

        let limit = Width::Bits64.bound(clients);
        let metric = |mean: f32| {
            let total = f64::from(mean) * contribution.examples as f64 * METRIC_UNIT;
            (total.round() as i64).clamp(-limit, limit)
        };
        let totals: [i64; TOTALS] = [
            weight_units as i64,
            contribution.examples as i64,
            metric(contribution.loss),
            metric(contribution.accuracy),
            (fitting < wanted).into(),
        ];
        Vector::new(self.layout(), values, &totals)
    }

    /// Reads the sum of `survivors` inputs to a cohort of `clients`. Running statistics can dwarf
    /// the trained values, so the precision is judged without the `statistics`.
    pub fn decode(
        self,
        vector: &Vector,
        clients: u32,
        survivors: u32,
        statistics: &[Range<usize>],
    ) -> Aggregate {
        let step = self.step(clients);
        let sum: Vec<f64> = vector.values().map(|value| value as f64 * step).collect();
        let mut totals = vector.totals();
        let [weight, examples, loss, accuracy, saturated] =
            [(); TOTALS].map(|()| totals.next().unwrap_or(0));
        let mean = |total: i64| total as f64 / METRIC_UNIT / examples.max(1) as f64;

        let mut squares: Vec<f64> = sum.iter().map(|value| value * value).collect();
        statistics.iter().for_each(|range| squares[range.clone()].fill(0.0));
        let norm = squares.into_iter().sum::<f64>().sqrt();
        let peak =
            sum.iter().fold(step, |peak, value| value.abs().max(peak)) / f64::from(survivors);
        let precision = if saturated > 0 {
            Precision::Saturated
        } else if self.rounding_error(clients, survivors) > TOLERANCE * norm {
            Precision::Coarse
        } else {
            Precision::Ok
        };

        let wide = |range: f64| self.with_range(Width::Bits64, range);
        let next = match (precision, self.width) {
            (Precision::Ok, _) => {
                // In a large cohort, one client may hold nearly the whole sum.
                let headroom = NARROW_HEADROOM.max(2.0 * f64::from(clients));
                let narrow = self.with_range(Width::Bits32, peak * headroom);
                let error = narrow.rounding_error(clients, survivors);
                if error * NARROW_MARGIN <= TOLERANCE * norm {
                    narrow
                } else {
                    wide(peak * WIDE_HEADROOM)
                }
            }
            (Precision::Saturated, _) => {
                // The share of their weight that clients kept tells how far the range fell short.
                let shortfall = examples as f64 * WEIGHT_UNIT / weight.max(1) as f64;
                let lowered_peak = if weight > 0 { peak } else { self.range() };
                wide(self.range().max(lowered_peak * shortfall) * WIDE_HEADROOM)
            }
            // The same range in wider lanes also suits a return to the former scale.
            (Precision::Coarse, Width::Bits32) => wide(self.range().max(peak * WIDE_HEADROOM)),
            (Precision::Coarse, Width::Bits64) => wide(peak * WIDE_HEADROOM),
        };
        Aggregate {
            sum,
            weight: weight as f64 / WEIGHT_UNIT,
            examples: examples.max(0) as u64,
            loss: mean(loss),
            accuracy: mean(accuracy),
            saturated_clients: saturated.clamp(0, survivors.into()) as u32,
            precision,
            next,
        }
    }

    /// A bound on the L2 norm of a sum's rounding error. Each lane's error has a deviation of at
    /// most √survivors ⁄ 2 steps, and the 4 covers chance in a short vector.
    fn rounding_error(self, clients: u32, survivors: u32) -> f64 {
        let deviation = self.step(clients) * f64::from(survivors).sqrt() / 2.0;
        deviation * (f64::from(self.length).sqrt() + 4.0)
    }

    fn with_range(self, width: Width, range: f64) -> Self {
        let exponent = (range.log2().ceil() as i16).clamp(*EXPONENTS.start(), *EXPONENTS.end());
        Self { width, exponent, ..self }
    }
}
