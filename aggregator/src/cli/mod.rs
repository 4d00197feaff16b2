//! The command line.

mod admin;
mod check;
mod init;
mod join;
mod serve;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use covey_sdk::TokenSource;
use serde::Serialize;

use crate::{bench, simulate};

const TOKEN_VARIABLE: &str = "COVEY_ADMIN_TOKEN";

/// Federated learning for the web
#[derive(Parser)]
#[command(name = "covey", version)]
struct Cli {
    /// Print JSON on standard output, one object a line
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter: a task file, a model with its export script, and a page
    Init(init::Args),
    /// Run the aggregator
    Serve(serve::Args),
    /// Validate a task file and its model, and show what follows from them
    Check(check::Args),
    /// Inspect a task on a running server
    #[command(subcommand)]
    Task(admin::TaskCommand),
    /// Get a model from a running server
    #[command(subcommand)]
    Model(admin::ModelCommand),
    /// Take part in a task with the data in a file
    Join(join::Args),
    /// Train a task with a real server and many clients on this machine
    Simulate(simulate::Args),
    /// Measure secure aggregation: one real round over loopback
    Bench(bench::Args),
    #[command(hide = true)]
    BenchServer(bench::server::Args),
}

/// Prints a command's result in the form that was asked for.
#[derive(Clone, Copy)]
pub(crate) struct Output {
    json: bool,
}

impl Output {
    pub(crate) const JSON: Self = Self { json: true };

    pub(crate) fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let line = if self.json { serde_json::to_string(value)? } else { text() };
        Ok(writeln!(std::io::stdout(), "{line}")?)
    }
}

fn fixed_token(token: String) -> TokenSource {
    Box::new(move || Box::pin(std::future::ready(Ok(token.trim().into()))))
}

pub fn main() -> ExitCode {
    let Cli { json, command } = Cli::parse();
    let Err(error) = run(command, Output { json }) else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

#[tokio::main]
async fn run(command: Command, output: Output) -> Result<()> {
    let level = if matches!(command, Command::Serve(_)) {
        tracing::Level::INFO
    } else {
        tracing::Level::WARN
    };
    let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    logs.with_max_level(level).log_internal_errors(false).init();
    match command {
        Command::Init(args) => init::run(&args, output),
        Command::Serve(args) => serve::run(args, output).await,
        Command::Check(args) => check::run(&args, output),
        Command::Task(command) => command.run(output).await,
        Command::Model(command) => command.run(output).await,
        Command::Join(args) => join::run(args, output).await,
        Command::Simulate(args) => simulate::run(args).await,
        Command::Bench(args) => bench::run(args, output).await,
        Command::BenchServer(args) => bench::server::run(args).await,
    }
}
