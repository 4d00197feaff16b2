//! The load of the cluster benchmark: first-time visitors, each a real client with one example.
//!
//! Standard input has a line for each session, which holds its token or is empty.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use covey_client::{
    AbortHandle, Client, ClientOptions, Error, Job, Progress, SessionOptions, fixed_token,
};
use covey_engine::{Backend, Dataset, Values};
use covey_sdk::{Engine, Wanted};
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::task::JoinSet;

use crate::output::Output;

/// A round that has lost a client leaves the last one short.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    url: String,
    /// Its model must take numbers, and its labels be classes
    task: String,
    /// How many sessions are under way at a time
    at_once: usize,
    /// Every Nth client of a cohort leaves just before its upload
    #[arg(long, value_name = "N")]
    leave_every: Option<NonZeroU32>,
}

pub async fn run(args: Args) -> Result<()> {
    let tokens: Vec<String> = std::io::stdin().lines().collect::<Result<_, _>>()?;
    let (args, retries) = (Arc::new(args), Arc::new(AtomicU32::new(0)));
    let mut sessions = JoinSet::new();
    for token in tokens {
        if sessions.len() >= args.at_once {
            sessions.join_next().await.transpose()?.transpose()?;
        }
        sessions.spawn(run_session(args.clone(), token, retries.clone()));
    }
    sessions.join_all().await.into_iter().collect::<Result<()>>()?;
    Output::JSON.print(&json!({ "setbacks": retries.load(Ordering::Relaxed) }), String::new)
}

/// Clients try again by themselves, so `retries` counts what would otherwise hide in the figures.
async fn run_session(args: Arc<Args>, token: String, retries: Arc<AtomicU32>) -> Result<()> {
    let token = (!token.is_empty()).then(|| fixed_token(token));
    let options = ClientOptions { token, ..ClientOptions::default() };
    let client = Client::connect(&args.url, options)?;
    let data = |Wanted { graph, .. }| async move {
        let mut rng = StdRng::from_rng(&mut UnwrapErr(SysRng));
        let mut row =
            |length| Values::F32((0..length).map(|_| rng.random_range(-0.1..0.1)).collect());
        let inputs = graph.inputs().iter().map(|port| (port.name.clone(), row(port.row_len())));
        Ok(Dataset {
            inputs: inputs.collect(),
            labels: Some(Values::F32(vec![0.0])),
            weights: None,
        })
    };
    let ((stop, registration), mut leaves) = (AbortHandle::new_pair(), None);
    let on_progress = |progress| match progress {
        Progress::Waiting { joined, .. } => {
            leaves.get_or_insert(args.leave_every.is_some_and(|every| joined % every == 0));
        }
        Progress::Uploading { .. } if leaves == Some(true) => stop.abort(),
        Progress::Missed { .. } | Progress::Offline { .. } | Progress::Held { .. } => {
            tracing::warn!("{progress:?}");
            retries.fetch_add(1, Ordering::Relaxed);
        }
        _ => {}
    };
    let options = SessionOptions {
        max_wait: Some(PATIENCE),
        leave_timeout: PATIENCE,
        ..SessionOptions::default()
    };
    let engine = Engine::new(Backend::Cpu);
    let job = Job::train(engine.trainer(&args.task, data, None), None);
    match client.run(&args.task, job, &options, registration, on_progress).await {
        Err(Error::Aborted) => {}
        Err(error) => return Err(error.into()),
        Ok(result) => ensure!(result.rounds == 1, "a session ended uncounted: {}", result.reason),
    }
    Ok(())
}
