//! `covey model`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use covey_store::{Notes, Summary, Version};

use super::cells::{cell, loss_cell, percent_cell, table};
use super::remote::Remote;
use super::task_text;
use crate::admin::{Choice, Saved, read_weights};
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

fn parse_metric(text: &str) -> Result<(String, f64)> {
    let (name, number) = text.split_once('=').context("write it as NAME=NUMBER")?;
    let number: f64 = number.trim().parse().context("write one NAME=NUMBER")?;
    ensure!(number.is_finite(), "the number must be finite");
    Ok((name.into(), number))
}

pub async fn run(Args { remote, command }: Args, output: Output) -> Result<()> {
    let admin = remote.admin()?;
    let print_task = |task: Summary| output.print(&task, || task_text::headline(&task));
    match command {
        Command::List { name, run } => {
            let versions = admin.versions(&name, run).await?;
            output.print_each(&versions, || list_text(&versions))
        }
        Command::Pull { name, output: path, choice } => {
            print_saved(&admin.pull_to(&name, &path, &choice).await?, output)
        }
        Command::Push { name, file, if_version, metric, note } => {
            let notes = Notes { metrics: metric.into_iter().collect(), note };
            let pushed = admin.push(&name, read_weights(&file)?, notes, if_version).await?;
            output.print(&pushed, || format!("Pushed version {}.", pushed.version))
        }
        Command::Metrics { name, metrics, note, choice } => {
            let notes = Notes { metrics: metrics.into_iter().collect(), note };
            let version = admin.metrics(&name, &notes, &choice).await?;
            output.print(&version, || list_text(std::slice::from_ref(&version)))
        }
        Command::Publish { name, choice } => print_task(admin.publish(&name, &choice).await?),
        Command::Unpublish { name, schema } => {
            print_task(admin.unpublish(&name, schema.as_deref()).await?)
        }
    }
}

pub(super) fn print_saved(saved: &Saved, output: Output) -> Result<()> {
    output.print(saved, || format!("Wrote version {} to {}.", saved.version, saved.file))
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
