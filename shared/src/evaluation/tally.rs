//! One client's counts, label by label.

use zeroize::Zeroizing;

use super::{CLIPPED_SCALE, LOSS_BASE, LOSS_DIGITS, Limits, Scoring, TOTALS, WEIGHT_UNIT};
use crate::encoding::Contribution;
use crate::vector::Vector;

/// Below, rounding would show. Above, the largest cohort's sum might not fit its lanes.
const WEIGHTS: std::ops::RangeInclusive<f64> = 0.01..=5e8;
/// The log-odds that lie halfway from the middle bin to the last.
const SPREAD: f64 = 2.0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TallyError {
    #[error("the weights of the labels that are not ignored must add up to between 0.01 and 5e8")]
    Weight,
    #[error("the model's loss on this data is NaN or infinite")]
    NotFinite,
}

/// It describes a client's data, so it is wiped and has no `Debug`.
pub struct Tally {
    pub(super) scoring: Scoring,
    pub(super) rows: usize,
    pub(super) cells: Zeroizing<Vec<f64>>,
    pub(super) weight: Zeroizing<f64>,
    pub(super) right: Zeroizing<f64>,
    pub(super) loss: Zeroizing<f64>,
}

impl Tally {
    pub fn new(scoring: Scoring, rows: usize) -> Self {
        let cells = vec![0.0; scoring.cells()].into();
        Self { scoring, rows, cells, weight: 0.0.into(), right: 0.0.into(), loss: 0.0.into() }
    }

    /// Counts a label's loss.
    pub fn add(&mut self, weight: f64, loss: f64) {
        *self.weight += weight;
        *self.loss += weight * loss;
    }

    /// For a caller that does not know its rows ahead.
    pub fn add_rows(&mut self, rows: usize) {
        self.rows = self.rows.saturating_add(rows);
    }

    /// Stands in for [`Self::classify`] where there is no confusion matrix to fill.
    pub fn add_right(&mut self, weight: f64) {
        assert!(!self.scoring.has_confusion(), "each label would be missing from the matrix");
        *self.right += weight;
    }

    /// Counts how a label of that `class` was classified. There is a logit for each class.
    pub fn classify(&mut self, weight: f64, class: usize, logits: &[f64]) {
        // As in training, the first of equal scores wins.
        let best =
            (1..logits.len()).fold(0, |best, i| if logits[i] > logits[best] { i } else { best });
        *self.right += weight * f64::from(best == class);
        let (side, bins) = (self.scoring.side(), self.scoring.bins as usize);
        if side == 0 {
            return;
        }
        let (confusion, histograms) = self.cells.split_at_mut(side * side);
        confusion[class * side + best] += weight;

        // Kept apart from the best class's share, which would swallow it.
        let share = |i: usize| (logits[i] - logits[best]).exp();
        let rest: f64 = (0..side).filter(|&i| i != best).map(share).sum();
        for (index, ranked) in self.scoring.ranked().enumerate() {
            let others = if ranked == best { rest } else { 1.0 + (rest - share(ranked)) };
            let log_odds = logits[ranked] - logits[best] - others.ln();
            let histogram = 2 * index + usize::from(ranked == class);
            histograms[histogram * bins + bin(log_odds, bins)] += weight;
        }
    }

    /// The mean loss and the accuracy, for a caller that holds all of the data itself.
    pub fn means(&self) -> (f64, Option<f64>) {
        let accuracy = (self.scoring.classes > 0).then(|| *self.right / *self.weight);
        (*self.loss / *self.weight, accuracy)
    }

    /// Checks what nobody can once it is masked.
    fn check(&self) -> Result<(), TallyError> {
        if !WEIGHTS.contains(&self.weight) {
            return Err(TallyError::Weight);
        }
        (self.loss.abs() < LOSS_BASE * LOSS_BASE).then_some(()).ok_or(TallyError::NotFinite)
    }

    /// The input to an encoding with noise: values whose norm is at most 1. Each is a mean of this
    /// client's, times the share of `max_examples` that it counts as. The loss and the accuracy run
    /// from −1 to 1, which halves their noise.
    pub fn finish_within(self, limits: Limits) -> Result<Contribution, TallyError> {
        self.check()?;
        let Limits { max_examples, loss_range: [low, high] } = limits;
        let share = (self.rows as f64 / f64::from(max_examples)).min(1.0);
        let loss = (2.0 * *self.loss / *self.weight - low - high) / (high - low);
        let accuracy = self.means().1.map_or(0.0, |accuracy| 2.0 * accuracy - 1.0);
        let clipped = CLIPPED_SCALE * f64::from(loss.abs() > 1.0);
        let (headline, cell) = self.scoring.scales();
        let headlines = [1.0, loss.clamp(-1.0, 1.0), accuracy, clipped].map(|mean| mean * headline);
        let cells = self.cells.iter().map(|weight| weight / *self.weight * cell);
        let values = headlines.into_iter().chain(cells).map(|value| (value * share) as f32);
        Contribution::new(values.collect(), 1, None, None, None).map_err(|_| TallyError::NotFinite)
    }

    /// The input to a sum without noise.
    pub fn finish(self) -> Result<Vector, TallyError> {
        self.check()?;
        let mut loss = *self.loss;
        let [high, middle, low] = LOSS_DIGITS.map(|unit| {
            let digit = (loss / unit).trunc();
            loss -= digit * unit;
            digit as i64
        });
        let units = |weight: &f64| (weight * WEIGHT_UNIT).round() as i64;
        let totals: Zeroizing<[i64; TOTALS]> =
            [self.rows as i64, units(&self.weight), units(&self.right), high, middle, low].into();
        Ok(Vector::new(self.scoring.layout(), self.cells.iter().map(units), &*totals))
    }
}

/// Even bins of probability would put all of a confident model's scores in the outer two.
fn bin(log_odds: f64, bins: usize) -> usize {
    let half = 0.5 * SPREAD / (SPREAD + log_odds.abs());
    let place = if log_odds < 0.0 { half } else { 1.0 - half };
    ((place * bins as f64) as usize).min(bins - 1)
}
