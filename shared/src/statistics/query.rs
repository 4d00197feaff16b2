//! From a task's `[statistics]` to the totals that each client keeps of its records.

use serde::Serialize;

use crate::data::Missing;
use crate::task::{Field, Kind, Operator, OutOfRange, Statistics};

/// A wide total is sent as its low bits and the rest, which leaves each lane room for a cohort.
pub const LIMB_BITS: u32 = 48;
/// The value of one unit of a logarithm.
pub const LOG_UNIT: f64 = 1.0 / (1u64 << 40) as f64;
/// A float's range has up to 2 to this power steps, so that the squares of 2²⁴ records fit two limbs.
pub(crate) const GRID_BITS: i32 = 36;

#[derive(Serialize)]
pub struct StatisticsQuery {
    /// Whether totals are sent scaled, for noise, and not as whole numbers.
    pub noised: bool,
    clamp: bool,
    skip_missing: bool,
    skip_unlisted: bool,
    /// Each column that has declared keys, and those keys.
    pub keys: Vec<(String, Vec<String>)>,
    /// One for each field, in the order of their names.
    pub measures: Vec<Measure>,
}

/// Has its parts once for each key, and within a key for each element.
#[derive(Serialize)]
pub struct Measure {
    column: String,
    pub kind: Kind,
    length: Option<u32>,
    /// An index into the query's `keys`.
    pub by: Option<usize>,
    /// `None`: any value counts.
    pub range: Option<[f64; 2]>,
    /// A value is taken as the nearest `origin` + q × `step`, for a whole q.
    pub origin: f64,
    pub step: f64,
    pub log_origin: f64,
    pub bin_width: f64,
    /// Whether its strings are sent.
    frequent: bool,
    pub parts: Vec<Part>,
    #[serde(skip)]
    pub groups: usize,
}

#[derive(Clone, Copy, Serialize)]
pub struct Part {
    pub term: Term,
    /// How many totals it has. A value adds to one of them.
    pub totals: usize,
    /// Whether each is sent as two limbs.
    pub wide: bool,
    /// For noise: gives `max_records` records an L2 norm of at most 1.
    pub scale: f64,
}

/// What one value adds to a total.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Term {
    Count,
    Sum,
    Squares,
    Logarithm,
    Negative,
    Zero,
    Bins,
}

impl StatisticsQuery {
    /// Each field must be valid.
    pub fn of(statistics: &Statistics) -> Self {
        let keys = Vec::from_iter(statistics.keys.clone());
        let measure = |(name, field): (&String, _)| Measure::of(name, field, &keys);
        let mut measures = Vec::from_iter(statistics.fields.iter().map(measure));
        let terms: usize = measures.iter().map(|each| each.elements() * each.parts.len()).sum();
        let norm = f64::from(statistics.max_records.unwrap_or(1)) * (terms as f64).sqrt();
        measures.iter_mut().flat_map(|each| &mut each.parts).for_each(|part| part.scale /= norm);
        Self {
            noised: statistics.max_records.is_some(),
            clamp: statistics.out_of_range == OutOfRange::Clamp,
            skip_missing: statistics.missing == Missing::Skip,
            skip_unlisted: statistics.unlisted == Missing::Skip,
            keys,
            measures,
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a query is plain data")
    }

    /// The part of each total, in the order in which they are sent.
    pub fn totals(&self) -> impl Iterator<Item = Part> {
        self.measures.iter().flat_map(|measure| {
            let cells = std::iter::repeat_n(&measure.parts, measure.groups * measure.elements());
            cells.flatten().flat_map(|&part| std::iter::repeat_n(part, part.totals))
        })
    }

    /// How many numbers a client sends.
    pub fn numbers(&self) -> usize {
        self.totals().map(|part| 1 + usize::from(part.wide && !self.noised)).sum()
    }
}

impl Measure {
    fn of(name: &str, field: &Field, keys: &[(String, Vec<String>)]) -> Self {
        let [low, high] = field.range.unwrap_or([0.0, 1.0]);
        let bins = f64::from(field.bins);
        let (step, bin_width, bins) = match field.kind {
            // Bins of equally many whole numbers.
            Kind::Integer => {
                let width = ((high - low + 1.0) / bins).ceil();
                (1.0, width, ((high - low + 1.0) / width).ceil())
            }
            // A power of two, so that whole numbers and halves lie on the grid.
            _ => (
                2f64.powi((high - low).log2().ceil() as i32 - GRID_BITS),
                (high - low) / bins,
                bins,
            ),
        };
        let origin = (low.midpoint(high) / step).round() * step;
        let reach = ((high - origin).max(origin - low) / step).ceil();
        let is_positive = low > 0.0;
        let (log_origin, log_reach) = match is_positive {
            true => (low.ln().midpoint(high.ln()), (high.ln() - low.ln()) / 2.0 / LOG_UNIT + 1.0),
            false => (0.0, 1.0),
        };

        use Operator::*;
        let wants = |operators: &[Operator]| operators.iter().any(|each| field.has(*each));
        let parts = [
            (true, Term::Count, 1.0),
            (wants(&[Sum, Mean, Variance]), Term::Sum, reach),
            (wants(&[Variance]), Term::Squares, reach * reach),
            (wants(&[Product]), Term::Logarithm, log_reach),
            (wants(&[Product]) && !is_positive, Term::Negative, 1.0),
            (wants(&[Product]) && !is_positive, Term::Zero, 1.0),
            (field.has_bins(), Term::Bins, 1.0),
        ];
        let part = |(_, term, largest): (bool, Term, f64)| Part {
            term,
            totals: if term == Term::Bins { bins as usize } else { 1 },
            wide: matches!(term, Term::Sum | Term::Squares | Term::Logarithm),
            scale: 1.0 / largest,
        };
        let by = keys.iter().position(|(column, _)| Some(column) == field.by.as_ref());
        Self {
            column: field.column.as_deref().unwrap_or(name).into(),
            kind: field.kind,
            length: field.length,
            by,
            range: field.range,
            origin,
            step,
            log_origin,
            bin_width,
            frequent: field.has(Frequent),
            parts: parts.into_iter().filter(|(is_wanted, ..)| *is_wanted).map(part).collect(),
            groups: by.map_or(1, |by| keys[by].1.len()),
        }
    }

    pub fn elements(&self) -> usize {
        self.length.unwrap_or(1) as usize
    }

    /// The totals of one element under one key.
    pub fn cell_totals(&self) -> usize {
        self.parts.iter().map(|part| part.totals).sum()
    }
}
