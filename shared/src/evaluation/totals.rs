//! Reads a cohort's sum of tallies, adds those of a version's cohorts, and works out the metrics.

use serde::{Deserialize, Serialize};

use super::{LOSS_DIGITS, Scoring, TOTALS, WEIGHT_UNIT};
use crate::vector::Vector;

/// All that the aggregator learns of the clients' held-out data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    scoring: Scoring,
    cohorts: u32,
    clients: u32,
    examples: u64,
    weight: f64,
    right: f64,
    loss: f64,
    cells: Vec<f64>,
}

/// How a version did on the clients' held-out data.
/// docs/evaluation-reference.md defines each figure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Evaluation)]
pub struct Metrics {
    pub version: u32,
    pub cohorts: u32,
    pub clients: u32,
    pub examples: u64,
    pub loss: f64,
    pub accuracy: Option<f64>,
    pub confusion: Option<Vec<Vec<f64>>>,
    pub auc: Option<f64>,
    pub auc_error: Option<f64>,
    pub class_auc: Option<Vec<Option<f64>>>,
}

impl Totals {
    /// Reads the sum of the tallies of so many `clients`.
    pub fn read(scoring: Scoring, sum: &Vector, clients: u32) -> Self {
        let mut totals = sum.totals();
        let [examples, weight, right, loss @ ..] =
            [(); TOTALS].map(|()| totals.next().unwrap_or(0));
        // Only a dishonest client can make a count negative.
        let real = |units: i64| units.max(0) as f64 / WEIGHT_UNIT;
        Self {
            scoring,
            cohorts: 1,
            clients,
            examples: examples.max(0) as u64,
            weight: real(weight),
            right: real(right),
            loss: loss.iter().zip(LOSS_DIGITS).map(|(&digit, unit)| digit as f64 * unit).sum(),
            cells: sum.values().map(real).collect(),
        }
    }

    /// Both must be of one [`Scoring::binding`].
    pub fn merge(self, other: &Self) -> Self {
        Self {
            scoring: self.scoring,
            cohorts: self.cohorts + other.cohorts,
            clients: self.clients + other.clients,
            examples: self.examples.saturating_add(other.examples),
            weight: self.weight + other.weight,
            right: self.right + other.right,
            loss: self.loss + other.loss,
            cells: self.cells.iter().zip(&other.cells).map(|(a, b)| a + b).collect(),
        }
    }

    pub fn metrics(&self, version: u32) -> Metrics {
        let (side, bins) = (self.scoring.side(), self.scoring.bins as usize);
        let (confusion, histograms) = self.cells.split_at(side * side);
        let areas: Vec<_> = histograms.chunks(2 * bins.max(1)).map(area).collect();
        let known: Vec<Area> = areas.iter().flatten().copied().collect();
        let over_classes = |of: fn(&Area) -> f64| {
            (!known.is_empty()).then(|| known.iter().map(of).sum::<f64>() / known.len() as f64)
        };
        let mirrored = areas.first().filter(|_| side == 2);
        let class_auc = mirrored.into_iter().chain(&areas).map(|area| area.map(|area| area.auc));
        let weight = self.weight.max(1.0 / WEIGHT_UNIT);
        Metrics {
            version,
            cohorts: self.cohorts,
            clients: self.clients,
            examples: self.examples,
            loss: self.loss / weight,
            accuracy: (self.scoring.classes > 0).then(|| (self.right / weight).min(1.0)),
            confusion: (side > 0).then(|| confusion.chunks(side).map(Vec::from).collect()),
            auc: over_classes(|area| area.auc),
            auc_error: over_classes(|area| area.error),
            class_auc: (!areas.is_empty()).then(|| class_auc.collect()),
        }
    }
}

#[derive(Clone, Copy)]
struct Area {
    auc: f64,
    /// Pairs that share a bin count as half right, and may all be right or all be wrong.
    error: f64,
}

/// The chance that a label of the class outscores another. `None` without labels of both kinds.
fn area(histograms: &[f64]) -> Option<Area> {
    let (others, own) = histograms.split_at(histograms.len() / 2);
    let (mut below, mut won, mut tied) = (0.0, 0.0, 0.0);
    for (others, own) in others.iter().zip(own) {
        won += own * below;
        tied += own * others;
        below += others;
    }
    let pairs = below * own.iter().sum::<f64>();
    (pairs > 0.0).then(|| Area { auc: (won + tied / 2.0) / pairs, error: tied / 2.0 / pairs })
}
