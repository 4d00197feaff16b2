//! What a safetensors file's metadata says of its tensors. Each value is JSON.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::de::DeserializeOwned;

use crate::Graph;
use crate::error::{Result, ensure, invalid};
use crate::onnx::proto::Entry;

/// The `state_dict`'s names, in its order. An ONNX file may have this key too.
const ORDER: &str = "covey.order";
/// The parameters that do not require a gradient.
const FROZEN: &str = "covey.frozen";
const BUFFERS: &str = "covey.buffers";
/// For each further name of a tensor, its first.
const TIES: &str = "covey.ties";
/// Hugging Face's loaders want this key.
const FORMAT: &str = "format";

#[derive(Default)]
pub struct Record {
    pub order: Vec<String>,
    pub frozen: BTreeSet<String>,
    /// `None` if the file does not tell buffers from parameters.
    pub buffers: Option<BTreeSet<String>>,
    pub ties: BTreeMap<String, String>,
    /// The metadata that a model keeps. The rest is nothing to its clients.
    pub kept: Vec<Entry>,
}

impl Record {
    /// `holds` says whether the file has a tensor of some name.
    pub fn read(metadata: &HashMap<String, String>, holds: &dyn Fn(&str) -> bool) -> Result<Self> {
        let mut ties: BTreeMap<String, String> = parse(metadata, TIES)?.unwrap_or_default();
        // `safetensors.torch.save_model` gives each name that it drops the name that it keeps.
        let is_dropped = |key: &str| !holds(key) && key != FORMAT && !key.starts_with("covey.");
        let dropped = metadata.iter().filter(|(key, value)| is_dropped(key) && holds(value));
        ties.extend(dropped.map(|(name, first)| (name.clone(), first.clone())));
        for (name, first) in &ties {
            ensure!(
                holds(first) && !ties.contains_key(first),
                "its `{TIES}` ties {name:?} to {first:?}, which is not a tensor of its own"
            );
        }

        let entry = |key: &str, value| Entry { key: key.into(), value };
        let stated = |key| Some(entry(key, metadata.get(key)?.clone()));
        let mut kept =
            Vec::from_iter([FORMAT, ORDER, FROZEN, BUFFERS].into_iter().flat_map(stated));
        kept.extend((!ties.is_empty()).then(|| entry(TIES, serde_json::json!(ties).to_string())));
        Ok(Self {
            order: parse(metadata, ORDER)?.unwrap_or_default(),
            frozen: parse(metadata, FROZEN)?.unwrap_or_default(),
            buffers: parse(metadata, BUFFERS)?,
            ties,
            kept,
        })
    }
}

fn parse<T: DeserializeOwned>(metadata: &HashMap<String, String>, key: &str) -> Result<Option<T>> {
    let parsed = metadata.get(key).map(|json| serde_json::from_str(json)).transpose();
    parsed.map_err(|error| invalid!("the `{key}` in its metadata cannot be read ({error})"))
}

impl Graph {
    /// The names of the module's `state_dict`, in its order, if its export recorded them. The model
    /// need not hold them all.
    pub fn order(&self) -> Option<Vec<String>> {
        serde_json::from_str(self.metadata(ORDER)?).ok()
    }

    /// Whether its safetensors file told the buffers from the parameters.
    pub fn knows_buffers(&self) -> bool {
        self.metadata(BUFFERS).is_some()
    }
}
