//! `covey model`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use covey_model::state_dict::Format;
use covey_server::admin::replies::{VERSION_HEADER, VersionList};
use covey_server::task_file::{MAX_MODEL_BYTES, ModelFiles, read_limited, read_model};
use covey_store::{Notes, Summary, Version};
use reqwest::multipart::Form;
use reqwest::{Method, Response};
use serde::Serialize;
use serde_json::json;

use super::remote::{Remote, cell, loss_cell, percent_cell, table, with_model};
use super::task_text;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List a task's versions, with their scores and metrics
    List {
        name: String,
        /// Only this run [default: all]
        #[arg(long, value_name = "R")]
        run: Option<u32>,
    },
    /// Save a version of a task's model
    Pull {
        name: String,
        /// The file to write: .onnx or .safetensors
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        #[command(flatten)]
        choice: Choice,
    },
    /// Make a file's weights the next version. Open cohorts fail, and their clients train again
    Push {
        name: String,
        /// An .onnx or .safetensors file
        file: PathBuf,
        /// Push only if this is still the latest version
        #[arg(long, value_name = "V")]
        if_version: Option<u32>,
        /// A number to keep with the version. Repeat for more
        #[arg(long, value_name = "NAME=NUMBER", value_parser = parse_metric)]
        metric: Vec<(String, f64)>,
        /// Text to keep with the version
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Add a trainer's metrics to a version
    Metrics {
        name: String,
        #[arg(value_name = "NAME=NUMBER", value_parser = parse_metric, required_unless_present = "note")]
        metrics: Vec<(String, f64)>,
        /// Text to keep with the version
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        #[command(flatten)]
        choice: Choice,
    },
    /// Give the pages of its schema this version to predict with, while training goes on
    Publish {
        name: String,
        #[command(flatten)]
        choice: Choice,
    },
    /// Give apps the latest version again
    Unpublish {
        name: String,
        /// For the pages of this `data.schema` [default: the newest that has a published version]
        #[arg(long, value_name = "SCHEMA")]
        schema: Option<String>,
    },
}

#[derive(clap::Args, Serialize)]
pub(super) struct Choice {
    /// The version that this round made; 0 is the one that the run began with [default: the latest]
    #[arg(long, value_name = "N")]
    round: Option<u32>,
    /// The run of that round [default: the current one]
    #[arg(long, value_name = "R", requires = "round")]
    run: Option<u32>,
    /// This version, as `covey model list` numbers them
    #[arg(long, value_name = "V", conflicts_with = "round")]
    version: Option<u32>,
}

fn parse_metric(text: &str) -> Result<(String, f64)> {
    let (name, number) = text.split_once('=').context("write it as NAME=NUMBER")?;
    let number: f64 = number.trim().parse().context("write one NAME=NUMBER")?;
    ensure!(number.is_finite(), "the number must be finite");
    Ok((name.into(), number))
}

pub async fn run(Args { remote, command }: Args, output: Output) -> Result<()> {
    let post = |name: &str, route| remote.request(Method::POST, &[name, route]);
    let publish = async |request| {
        let task: Summary = remote.call(request).await?;
        output.print(&task, || task_text::headline(&task))
    };
    match command {
        Command::List { name, run } => {
            let versions = list(&remote, &name, run).await?;
            output.print_each(&versions, || list_text(&versions))
        }
        Command::Pull { name, output: path, choice } => {
            let ending = Format::of_file(&path)?.ending();
            let request = remote.request(Method::GET, &[&name, "model", ending])?;
            save(remote.send(request.query(&choice)).await?, &path, output).await
        }
        Command::Push { name, file, if_version, metric, note } => {
            let files = match Format::of_file(&file)? {
                Format::Onnx => read_model(&file).map(|(files, _)| files),
                Format::Safetensors => read_limited(&file, MAX_MODEL_BYTES).map(|bytes| {
                    let name = "model.safetensors".into();
                    ModelFiles { name, bytes: bytes.into(), ..ModelFiles::default() }
                }),
            };
            let metrics = json!(BTreeMap::from_iter(metric)).to_string();
            let form = with_model(Form::new(), files.with_context(|| file.display().to_string())?);
            let form = note.into_iter().fold(form, |form, note| form.text("note", note));
            let request = post(&name, "versions")?.query(&[("if_version", if_version)]);
            let pushed: Version =
                remote.call(request.multipart(form.text("metrics", metrics))).await?;
            output.print(&pushed, || format!("Pushed version {}.", pushed.version))
        }
        Command::Metrics { name, metrics, note, choice } => {
            let notes = Notes { metrics: metrics.into_iter().collect(), note };
            let version: Version =
                remote.call(post(&name, "metrics")?.query(&choice).json(&notes)).await?;
            output.print(&version, || list_text(std::slice::from_ref(&version)))
        }
        Command::Publish { name, choice } => publish(post(&name, "publish")?.query(&choice)).await,
        Command::Unpublish { name, schema } => {
            publish(post(&name, "unpublish")?.query(&[("schema", schema)])).await
        }
    }
}

/// Writes a version's file.
pub(super) async fn save(response: Response, path: &Path, output: Output) -> Result<()> {
    let version = response.headers().get(VERSION_HEADER);
    let version: u32 = (version.and_then(|value| value.to_str().ok()?.parse().ok()))
        .context("the server does not say which version it sent")?;
    let (bytes, file) = (response.bytes().await?, path.display().to_string());
    std::fs::write(path, &bytes).with_context(|| format!("cannot write {file}"))?;
    let result = json!({ "file": file, "bytes": bytes.len(), "version": version });
    output.print(&result, || format!("Wrote version {version} to {file}."))
}

async fn list(remote: &Remote, name: &str, run: Option<u32>) -> Result<Vec<Version>> {
    let mut all: Vec<Version> = Vec::new();
    loop {
        let after = all.last().map_or(-1, |last| i64::from(last.version));
        let request = remote.request(Method::GET, &[name, "versions"])?;
        let request = request.query(&[("after", Some(after)), ("run", run.map(i64::from))]);
        let VersionList { versions } = remote.call(request).await?;
        if versions.is_empty() {
            return Ok(all);
        }
        all.extend(versions);
    }
}

fn list_text(versions: &[Version]) -> String {
    let row = |each: &Version| {
        let metrics = each.notes.metrics.iter().map(|(name, number)| format!("{name}={number}"));
        let state = [(each.published, "published"), (!each.retained, "not retained")];
        [
            ("version", each.version.to_string()),
            ("run", each.run.to_string()),
            ("round", each.round.to_string()),
            ("origin", each.origin.clone()),
            ("time", each.time.clone()),
            ("test loss", loss_cell(each.score.test_loss)),
            ("test accuracy", percent_cell(each.score.test_accuracy)),
            ("state", cell(state.into_iter().find_map(|(holds, state)| holds.then_some(state)))),
            ("notes", metrics.chain(each.notes.note.clone()).collect::<Vec<_>>().join(" ")),
        ]
    };
    table(versions.iter().map(row))
}
