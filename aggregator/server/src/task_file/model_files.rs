//! A model's files, from a request or from the disk.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use bytes::Bytes;
use covey_engine::Graph;
use covey_shared::data::Data;

pub const MAX_MODEL_BYTES: u64 = 512 << 20;

/// A model's file, and those in which an ONNX file keeps its weights.
#[derive(Clone, Default)]
pub struct ModelFiles {
    pub name: String,
    pub bytes: Bytes,
    pub external: BTreeMap<String, Bytes>,
}

impl ModelFiles {
    pub fn graph(&self) -> Result<Graph> {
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
        let graph = self.graph().ok()?;
        let (json, version) = covey_model::data::from_onnx(&graph);
        version.and_then(|_| Data::from_json(json).ok())
    }
}

pub fn read_model(path: &Path) -> Result<(ModelFiles, Graph)> {
    let (files, graph) = read_and_judge(path)?;
    Ok((files, graph?))
}

/// For a server to judge, which may have a run that began with a file that is now refused.
pub fn read_model_files(path: &Path) -> Result<ModelFiles> {
    Ok(read_and_judge(path)?.0)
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
