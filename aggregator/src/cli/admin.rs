//! The commands that call a running server.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use clap::Subcommand;
use covey_sdk::Transport;
use covey_shared::encoding::Precision;

use super::{Output, TOKEN_VARIABLE, fixed_token};
use crate::export::Format;
use crate::record::{RoundRecord, TaskStatus};

/// The text form shows this many of the latest rounds and failures. JSON has all of them.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Remote {
    /// The aggregator's URL. The admin token is read from COVEY_ADMIN_TOKEN
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8470")]
    server: String,
}

impl Remote {
    async fn get(&self, path: &[&str], query: Option<String>) -> Result<Bytes> {
        let token = std::env::var(TOKEN_VARIABLE).ok().with_context(|| {
            format!("set {TOKEN_VARIABLE} to the server's admin token, which `covey serve` says where to find")
        })?;
        let transport = Transport::new(&self.server, Some(fixed_token(token)))?;
        let mut url = transport.url(&[&["admin"], path].concat());
        url.set_query(query.as_deref());
        Ok(transport.get(url, Some(Duration::ZERO)).await?)
    }
}

#[derive(Subcommand)]
pub enum TaskCommand {
    /// Show a task's state and the record of its rounds
    Show {
        name: String,
        #[command(flatten)]
        remote: Remote,
    },
}

impl TaskCommand {
    pub async fn run(self, output: Output) -> Result<()> {
        let Self::Show { name, remote } = self;
        let status: TaskStatus =
            serde_json::from_slice(&remote.get(&["tasks", &name], None).await?)
                .context("the server does not answer as a Covey aggregator does")?;
        output.print(&status, || status_text(&status))
    }
}

fn status_text(status: &TaskStatus) -> String {
    let TaskStatus { name, state, round, queued, admitted, joined, history, failures, task } =
        status;
    let total = task.rounds.map(|rounds| format!(" of {rounds}")).unwrap_or_default();
    let mut lines = vec![
        format!("Task {name} is {state}, with {round}{total} rounds committed."),
        format!(
            "Clients now: {queued} queued, {admitted} admitted, {joined} of {} joined.",
            task.round.clients
        ),
    ];
    if !history.is_empty() {
        lines.push("\nround  clients  dropped  examples      loss  accuracy".into());
        lines.extend(history[history.len().saturating_sub(SHOWN)..].iter().map(record_text));
    }
    if !failures.is_empty() {
        lines.push("\nFailed attempts:".into());
        let latest = &failures[failures.len().saturating_sub(SHOWN)..];
        lines.extend(
            latest
                .iter()
                .map(|each| format!("{}  round {}: {}", each.time, each.round, each.cause)),
        );
    }
    lines.join("\n")
}

fn record_text(record: &RoundRecord) -> String {
    let RoundRecord { round, clients, dropped, examples, loss, .. } = record;
    let note = match record.precision {
        Precision::Ok | Precision::Compressed => String::new(),
        Precision::Saturated => {
            format!("  saturated: {} clients lowered their weights", record.saturated_clients)
        }
        Precision::Coarse => "  coarse: the updates were too small for the encoding".into(),
    };
    let accuracy = record.accuracy.map_or("-".into(), |share| format!("{:.1}%", share * 100.0));
    format!("{round:5}  {clients:7}  {dropped:7}  {examples:8}  {loss:8.4}  {accuracy:>8}{note}")
}

#[derive(Subcommand)]
pub enum ModelCommand {
    /// Save a version of a task's model
    Pull {
        name: String,
        /// The file to write: .onnx or .safetensors
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// The version after this round; 0 is the model that the task began with [default: the latest]
        #[arg(long, value_name = "N")]
        round: Option<u32>,
        #[command(flatten)]
        remote: Remote,
    },
}

impl ModelCommand {
    pub async fn run(self, output: Output) -> Result<()> {
        let Self::Pull { name, output: path, round, remote } = self;
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let file = path.display().to_string();
        Format::from_ending(&ending)
            .with_context(|| format!("{file} must end in .onnx or .safetensors"))?;
        let query = round.map(|round| format!("version={round}"));
        let bytes = remote.get(&["tasks", &name, "model", &ending], query).await?;
        std::fs::write(&path, &bytes).with_context(|| format!("cannot write {file}"))?;
        output.print(&serde_json::json!({ "file": file, "bytes": bytes.len() }), || {
            format!("Wrote {file}.")
        })
    }
}
