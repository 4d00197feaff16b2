//! The totals that each client is asked to keep of its records.

use serde::{Deserialize, Serialize};

/// A wide total is sent as its low bits and the rest, which leaves each lane room for a cohort.
pub const LIMB_BITS: u32 = 48;
/// The value of one unit of a logarithm.
pub const LOG_UNIT: f64 = 1.0 / (1u64 << 40) as f64;

#[derive(Serialize, Deserialize)]
pub struct StatisticsQuery {
    /// Whether totals are sent scaled, for noise, and not as whole numbers.
    pub noised: bool,
    pub clamp: bool,
    pub skip_missing: bool,
    pub skip_unlisted: bool,
    /// Each column that has declared keys, and those keys.
    pub keys: Vec<(String, Vec<String>)>,
    /// One for each field, in the order of their names.
    pub measures: Vec<Measure>,
}

/// Has its parts once for each key, and within a key for each element.
#[derive(Serialize, Deserialize)]
pub struct Measure {
    pub column: String,
    pub kind: Kind,
    pub length: Option<u32>,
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
    pub frequent: bool,
    pub parts: Vec<Part>,
    /// How many keys it has, or 1.
    #[serde(skip)]
    pub groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Float,
    Integer,
    String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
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
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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
    pub fn elements(&self) -> usize {
        self.length.unwrap_or(1) as usize
    }

    /// The totals of one element under one key.
    pub fn cell_totals(&self) -> usize {
        self.parts.iter().map(|part| part.totals).sum()
    }
}
