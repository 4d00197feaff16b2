//! The calls of `covey model`.

use std::path::Path;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use covey_model::state_dict::Format;
use covey_server::admin::replies::{VERSION_HEADER, VersionList};
use covey_server::task_file::{ModelFiles, read_model, read_model_files};
use covey_store::{Notes, Summary, Version};
use futures_util::TryStreamExt;
use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde_json::json;

use super::client::{Admin, cut_off};
use super::error::{Error, Result};

#[derive(clap::Args, Serialize)]
pub struct Choice {
    /// The version that this round made; 0 is the one that the run began with [default: the latest]
    #[arg(long, value_name = "N")]
    pub round: Option<u32>,
    /// The run of that round [default: the current one]
    #[arg(long, value_name = "R", requires = "round")]
    pub run: Option<u32>,
    /// This version, as `covey model list` numbers them
    #[arg(long, value_name = "V", conflicts_with = "round")]
    pub version: Option<u32>,
}

/// A version's weights, or the rows of one of its tables.
pub struct Download {
    pub version: u32,
    pub bytes: Bytes,
}

#[derive(Serialize)]
pub struct Saved {
    pub bytes: usize,
    pub file: String,
    pub version: u32,
}

impl Download {
    pub fn save(&self, path: &Path) -> Result<Saved> {
        let file = path.display().to_string();
        std::fs::write(path, &self.bytes).with_context(|| format!("cannot write {file}"))?;
        Ok(Saved { bytes: self.bytes.len(), file, version: self.version })
    }
}

impl Admin {
    pub async fn versions(&self, task: &str, run: Option<u32>) -> Result<Vec<Version>> {
        let request = self.about(task, Method::GET, &["versions"])?.query(&[("run", run)]);
        let entries = |list: VersionList| list.versions;
        self.pages(request, None, entries, |each| each.version).try_collect().await
    }

    pub async fn pull(&self, task: &str, format: Format, choice: &Choice) -> Result<Download> {
        let request = self.about(task, Method::GET, &["model", format.ending()])?;
        self.download(request.query(choice)).await
    }

    /// In the format that the file's ending names.
    pub async fn pull_to(&self, task: &str, path: &Path, choice: &Choice) -> Result<Saved> {
        self.pull(task, Format::of_file(path)?, choice).await?.save(path)
    }

    pub async fn push(
        &self,
        task: &str,
        weights: ModelFiles,
        notes: Notes,
        if_version: Option<u32>,
    ) -> Result<Version> {
        check_metrics(&notes)?;
        let form = with_model(Form::new(), weights);
        let form = notes.note.into_iter().fold(form, |form, note| form.text("note", note));
        let form = form.text("metrics", json!(notes.metrics).to_string());
        let request = self.about(task, Method::POST, &["versions"])?;
        self.call(request.query(&[("if_version", if_version)]).multipart(form)).await
    }

    pub async fn metrics(&self, task: &str, notes: &Notes, choice: &Choice) -> Result<Version> {
        check_metrics(notes)?;
        self.call(self.about(task, Method::POST, &["metrics"])?.query(choice).json(notes)).await
    }

    pub async fn publish(&self, task: &str, choice: &Choice) -> Result<Summary> {
        self.call(self.about(task, Method::POST, &["publish"])?.query(choice)).await
    }

    pub async fn unpublish(&self, task: &str, schema: Option<&str>) -> Result<Summary> {
        let request = self.about(task, Method::POST, &["unpublish"])?;
        self.call(request.query(&[("schema", schema)])).await
    }

    pub(super) async fn download(&self, request: RequestBuilder) -> Result<Download> {
        let response = self.send(request).await?;
        let version = response.headers().get(VERSION_HEADER);
        let version =
            (version.and_then(|value| value.to_str().ok()?.parse().ok())).ok_or_else(|| {
                Error::Protocol(anyhow!("the server does not say which version it sent"))
            })?;
        Ok(Download { version, bytes: response.bytes().await.map_err(cut_off("the file was"))? })
    }
}

/// JSON would carry NaN as null.
fn check_metrics(notes: &Notes) -> Result<()> {
    match notes.metrics.iter().find(|(_, number)| !number.is_finite()) {
        Some((name, number)) => {
            Err(anyhow!("metric {name:?} is {number}, and must be finite").into())
        }
        None => Ok(()),
    }
}

/// An .onnx or .safetensors file to push.
pub fn read_weights(path: &Path) -> Result<ModelFiles> {
    let files = match Format::of_file(path)? {
        Format::Onnx => read_model(path).map(|(files, _)| files),
        Format::Safetensors => read_model_files(path),
    };
    Ok(files.with_context(|| path.display().to_string())?)
}

pub fn safetensors_file(bytes: impl Into<Bytes>) -> ModelFiles {
    ModelFiles { name: "model.safetensors".into(), bytes: bytes.into(), ..ModelFiles::default() }
}

pub(super) fn with_model(form: Form, ModelFiles { name, bytes, external }: ModelFiles) -> Form {
    let external = external.into_iter().map(|(name, bytes)| ("external", name, bytes));
    let add =
        |form: Form, (part, name, bytes)| form.part(part, Part::stream(bytes).file_name(name));
    [("model", name, bytes)].into_iter().chain(external).fold(form, add)
}
