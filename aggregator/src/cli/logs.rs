//! Sends logs to standard error, as text or as JSON.

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Logs {
    /// The form of the logs on standard error
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// The least that is logged [default: info for `serve` and `helper`, else warn]
    #[arg(long, global = true, value_name = "LEVEL", ignore_case = true, value_parser = levels())]
    log_level: Option<Level>,
}

fn levels() -> impl TypedValueParser<Value = Level> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"]).try_map(|name| name.parse())
}

impl Logs {
    pub fn start(self, default: Level) {
        let level = self.log_level.unwrap_or(default);
        // Below their warnings, libraries log headers, which may hold secrets. sqlx warns with whole
        // statements and with the parameters of its URL.
        let filter = Targets::new()
            .with_default(level.min(Level::WARN))
            .with_target("sqlx", Level::ERROR)
            .with_target("covey", level);
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let lines = lines.with_target(false).log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }

    /// Says why the command failed.
    pub fn report(self, error: &anyhow::Error) {
        let cause = covey_shared::abridged(format!("{error:#}"));
        match self.log_format {
            Format::Text => eprintln!("error: {cause}"),
            Format::Json => tracing::error!("{cause}"),
        }
    }
}
