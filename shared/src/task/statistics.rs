//! The task file's `[statistics]`, which makes a task that has no model.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::{require, validate_names};
use super::{Field, Operator, Period, TaskError};
use crate::data::Missing;
use crate::statistics::{MAX_RECORDS, MAX_STRING_BYTES, MAX_STRINGS, Strings};

/// A string that fewer clients had may be somebody's own, such as a name.
const PUBLIC_MIN_CLIENTS: u32 = 10;
const LONGEST_WINDOW: Duration = Duration::from_secs(366 * 86_400);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Statistics {
    /// `None`: a run has one result.
    pub window: Option<Period>,
    /// Whether clients may read the results.
    pub public: bool,
    pub out_of_range: OutOfRange,
    pub missing: Missing,
    /// What becomes of a value whose key is not declared.
    pub unlisted: Missing,
    /// Under `[privacy]`, how many records of a client fit the clipping norm.
    pub max_records: Option<u32>,
    /// Distinct ones in a cohort, over all fields and keys.
    pub max_strings: u32,
    pub max_string_bytes: u32,
    /// By column.
    pub keys: BTreeMap<String, Vec<String>>,
    pub fields: BTreeMap<String, Field>,
}

impl Default for Statistics {
    fn default() -> Self {
        Self {
            window: None,
            public: false,
            out_of_range: OutOfRange::Error,
            missing: Missing::Error,
            unlisted: Missing::Error,
            max_records: None,
            max_strings: 1000,
            max_string_bytes: 32,
            keys: BTreeMap::new(),
            fields: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum OutOfRange {
    Error,
    Clamp,
}

impl Statistics {
    pub fn strings(&self) -> Strings {
        let strings = Strings { capacity: self.max_strings, bytes: self.max_string_bytes };
        let are_wanted = self.fields.values().any(|field| field.has(Operator::Frequent));
        if are_wanted { strings } else { Strings::default() }
    }

    /// The settings that shape the results which clients may read.
    pub fn for_clients(&self) -> Self {
        let mut shown = self.clone();
        for field in shown.fields.values_mut() {
            field.min_clients.get_or_insert(PUBLIC_MIN_CLIENTS);
        }
        shown
    }

    /// Whether totals under these settings add up with those under the `other`.
    pub fn adds_to(&self, other: &Self) -> bool {
        // These three only shape the results.
        let summed = |(name, field): (&String, &Field)| {
            (
                name.clone(),
                Field { quantiles: Vec::new(), top: 0, min_clients: None, ..field.clone() },
            )
        };
        (self.window, self.max_records, &self.keys)
            == (other.window, other.max_records, &other.keys)
            && self.fields.iter().map(summed).eq(other.fields.iter().map(summed))
    }

    pub(super) fn validate(&self) -> Result<(), TaskError> {
        let is_whole = |Period(time): Period| {
            time.subsec_nanos() == 0 && !time.is_zero() && time <= LONGEST_WINDOW
        };
        let problem = "must be whole seconds, from \"1s\" to \"366days\"";
        require(self.window.is_none_or(is_whole), "statistics.window", problem)?;
        for (key, count, most) in [
            ("statistics.max_records", self.max_records.unwrap_or(1), MAX_RECORDS),
            ("statistics.max_strings", self.max_strings, MAX_STRINGS),
            ("statistics.max_string_bytes", self.max_string_bytes, MAX_STRING_BYTES),
        ] {
            require((1..=most).contains(&count), key, format!("must be between 1 and {most}"))?;
        }
        for (column, keys) in &self.keys {
            let key = format!("statistics.keys.{column}");
            validate_names(&key, Some(keys))?;
            let is_used = self.fields.values().any(|field| field.by.as_ref() == Some(column));
            require(is_used, &key, "is not the `by` of any field")?;
        }
        let problem = "needs a table for each field, such as [statistics.fields.age]";
        require(!self.fields.is_empty(), "statistics", problem)?;
        self.fields.iter().try_for_each(|(name, field)| {
            field.validate(name, &self.keys, self.max_records.is_some())
        })
    }
}
