//! The standard errors that noise gives to an evaluation's figures. Each figure is a ratio of
//! noised totals, and is taken as linear in their noise.

use serde::{Deserialize, Serialize};

/// A class has labels once their total is this many deviations of its noise.
const SIGNIFICANT: f64 = 3.0;

/// The standard deviation that the noise gives to each figure. An error as wide as the figure's
/// whole range says that the noise swamps the figure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct StandardErrors {
    pub examples: f64,
    pub loss: f64,
    pub clipped: f64,
    pub accuracy: Option<f64>,
    /// Of each cell.
    pub confusion: Option<f64>,
    pub auc: Option<f64>,
}

/// Of a `mean` that lies in `low..=high`, and was sent as its distance from the middle. `share` is
/// the deviation of each total's noise over the count.
pub(super) fn of_mean(mean: f64, [low, high]: [f64; 2], share: f64) -> f64 {
    let error = share * ((high - low) / 2.0).hypot(mean - low.midpoint(high));
    or_swamped(error, high - low)
}

/// Of the `auc` of two histograms, each of whose bins has noise of this `deviation`.
pub(super) fn of_auc(auc: f64, histograms: &[f64], deviation: f64) -> f64 {
    let (others, own) = histograms.split_at(histograms.len() / 2);
    let [negatives, positives] = [others, own].map(|bins| bins.iter().sum::<f64>());
    if negatives.min(positives) < SIGNIFICANT * deviation * (own.len() as f64).sqrt() {
        return 1.0;
    }
    // A label added to a bin moves the area towards the share of its pairs that are in order.
    let (mut below, mut above, mut squares) = (0.0, positives, 0.0);
    for (others, own) in others.iter().zip(own) {
        squares += (((below + others / 2.0) / negatives - auc) / positives).powi(2);
        squares += (((above - own / 2.0) / positives - auc) / negatives).powi(2);
        (below, above) = (below + others, above - own);
    }
    or_swamped(deviation * f64::sqrt(squares), 1.0)
}

/// Once two errors to either side span the `range`, the ratio is far from linear in the noise, and
/// the `error` would understate how little is known.
pub(super) fn or_swamped(error: f64, range: f64) -> f64 {
    if error < range / 4.0 { error } else { range }
}
