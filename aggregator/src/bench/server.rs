//! The aggregator under `covey bench`: the real one, on a task whose model is only a length.
//!
//! It prints its URL, serves until its standard input closes, and then prints what the round cost.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use covey_client::lock;
use covey_helper::{Credentials, TOKEN_VARIABLE};
use covey_rounds::Unmasked;
use covey_server::{Limits, Server, memory};
use covey_shared::encoding::Scale;
use covey_shared::secagg::Kernels;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_store::{Blob, Location, Page, Proposal, Store};
use cpu_time::{ProcessTime, ThreadTime};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::totals::Totals;
use crate::output::Output;

/// For a batch to commit once its last report is stored.
const COMMIT_LIMIT: Duration = Duration::from_secs(30 * 60);

#[derive(clap::Args)]
pub struct Args {
    /// As JSON
    task: String,
    length: usize,
    /// Of its table, if it has one
    dim: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Costs {
    pub cohorts: u32,
    pub kernels: String,
    pub keystream_bytes: u64,
    /// Rebuilding secrets, key agreement and removing masks, over all threads.
    pub unmask_cpu_seconds: f64,
    pub unmask_seconds: f64,
    pub server_cpu_seconds: f64,
    /// `None` except on Linux.
    pub server_peak_bytes: Option<u64>,
}

/// Of the total of the sums that the server unmasked.
#[derive(Serialize, Deserialize)]
pub struct Summed {
    pub fingerprint: String,
    pub root_mean_square: f64,
    /// These two are known only of a batch.
    pub counted: u32,
    pub rejected: u32,
}

/// A batch's clients leave before it is summed, so this waits until it has committed and its reports
/// are gone. Gives how many counted, and how many were rejected.
async fn committed(store: &Store, name: &str) -> Result<(u32, u32)> {
    let (task, began) = (store.task(name).await?.context("the task is gone")?, Instant::now());
    while store.head(name).await?.round == 0 {
        if let Some(failure) = store.failures(name, 1).await?.pop() {
            bail!("the batch failed: {}", failure.cause);
        }
        ensure!(began.elapsed() < COMMIT_LIMIT, "the batch does not commit");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    store.clear_reports(&task).await;
    let round =
        store.rounds(name, Page::latest_results(None)).await?.pop().context("it has no record")?;
    Ok((round.record.clients, round.record.stats.rejected))
}

/// A task whose model is only a length, or a table with rows of `dim` values.
pub(super) fn proposal(task: &Task, length: usize, dim: usize) -> Proposal {
    let weights = Blob::new(vec![0; length * size_of::<f32>()]);
    Proposal::bare(task, Shape::flat(length), weights, Scale::SETTLED)
        .with_tables([dim].into_iter())
}

pub async fn run(Args { task, length, dim }: Args) -> Result<()> {
    let task: Task = serde_json::from_str(&task)?;
    let folder = tempfile::tempdir()?;
    let store = Store::open(&Location::folder(folder.path())).await?;
    store.create(&proposal(&task, length, dim)).await?;
    let mut limits = Limits::default();
    limits.request_timeout = task.round.step_timeout;
    let credentials = Credentials {
        tokens: std::env::var(TOKEN_VARIABLE).ok().map(Into::into),
        authorities: None,
    };
    let server = Server::alone_with(&store, credentials).await?.limit(limits);

    let seen = Arc::new(Mutex::new((Totals::new(length), Costs::default())));
    let noted = seen.clone();
    let watcher = move |Unmasked { sum, encoding, keystream_bytes }: Unmasked<'_>,
                        time: Duration| {
        let (totals, costs) = &mut *lock(&noted);
        totals.add(sum.values());
        let peeled = encoding.into_iter().flat_map(|encoding| encoding.peel(sum));
        for entry in peeled.flatten().flatten() {
            totals.add_row(u64::from_le_bytes(entry.key.as_chunks().0[0]), &entry.values);
        }
        costs.cohorts += 1;
        costs.keystream_bytes += keystream_bytes as u64;
        costs.unmask_seconds += time.as_secs_f64();
    };
    server.watch(watcher);

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    Output::JSON.print(&format!("http://{}", listener.local_addr()?), String::new)?;
    let (closed, closing) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| closed.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())));
    let done = async {
        let _ = closing.await;
        if task.helper.is_some() { committed(&store, &task.name).await } else { Ok((0, 0)) }
    };
    let (counted, rejected) = tokio::select! {
        result = server.run(listener) => return result,
        // Ctrl-C reaches this process too, which then still removes its folder.
        _ = tokio::signal::ctrl_c() => return Ok(()),
        counts = done => counts?,
    };

    let (totals, costs) = std::mem::take(&mut *lock(&seen));
    let costs = Costs {
        kernels: Kernels::best().name.into(),
        // Rayon's threads do all of the unmasking, and nothing else.
        unmask_cpu_seconds: rayon::broadcast(|_| ThreadTime::now().as_duration().as_secs_f64())
            .iter()
            .sum(),
        server_cpu_seconds: ProcessTime::now().as_duration().as_secs_f64(),
        server_peak_bytes: memory("VmHWM:"),
        ..costs
    };
    let (fingerprint, root_mean_square) = (totals.fingerprint(), totals.root_mean_square());
    let summed = Summed { fingerprint, root_mean_square, counted, rejected };
    Output::JSON.print(&(summed, costs), String::new)
}

/// The server as its parent sees it. It ends when this is dropped, which closes its input.
pub struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    pub url: Url,
}

impl Process {
    pub fn command(
        task: &Task,
        length: usize,
        dim: usize,
        threads: Option<u16>,
    ) -> Result<Command> {
        let mut command = crate::program::again()?;
        command.args(["bench-server", &serde_json::to_string(task)?]);
        command.args([length, dim].map(|size| size.to_string()));
        command.envs(threads.map(|threads| ("RAYON_NUM_THREADS", threads.to_string())));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(command)
    }

    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn().context("cannot start the server")?;
        let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
        let url: String =
            serde_json::from_str(&lines.next().context("the server did not start")??)?;
        Ok(Self { child, lines, url: url.parse()? })
    }

    /// What the server summed, and what that cost.
    pub fn finish(&mut self) -> Result<(Summed, Costs)> {
        self.child.stdin = None;
        let line = self.lines.next().context("the server stopped early")??;
        self.child.wait()?;
        Ok(serde_json::from_str(&line)?)
    }
}
