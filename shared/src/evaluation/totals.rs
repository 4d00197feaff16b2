//! Reads a sum of tallies, adds the sums of a version, and works out the metrics.

use serde::{Deserialize, Serialize};

use super::errors::{self, StandardErrors};
use super::{CLIPPED_SCALE, HEADLINES, LOSS_DIGITS, Limits, Scoring, TOTALS, Tally, WEIGHT_UNIT};
use crate::encoding::Encoding;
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
    /// Under noise the totals above are in examples, and may be negative. They stay so, because a
    /// bound on each sum would bias the total of several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    noised: Option<Noised>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Noised {
    /// The examples of the clients whose loss was clipped.
    clipped: f64,
    /// Of the noise in the count.
    variance: f64,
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
    /// These three are present only under noise, where every figure from `examples` on is an estimate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standard_errors: Option<StandardErrors>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// The share of the examples whose client's mean loss lay outside `limits.loss_range`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clipped: Option<f64>,
}

/// For a caller that holds all of the data itself.
impl From<Tally> for Totals {
    fn from(tally: Tally) -> Self {
        Self {
            scoring: tally.scoring,
            cohorts: 1,
            clients: 1,
            examples: tally.rows as u64,
            weight: *tally.weight,
            right: *tally.right,
            loss: *tally.loss,
            cells: tally.cells.to_vec(),
            noised: None,
        }
    }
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
            noised: None,
        }
    }

    /// Reads the sum of so many `clients` under noise. The aggregator's own noise is added here, so
    /// each sum must be read only once. `None` if the encoding is not one for this scoring.
    pub fn read_noised(
        scoring: Scoring,
        encoding: Encoding,
        sum: &Vector,
        clients: u32,
    ) -> Option<Self> {
        let (noise, Limits { max_examples, loss_range: [low, high] }) =
            (encoding.noise()?, scoring.limits?);
        let values = encoding.decode(sum, clients, clients, &[]).ok()?.sum;
        let (headlines, cells) = values.split_first_chunk::<HEADLINES>()?;
        let (headline, cell) = scoring.scales();
        let [per_headline, per_cell] =
            [headline, cell].map(|scale| f64::from(max_examples) / scale);
        let [weight, loss, accuracy, clipped] = headlines.map(|value| value * per_headline);
        let per_step = per_headline * encoding.range() / noise.steps;
        (cells.len() == scoring.cells()).then(|| Self {
            scoring,
            cohorts: 1,
            clients,
            examples: 0,
            weight,
            right: weight.midpoint(accuracy),
            loss: weight * low.midpoint(high) + loss * (high - low) / 2.0,
            cells: cells.iter().map(|value| value * per_cell).collect(),
            noised: Some(Noised {
                clipped: clipped / CLIPPED_SCALE,
                variance: noise.variance_in_sum(clients) * per_step * per_step,
            }),
        })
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
            noised: self.noised.zip(other.noised).map(|(own, more)| Noised {
                clipped: own.clipped + more.clipped,
                variance: own.variance + more.variance,
            }),
        }
    }

    /// Whether any label counted, without which the metrics mean nothing.
    pub fn has_labels(&self) -> bool {
        self.weight > 0.0
    }

    pub fn metrics(&self, version: u32) -> Metrics {
        let ratios = self.ratios(version);
        match self.noised.zip(self.scoring.limits) {
            Some((noised, limits)) => self.estimates(ratios, noised, limits),
            None => ratios,
        }
    }

    /// Brings each figure within what is possible, and gives it its error.
    fn estimates(&self, ratios: Metrics, noised: Noised, limits: Limits) -> Metrics {
        let (range @ [low, high], (headline, cell)) = (limits.loss_range, self.scoring.scales());
        let (deviation, unit) = (noised.variance.sqrt(), |value: f64| value.clamp(0.0, 1.0));
        let cell_deviation = deviation * headline / cell;
        // Noise that swells the count must not make the figures look more certain.
        let most = f64::from(self.clients) * f64::from(limits.max_examples);
        let count = self.weight.min(most).max(0.0);
        let share = deviation / count;

        let (loss, accuracy) = (ratios.loss.clamp(low, high), ratios.accuracy.map(unit));
        let clipped = unit(noised.clipped / self.weight.max(1.0 / WEIGHT_UNIT));
        let histograms = &self.cells[self.scoring.side().pow(2)..];
        let standard_errors = StandardErrors {
            examples: deviation,
            loss: errors::of_mean(loss, range, share),
            clipped: errors::or_swamped(share * clipped.hypot(1.0 / CLIPPED_SCALE), 1.0),
            accuracy: accuracy.map(|accuracy| errors::of_mean(accuracy, [0.0, 1.0], share)),
            confusion: ratios.confusion.as_ref().map(|_| cell_deviation),
            auc: ratios.auc.map(|auc| errors::of_auc(unit(auc), histograms, cell_deviation)),
        };
        let row = |row: Vec<f64>| row.into_iter().map(|cell| cell.max(0.0)).collect();
        let areas = |areas: Vec<Option<f64>>| areas.into_iter().map(|auc| auc.map(unit)).collect();
        Metrics {
            examples: count.round() as u64,
            loss,
            accuracy,
            confusion: ratios.confusion.map(|rows| rows.into_iter().map(row).collect()),
            auc: ratios.auc.map(unit),
            auc_error: ratios.auc_error.map(|error| error.clamp(0.0, 0.5)),
            class_auc: ratios.class_auc.map(areas),
            standard_errors: Some(standard_errors),
            limits: Some(limits),
            clipped: Some(clipped),
            ..ratios
        }
    }

    fn ratios(&self, version: u32) -> Metrics {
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
            standard_errors: None,
            limits: None,
            clipped: None,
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
