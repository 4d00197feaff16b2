//! Model updates in fixed point. A client sends weight × (new − old), rounded at random.

use std::ops::RangeInclusive;

use rand::Rng;
use zeroize::Zeroizing;

use super::numbers::{norm, peak, power, round};
use super::sketch::{checksum, span, trained_places};
use super::sparse::MAX_LANES;
use super::{Contribution, Sizes, Sketch, Sparse, sizes};
use crate::Digest;
use crate::iblt::Iblt;
use crate::ids::doubles;
use crate::privacy::Noise;
use crate::table::MAX_DIM;
use crate::vector::{Layout, Vector, Width};

/// The most trained parameters that a task with a graph may have.
pub const MAX_PARAMETERS: u32 = 50_000_000;
/// The most values in an update, and so the same for a task with no graph.
pub const MAX_LENGTH: u32 = 150_000_000;
/// The most inputs that one sum may have.
pub const MAX_INPUTS: u32 = 1_000_000;

/// Covers every finite `f32` times any weight, and ends the search when updates are truly zero.
pub(super) const RANGES: RangeInclusive<f64> = power(-40)..=power(160);
/// In a compressed update, running statistics have 64-bit lanes with this range.
pub(super) const STATISTICS_RANGE: f64 = power(36);
/// A narrow ring's range over the largest deviation of a lane that one client may bring.
const CLIENT_HEADROOM: f64 = 8.0;

pub(super) const WEIGHT_UNIT: f64 = power(24);
pub(super) const METRIC_UNIT: f64 = power(20);
/// Weight, examples, loss, accuracy, and the flags.
pub(super) const TOTALS: usize = 5;
/// The total of flags counts three kinds of client in this many bits each: those that had to lower
/// their weight, and then, negated, those with no loss and those with no accuracy. A server of
/// release 0.1.0 takes the whole total for the first count, and a negative one for 0.
pub(super) const FLAG_BITS: u32 = MAX_INPUTS.ilog2() + 1;

/// Maps `length` reals in ±`range` onto lanes of one width.
///
/// In 32 and 64 bits the range is each client's, and no honest sum overflows. A narrow ring has no
/// bits to spare for that, so its range is the sum's, and a checksum shows whether the sum fitted.
/// With noise, the range is the L2 norm to which each update is clipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoding {
    pub(super) width: Width,
    pub(super) range: f64,
    pub(super) length: u32,
    pub(super) sketch: Option<Sketch>,
    pub(super) noise: Option<Noise>,
    /// Whether updates are divided by their steps, and one more total has weight × steps.
    pub(super) steps: bool,
    pub(super) sparse: Option<Sparse>,
    /// With these, the histograms of the updates' sizes follow the totals so far.
    pub(super) bounds: Option<Sizes>,
    /// Whether a sum with noise ends in a total that counts the clients that diverged.
    pub(super) diverged: bool,
}

impl Encoding {
    /// A narrow ring needs a sketch.
    pub fn new(bits: u8, range: f64, length: u32, sketch: Option<Sketch>) -> Option<Self> {
        let width = Width::from_bits(bits)?;
        let sketch_fits =
            sketch.map_or(!width.is_narrow(), |Sketch { kept, statistics, .. }| {
                (1..=length.saturating_sub(statistics)).contains(&kept)
            });
        let valid = RANGES.contains(&range) && length <= MAX_LENGTH && sketch_fits;
        valid.then_some(Self::plain(width, range, length, sketch))
    }

    pub(super) fn plain(width: Width, range: f64, length: u32, sketch: Option<Sketch>) -> Self {
        let (noise, sparse, bounds) = (None, None, None);
        Self { width, range, length, sketch, noise, sparse, bounds, steps: false, diverged: false }
    }

    pub fn with_steps(self, steps: bool) -> Self {
        Self { steps, ..self }
    }

    pub fn has_steps(self) -> bool {
        self.steps
    }

    /// The bounds are infinite until a sum has shown what is normal. Noise has its own bound.
    pub fn with_bounds(self, bounds: Sizes) -> Option<Self> {
        let is_valid = self.noise.is_none() && bounds.iter().all(|&bound| bound > 0.0);
        is_valid.then_some(Self { bounds: Some(bounds), ..self })
    }

    pub fn bounds(self) -> Option<Sizes> {
        self.bounds
    }

    /// Rows go with neither compression nor noise, which both have a sketch.
    pub fn with_tables(self, sparse: Sparse) -> Option<Self> {
        let fits = |iblt: Iblt| iblt.values <= MAX_DIM && iblt.lanes() <= MAX_LANES;
        let is_valid = self.sketch.is_none()
            && sparse.capacity.clients <= MAX_INPUTS
            && sparse.iblts(self.width).all(fits);
        is_valid.then_some(Self { sparse: Some(sparse), ..self })
    }

    pub fn sparse(self) -> Option<Sparse> {
        self.sparse
    }

    /// One for each table. Their lanes follow the dense values, in this order.
    pub fn iblts(self) -> Vec<Iblt> {
        self.sparse.map_or(Vec::new(), |sparse| sparse.iblts(self.width).collect())
    }

    pub fn range(self) -> f64 {
        self.range
    }

    pub fn sketch(self) -> Option<Sketch> {
        self.sketch
    }

    pub fn parameters(self) -> usize {
        self.length as usize
    }

    /// A sketch's checksum and running statistics follow the totals. With noise there are only counts.
    pub fn layout(self) -> Layout {
        let (values, extra) =
            self.sketch.map_or((self.length, 0), |sketch| (sketch.kept, 1 + sketch.statistics));
        let histograms = self.bounds.map_or(0, |_| sizes::LANES);
        let totals = match self.noise {
            Some(noise) => usize::from(noise.votes) + usize::from(self.diverged),
            None => TOTALS + usize::from(self.steps) + histograms + extra as usize,
        };
        let rows: u64 = self.iblts().iter().map(|iblt| iblt.lanes()).sum();
        Layout { width: self.width, values: values as usize + rows as usize, totals }
    }

    /// Names what a cohort sums. Clients that disagree on any of it derive different keys.
    pub fn binding(self, task: &str, version: u32, graph: Digest, weights: Digest) -> Digest {
        let (version, range) = (version.to_le_bytes(), self.range.to_le_bytes());
        let seed = self.sketch.as_ref().map_or(&[][..], |sketch| &sketch.seed);
        let binding = Digest::of_parts(
            "covey update",
            &[task.as_bytes(), &version, &graph.0, &weights.0, &range, seed],
        );
        let binding = self.sparse.map_or(binding, |sparse| sparse.bind(binding));
        let binding = self.bounds.map_or(binding, |bounds| {
            let bounds = bounds.map(f64::to_le_bytes);
            Digest::of_parts("covey bounds", &[&binding.0, bounds.as_flattened()])
        });
        self.noise.map_or(binding, |Noise { mechanism, steps, variance, votes }| {
            let (steps, variance) = (steps.to_le_bytes(), variance.to_le_bytes());
            let flags = [mechanism as u8, votes.into()];
            Digest::of_parts("covey noise", &[&binding.0, &steps, &variance, &flags])
        })
    }

    /// The hash of every field, which a batch's terms bind.
    pub fn digest(self) -> Digest {
        let Self { width, range, length, sketch, noise, steps, sparse, bounds, diverged } = self;
        let own = [width.bits().into(), range, length.into(), steps.into(), diverged.into()];
        let noise = noise.map(|Noise { mechanism, steps, variance, votes }| {
            [(mechanism as u8).into(), steps, variance, votes.into()]
        });
        let digest = Digest::of_parts(
            "covey encoding",
            &[
                &doubles(Some(own)),
                sketch.as_ref().map_or(&[], |sketch| &sketch.seed),
                &doubles(sketch.map(|sketch| [sketch.kept.into(), sketch.statistics.into()])),
                &doubles(noise),
                &doubles(bounds),
            ],
        );
        sparse.map_or(digest, |sparse| sparse.bind(digest))
    }

    /// The real value of one unit of a lane.
    pub(super) fn step(self, clients: u32) -> f64 {
        self.range / self.width.bound(if self.width.is_narrow() { 1 } else { clients }) as f64
    }

    /// Whether it is for a model of the contribution's shape, as [`Self::encode`] requires.
    pub fn suits(self, contribution: &Contribution) -> bool {
        let statistics: usize = contribution.statistics.iter().map(|range| range.len()).sum();
        self.parameters() == contribution.update.len()
            && self.steps == contribution.steps.is_some()
            && self
                .iblts()
                .iter()
                .map(|iblt| iblt.values)
                .eq(contribution.rows.iter().map(|rows| rows.dim))
            && self.sketch.is_none_or(|sketch| sketch.statistics as usize == statistics)
    }

    /// A client's input to a sum of at most `clients`. Noise and what hides a mean come from
    /// `rng`, so it must be cryptographic.
    pub fn encode(self, contribution: &Contribution, clients: u32, rng: &mut impl Rng) -> Vector {
        match self.noise {
            Some(_) => self.encode_noised(contribution, Noise::of_client, rng),
            None => self.encode_exact(contribution, clients, rng),
        }
    }

    /// [`Self::encode`] for an encoding that has no noise.
    pub fn encode_exact(
        self,
        contribution: &Contribution,
        clients: u32,
        rng: &mut impl Rng,
    ) -> Vector {
        assert!(self.noise.is_none(), "the encoding has no noise");
        if self.sparse.is_some() {
            return self.encode_sparse(contribution, clients, rng);
        }
        let Contribution { update, statistics, .. } = contribution;
        let Some(sketch) = self.sketch else {
            let (weight, totals) =
                self.weigh(contribution, self.range / peak(update), clients, rng);
            return Vector::new(self.layout(), self.lanes(update, weight, clients, rng), &totals);
        };

        let pick = |place| update[place];
        let exact = Zeroizing::new(Vec::from_iter(statistics.iter().cloned().flatten().map(pick)));
        let trained =
            Zeroizing::new(Vec::from_iter(trained_places(update.len(), statistics).map(pick)));
        let kept = sketch.picks(trained.len()).map(|(place, _)| trained[place]);
        let mut kept = Zeroizing::new(Vec::from_iter(kept));

        let size = if self.width.is_narrow() {
            CLIENT_HEADROOM * norm(&kept) / (span(kept.len()) as f64).sqrt()
        } else {
            peak(&kept)
        };
        let fitting = (self.range / size).min(STATISTICS_RANGE / peak(&exact));
        let (weight, mut totals) = self.weigh(contribution, fitting, clients, rng);
        let lanes: Zeroizing<Vec<i64>> = Zeroizing::new(if self.width.is_narrow() {
            // Scaled first, so that the rotation cannot overflow a float.
            let scale = weight.factor() / self.step(clients);
            kept.iter_mut().for_each(|value| *value = (f64::from(*value) * scale) as f32);
            sketch.rotate(&mut kept);
            kept.iter().map(|&value| round(value.into(), rng)).collect()
        } else {
            self.lanes(&kept, weight, clients, rng).collect()
        });

        totals.push(checksum(lanes.iter().copied()));
        totals.extend(self.of_statistics().lanes(&exact, weight, clients, rng));
        Vector::new(self.layout(), lanes.iter().copied(), &totals)
    }

    /// Rows share the weight and the range of the dense values.
    fn encode_sparse(
        self,
        contribution: &Contribution,
        clients: u32,
        rng: &mut impl Rng,
    ) -> Vector {
        let Contribution { update, rows, .. } = contribution;
        let largest = rows.iter().fold(peak(update), |all, rows| all.max(peak(&rows.values)));
        let (weight, totals) = self.weigh(contribution, self.range / largest, clients, rng);
        // At its full size from the start, so that no copy is left unwiped.
        let mut lanes = Zeroizing::new(Vec::with_capacity(self.layout().values));
        lanes.extend(self.lanes(update, weight, clients, rng));
        for (iblt, rows) in self.iblts().into_iter().zip(rows) {
            let start = lanes.len();
            lanes.resize(start + iblt.lanes() as usize, 0);
            let values =
                Zeroizing::new(Vec::from_iter(self.lanes(&rows.values, weight, clients, rng)));
            for (key, values) in rows.keys.iter().zip(values.chunks(rows.dim)) {
                iblt.insert(&mut lanes[start..], &key.to_le_bytes(), values);
            }
        }
        Vector::new(self.layout(), lanes.iter().copied(), &totals)
    }

    /// A client's weight, and its totals up to a sketch's. With a weight above `fitting`, the
    /// update would not fit its range.
    fn weigh(
        self,
        contribution: &Contribution,
        fitting: f64,
        clients: u32,
        rng: &mut impl Rng,
    ) -> (Weight, Zeroizing<Vec<i64>>) {
        let (share, histograms) = sizes::measure(self.bounds, contribution);
        let limit = Width::Bits64.bound(clients);
        // Only in a batch of over 32,767 can a weight be too much for its lane.
        let weight = contribution.weight.min(limit as u64 / WEIGHT_UNIT as u64);
        let (wanted, discount) = (weight as f64 * share, contribution.discount);
        let weight = Weight { units: (wanted.min(fitting) * WEIGHT_UNIT) as i64, discount };
        // An outlier's examples shrink with its weight. The gap between the two totals would
        // otherwise be its own count.
        let examples = (contribution.examples as f64 * share).round();
        let total = |mean: f32, count: f64| {
            ((f64::from(mean) * count * METRIC_UNIT).round() as i64).clamp(-limit, limit)
        };
        let mut totals: [i64; TOTALS] =
            [weight.units, examples as i64, 0, 0, (fitting < wanted).into()];
        for (index, mean) in (0..).zip([contribution.loss, contribution.accuracy]) {
            // With zero in place of a mean, the sum could be that of one other client. Random
            // bits hide it.
            totals[2 + index as usize] = match mean {
                Some(mean) => total(mean, examples),
                None => {
                    totals[4] -= 1 << (FLAG_BITS * (index + 1));
                    rng.next_u64() as i64
                }
            };
        }
        let steps = contribution.steps.map(|steps| total(steps, weight.value()));
        let totals = totals.into_iter().chain(steps).chain(histograms.iter().copied());
        (weight, Zeroizing::new(totals.collect()))
    }

    pub(super) fn of_statistics(self) -> Self {
        Self { width: Width::Bits64, range: STATISTICS_RANGE, ..self }
    }

    fn lanes(
        self,
        values: &[f32],
        weight: Weight,
        clients: u32,
        rng: &mut impl Rng,
    ) -> impl Iterator<Item = i64> {
        let (scale, bound) = (weight.factor() / self.step(clients), self.width.bound(clients));
        values.iter().map(move |&value| round(f64::from(value) * scale, rng).clamp(-bound, bound))
    }
}

/// A client's weight as it is sent. The values are scaled by this, so the mean stays a true one.
#[derive(Clone, Copy)]
struct Weight {
    units: i64,
    discount: f64,
}

impl Weight {
    /// What the update is multiplied by.
    fn factor(self) -> f64 {
        self.value() * self.discount
    }

    fn value(self) -> f64 {
        self.units as f64 / WEIGHT_UNIT
    }
}
