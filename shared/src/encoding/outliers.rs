//! Keeps one client's wild update from wrecking the model, and leaves other rounds as they are.
//!
//! The bounds on clients' updates follow the median of their [sizes](super::sizes). The mean has
//! a bound too, for clients that do not keep to theirs.

use std::ops::Range;

use super::numbers::norm;
use super::scale::Bounds;
use super::sizes::{allowance, share, top_of};
use super::sketch::trained_places;
use super::{Aggregate, Histograms, Scale, Sizes};
use crate::Digest;
use crate::training::Training;

/// A bound over the size that is normal.
const HEADROOM: f64 = 8.0;
/// How far a bound may rise in a round, so that even a round of outliers cannot bring itself in.
const GROWTH: f64 = 4.0;
/// The same two for the mean, which varies less than one update, and has no median to go by.
const MEAN_HEADROOM: f64 = 4.0;
const MEAN_GROWTH: f64 = 1.25;
/// How far a bound falls in a round in which no update comes near it.
const DECAY: f64 = 0.95;
/// One step with a gradient of this norm is never an outlier. A model that has learned well has
/// gradients near zero on most clients, and the few others are those that it must hear.
const ORDINARY_GRADIENT: f64 = 10.0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("updates were far larger than the normal ones, so the round is run again with new bounds")]
pub struct Outliers;

/// What the bounds did to a round.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bounded {
    /// The clients that gave up weight.
    pub outliers: u32,
    /// What the mean was multiplied by, if it was over its bound.
    pub scaled_by: Option<f64>,
}

/// The round that an aggregate is of.
pub struct Closing<'a> {
    /// Of the task's `[train]` and `[schedule]`.
    pub settings: Digest,
    pub training: Training,
    pub next_learning_rate: f64,
    /// By which its cohorts were encoded.
    pub scale: Scale,
    /// Those that it trained, and where the running statistics lie among them.
    pub weights: &'a [f32],
    pub statistics: &'a [Range<usize>],
}

impl Scale {
    /// Other settings make updates of other sizes, so their bounds are found anew.
    fn bounds_for(self, settings: Digest) -> Bounds {
        let known = self.bounds.filter(|bounds| bounds.settings == settings);
        known.unwrap_or(Bounds { settings, updates: None, mean: None, scaled: 0 })
    }

    /// What a roster tells clients.
    pub(crate) fn update_bounds(self, settings: Digest) -> Sizes {
        self.bounds_for(settings).updates.unwrap_or([f64::INFINITY; 2])
    }
}

impl Aggregate {
    /// Bounds the mean of a round without noise. Even if the round must be run again,
    /// [`Self::next`] has the new bounds.
    pub fn close_exact(&mut self, closing: Closing<'_>) -> Result<Bounded, Outliers> {
        let Closing { settings, training, next_learning_rate, scale, weights, statistics } =
            closing;
        let former = scale.bounds_for(settings);
        let usual_steps = steps(&training, self.examples / u64::from(self.clients));
        let usual = allowance(&training, usual_steps);
        let largest = allowance(&training, steps(&training, self.examples));
        let present = statistics.iter().map(|range| norm(&weights[range.clone()]));
        let ordinary = [ORDINARY_GRADIENT * training.learning_rate, present.fold(0.0, f64::hypot)];
        let least = each(|part| (ordinary[part] / usual[part]).max(top_of(0)));

        let (mut next, mut outliers) = (former, 0);
        let mut limits = former.mean.unwrap_or_else(|| {
            // With nothing to go by, a mean may be as long as the model, or as ordinary steps that
            // all agree. That rises for as long as it is too little. Running statistics heal.
            let model = trained_places(weights.len(), statistics).map(|at| f64::from(weights[at]));
            let longest = model.fold(0.0, f64::hypot).max(ordinary[0] * usual_steps.max(1) as f64);
            [longest * GROWTH.powi(former.scaled) / usual[0], f64::INFINITY]
        });
        if let Some(sizes) = &self.sizes {
            let of_part = |part| former.updates.map(|bounds| bounds[part]);
            let bounds = each(|part| next_bound(sizes, part, of_part(part)).max(least[part]));
            let over = former.updates.unwrap_or(bounds);
            outliers = sizes.count_from(0, over[0]).max(sizes.count_from(1, over[1]));
            next.updates = Some(bounds);
            // Either no client knew a bound, or none was near enough to it to count.
            if outliers > 0 && (former.updates.is_none() || self.examples == 0) {
                self.next = scale.with_bounds(next);
                return Err(Outliers);
            }
            // One client may have nearly all the examples, and then its update is the mean.
            limits = each(|part| limits[part].max(bounds[part] * largest[part] / usual[part]));
        }

        let lengths = self.mean_lengths(statistics);
        let sizes = each(|part| lengths[part] / usual[part]);
        let kept = share(sizes, limits);
        if kept < 1.0 {
            let rows = self.tables.iter_mut().flat_map(|table| table.rows.values_mut());
            self.sum.iter_mut().chain(rows.flatten()).for_each(|value| *value *= kept);
            // Such a sum says nothing of the range that the next one needs.
            self.next = scale;
            next.scaled = next.scaled.saturating_add(1);
        } else if self.weight > 0.0 {
            next.mean = Some(each(|part| {
                let wanted = MEAN_HEADROOM * sizes[part];
                let near =
                    |bounds: Sizes| wanted.clamp(DECAY * bounds[part], MEAN_GROWTH * bounds[part]);
                former.mean.map_or(wanted, near).max(least[part] / f64::from(self.clients))
            }));
        }
        let change = next_learning_rate / training.learning_rate;
        for [trained, _] in next.updates.iter_mut().chain(&mut next.mean) {
            *trained = (*trained * change).max(top_of(0)).min(f64::from(f32::MAX));
        }
        self.next = self.next.with_bounds(next);
        Ok(Bounded { outliers, scaled_by: (kept < 1.0).then_some(kept) })
    }

    /// The L2 norms of the mean update.
    fn mean_lengths(&self, statistics: &[Range<usize>]) -> Sizes {
        if self.weight <= 0.0 {
            return [0.0; 2];
        }
        let square = |place: usize| self.sum[place].powi(2);
        let rows = self.tables.iter().flat_map(|table| table.rows.values().flatten());
        let trained = trained_places(self.sum.len(), statistics).map(square);
        let trained: f64 = trained.chain(rows.map(|value| value * value)).sum();
        let statistics: f64 = statistics.iter().cloned().flatten().map(square).sum();
        let steps = self.steps.map_or(1.0, |steps| steps.abs() / self.weight);
        [trained.sqrt() * steps / self.weight, statistics.sqrt() / self.weight]
    }
}

fn next_bound(sizes: &Histograms, part: usize, former: Option<f64>) -> f64 {
    let wanted = HEADROOM * sizes.median(part);
    let Some(former) = former else { return wanted };
    let is_needed = sizes.count_from(part, former / GROWTH) > 0;
    wanted.clamp(if is_needed { former } else { DECAY * former }, GROWTH * former)
}

fn each(of_part: impl FnMut(usize) -> f64) -> Sizes {
    std::array::from_fn(of_part)
}

/// Those that a client with so many examples takes.
fn steps(training: &Training, examples: u64) -> u64 {
    let all = examples.div_ceil(training.batch_size.into()).saturating_mul(training.epochs.into());
    all.min(training.max_steps.map_or(u64::MAX, u64::from))
}
