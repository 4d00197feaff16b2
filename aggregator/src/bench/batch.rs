//! `covey bench --helper`: one real batch over loopback, against an aggregator and a helper in
//! processes of their own.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use covey_client::lock;
use covey_helper::TOKEN_VARIABLE;
use covey_shared::Digest;
use covey_shared::task::Task;
use indicatif::{DecimalBytes, HumanCount};
use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use serde::Serialize;

use super::client::TASK;
use super::helper::{Address, Helper, HelperCosts};
use super::server::{Process, Summed};
use super::visitors::Visitors;
use crate::output::Output;

pub struct Sizes {
    pub reports: u32,
    pub length: usize,
    pub has_noise: bool,
    pub threads: Option<u16>,
}

#[derive(Serialize)]
struct Figures {
    /// Whether every report was counted, and the sum is their plain sum. `None` under noise.
    exact: Option<bool>,
    /// Under noise: the root mean square of the sum's values, over the σ of the terms.
    #[serde(skip_serializing_if = "Option::is_none")]
    noise_ratio: Option<f64>,
    clients: u32,
    counted: u32,
    rejected: u32,
    length: usize,
    at_once: usize,
    upload_bytes: usize,
    server_cpu_seconds: f64,
    server_peak_bytes: Option<u64>,
    #[serde(flatten)]
    helper: HelperCosts,
    /// Of both servers, from their start until the reports are deleted.
    report_cpu_seconds: f64,
    /// From the first check-in until the last report is stored, the clients' own work included.
    upload_seconds: f64,
    /// From there until the reports are committed and deleted.
    commit_seconds: f64,
}

fn task(sizes: &Sizes, Address { listening, key, .. }: &Address) -> Result<Task> {
    let privacy = if sizes.has_noise { "" } else { "[privacy]\nmechanism = 'none'" };
    let text = format!(
        "name = '{TASK}'\nmodel = 'none'\nrounds = 1\n[helper]\nurl = '{listening}'\nkey = '{key}'\n\
         [round]\nclients = {}\n{privacy}",
        sizes.reports
    );
    Task::from_toml(&text).context("these options make no valid task")
}

/// Whether so many Gaussian values could have this root mean square, in units of σ. Right noise
/// fails with a chance under 10⁻⁸, by the bounds of Laurent and Massart on χ².
fn is_plausible(ratio: f64, values: usize) -> bool {
    let excess = 20.0 / values as f64;
    let spread = 2.0 * excess.sqrt();
    (1.0 - spread..=1.0 + spread + 2.0 * excess).contains(&ratio.powi(2))
}

pub async fn run(sizes: Sizes, output: Output) -> Result<()> {
    let token = Digest(UnwrapErr(SysRng).random()).to_string();
    let (_helper, address) = Helper::start(&token, sizes.threads)?;
    let mut command = Process::command(&task(&sizes, &address)?, sizes.length, 0, sizes.threads)?;
    let mut server = Process::start(command.env(TOKEN_VARIABLE, token))?;

    let (visitors, began) =
        (Arc::new(Visitors::new(server.url.clone(), sizes.length)?), Instant::now());
    tokio::select! {
        stored = visitors.run(sizes.reports) => stored?,
        // The servers' folders are large, and are removed only if this process unwinds.
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
    }
    let upload_time = began.elapsed();
    let (Summed { fingerprint, root_mean_square, counted, rejected }, costs) = server.finish()?;
    let commit_time = began.elapsed() - upload_time;

    let helper = address.costs().await?;
    let encoding = visitors.encoding.get().context("no client was offered a batch")?;
    let noise_ratio = encoding.noise().map(|noise| root_mean_square / noise.sigma() as f64);
    let is_right = counted == sizes.reports
        && match noise_ratio {
            Some(ratio) => is_plausible(ratio, sizes.length),
            None => fingerprint == lock(&visitors.plain).fingerprint(),
        };
    let cpu_seconds = costs.server_cpu_seconds + helper.helper_cpu_seconds;
    let figures = Figures {
        exact: noise_ratio.is_none().then_some(is_right),
        noise_ratio,
        clients: sizes.reports,
        counted,
        rejected,
        length: sizes.length,
        at_once: visitors.at_once,
        upload_bytes: encoding.layout().upload_bytes(),
        server_cpu_seconds: costs.server_cpu_seconds,
        server_peak_bytes: costs.server_peak_bytes,
        helper,
        report_cpu_seconds: cpu_seconds / f64::from(sizes.reports),
        upload_seconds: upload_time.as_secs_f64(),
        commit_seconds: commit_time.as_secs_f64(),
    };
    output.print(&figures, || figures.to_text())?;
    ensure!(is_right, "the servers' sum is not what the clients sent");
    Ok(())
}

impl Figures {
    fn to_text(&self) -> String {
        let Self { clients, counted, rejected, upload_seconds, commit_seconds, helper, .. } = self;
        let peak =
            |bytes: Option<u64>| bytes.map_or("unknown".into(), |b| DecimalBytes(b).to_string());
        let sum = match (self.noise_ratio, self.exact) {
            (Some(ratio), _) => format!("noise of {ratio:.3} σ"),
            (_, Some(true)) => "exact".into(),
            _ => "WRONG".into(),
        };
        [
            format!("Sum         {sum}"),
            format!(
                "Batch       {counted} of {clients} reports × {} values, and {rejected} rejected",
                HumanCount(self.length as u64)
            ),
            format!("Upload      {}", DecimalBytes(self.upload_bytes as u64)),
            format!(
                "Time        {upload_seconds:.2} s to upload, and {commit_seconds:.2} s to commit"
            ),
            format!(
                "Aggregator  {:.2} s of CPU; peak memory {}",
                self.server_cpu_seconds,
                peak(self.server_peak_bytes)
            ),
            format!(
                "Helper      {:.2} s of CPU; peak memory {}",
                helper.helper_cpu_seconds,
                peak(helper.helper_peak_bytes)
            ),
            format!(
                "            {:.2} s to open seeds, {:.2} s for {} of masks, {:.2} s for noise",
                helper.helper_open_seconds,
                helper.helper_mask_seconds,
                DecimalBytes(helper.keystream_bytes),
                helper.helper_noise_seconds
            ),
            format!("A report    {:.2} ms of both servers' CPU", self.report_cpu_seconds * 1e3),
        ]
        .join("\n")
    }
}
