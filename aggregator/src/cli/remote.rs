//! Calls a running server's admin API, for `covey task` and `covey model`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use covey_client::platform::{http_client, parse_server, route};
use covey_server::admin::replies::Refused;
use covey_server::task_file::ModelFiles;
use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::environment::TOKEN_VARIABLE;

/// Enough to send the largest model over a slow line.
const PATIENCE: Duration = Duration::from_secs(30 * 60);

#[derive(clap::Args)]
pub struct Remote {
    /// The aggregator's URL. The admin token is read from COVEY_ADMIN_TOKEN
    #[arg(long, global = true, value_name = "URL", default_value = "http://127.0.0.1:8470")]
    server: String,
}

impl Remote {
    /// A request to a path under /v1/admin/tasks.
    pub fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let token = std::env::var(TOKEN_VARIABLE).ok().with_context(|| {
            format!("set {TOKEN_VARIABLE} to the server's admin token, which `covey serve` says where to find")
        })?;
        // A URL would drop such a segment, and the rest would name another task or route.
        if let Some(name @ (&"" | &"." | &"..")) = path.first() {
            bail!("{name:?} is not a task's name");
        }
        let url = route(&parse_server(&self.server)?, &[&["admin", "tasks"], path].concat());
        Ok(http_client(&url)?.request(method, url).bearer_auth(token.trim()))
    }

    /// Nothing is sent twice, since a push or a restart would then happen twice.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let unreachable = || format!("no answer from {}", self.server);
        let response = timeout(PATIENCE, request.send()).await.with_context(unreachable)?;
        let response = response
            .map_err(|error| anyhow!("{}", anyhow::Error::new(error).root_cause()))
            .with_context(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        match response.json().await {
            Ok(Refused { code, message }) => {
                let lines: Vec<String> = message.lines().map(printable).collect();
                bail!("{} ({})", lines.join("\n"), printable(&code))
            }
            Err(_) => bail!("{} answered with HTTP status {status}", self.server),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let reply = self.send(request).await?.json().await;
        reply.context("the server does not answer as a Covey aggregator does")
    }
}

pub fn with_model(form: Form, ModelFiles { name, bytes, external }: ModelFiles) -> Form {
    let external = external.into_iter().map(|(name, bytes)| ("external", name, bytes));
    let add =
        |form: Form, (part, name, bytes)| form.part(part, Part::stream(bytes).file_name(name));
    [("model", name, bytes)].into_iter().chain(external).fold(form, add)
}

/// Someone else's text, which must not move the cursor or begin a line of its own.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// One row of a table, with each cell's heading.
pub type Cells<const N: usize> = [(&'static str, String); N];

/// Columns as wide as their cells. Those that are empty in every row are left out.
pub fn table<const N: usize>(rows: impl Iterator<Item = Cells<N>>) -> String {
    let mut header = [""; N];
    let rows = rows.inspect(|row| header = row.each_ref().map(|&(heading, _)| heading));
    let rows: Vec<[String; N]> = rows.map(|row| row.map(|(_, cell)| printable(&cell))).collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<(usize, usize)> = (0..N)
        .filter_map(|at| Some((at, widest(at).filter(|&width| width > 0)?.max(header[at].len()))))
        .collect();
    let line = |row: &[String; N]| {
        let cells = widths.iter().map(|&(at, width)| format!("{:width$}  ", row[at]));
        cells.collect::<String>().trim_end().to_string()
    };
    let lines: Vec<String> = [header.map(String::from)].iter().chain(&rows).map(line).collect();
    lines.join("\n")
}

pub fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn loss_cell(loss: Option<f64>) -> String {
    cell(loss.map(|loss| format!("{loss:.4}")))
}

pub fn percent_cell(share: Option<f64>) -> String {
    cell(share.map(|share| format!("{:.1}%", share * 100.0)))
}

/// A variant's name in JSON.
pub fn word(value: impl serde::Serialize) -> String {
    cell(serde_json::json!(value).as_str())
}
