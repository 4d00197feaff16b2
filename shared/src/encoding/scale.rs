//! Makes the encoding follow the training, so that nobody tunes a range.
//!
//! The first round uses 64-bit lanes, which hold almost any scale. Each sum then tells the next
//! round's range, and whether fewer bits are enough for it.

use serde::{Deserialize, Serialize};

use super::numbers::power;
use super::sketch::span;
use super::update::{RANGES, STATISTICS_RANGE, WEIGHT_UNIT};
use super::{Capacity, Encoding, Sizes, Sketch, Sparse};
use crate::vector::Width;
use crate::weights::Shape;
use crate::{CohortId, Digest};

/// The relative L2 error of a sum above which it is [`Precision::Coarse`].
const TOLERANCE: f64 = 1e-3;
/// 32 bits are used only if the next sum may be this much smaller and still be within tolerance.
const MARGIN: f64 = 8.0;
/// The range over the mean contribution's largest value, in 32-bit and in 64-bit lanes.
const HEADROOM_32: f64 = power(8);
const HEADROOM_64: f64 = power(20);
/// A narrow ring's range over the deviation of a lane of the sum. Normal lanes stay within about
/// five deviations, so the sum may double from one round to the next.
const RING_HEADROOM: f64 = 10.0;
/// A ring's range falls slowly, and so learns how much the sums vary between rounds.
const RING_DECAY: f64 = 0.9;

/// The task file's `[compression]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Compression {
    /// The width of a narrow ring.
    pub bits: Option<u8>,
    /// The share of the trained values that a cohort sends.
    pub keep: f64,
    pub download_bits: u8,
}

impl Default for Compression {
    fn default() -> Self {
        Self { bits: None, keep: 1.0, download_bits: 32 }
    }
}

impl Compression {
    /// The narrowest ring in which rounding adds under a third to the variance of a cohort's sum.
    pub fn least_bits(clients: u32) -> u8 {
        (16.0 * f64::from(clients).sqrt()).log2().ceil() as u8
    }
}

/// How well a round's encoding suited its updates, from best to worst.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    /// The weighted mean, to a relative L2 error of 10⁻³.
    Ok,
    /// An estimate of it, as close as `[compression]` allows.
    Compressed,
    /// The mean of the clipped updates, with the noise of `[privacy]`.
    Noised,
    /// The sum was so small that rounding may have cost more than that.
    Coarse,
    /// Some clients did not fit the range, and lowered their weights.
    Saturated,
}

/// What the sums so far say of the next.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    /// Whether 32 bits are too few.
    wide: bool,
    range: f64,
    /// Known once a sum has fitted its encoding. A narrow ring needs it.
    level: Option<Level>,
    /// Where adaptive clipping has got to.
    clip_norm: Option<f64>,
    /// For the rows of embedding tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "room")]
    capacity: Option<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) bounds: Option<Bounds>,
    /// Under noise, the clients that have diverged and are in no record yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) diverged: Option<NoisedCount>,
}

/// What a task's rounds have shown to be normal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Bounds {
    /// Of the `[train]` and `[schedule]` that they hold for.
    pub settings: Digest,
    /// `None` until a round's clients have all measured their updates.
    pub updates: Option<Sizes>,
    /// `None` until a round's mean has been taken as it was.
    pub mean: Option<Sizes>,
    /// The rounds so far whose mean was scaled down.
    pub scaled: i32,
}

/// A count with noise of some variance, over some rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct NoisedCount {
    pub count: f64,
    pub variance: f64,
    pub rounds: u32,
}

impl NoisedCount {
    pub fn add(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            variance: self.variance + other.variance,
            rounds: self.rounds + other.rounds,
        }
    }
}

/// The root mean square of a sum's trained values, in a cohort of some size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Level {
    rms: f64,
    clients: u32,
}

impl Level {
    /// A sum grows with between the root of its clients and their number. This is the larger guess.
    fn at(self, clients: u32) -> f64 {
        let growth = f64::from(clients) / f64::from(self.clients);
        self.rms * growth.max(growth.sqrt())
    }
}

impl Scale {
    /// For a task whose updates nobody has seen yet.
    pub const FIRST: Self = Self {
        wide: true,
        range: power(24),
        level: None,
        clip_norm: None,
        capacity: None,
        bounds: None,
        diverged: None,
    };
    /// A scale at which every encoding has its smallest size.
    pub const SETTLED: Self = Self {
        wide: false,
        range: 1.0,
        level: Some(Level { rms: 1.0, clients: 1 }),
        ..Self::FIRST
    };

    /// Gives the first round room for an organization's update, which is weighed by millions of
    /// examples and may hold the variance of raw features.
    pub(crate) fn for_any_loop(self) -> Self {
        let is_first = self.wide && self.level.is_none() && self.range == Self::FIRST.range;
        if is_first { Self { range: STATISTICS_RANGE, ..self } } else { self }
    }

    /// The same in 64-bit lanes, with their headroom.
    pub(crate) fn widened(self) -> Self {
        let range = if self.wide { self.range } else { self.range * (HEADROOM_64 / HEADROOM_32) };
        Self { wide: true, range, ..self }
    }

    /// For use after an [`Overflow`](super::Overflow).
    pub fn without_ring(self) -> Self {
        Self { level: None, ..self }
    }

    pub fn with_capacity(self, capacity: Option<Capacity>) -> Self {
        Self { capacity, ..self }
    }

    /// For use after a [`Stall`](super::Stall).
    pub fn with_capacity_for(self, wanted: Capacity) -> Self {
        self.with_capacity(self.capacity.map(|capacity| capacity.cover(wanted)))
    }

    /// For other weights, whose updates may have any size but will touch as many rows. Finding
    /// the clipping norm again would cost privacy.
    pub fn afresh(self) -> Self {
        Self { capacity: self.capacity, clip_norm: self.clip_norm, ..Self::FIRST }
    }

    pub(crate) fn clip_norm(self) -> Option<f64> {
        self.clip_norm
    }

    pub(super) fn with_clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(clamp(norm)), ..self }
    }

    pub(super) fn with_bounds(self, bounds: Bounds) -> Self {
        Self { bounds: Some(bounds), ..self }
    }

    /// A scale that holds the sums of both.
    pub(super) fn cover(self, other: Self) -> Self {
        let larger = |(a, b): (Level, Level)| if a.at(b.clients) > b.rms { a } else { b };
        Self {
            wide: self.wide || other.wide,
            range: self.range.max(other.range),
            level: self.level.zip(other.level).map(larger),
            capacity: self.capacity.zip(other.capacity).map(|(own, other)| own.cover(other)),
            ..self
        }
    }

    pub fn encoding(
        self,
        shape: &Shape,
        compression: Compression,
        cohort: CohortId,
        clients: u32,
    ) -> Encoding {
        let length = shape.len() as u32;
        let statistics = shape.statistics().iter().map(|range| range.len() as u32).sum();
        let kept = (f64::from(length - statistics) * compression.keep).ceil() as u32;
        let sketch = (kept > 0).then_some(Sketch { seed: cohort.0, kept, statistics });
        if let (Some(bits), Some(level), Some(_)) = (compression.bits, self.level, sketch) {
            let range = RING_HEADROOM * level.at(clients) * unevenness(kept as usize);
            return Encoding::plain(Width::Narrow(bits), clamp(range), length, sketch);
        }
        let width = if self.wide { Width::Bits64 } else { Width::Bits32 };
        let sketch = sketch.filter(|_| compression.keep < 1.0);
        let sparse =
            self.capacity.map(|capacity| Sparse { seed: cohort.0, capacity: capacity.at(clients) });
        Encoding { sparse, ..Encoding::plain(width, clamp(self.range), length, sketch) }
    }
}

fn clamp(range: f64) -> f64 {
    range.clamp(*RANGES.start(), *RANGES.end())
}

/// The most that a rotated lane's deviation exceeds the root mean square of all of them.
fn unevenness(lanes: usize) -> f64 {
    (lanes as f64 / span(lanes) as f64).sqrt()
}

/// What one sum was like.
pub(super) struct Seen {
    pub clients: u32,
    pub survivors: u32,
    /// Of the trained values that were sent.
    pub norm: f64,
    /// Of all lanes.
    pub peak: f64,
    pub weight: f64,
    pub examples: u64,
    pub saturated: bool,
}

impl Encoding {
    pub(super) fn judge(self, seen: &Seen) -> (Precision, Scale) {
        let rms = seen.norm / (self.layout().values as f64).sqrt();
        let level = |rms| Some(Level { rms, clients: seen.survivors });
        let peak = seen.peak / f64::from(seen.survivors);
        let wide = |range| Scale { wide: true, range: clamp(power_above(range)), ..Scale::FIRST };

        if self.width.is_narrow() {
            let expected = self.range / RING_HEADROOM / unevenness(self.layout().values);
            // Left in, the rounding's own noise would widen the range, and so add more.
            let noise = self.step(seen.clients) * (f64::from(seen.survivors) / 6.0).sqrt();
            let signal = (rms * rms - noise * noise).max(0.0).sqrt();
            let (precision, rms) = if seen.saturated {
                (Precision::Saturated, 2.0 * expected.max(rms))
            } else if signal < noise.max(expected / MARGIN) {
                (Precision::Coarse, rms.max(expected / 4.0))
            } else {
                (Precision::Compressed, signal.max(RING_DECAY * expected))
            };
            // What is expected is already for a cohort without dropouts.
            let level = Some(Level { rms, clients: seen.clients });
            return (precision, Scale { level, ..wide(self.range * HEADROOM_64) });
        }
        if seen.saturated {
            // The share of their weight that clients kept tells how far the range fell short.
            let shortfall = seen.examples as f64 / seen.weight.max(1.0 / WEIGHT_UNIT);
            let lowered_peak = if seen.weight > 0.0 { peak } else { self.range };
            let range = self.range.max(lowered_peak * shortfall) * HEADROOM_64;
            return (Precision::Saturated, wide(range));
        }
        if self.rounding_error(seen) > TOLERANCE * seen.norm {
            // The same range in wider lanes also suits a return to the former scale.
            let former = if self.width == Width::Bits32 { self.range } else { 0.0 };
            return (Precision::Coarse, wide(former.max(peak * HEADROOM_64)));
        }
        // In a large cohort, one client may hold nearly the whole sum.
        let range = clamp(power_above(peak * HEADROOM_32.max(2.0 * f64::from(seen.clients))));
        let error = Self { width: Width::Bits32, range, ..self }.rounding_error(seen);
        let next = if error * MARGIN <= TOLERANCE * seen.norm {
            Scale { wide: false, range, level: level(rms), ..Scale::FIRST }
        } else {
            Scale { level: level(rms), ..wide(peak * HEADROOM_64) }
        };
        (if self.sketch.is_some() { Precision::Compressed } else { Precision::Ok }, next)
    }

    /// A bound on the L2 norm of a sum's rounding error. Each lane's error has a deviation of at
    /// most √survivors ⁄ 2 steps, and the 4 covers chance in a short vector.
    fn rounding_error(self, seen: &Seen) -> f64 {
        let deviation = self.step(seen.clients) * f64::from(seen.survivors).sqrt() / 2.0;
        deviation * ((self.layout().values as f64).sqrt() + 4.0)
    }
}

fn power_above(value: f64) -> f64 {
    value.log2().ceil().exp2()
}
