//! `covey task`.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use covey_server::Weakening;
use covey_server::admin::replies::Changed;
use covey_store::Summary;
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::time::timeout;

use super::remote::Remote;
use super::statistics::results_text;
use super::task_text;
use crate::admin::{Change, task_name};
use crate::output::{Output, printable};
use crate::overrides::Overrides;

/// How long `covey task show` waits for the task's blobs to be read.
const VERIFY_LIMIT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Send a task file, with its model and any test set, and start the task
    Create {
        #[arg(value_name = "TASK.toml")]
        file: PathBuf,
        #[command(flatten)]
        settings: Overrides,
    },
    /// List the tasks
    List,
    /// Show a task's state and the rounds of its current run
    Show { name: String },
    /// Print the record of every round, committed or failed, as JSON Lines
    Records {
        name: String,
        /// Only this run [default: all]
        #[arg(long, value_name = "R")]
        run: Option<u32>,
        /// Only what came after this version
        #[arg(long, value_name = "V")]
        after: Option<u32>,
    },
    /// Print the results of a task's statistics, window by window
    Results {
        name: String,
        /// Of this run [default: the current one]
        #[arg(long, value_name = "R")]
        run: Option<u32>,
        /// Only the windows after this one
        #[arg(long, value_name = "W")]
        after: Option<u32>,
    },
    /// Admit no more clients. Cohorts that have sealed still finish
    Pause { name: String },
    /// Admit clients again
    Resume { name: String },
    /// Change a task's settings, from the next round on
    Update(ChangeArgs),
    /// Begin a new run, from the model that the last one began with or from a task file's
    Restart(ChangeArgs),
    /// Delete a task, with all its versions and records
    Delete {
        name: String,
        /// Do not ask first. Only a terminal is asked
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(clap::Args)]
struct ChangeArgs {
    /// The task's name, or its task file
    #[arg(value_name = "NAME|TASK.toml")]
    target: String,
    /// The task file, after a name
    #[arg(value_name = "TASK.toml")]
    file: Option<PathBuf>,
    #[command(flatten)]
    settings: Overrides,
    #[command(flatten)]
    weakening: Weakening,
}

pub async fn run(Args { remote, command }: Args, output: Output) -> Result<()> {
    let admin = remote.admin()?;
    let print_task = |task: Summary| output.print(&task, || task_text::headline(&task));
    let print_changed = |changed: Changed| {
        changed.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
        let later = if changed.pending { " The settings apply once this round ends." } else { "" };
        output.print(&changed, || task_text::headline(&changed.summary) + later)
    };
    match command {
        Command::Create { file, settings } => {
            let change =
                Change { file: Some(file), overrides: settings, weakening: Weakening::default() };
            print_changed(admin.create(&change).await?)
        }
        Command::List => {
            let tasks = admin.tasks().await?;
            output.print_each(&tasks, || task_text::list(&tasks))
        }
        Command::Show { name } => {
            // The status has what this finds. A blob store that is away must not hide the rest.
            let verified = async { anyhow::Ok(timeout(VERIFY_LIMIT, admin.verify(&name)).await??) };
            let verified = verified.await;
            let status = match output.json {
                true => admin.whole_status(&name).await?,
                false => admin.status(&name, task_text::SHOWN).await?,
            };
            if let Err(error) = verified {
                tracing::warn!("the task's blobs were not verified: {error:#}");
            }
            output.print(&status, || task_text::status(&status))
        }
        Command::Records { name, run, after } => {
            let mut lines = pin!(admin.records(&name, run, after).await?);
            while let Some(chunk) = lines.try_next().await? {
                std::io::stdout().write_all(&chunk)?;
            }
            Ok(())
        }
        Command::Results { name, run, after } => {
            let (mut windows, mut is_empty) = (pin!(admin.results(&name, run, after)?), true);
            while let Some(results) = windows.try_next().await? {
                is_empty = false;
                output.print(&results, || results_text(&results) + "\n")?;
            }
            match is_empty && !output.json {
                true => output.print(&(), || "No cohort has reported.".into()),
                false => Ok(()),
            }
        }
        Command::Pause { name } => print_task(admin.pause(&name).await?),
        Command::Resume { name } => print_task(admin.resume(&name).await?),
        Command::Update(args) => {
            let (name, change) = args.name_and_change()?;
            let has_changes = change.file.is_some() || !change.overrides.set.is_empty();
            ensure!(has_changes, "give a task file, or --set KEY=VALUE");
            print_changed(admin.update(&name, &change).await?)
        }
        Command::Restart(args) => {
            let (name, change) = args.name_and_change()?;
            print_changed(admin.restart(&name, &change).await?)
        }
        Command::Delete { name, yes } => {
            ensure!(yes || may_delete(&name)?, "task {name} was not deleted");
            admin.delete(&name).await?;
            output.print(&json!({ "deleted": name }), || format!("Deleted task {name}."))
        }
    }
}

/// Asks a person at a terminal. A script means what it says.
fn may_delete(name: &str) -> Result<bool> {
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(true);
    }
    eprint!("Delete task {name}, with all its versions and records? [y/N] ");
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

impl ChangeArgs {
    fn name_and_change(self) -> Result<(String, Change)> {
        let target = Path::new(&self.target);
        let is_file = target.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"));
        let (name, file) = match self.file {
            None if is_file => (task_name(target)?, Some(target.into())),
            file => (self.target, file),
        };
        Ok((name, Change { file, overrides: self.settings, weakening: self.weakening }))
    }
}
