//! How files become tensors: the task file's `[data]`, which clients download as JSON.
//! docs/task-file.md describes each key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What may separate the cells of a CSV file.
pub const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// Unknown keys are refused, because a client that ignored one would train on other tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Data {
    pub features: Option<Vec<String>>,
    pub label: Option<Label>,
    pub classes: Option<Vec<String>>,
    pub weight: Option<String>,
    pub scale: PerFeature,
    pub offset: PerFeature,
    /// By the model's name for the input.
    pub inputs: BTreeMap<String, Input>,
    /// By column.
    pub categories: BTreeMap<String, Vec<String>>,
    pub unlisted: Unlisted,
    pub missing: Missing,
    pub fill: Option<Fill>,
    pub delimiter: Option<char>,
    pub decimal: Option<char>,
    /// Left out if unset, so that a task which does not use it is stored as it always was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    pub image_shape: Option<Vec<u32>>,
    pub schema: Option<String>,
}

impl Default for Data {
    fn default() -> Self {
        let Input { features, scale, offset } = Input::default();
        Self {
            features,
            label: None,
            classes: None,
            weight: None,
            scale,
            offset,
            inputs: BTreeMap::new(),
            categories: BTreeMap::new(),
            unlisted: Unlisted::Error,
            missing: Missing::Error,
            fill: None,
            delimiter: None,
            decimal: None,
            encoding: None,
            image_shape: None,
            schema: None,
        }
    }
}

/// What feeds one input of the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Input {
    pub features: Option<Vec<String>>,
    pub scale: PerFeature,
    pub offset: PerFeature,
}

impl Default for Input {
    fn default() -> Self {
        Self { features: None, scale: PerFeature::All(1.0), offset: PerFeature::All(0.0) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(untagged, expecting = "expected a number or a list of numbers")]
pub enum PerFeature {
    All(f64),
    Each(Vec<f64>),
}

impl PerFeature {
    pub fn as_slice(&self) -> &[f64] {
        match self {
            Self::All(value) => std::slice::from_ref(value),
            Self::Each(values) => values,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(untagged, expecting = "expected a column's name or a list of names")]
pub enum Label {
    One(String),
    Several(Vec<String>),
}

impl Label {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Several(names) => names,
        }
    }
}

/// What becomes of a word that is not among its column's categories.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Unlisted {
    Error,
    Skip,
    /// It is one more category, after the listed ones.
    Other,
}

/// What becomes of a row with a missing cell that has no fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    Error,
    Skip,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(untagged, expecting = "expected a number, or a table such as { age = 30 }")]
pub enum Fill {
    /// For every feature that is a number.
    All(f64),
    Each(BTreeMap<String, Filler>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(untagged)]
pub enum Filler {
    Number(f64),
    Word(String),
}

impl Data {
    /// The top-level keys, which describe a model's only input.
    pub fn only_input(&self) -> Input {
        let Self { features, scale, offset, .. } = self;
        Input { features: features.clone(), scale: scale.clone(), offset: offset.clone() }
    }

    /// Leaves out the keys that have their defaults, so that a client which is older than a key
    /// refuses only the tasks that use it.
    #[cfg(feature = "server")]
    pub fn to_json(&self) -> Vec<u8> {
        let [mut own, defaults] = [self, &Self::default()].map(|data| serde_json::json!(data));
        if let Some(keys) = own.as_object_mut() {
            keys.retain(|key, value| *value != defaults[key]);
        }
        own.to_string().into_bytes()
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(bytes)
    }
}
