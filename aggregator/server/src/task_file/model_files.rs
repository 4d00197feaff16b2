//! A model's files, from a request or from the disk.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use bytes::Bytes;
use covey_engine::Graph;
use covey_model::state_dict::Format;
use covey_shared::data::Data;
use covey_shared::task::Task;

pub const MAX_MODEL_BYTES: u64 = 512 << 20;
/// It must fit in a form of the admin API.
pub const MAX_SAFETENSORS_BYTES: u64 = 1000 << 20;

/// A model's file, and those in which an ONNX file keeps its weights.
#[derive(Clone, Default)]
pub struct ModelFiles {
    pub name: String,
    pub bytes: Bytes,
    pub external: BTreeMap<String, Bytes>,
}

impl ModelFiles {
    /// The model of a task. The name of a request's part is only a label, so the task tells the format.
    pub fn graph_of(&self, task: &Task) -> Result<Graph> {
        if task.has_graph() { self.onnx() } else { Ok(Graph::from_safetensors(&self.bytes)?) }
    }

    pub fn onnx(&self) -> Result<Graph> {
        let mut external = |location: &str| {
            // curl sends a file's name without its folders.
            let name = location.rsplit(['/', '\\']).next().unwrap_or(location);
            let found = self.external.get(location).or_else(|| self.external.get(name));
            found.map(|bytes| bytes.to_vec()).ok_or("send that file as a part `external`".into())
        };
        Ok(Graph::from_onnx_with(&self.bytes, &mut external)?)
    }

    /// The `[data]` that an ONNX file carries if it was pulled or exported from a task.
    pub fn data(&self) -> Option<Data> {
        let graph = self.onnx().ok()?;
        let (json, version) = covey_model::data::from_onnx(&graph);
        version.and_then(|_| Data::from_json(json).ok())
    }
}

pub fn read_model(path: &Path) -> Result<(ModelFiles, Graph)> {
    if let Some(files) = read_safetensors(path)? {
        let graph = Graph::from_safetensors(&files.bytes)?;
        return Ok((files, graph));
    }
    let (files, graph) = read_and_judge(path)?;
    Ok((files, graph?))
}

/// For a server to judge, which may have a run that began with a file that is now refused.
pub fn read_model_files(path: &Path) -> Result<ModelFiles> {
    read_safetensors(path)?.map_or_else(|| Ok(read_and_judge(path)?.0), Ok)
}

/// `None` if the path has another ending.
fn read_safetensors(path: &Path) -> Result<Option<ModelFiles>> {
    let Ok(Format::Safetensors) = Format::of_file(path) else { return Ok(None) };
    let bytes = read_limited(path, MAX_SAFETENSORS_BYTES)?.into();
    Ok(Some(ModelFiles { name: "model.safetensors".into(), bytes, external: BTreeMap::new() }))
}

/// An ONNX file, and the files beside it that turn out to hold its weights.
fn read_and_judge(path: &Path) -> Result<(ModelFiles, Result<Graph>)> {
    let (bytes, mut external) = (read_limited(path, MAX_MODEL_BYTES)?, BTreeMap::new());
    let mut is_whole = true;
    let graph = Graph::from_onnx_with(&bytes, &mut |name| {
        let beside = read_limited(&path.with_file_name(name), MAX_MODEL_BYTES);
        is_whole &= beside.is_ok();
        let beside = beside.map_err(|error| error.to_string())?;
        external.insert(name.into(), Bytes::copy_from_slice(&beside));
        Ok(beside)
    });
    let graph = if is_whole { graph.map_err(Into::into) } else { Ok(graph?) };
    Ok((ModelFiles { name: "model.onnx".into(), bytes: bytes.into(), external }, graph))
}

pub fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = std::fs::File::open(path)?;
    ensure!(file.metadata()?.len() <= limit, "the file is over the limit of {} MiB", limit >> 20);
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}
