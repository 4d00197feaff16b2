//! `covey simulate`: the real server and real clients over loopback, drawn anew for each round.

pub mod idx;
mod partition;
mod population;
pub mod source;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use covey_engine::Backend;
use covey_sdk::{AbortHandle, Client, ClientOptions, Progress, TrainOptions};
use covey_shared::Digest;
use covey_shared::encoding::Overflow;
use covey_shared::secagg::Fraction;
use covey_shared::secagg::client::Policy;
use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::StdRng;
use rand::seq::index;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::population::{Population, Score};
use crate::cli::Output;
use crate::fedavg::StepError;
use crate::http::Access;
use crate::record::RoundRecord;
use crate::server::{Server, reserve_connections};
use crate::store::Store;
use crate::task_file::TaskFile;

/// Simulated clients share a few cores and always answer in the end, so nothing should time out.
const PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);

const ATTEMPTS: u32 = 5;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "TASK.toml")]
    task: PathBuf,
    #[command(flatten)]
    population: population::Args,
    /// The share of each cohort that leaves just before the upload
    #[arg(long, value_name = "F", default_value_t = 0.0)]
    dropout: f64,
    /// Seeds the split, the draws and the order of examples, and never a secret
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Stop after this many rounds [default: the task's `rounds`, or until interrupted]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
}

#[derive(Serialize)]
struct Line {
    #[serde(flatten)]
    record: RoundRecord,
    #[serde(flatten)]
    score: Score,
}

pub async fn run(args: Args) -> Result<()> {
    let mut file = TaskFile::read(&args.task)?;
    let task = &mut file.task;
    task.rounds = args.rounds.or(task.rounds);
    (task.round.deadline, task.round.step_timeout) = (PATIENCE, PATIENCE);
    let dropout =
        Fraction::new(args.dropout).context("--dropout must be at least 0 and below 1")?;
    let mut seats = 0;
    while seats < task.round.clients {
        let cohort = task.round.next_cohort(seats);
        let sizing = task.sizing(cohort).expect("a valid task has a graph for each size");
        let spare = cohort - sizing.min_survivors();
        ensure!(
            dropout.ceil_of(cohort) <= spare,
            "--dropout {} is too high: with its `secure.max_dropout`, the task's cohort of {cohort} can lose {spare}",
            args.dropout
        );
        seats += cohort;
    }

    // Both ends of each connection are in this process, and the pool keeps spares.
    reserve_connections(4 * u64::from(seats))?;

    let mut rng = StdRng::seed_from_u64(args.seed);
    let population = Arc::new(Population::read(&args.population, &file, &mut rng)?);
    let with_data = population.len();
    ensure!(
        with_data >= seats as usize,
        "`round.clients` takes {seats} a round, and the split leaves only {with_data} clients with data"
    );

    let folder = tempfile::tempdir()?;
    let store = Store::open(folder.path()).await?;
    store.register(&file).await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    // A simulation may try out settings that a real client's policy would refuse.
    let policy = Policy { min_collusion: Fraction::percent(0), ..Policy::default() };
    let options = ClientOptions { token: None, backend: Backend::Cpu, policy };
    let client = Arc::new(Client::connect(&format!("http://{}", listener.local_addr()?), options)?);
    // Nobody knows a token with this hash, so the admin routes are shut.
    let access = Access { admin_token: Digest([0; 32]), origins: Vec::new() };
    let server = Server::load(&store).await?.run(listener, access);

    let mut simulation = Simulation { file, store, client, population, dropout, rng };
    tokio::select! {
        result = simulation.run() => result,
        result = server => result,
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

struct Simulation {
    file: TaskFile,
    store: Store,
    client: Arc<Client>,
    population: Arc<Population>,
    dropout: Fraction,
    rng: StdRng,
}

impl Simulation {
    async fn run(&mut self) -> Result<()> {
        let (name, rounds) = (self.file.task.name.clone(), self.file.task.rounds);
        let template =
            if rounds.is_some() { "{bar:30} round {pos}/{len} {msg}" } else { "round {pos} {msg}" };
        let bar = ProgressBar::new(rounds.unwrap_or(0).into())
            .with_style(ProgressStyle::with_template(template)?);
        for round in 1..=rounds.unwrap_or(u32::MAX) {
            let record = self.commit(round).await.with_context(|| format!("round {round}"))?;
            let mut model = self.client.model(&name, Some(round)).await?.model;
            let score = self.population.score(&mut model).await?;
            if let Some(accuracy) = score.test_accuracy {
                bar.set_message(format!("test accuracy {:.2}%", accuracy * 100.0));
            }
            bar.suspend(|| Output::JSON.print(&Line { record, score }, String::new))?;
            bar.inc(1);
        }
        bar.finish();
        Ok(())
    }

    async fn commit(&mut self, round: u32) -> Result<RoundRecord> {
        for _ in 0..ATTEMPTS {
            self.attempt().await?;
            if let Some(record) = self.store.history(&self.file.task.name, round).await?.pop() {
                return Ok(record);
            }
        }
        bail!("the updates did not fit the encoding in {ATTEMPTS} attempts")
    }

    async fn attempt(&mut self) -> Result<()> {
        let task = &self.file.task;
        let (seats, dropout) = (task.round.clients, self.dropout);
        // Rounded at random, so that the share is right on average.
        let jitter = self.rng.random_range(0..1000);
        let leavers = move |cohort: u32| (dropout.floor_of(cohort * 1000) + jitter) / 1000;
        let mut visits = JoinSet::new();
        for (place, drawn) in
            (1..).zip(index::sample(&mut self.rng, self.population.len(), seats as usize))
        {
            let schema = task.data.schema.clone();
            let options = TrainOptions {
                schema,
                shuffle_seed: Some(self.rng.random()),
                leave_timeout: PATIENCE,
                ..TrainOptions::default()
            };
            let (client, population, name) =
                (self.client.clone(), self.population.clone(), task.name.clone());
            visits.spawn(async move {
                let dataset = population.client_data(drawn)?;
                let data = |_| async { Ok(dataset) };
                let (stop, registration) = AbortHandle::new_pair();
                let (mut leaves, mut missed) = (None, None);
                let on_progress = |progress| match progress {
                    Progress::Waiting { joined, needed } if leaves.is_none() => {
                        // The seed cannot say who meets whom in a round of several cohorts.
                        let place = if needed == seats { place } else { joined };
                        leaves = Some(place <= leavers(needed));
                    }
                    Progress::Uploading { .. } if leaves == Some(true) => stop.abort(),
                    // Those who left are not coming back, so a second attempt could never fill.
                    Progress::Missed { cause } => {
                        missed = Some(cause);
                        stop.abort();
                    }
                    _ => {}
                };
                let result = client.train(&name, data, &options, registration, on_progress).await;
                match (result, missed) {
                    // The server has widened its range, and the round goes on or starts again.
                    (_, Some(cause))
                        if [Overflow.to_string(), StepError::Saturated.to_string()]
                            .contains(&cause) =>
                    {
                        Ok(())
                    }
                    (_, Some(cause)) => bail!(cause),
                    (Ok(_) | Err(covey_sdk::Error::Aborted), None) => Ok(()),
                    (Err(error), None) => Err(error).with_context(|| format!("client {drawn}")),
                }
            });
        }
        while let Some(visit) = visits.join_next().await {
            visit??;
        }
        Ok(())
    }
}
