//! Writes a model's `state_dict` as a safetensors file.

use std::collections::HashMap;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::error::{Result, invalid};
use crate::onnx::tensor;
use crate::{Graph, StateValues};

impl Graph {
    /// All of [`Graph::state`]. A model with no graph keeps its metadata, and the types of the
    /// tensors that do not train, so that the file can be a task's model again.
    pub fn to_safetensors(&self, weights: &[f32]) -> Result<Vec<u8>> {
        let (fixed, metadata) = if self.can_run() {
            (HashMap::new(), None)
        } else {
            let entries = self.all_metadata().map(|(key, value)| (key.into(), value.into()));
            (self.fixed(), Some(entries.collect()))
        };
        let state = self.state(weights)?.into_iter().map(|one| {
            let own = fixed.get(one.name.as_str()).map(|own| (own.dtype(), own.data().to_vec()));
            (one.name, one.shape, own.unwrap_or_else(|| to_bytes(&one.values)))
        });
        let state = Vec::from_iter(state);
        let views = state.iter().map(|(name, shape, (dtype, bytes))| {
            Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?))
        });
        let views: std::result::Result<Vec<_>, _> = views.collect();
        let mut file = views
            .and_then(|views| safetensors::serialize(views, metadata))
            .map_err(|cause| invalid!("it cannot be saved ({cause})"))?;
        if !self.can_run() {
            sort_header(&mut file);
        }
        Ok(file)
    }
}

fn to_bytes(values: &StateValues) -> (Dtype, Vec<u8>) {
    match values {
        StateValues::F32(values) => (Dtype::F32, tensor::bytes(values)),
        StateValues::F64(values) => {
            (Dtype::F64, values.iter().flat_map(|value| value.to_le_bytes()).collect())
        }
        StateValues::I64(values) => {
            (Dtype::I64, values.iter().flat_map(|value| value.to_le_bytes()).collect())
        }
        StateValues::Bool(values) => {
            (Dtype::BOOL, values.iter().map(|&value| value.into()).collect())
        }
    }
}

/// The library writes the metadata in a random order, and one version must always give one file.
fn sort_header(file: &mut [u8]) -> Option<()> {
    let (len, rest) = file.split_first_chunk_mut()?;
    let header = rest.get_mut(..u64::from_le_bytes(*len) as usize)?;
    let mut sorted: serde_json::Value = serde_json::from_slice(header).ok()?;
    sorted.sort_all_objects();
    let sorted = sorted.to_string();
    header.get_mut(..sorted.len()).map(|start| start.copy_from_slice(sorted.as_bytes()))
}
