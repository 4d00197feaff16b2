//! Writes a version of a model in the formats that other tools read.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use covey_engine::Graph;
use covey_shared::data::Data;
use covey_shared::training::Training;
use covey_shared::weights;

#[derive(Clone, Copy)]
pub enum Format {
    Onnx,
    Safetensors,
}

#[derive(Debug, thiserror::Error)]
#[error("the task has no graph, so its model has no ONNX file; pull it as .safetensors")]
pub struct NoGraph;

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
                ensure!(graph.can_run(), NoGraph);
                let data = data.to_json();
                Ok(crate::data::to_onnx(&graph, &weights, &data, training, Some(version))?)
            }
            Self::Safetensors => Ok(graph.to_safetensors(&weights)?),
        }
    }
}
