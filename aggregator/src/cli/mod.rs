//! The command line.

mod cells;
mod check;
mod copy;
mod digits;
mod environment;
mod evaluation;
mod helper;
mod helper_keys;
mod init;
mod join;
mod logs;
mod model;
mod policy;
mod privacy;
mod remote;
mod serve;
mod statistics;
mod stop;
mod sums;
mod table;
mod task;
mod task_text;
mod token;
mod traffic;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use reqwest::Certificate;
use tracing::Level;

pub use self::join::claiming;
use crate::output::Output;
use crate::{bench, simulate};

/// Federated learning for the web
#[derive(Parser)]
#[command(name = "covey", version, next_help_heading = "Every command")]
struct Cli {
    /// Print JSON on standard output, one object a line
    #[arg(long, global = true)]
    json: bool,
    /// A PEM file of the authorities to trust for Covey's HTTPS servers, in place of the system's
    #[arg(long, global = true, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    #[command(flatten)]
    logs: logs::Logs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter: a task file, a model with its export script, and a page
    Init(init::Args),
    /// Run the aggregator
    Serve(Box<serve::Args>),
    /// Run a helper, which releases the noised sums of aggregators' batches
    Helper(Box<helper::Args>),
    /// Validate a task file and its model, and show what follows from them
    Check(check::Args),
    /// Create, watch and change the tasks of a running server
    Task(task::Args),
    /// Pull, push and publish the versions of a task's model
    Model(model::Args),
    /// List, import, export and look up the rows of a task's embedding tables
    Table(table::Args),
    /// Print the OpenAPI description of the admin API
    Openapi,
    /// Copy all data to a folder, also while the server or the cluster runs
    Backup(copy::BackupArgs),
    /// Copy a single machine's data, or a backup, to a cluster
    Move(copy::MoveArgs),
    /// After a restore or a failover, delete the blobs that only other copies of the database name
    Reclaim(copy::Storage),
    /// Take part in a task with the data in a file
    Join(join::Args),
    /// Sign a client's token with the server's secret, for trying things out
    Token(token::Args),
    /// Train a task with a real server and many clients on this machine
    Simulate(simulate::Args),
    /// Measure secure aggregation: one real round over loopback
    Bench(bench::Args),
    #[command(hide = true)]
    BenchServer(bench::server::Args),
    #[command(hide = true)]
    BenchLoad(bench::load::Args),
}

/// Runs the command that these arguments name, and gives its exit status.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let words = ["covey".into()].into_iter().chain(args);
    let matches = environment::with_variables(Cli::command()).get_matches_from(words);
    let Cli { json, ca_cert, logs, command } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    logs.start(match &command {
        Command::Serve(_) => Level::INFO,
        Command::Helper(args) if args.is_server() => Level::INFO,
        _ => Level::WARN,
    });
    let Err(error) = run_to_end(command, ca_cert.as_deref(), Output { json }) else {
        return 0;
    };
    // A reader such as `head` has seen enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return 0;
    }
    logs.report(&error);
    1
}

fn trust(path: &Path) -> Result<Vec<Certificate>> {
    let authorities = covey_client::platform::read_authorities(path)?;
    covey_client::platform::trust_only(authorities.clone());
    Ok(authorities)
}

fn run_to_end(command: Command, ca_cert: Option<&Path>, output: Output) -> Result<()> {
    let authorities = ca_cert.map(trust).transpose()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run(command, authorities, output));
    // Dropping it would wait for a test set to be scored, or a lost cohort to be unmasked.
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

async fn run(
    command: Command,
    authorities: Option<Vec<Certificate>>,
    output: Output,
) -> Result<()> {
    match command {
        Command::Init(args) => init::run(&args, output),
        Command::Serve(args) => serve::run(*args, authorities, output).await,
        Command::Helper(args) => helper::run(*args, output).await,
        Command::Check(args) => check::run(args, output).await,
        Command::Task(args) => task::run(args, output).await,
        Command::Model(args) => model::run(args, output).await,
        Command::Table(args) => table::run(args, output).await,
        Command::Openapi => {
            let description = serde_json::to_value(covey_server::admin_description())?;
            output.print(&description, || format!("{description:#}"))
        }
        Command::Backup(args) => copy::backup(args, output).await,
        Command::Move(args) => copy::move_to_cluster(args, output).await,
        Command::Reclaim(args) => copy::reclaim(args, output).await,
        Command::Join(args) => join::run(args, output).await,
        Command::Token(args) => token::run(args, output),
        Command::Simulate(args) => simulate::run(args).await,
        Command::Bench(args) => bench::run(args, output).await,
        Command::BenchLoad(args) => bench::load::run(args).await,
        Command::BenchServer(args) => bench::server::run(args).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_flags(command: &clap::Command) -> usize {
        let flags: Vec<_> = command.get_arguments().filter(|arg| !arg.is_positional()).collect();
        for flag in &flags {
            let place = format!("{} of `{}`", flag.get_id(), command.get_name());
            let variable = flag.get_env().unwrap_or_else(|| panic!("{place} has no variable"));
            assert_ne!(variable, "COVEY_VERSION");
            let words = variable.to_str().unwrap().strip_prefix("COVEY_").unwrap();
            let words = words.replace("MODEL_VERSION", "VERSION");
            assert_eq!(Some(&*words.to_lowercase().replace('_', "-")), flag.get_long(), "{place}");
            assert!(flag.is_hide_env_values_set(), "{place}");
        }
        flags.len() + command.get_subcommands().map(count_flags).sum::<usize>()
    }

    #[test]
    fn every_flag_of_every_command_has_a_variable_whose_value_help_hides() {
        let command = environment::with_variables(Cli::command());
        assert!(count_flags(&command) > 30);
        command.debug_assert();
    }
}
