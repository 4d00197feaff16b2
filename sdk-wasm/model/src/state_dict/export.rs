//! Writes a version of a model in the formats that other tools read.

use std::path::Path;

use anyhow::{Context, Result};
use covey_engine::{Graph, StateValues};
use covey_shared::data::Data;
use covey_shared::training::Training;
use covey_shared::weights;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

#[derive(Clone, Copy)]
pub enum Format {
    Onnx,
    Safetensors,
}

impl Format {
    /// From a file name's ending.
    pub fn from_ending(ending: &str) -> Option<Self> {
        match ending {
            "onnx" => Some(Self::Onnx),
            "safetensors" => Some(Self::Safetensors),
            _ => None,
        }
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Self::from_ending(&ending)
            .with_context(|| format!("the file {path:?} must end in .onnx or .safetensors"))
    }

    pub fn ending(self) -> &'static str {
        match self {
            Self::Onnx => "onnx",
            Self::Safetensors => "safetensors",
        }
    }

    /// An ONNX file also carries `data`, `training` and `version`.
    pub fn write(
        self,
        graph_blob: &[u8],
        blob: &[u8],
        data: &Data,
        training: Option<&Training>,
        version: u32,
    ) -> Result<Vec<u8>> {
        let (graph, weights) = (Graph::from_bytes(graph_blob)?, weights::from_bytes(blob));
        match self {
            Self::Onnx => {
                let data = data.to_json();
                Ok(crate::data::to_onnx(&graph, &weights, &data, training, Some(version))?)
            }
            Self::Safetensors => {
                let state = graph.state(&weights)?;
                let data: Vec<_> = state.iter().map(|tensor| to_bytes(&tensor.values)).collect();
                let views = state.iter().zip(&data).map(|(tensor, (dtype, bytes))| {
                    Ok((&tensor.name, TensorView::new(*dtype, tensor.shape.clone(), bytes)?))
                });
                Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)
            }
        }
    }
}

fn to_bytes(values: &StateValues) -> (Dtype, Vec<u8>) {
    match values {
        StateValues::F32(values) => (Dtype::F32, weights::to_bytes(values)),
        StateValues::I64(values) => {
            (Dtype::I64, values.iter().flat_map(|value| value.to_le_bytes()).collect())
        }
        StateValues::Bool(values) => {
            (Dtype::BOOL, values.iter().map(|&value| value.into()).collect())
        }
    }
}
