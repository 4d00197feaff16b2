//! The task file's `[statistics]`, which makes a task that has no model.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::data::validate_names;
use super::field::{Field, Operator};
use super::validate::require;
use super::{Round, Task, TaskError, duration};
use crate::data::{Data, Missing};
use crate::privacy::Privacy;
use crate::statistics::{MAX_STRING_BYTES, MAX_STRINGS, StatisticsQuery, Strings};

/// The store rewrites a window's totals for each cohort.
const MAX_TOTALS: usize = 100_000;
/// Each check-in is answered with the query.
const MAX_QUERY_BYTES: usize = 200_000;
/// A string that fewer clients had may be somebody's own, such as a name.
const PUBLIC_MIN_CLIENTS: u32 = 10;
const MAX_RECORDS: u32 = 1 << 24;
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(value_type = String))]
pub struct Period(#[serde(with = "duration")] pub Duration);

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

    fn validate(&self) -> Result<(), TaskError> {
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
        self.fields.iter().try_for_each(|(name, field)| field.validate(name, self))?;

        let query = StatisticsQuery::of(self);
        let problem = format!(
            "need more than {MAX_TOTALS} totals; use fewer `bins` or keys, or shorter arrays"
        );
        require(query.totals().nth(MAX_TOTALS).is_none(), "statistics.fields", problem)?;
        let problem =
            format!("takes more than {MAX_QUERY_BYTES} bytes to list its fields and keys");
        require(query.to_json().len() <= MAX_QUERY_BYTES, "statistics", problem)
    }
}

impl Task {
    pub(super) fn validate_statistics(&self) -> Result<(), TaskError> {
        let Some(statistics) = &self.statistics else {
            return require(!self.model.is_empty(), "model", "is required");
        };
        self.refuse_training()?;
        let problem = match self.privacy {
            Some(_) => "is required with `[privacy]`, whose noise hides that many records",
            None => "applies only with `[privacy]`",
        };
        let is_paired = self.privacy.is_some() == statistics.max_records.is_some();
        let has_strings = statistics.strings().capacity > 0;
        let shown = "cannot cover \"frequent\": the server sees every string, with no noise";
        require(self.privacy.is_none() || !has_strings, "privacy", shown)?;
        require(is_paired, "statistics.max_records", problem)?;
        statistics.validate()
    }

    /// Compares the task with what is left of it when all else has its default.
    fn refuse_training(&self) -> Result<(), TaskError> {
        let Round { clients, min_clients, deadline, step_timeout, .. } = self.round;
        let Privacy { clip_norm, clip_quantile, clip_rate, .. } = Privacy::default();
        let used = Self {
            name: self.name.clone(),
            statistics: self.statistics.clone(),
            data: Data { schema: self.data.schema.clone(), ..Data::default() },
            round: Round { clients, min_clients, deadline, step_timeout, ..Round::default() },
            secure: self.secure,
            derived: self.derived.clone(),
            privacy: self.privacy.map(|own| Privacy { clip_norm, clip_quantile, clip_rate, ..own }),
            ..Self::default()
        };
        let [given, used] = [self, &used].map(|task| serde_json::json!(task));
        let differing = |given: &serde_json::Value, used: &serde_json::Value| {
            let mut keys = given.as_object().filter(|_| used.is_object())?.iter();
            keys.find(|(key, value)| used[key] != **value).map(|(key, _)| key.clone())
        };
        let Some(table) = differing(&given, &used) else { return Ok(()) };
        let key = differing(&given[&table], &used[&table]).map(|key| format!("{table}.{key}"));
        let problem = "does not apply to a task with `[statistics]`, which has no model or rounds";
        Err(TaskError::value(&key.unwrap_or(table), problem))
    }
}
