//! How files become tensors: the task file's `[data]`, which clients download as JSON.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Data {
    pub features: Option<Vec<String>>,
    pub label: Option<String>,
    pub classes: Option<Vec<String>>,
    pub scale: PerFeature,
    pub offset: PerFeature,
    pub schema: Option<String>,
}

impl Default for Data {
    fn default() -> Self {
        let (scale, offset) = (PerFeature::All(1.0), PerFeature::All(0.0));
        Self { features: None, label: None, classes: None, scale, offset, schema: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

impl Data {
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is plain data")
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(bytes)
    }
}
