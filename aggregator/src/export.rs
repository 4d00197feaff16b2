//! Writes a version of a model in the formats that other tools read.

use anyhow::{Context, Result};
use covey_engine::Graph;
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

    pub fn write(self, skeleton: &[u8], blob: &[u8]) -> Result<Vec<u8>> {
        let graph = Graph::from_skeleton(skeleton)?;
        match self {
            Self::Onnx => Ok(graph.to_onnx(&weights::from_bytes(blob))?),
            Self::Safetensors => {
                let tensors = graph.parameters().iter().map(|parameter| {
                    let range = parameter.range.start * size_of::<f32>()
                        ..parameter.range.end * size_of::<f32>();
                    let bytes = blob.get(range).context("the weights do not fit the graph")?;
                    Ok((
                        &parameter.name,
                        TensorView::new(Dtype::F32, parameter.shape.clone(), bytes)?,
                    ))
                });
                Ok(safetensors::serialize(tensors.collect::<Result<Vec<_>>>()?, None)?)
            }
        }
    }
}
