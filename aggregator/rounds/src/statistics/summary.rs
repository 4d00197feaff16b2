//! The answers of one field, as the admin API and clients get them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// What a field's operators give. One that has no answer, as with no values, is left out.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = FieldSummary)]
pub struct Summary {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub sum: Option<Value>,
    /// The digits of a sum of integers that is beyond 2^53, where `sum` is rounded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digits: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean: Option<f64>,
    /// Divided by the count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variance: Option<f64>,
    /// Left out if it is beyond the range of a float.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product: Option<f64>,
    /// The natural logarithm of the product's magnitude.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logarithm: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minimum: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maximum: Option<f64>,
    /// By their shares, such as `0.5`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantiles: Option<BTreeMap<String, f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub histogram: Option<Vec<i64>>,
    /// Where each bin begins, and the last one ends. They stand once, with the whole field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edges: Option<Vec<f64>>,
    /// How far a minimum, a maximum or a quantile can be off. It stands with the whole field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolution: Option<f64>,
    /// How far each answer that is not exact may be off, by its name or its quantile's share: a
    /// bound, or under `[privacy]` the noise's standard deviation if that is larger.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub errors: BTreeMap<String, f64>,
    /// The most frequent first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequent: Option<Vec<Frequent>>,
    /// An array has its answers here, element by element.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    pub elements: Option<Vec<Summary>>,
    /// The same for each declared key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    pub by: Option<BTreeMap<String, Summary>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Frequent {
    pub text: String,
    pub count: u64,
    /// How many clients had it. Over all keys, it is the most that any one key has.
    pub clients: u64,
}
