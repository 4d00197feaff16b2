//! One of the task file's `[statistics.fields.NAME]`: a value of each record, and what to find of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::TaskError;
use super::error::require;
use crate::statistics::Kind;

/// A float's range has up to 2 to this power steps, so that the squares of 2²⁴ records fit two limbs.
pub(super) const GRID_BITS: i32 = 36;
/// Sums and differences of two such integers are exact in JavaScript.
const LARGEST_INTEGER: f64 = 1e15;
/// The square of a range, and of its grid's step, is then still a float.
const FLOATS: std::ops::RangeInclusive<f64> = 1e-100..=1e100;
const MOST: u32 = 100_000;
const MOST_QUANTILES: usize = 101;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Field {
    /// `None`: the field's name.
    pub column: Option<String>,
    #[serde(rename = "type")]
    pub kind: Kind,
    /// Makes it an array.
    pub length: Option<u32>,
    pub range: Option<[f64; 2]>,
    pub operators: Vec<Operator>,
    /// A column with declared keys.
    pub by: Option<String>,
    pub bins: u32,
    pub quantiles: Vec<f64>,
    /// How many of the frequent strings a result lists.
    pub top: u32,
    /// How many clients must have had each. `None`: one for the operator, and more for clients.
    pub min_clients: Option<u32>,
}

impl Default for Field {
    fn default() -> Self {
        Self {
            column: None,
            kind: Kind::Float,
            length: None,
            range: None,
            operators: Vec::new(),
            by: None,
            bins: 100,
            quantiles: vec![0.25, 0.5, 0.75],
            top: 10,
            min_clients: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Operator {
    Count,
    Sum,
    Mean,
    Variance,
    Product,
    Minimum,
    Maximum,
    Histogram,
    Quantiles,
    Frequent,
}

impl Field {
    pub fn has(&self, operator: Operator) -> bool {
        self.operators.contains(&operator)
    }

    pub fn has_bins(&self) -> bool {
        use Operator::*;
        [Minimum, Maximum, Histogram, Quantiles].into_iter().any(|operator| self.has(operator))
    }

    pub(super) fn validate(
        &self,
        name: &str,
        keys: &BTreeMap<String, Vec<String>>,
        is_noised: bool,
    ) -> Result<(), TaskError> {
        let check = |holds, key: &str, problem: &str| {
            require(holds, &format!("statistics.fields.{name}.{key}"), problem)
        };
        let problem = "must list what to find, such as [\"mean\", \"variance\"]";
        check(!self.operators.is_empty(), "operators", problem)?;
        let is_declared = |column| keys.contains_key(column);
        let problem = "must name a column whose keys are listed under [statistics.keys]";
        check(self.by.as_ref().is_none_or(is_declared), "by", problem)?;
        for (key, count) in [
            ("length", self.length.unwrap_or(1)),
            ("bins", self.bins),
            ("top", self.top),
            ("min_clients", self.min_clients.unwrap_or(1)),
        ] {
            check((1..=MOST).contains(&count), key, &format!("must be between 1 and {MOST}"))?;
        }
        let are_shares = self.quantiles.iter().all(|share| (0.0..=1.0).contains(share));
        let problem = format!("must be up to {MOST_QUANTILES} numbers from 0 to 1");
        let is_few = (1..=MOST_QUANTILES).contains(&self.quantiles.len());
        check(are_shares && is_few, "quantiles", &problem)?;

        let (usual, is_frequent) = (Self::default(), self.has(Operator::Frequent));
        for (key, is_usual, is_used) in [
            ("bins", self.bins == usual.bins, self.has_bins()),
            ("quantiles", self.quantiles == usual.quantiles, self.has(Operator::Quantiles)),
            ("top", self.top == usual.top, is_frequent),
            ("min_clients", self.min_clients.is_none_or(|count| count == 1), is_frequent),
        ] {
            check(is_usual || is_used, key, "has no effect on the field's `operators`")?;
        }

        let is_of_numbers = |each| ![Operator::Count, Operator::Frequent].contains(each);
        let needs_numbers = self.operators.iter().any(is_of_numbers);
        if self.kind == Kind::String {
            check(!needs_numbers, "operators", "may be \"count\" and \"frequent\" for a string")?;
            check(self.range.is_none(), "range", "does not apply to a string")?;
            let problem = "does not apply to a string, which may always be a list";
            return check(self.length.is_none(), "length", problem);
        }
        check(!is_frequent, "type", "must be \"string\" for \"frequent\"")?;
        let Some([low, high]) = self.range else {
            let problem = "is required: the least and the greatest value, as in [0, 120]";
            return check(!needs_numbers, "range", problem);
        };
        check(low < high, "range", "must be the least value and then a greater one")?;
        let largest = low.abs().max(high.abs());
        if self.kind == Kind::Integer {
            let is_whole = low.fract() == 0.0 && high.fract() == 0.0 && largest <= LARGEST_INTEGER;
            check(is_whole, "range", "must be whole numbers between -1e15 and 1e15")?;
            let fits = high - low <= 2f64.powi(GRID_BITS) || !self.has(Operator::Variance);
            let problem = format!("is over 2^{GRID_BITS} wide, so \"variance\" needs a float");
            check(fits, "range", &problem)?;
        }
        let is_usable = FLOATS.contains(&largest) && high - low >= *FLOATS.start();
        check(
            is_usable,
            "range",
            "must lie between -1e100 and 1e100, and be at least 1e-100 wide",
        )?;
        let has_no_sign = low > 0.0 || !self.has(Operator::Product);
        let problem = "must be above 0 for a \"product\" under `[privacy]`, where noise would \
                       hide its sign and any zero";
        check(has_no_sign || !is_noised, "range", problem)
    }
}
