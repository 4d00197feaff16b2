//! What names one version of a model, in messages, in the store and in a cohort's terms.

use crate::{Digest, weights};

/// Where to find one version of a task's model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ModelInfo {
    pub version: u32,
    pub graph: Digest,
    pub weights: Digest,
    /// The task's [`Data`](crate::data::Data), as JSON.
    pub data: Digest,
    /// Whether the weights are rounded to `compression.download_bits`.
    pub quantized: bool,
    /// The [`Manifest`](crate::table::Manifest) of its embedding tables.
    pub tables: Option<Digest>,
}

impl ModelInfo {
    /// Stands for all of the version's values, in a cohort's terms.
    pub fn content(&self) -> Digest {
        let both =
            |tables: Digest| Digest::of_parts("covey content", &[&self.weights.0, &tables.0]);
        self.tables.map_or(self.weights, both)
    }

    /// Reads the blob that `weights` names.
    pub fn read_weights(&self, blob: &[u8]) -> Vec<f32> {
        if self.quantized { weights::from_blocks(blob) } else { weights::from_bytes(blob) }
    }
}
