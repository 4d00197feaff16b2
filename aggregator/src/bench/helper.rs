//! The helper under `covey bench --helper`: a `covey helper` process, and what its metrics say.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use covey_client::platform::http_client;
use covey_helper::TOKEN_VARIABLE;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// It is killed when this is dropped.
pub struct Helper {
    child: Child,
    _folder: TempDir,
}

/// What a helper prints as it starts.
#[derive(Deserialize)]
pub struct Address {
    pub listening: String,
    pub key: String,
    metrics: String,
}

#[derive(Serialize)]
pub struct HelperCosts {
    /// All of it, of which the next three are parts.
    pub helper_cpu_seconds: f64,
    pub helper_open_seconds: f64,
    pub helper_mask_seconds: f64,
    pub helper_noise_seconds: f64,
    /// `None` except on Linux.
    pub helper_peak_bytes: Option<u64>,
    pub keystream_bytes: u64,
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Helper {
    /// `threads` is how many it may compute on.
    pub fn start(token: &str, threads: Option<u16>) -> Result<(Self, Address)> {
        let folder = tempfile::tempdir()?;
        let mut command = crate::program::again()?;
        command.args(["helper", "--json", "--log-level", "warn", "--min-reports", "1"]);
        command.args(["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]);
        // Its quotas are not what is measured.
        command.args(["--max-values", "1000000000", "--max-request-rate", "1000000"]);
        command.arg("--data-dir").arg(folder.path()).env(TOKEN_VARIABLE, token);
        command.envs(threads.map(|threads| ("RAYON_NUM_THREADS", threads.to_string())));
        let child = command.stdout(Stdio::piped()).spawn().context("cannot start the helper")?;
        let mut helper = Self { child, _folder: folder };
        let output = helper.child.stdout.as_mut().context("the helper has no output")?;
        let mut fields = serde_json::Map::new();
        for line in BufReader::new(output).lines().take(3) {
            fields.append(&mut serde_json::from_str(&line?)?);
        }
        let address = serde_json::from_value(fields.into()).context("the helper did not start")?;
        Ok((helper, address))
    }
}

impl Address {
    pub async fn costs(&self) -> Result<HelperCosts> {
        let url = self.metrics.parse::<Url>()?.join("metrics")?;
        let text = http_client(&url)?.get(url).send().await?.error_for_status()?.text().await?;
        let value = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            let value = value.and_then(|value| value.parse::<f64>().ok());
            value.with_context(|| format!("the helper's metrics lack {name}"))
        };
        let step = |step| value(&format!("covey_helper_cpu_seconds_total{{step=\"{step}\"}}"));
        let peak = value("process_peak_resident_memory_bytes").ok();
        Ok(HelperCosts {
            helper_cpu_seconds: value("process_cpu_seconds_total")?,
            helper_open_seconds: step("open")?,
            helper_mask_seconds: step("masks")?,
            helper_noise_seconds: step("noise")?,
            helper_peak_bytes: peak.map(|bytes| bytes as u64),
            keystream_bytes: value("covey_helper_keystream_bytes_total")? as u64,
        })
    }
}
