//! How a client measures its update, and gives up weight if the update is an outlier.
//!
//! Nobody can inspect a masked update, so each client adds the size of its own to a histogram that
//! is summed with it. The aggregator makes the next bounds from that.

use zeroize::Zeroizing;

use super::numbers::{norm, power};
use super::{Contribution, Sizes};
use crate::training::Training;

/// Each bin holds sizes up to twice those of the one before.
pub(super) const BINS: usize = 64;
/// A bin's count has 16 bits. A batch with more in one bin gives no histograms, since their counts
/// then fall short of its reports.
pub(super) const BINS_PER_LANE: usize = 4;
pub(super) const LANES: usize = 2 * BINS / BINS_PER_LANE;

/// A bin holds the sizes below this. The last holds all larger ones too.
pub(super) fn top_of(bin: usize) -> f64 {
    power(bin as i64 - 32)
}

/// How much longer than one step's an ordinary update of so many `steps` may be. A size is an L2
/// norm divided by this, so that a client with much data is no outlier.
pub fn allowance(training: &Training, steps: u64) -> Sizes {
    let decay = if training.optimizer == "momentum" { training.momentum } else { 0.0 };
    // `powf` would add kilobytes to a page's download.
    let left = decay.powi(steps.clamp(1, i32::MAX as u64) as i32);
    let steps = steps.max(1) as f64;
    // What momentum makes of a constant gradient, counted in plain steps.
    let plain = (steps - decay * (1.0 - left) / (1.0 - decay)) / (1.0 - decay);
    // Steps that disagree add up as a random walk, and those that agree in a line. Running
    // statistics settle after a few.
    [plain.sqrt().max(plain / 8.0), steps.sqrt().min(4.0)]
}

impl Contribution {
    fn sizes(&self) -> Sizes {
        let squares = |values: &[f32]| norm(values).powi(2);
        let (mut trained, mut statistics, mut start) = (0.0, 0.0, 0);
        for range in &self.statistics {
            trained += squares(&self.update[start..range.start]);
            statistics += squares(&self.update[range.clone()]);
            start = range.end;
        }
        trained += squares(&self.update[start..]);
        trained += self.rows.iter().map(|rows| squares(&rows.values)).sum::<f64>();
        let divisor = f64::from(self.steps.unwrap_or(1.0));
        [trained.sqrt() * divisor / self.allowance[0], statistics.sqrt() / self.allowance[1]]
    }
}

/// The share of its weight that an update of this size keeps. It falls with the square, so the
/// wilder an update is, the less it moves the model.
pub(super) fn share(sizes: Sizes, bounds: Sizes) -> f64 {
    let of_part = |part: usize| (bounds[part] / sizes[part]).powi(2);
    of_part(0).min(of_part(1)).min(1.0)
}

/// The share of its weight that the contribution keeps, and its lanes of the histograms.
pub(super) fn measure(
    bounds: Option<Sizes>,
    contribution: &Contribution,
) -> (f64, Zeroizing<Vec<i64>>) {
    let Some(bounds) = bounds else { return (1.0, Zeroizing::default()) };
    let (sizes, mut lanes) = (contribution.sizes(), Zeroizing::new(vec![0; LANES]));
    for (part, size) in sizes.into_iter().enumerate() {
        let bin = part * BINS + (0..BINS - 1).filter(|&bin| size >= top_of(bin)).count();
        lanes[bin / BINS_PER_LANE] = 1 << (16 * (bin % BINS_PER_LANE));
    }
    (share(sizes, bounds), lanes)
}
