//! `covey join`: a native client.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result};
use covey_engine::Backend;
use covey_sdk::{AbortHandle, Client, ClientOptions, Error, Progress, TrainOptions, Wanted};
use serde_json::json;

use super::{Output, fixed_token};
use crate::simulate::idx::Set;
use crate::simulate::source::{self, Terms};

#[derive(clap::Args)]
pub struct Args {
    /// The aggregator's URL
    url: String,
    /// The task's name
    task: String,
    #[command(flatten)]
    source: source::Args,
    /// Stop after taking part in this many rounds [default: when the task ends]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroU32>,
    /// Stop after waiting this long for one round, such as 90s [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_wait: Option<Duration>,
    /// The task's `data.schema`, if it has one
    #[arg(long)]
    schema: Option<String>,
    /// A bearer token to send with each request
    #[arg(long, env = "COVEY_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let path = &args.source.data;
    let source = args.source.open(path, Set::Training)?;
    let token = args.token.map(fixed_token);
    let options = ClientOptions { token, backend: Backend::Cpu, ..ClientOptions::default() };
    let client = Client::connect(&args.url, options)?;
    let options = TrainOptions {
        rounds: args.rounds.map(NonZeroU32::get),
        max_wait: args.max_wait,
        schema: args.schema,
        ..TrainOptions::default()
    };

    let data = |Wanted { data, graph, options }| async move {
        let terms = Terms { data: covey_sdk::data::parse(&data)?, graph, options };
        // Heartbeats go on while a large file is read.
        let read = move || source.read(&terms, None)?.0.into_dataset(&terms);
        let read = tokio::task::spawn_blocking(read).await.expect("reading does not panic");
        read.with_context(|| path.display().to_string())
            .map_err(|error| Error::Data(format!("{error:#}")))
    };
    let (stop, registration) = AbortHandle::new_pair();
    let (mut counted, mut newest, interrupt) = (0, None, stop.clone());
    tokio::spawn(async move { tokio::signal::ctrl_c().await.map(|()| interrupt.abort()) });
    let on_progress = |progress| match progress {
        Progress::Committed { version, rounds } => {
            (counted, newest) = (rounds, Some(version));
            let line = json!({ "phase": "committed", "version": version, "rounds": rounds });
            if output.print(&line, || format!("Contributed to version {version}.")).is_err() {
                stop.abort();
            }
        }
        Progress::Waiting { joined, needed } if counted == 0 => {
            eprintln!("Trained. {joined} of {needed} clients have joined.");
        }
        Progress::Missed { cause } => tracing::warn!("missed a round: {cause}"),
        Progress::Offline { cause } => tracing::warn!("trying again: {cause}"),
        _ => {}
    };
    let (rounds, reason, version) =
        match client.train(&args.task, data, &options, registration, on_progress).await {
            Ok(result) => (result.rounds, result.reason, Some(result.version)),
            Err(Error::Aborted) => (counted, "interrupted".into(), newest),
            Err(error) => return Err(error.into()),
        };
    output.print(&json!({ "rounds": rounds, "reason": reason, "version": version }), || {
        format!("Took part in {rounds} rounds ({reason}).")
    })
}
