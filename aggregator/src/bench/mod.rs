//! `covey bench`: one real round over loopback, against a server in a process of its own.

mod batch;
mod client;
mod helper;
mod job;
pub mod load;
pub mod server;
mod table;
mod totals;
mod visitors;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use covey_client::lock;
use covey_server::reserve_connections;
use covey_shared::encoding::MAX_PARAMETERS;
use covey_shared::secagg::{DEFAULT_MIN_CLIENTS, Fraction};
use covey_shared::task::Task;
use covey_shared::{CohortId, ENCODING_REVISION};
use covey_store::Proposal;
use indicatif::{DecimalBytes, HumanCount};
use reqwest::Url;
use serde::Serialize;
use tokio::task::JoinSet;

use self::client::{BenchClients, TASK};
use self::server::{Costs, Process, proposal};
use crate::output::Output;

const BETWEEN_PROBES: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_name = "N", default_value_t = 100)]
    clients: u32,
    /// How many 32-bit values each client sends
    #[arg(long, value_name = "D", default_value_t = 1_000_000,
          value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PARAMETERS)))]
    length: u32,
    /// Sum one batch of reports with a helper, in place of a round of cohorts
    #[arg(long, conflicts_with_all = ["dropout", "cohort_size", "table_rows"])]
    helper: bool,
    /// Have the helper add the default noise. The clients then send zeros
    #[arg(long, requires = "helper")]
    noise: bool,
    #[command(flatten)]
    table: table::Args,
    /// The share of each cohort that leaves just before the upload, and for which it is sized
    #[arg(long, value_name = "F", default_value_t = 0.0)]
    dropout: f64,
    /// Split the round into cohorts of at most this many [default: one cohort]
    #[arg(long, value_name = "C")]
    cohort_size: Option<u32>,
    /// How many threads a server unmasks with [default: one for each core]
    #[arg(long, value_name = "T", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

#[derive(Serialize)]
struct Figures {
    /// Whether every client that stayed was counted, and the server's sum is their plain sum.
    exact: bool,
    clients: u32,
    survivors: u32,
    length: u32,
    #[serde(flatten)]
    table: Option<table::TableFigures>,
    /// These two are those of the largest cohort.
    neighbours: u32,
    threshold: u32,
    upload_bytes: usize,
    #[serde(flatten)]
    costs: Costs,
    /// From the first check-in to the last outcome, the clients' own work included.
    seconds: f64,
    /// The slowest answer to another request, once the first cohort is being unmasked.
    slowest_probe_seconds: f64,
}

impl Args {
    fn task(&self) -> Result<Task> {
        let Self { clients, dropout, .. } = *self;
        ensure!(Fraction::new(dropout).is_some(), "--dropout must be at least 0 and below 1");
        let size = self.cohort_size.unwrap_or(clients).max(1);
        let smallest = clients / clients.div_ceil(size).max(1);
        ensure!(
            smallest >= DEFAULT_MIN_CLIENTS,
            "every cohort needs at least {DEFAULT_MIN_CLIENTS} clients"
        );
        let split =
            self.cohort_size.map(|size| format!("cohort_size = {size}")).unwrap_or_default();
        let table = self.table.settings(clients.div_ceil(clients.div_ceil(size)))?;
        // The clients share a few cores and always answer in the end, so nothing should time out.
        let text = format!(
            "name = '{TASK}'\nmodel = 'none'\nrounds = 1\n[secure]\nmax_dropout = {dropout:?}\n\
             [round]\nclients = {clients}\nmin_clients = {smallest}\n{split}\n\
             deadline = '1day'\nstep_timeout = '1day'\n{table}"
        );
        Task::from_toml(&text).context("these options make no valid task")
    }
}

pub async fn run(mut args: Args, output: Output) -> Result<()> {
    if args.helper {
        let Args { clients: reports, length, noise: has_noise, threads, .. } = args;
        let sizes = batch::Sizes { reports, length: length as usize, has_noise, threads };
        return batch::run(sizes, output).await;
    }
    if args.table.table_rows.is_some() {
        args.length = 0;
    }
    let (task, length, dim) = (args.task()?, args.length as usize, args.table.dim as usize);
    let sizing = task.sizing(task.round.largest_cohort()).expect("a valid task has its graphs");
    let Proposal { shape, scale, .. } = proposal(&task, length, dim);
    let encoding =
        task.encoding(&shape, scale, CohortId([0; 16]), sizing.clients(), ENCODING_REVISION)?;
    for (iblt, table) in encoding.iblts().iter().zip(task.tables.values()) {
        let keys = u64::from(table.rows_per_client) * u64::from(sizing.clients());
        ensure!(
            keys <= iblt.capacity.into(),
            "a cohort would touch {keys} rows, and an upload has room for {} of this --dim",
            iblt.capacity
        );
    }
    reserve_connections(args.clients.into())?;
    let mut server = Process::start(&mut Process::command(&task, length, dim, args.threads)?)?;

    let clients = Arc::new(BenchClients::new(
        server.url.clone(),
        args.clients,
        length,
        args.table,
        encoding.layout().bytes(),
    ));
    let began = Instant::now();
    let mut sessions: JoinSet<_> =
        (0..args.clients).map(|_| clients.clone().run_session()).collect();
    let (mut survivors, mut counted, mut slowest) = (0, 0, Duration::ZERO);
    let round = async {
        while let Some(session) = sessions.join_next().await {
            let was_counted = session??;
            survivors += u32::from(was_counted.is_some());
            counted += u32::from(was_counted == Some(true));
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = round => result?,
        result = probe(&server.url, &clients, &mut slowest) => result?,
    }
    let seconds = began.elapsed().as_secs_f64();

    let (sum, costs) = server.finish()?;
    let plain = lock(&clients.plain);
    let report = Figures {
        exact: counted == survivors && sum.fingerprint == plain.fingerprint(),
        clients: args.clients,
        survivors,
        length: args.length,
        table: args.table.report(plain.rows.len()),
        neighbours: sizing.neighbours(),
        threshold: sizing.threshold(),
        upload_bytes: clients.upload_bytes.get().copied().unwrap_or_default(),
        costs,
        seconds,
        slowest_probe_seconds: slowest.as_secs_f64(),
    };
    output.print(&report, || report.to_text())?;
    ensure!(report.exact, "the server's sum is not the clients' plain sum");
    Ok(())
}

/// Returns only on a failure.
async fn probe(server: &Url, clients: &BenchClients, slowest: &mut Duration) -> Result<()> {
    let (http, url) = (
        covey_client::platform::http_client(server)?,
        server.join(&format!("v1/tasks/{TASK}/model"))?,
    );
    clients.unmasking.notified().await;
    loop {
        let began = Instant::now();
        http.get(url.clone()).send().await?.error_for_status()?.bytes().await?;
        *slowest = began.elapsed().max(*slowest);
        tokio::time::sleep(BETWEEN_PROBES).await;
    }
}

impl Figures {
    fn to_text(&self) -> String {
        let Self { clients, survivors, neighbours, threshold, costs, seconds, .. } = self;
        let Costs {
            cohorts, kernels, unmask_cpu_seconds, unmask_seconds, server_cpu_seconds, ..
        } = costs;
        let peak =
            costs.server_peak_bytes.map_or("unknown".into(), |b| DecimalBytes(b).to_string());
        let (each, ratio) = match &self.table {
            None => (format!("{} values", HumanCount(self.length.into())), String::new()),
            Some(table) => (
                format!("{} of {} rows", table.touched, HumanCount(table.table_rows)),
                format!(
                    ", {:.2} times the {} rows in the sum",
                    self.upload_bytes as f64 / table.cohort_row_bytes as f64,
                    table.cohort_rows
                ),
            ),
        };
        [
            format!("Sum         {}", if self.exact { "exact" } else { "WRONG" }),
            format!("Round       {survivors} of {clients} clients × {each}, in {seconds:.2} s"),
            format!("Upload      {}{ratio}", DecimalBytes(self.upload_bytes as u64)),
            format!(
                "Cohorts     {cohorts}, with {neighbours} neighbours each and threshold {threshold}"
            ),
            format!("Keystream   {} with {kernels}", DecimalBytes(costs.keystream_bytes)),
            format!("Unmasking   {unmask_seconds:.2} s, and {unmask_cpu_seconds:.2} s of CPU"),
            format!("Server      {server_cpu_seconds:.2} s of CPU in all; peak memory {peak}"),
            format!("Other requests waited at most {:.0} ms", self.slowest_probe_seconds * 1e3),
        ]
        .join("\n")
    }
}
