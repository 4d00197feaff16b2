//! Reads a cohort's sum, and adds those of a round's cohorts.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::scale::{NoisedCount, Seen};
use super::sketch::{checksum, trained_places};
use super::update::{FLAG_BITS, METRIC_UNIT, TOTALS, WEIGHT_UNIT};
use super::{Encoding, Histograms, Precision, Scale};
use crate::vector::Vector;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the sum did not fit the ring of `compression.bits`, so the next cohort finds its scale anew"
)]
pub struct Overflow;

/// What one or more sums say. It is all that the aggregator learns of the clients' data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Aggregate {
    /// The sum of weight × update; with compression, an estimate of it without bias.
    #[serde(skip)]
    pub sum: Vec<f64>,
    /// The same for each embedding table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<RowSums>,
    pub weight: f64,
    /// The sum of weight × steps, if the updates were divided by their steps.
    pub steps: Option<f64>,
    pub cohorts: u32,
    pub clients: u32,
    pub dropped: u32,
    pub examples: u64,
    /// Each is present if every client gave it.
    pub loss: Option<f64>,
    pub accuracy: Option<f64>,
    pub saturated_clients: u32,
    /// These three are the worst of any cohort.
    pub precision: Precision,
    pub bits: u8,
    pub upload_bytes: usize,
    /// What suits the next round.
    pub next: Scale,
    /// Present if the sums are noised.
    pub clipping: Option<Clipping>,
    /// Present if every client measured its update.
    #[serde(default)]
    pub sizes: Option<Histograms>,
}

/// What noised sums say besides the update. Their other totals are unknown, and left out or at zero.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clipping {
    pub norm: f64,
    /// The updates that fitted the norm, less those that did not.
    pub(super) votes: f64,
    #[serde(default)]
    pub(super) diverged: NoisedCount,
}

impl Clipping {
    fn add(self, other: Self) -> Self {
        Self {
            norm: self.norm,
            votes: self.votes + other.votes,
            diverged: self.diverged.add(other.diverged),
        }
    }
}

/// For one table, the sum of weight × update of each row that some client changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowSums {
    pub(super) dim: usize,
    /// How many rows [`Aggregate::take_values`] wrote.
    pub(super) taken: usize,
    #[serde(skip)]
    pub rows: BTreeMap<u64, Vec<f64>>,
}

impl RowSums {
    fn add(&mut self, other: Self) {
        for (key, values) in other.rows {
            let sums = self.rows.entry(key).or_insert_with(|| vec![0.0; values.len()]);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
    }
}

impl Aggregate {
    pub fn merge(mut self, other: Self) -> Self {
        self.sum.iter_mut().zip(&other.sum).for_each(|(sum, value)| *sum += value);
        self.tables.iter_mut().zip(other.tables).for_each(|(own, other)| own.add(other));
        let examples = self.examples.saturating_add(other.examples);
        let share = other.examples as f64 / examples.max(1) as f64;
        let mean = |(own, other): (f64, f64)| own + share * (other - own);
        Self {
            sum: self.sum,
            tables: self.tables,
            weight: self.weight + other.weight,
            steps: self.steps.zip(other.steps).map(|(own, other)| own + other),
            cohorts: self.cohorts + other.cohorts,
            clients: self.clients + other.clients,
            dropped: self.dropped + other.dropped,
            examples,
            loss: self.loss.zip(other.loss).map(mean),
            accuracy: self.accuracy.zip(other.accuracy).map(mean),
            saturated_clients: self.saturated_clients + other.saturated_clients,
            precision: self.precision.max(other.precision),
            bits: self.bits.max(other.bits),
            upload_bytes: self.upload_bytes.max(other.upload_bytes),
            next: self.next.cover(other.next),
            clipping: self.clipping.zip(other.clipping).map(|(own, other)| own.add(other)),
            sizes: self.sizes.zip(other.sizes).map(|(own, other)| own.add(other)),
        }
    }
}

impl Encoding {
    /// Reads the sum of `survivors` inputs to a cohort of `clients`. Running statistics can dwarf
    /// the trained values, so the precision is judged without the `statistics`. The aggregator's
    /// noise is added here, so each sum must be read only once.
    pub fn decode(
        self,
        vector: &Vector,
        clients: u32,
        survivors: u32,
        statistics: &[Range<usize>],
    ) -> Result<Aggregate, Overflow> {
        if let Some(noised) = self.noise.zip(self.sketch) {
            return Ok(self.decode_noised(vector, noised, clients, survivors));
        }
        let mut totals = vector.totals();
        let [weight, examples, loss, accuracy, flags] =
            [(); TOTALS].map(|()| totals.next().unwrap_or(0));
        let steps = self.steps.then(|| totals.next().unwrap_or(0) as f64 / METRIC_UNIT);
        let sizes = self.bounds.and_then(|_| Histograms::read(totals.by_ref(), survivors));
        let step = self.step(clients);
        let mut values: Vec<f64> = vector.values().map(|value| value as f64 * step).collect();
        let peak = values.iter().fold(step, |peak, value| value.abs().max(peak));
        let places = || trained_places(self.parameters(), statistics);

        let (squares, sum) = if let Some(sketch) = self.sketch {
            if totals.next() != Some(checksum(vector.values())) {
                return Err(Overflow);
            }
            if self.width.is_narrow() {
                let mut lanes: Vec<f32> = vector.values().map(|value| value as f32).collect();
                sketch.rotate_back(&mut lanes);
                values = lanes.into_iter().map(|lane| f64::from(lane) * step).collect();
            }
            let mut trained = vec![0.0; self.parameters() - sketch.statistics as usize];
            for ((place, run), value) in sketch.picks(trained.len()).zip(&values) {
                trained[place] = value * run as f64;
            }
            let mut sum = vec![0.0; self.parameters()];
            places().zip(trained).for_each(|(place, value)| sum[place] = value);
            let step = self.of_statistics().step(clients);
            for (place, lane) in statistics.iter().cloned().flatten().zip(totals) {
                sum[place] = lane as f64 * step;
            }
            (values.iter().map(|value| value * value).sum::<f64>(), sum)
        } else {
            (places().map(|place| values[place].powi(2)).sum(), values)
        };

        let (count, lacking) = (|bits: i64| bits & ((1 << FLAG_BITS) - 1), -(flags >> FLAG_BITS));
        let saturated_clients = count(flags).min(survivors.into()) as u32;
        let (weight, examples) = (weight as f64 / WEIGHT_UNIT, examples.max(0) as u64);
        let (precision, next) = self.judge(&Seen {
            clients,
            survivors,
            norm: squares.sqrt(),
            peak,
            weight,
            examples,
            saturated: saturated_clients > 0,
        });
        let mean = |total: i64| total as f64 / METRIC_UNIT / examples.max(1) as f64;
        Ok(Aggregate {
            sum,
            tables: Vec::new(),
            weight,
            steps,
            cohorts: 1,
            clients: survivors,
            dropped: clients - survivors,
            examples,
            loss: (count(lacking) == 0).then(|| mean(loss)),
            accuracy: (lacking >> FLAG_BITS == 0).then(|| mean(accuracy)),
            saturated_clients,
            precision,
            bits: self.width.bits(),
            upload_bytes: self.layout().upload_bytes(),
            next,
            clipping: None,
            sizes,
        })
    }
}
