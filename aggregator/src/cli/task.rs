//! `covey task`.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use covey_server::Weakening;
use covey_server::admin::replies::{Changed, EvaluationList, PAGE, TaskList, TaskStatus};
use covey_server::task_file::test_set::TestSet;
use covey_server::task_file::{read_model_files, read_task};
use covey_store::Summary;
use reqwest::Method;
use reqwest::multipart::{Form, Part};
use serde_json::json;

use super::remote::{Remote, printable, with_model};
use super::{statistics, task_text};
use crate::output::Output;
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
    Update(Change),
    /// Begin a new run, from the model that the last one began with or from a task file's
    Restart(Change),
    /// Delete a task, with all its versions and records
    Delete {
        name: String,
        /// Do not ask first. Only a terminal is asked
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(clap::Args)]
struct Change {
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
    let switch = async |name: &str, action| {
        let task: Summary = remote.call(remote.request(Method::POST, &[name, action])?).await?;
        output.print(&task, || task_text::headline(&task))
    };
    let submit = async |method, path: &[&str], form, weakening: Weakening| {
        let request = remote.request(method, path)?.query(&weakening);
        let changed: Changed = remote.call(request.multipart(form)).await?;
        changed.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
        let later = if changed.pending { " The settings apply once this round ends." } else { "" };
        output.print(&changed, || task_text::headline(&changed.summary) + later)
    };
    match command {
        Command::Create { file, settings } => {
            submit(Method::POST, &[], settings.form(Some(&file))?, Weakening::default()).await
        }
        Command::List => {
            let TaskList { tasks } = remote.call(remote.request(Method::GET, &[])?).await?;
            output.print_each(&tasks, || task_text::list(&tasks))
        }
        Command::Show { name } => {
            // The status has what this finds. A blob store that is away must not hide the rest.
            let verify = remote.request(Method::POST, &[&name, "verify"])?.timeout(VERIFY_LIMIT);
            let verified = remote.send(verify).await;
            let status = show(&remote, &name, output.json).await?;
            if let Err(error) = verified {
                tracing::warn!("the task's blobs were not verified: {error:#}");
            }
            output.print(&status, || task_text::status(&status))
        }
        Command::Records { name, run, after } => {
            let request = remote.request(Method::GET, &[&name, "records"])?;
            let mut lines = remote.send(request.query(&[("run", run), ("after", after)])).await?;
            while let Some(chunk) = lines.chunk().await.context("the records were cut off")? {
                std::io::stdout().write_all(&chunk)?;
            }
            Ok(())
        }
        Command::Results { name, run, after } => {
            statistics::results(&remote, &name, run, after.map(i64::from), output).await
        }
        Command::Pause { name } => switch(&name, "pause").await,
        Command::Resume { name } => switch(&name, "resume").await,
        Command::Update(change) => {
            let (name, file) = change.name_and_file()?;
            let has_changes = file.is_some() || !change.settings.set.is_empty();
            ensure!(has_changes, "give a task file, or --set KEY=VALUE");
            submit(Method::PATCH, &[&name], change.settings.form(file)?, change.weakening).await
        }
        Command::Restart(change) => {
            let (name, file) = change.name_and_file()?;
            submit(Method::POST, &[&name, "restart"], change.settings.form(file)?, change.weakening)
                .await
        }
        Command::Delete { name, yes } => {
            ensure!(yes || may_delete(&name)?, "task {name} was not deleted");
            remote.send(remote.request(Method::DELETE, &[&name])?).await?;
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

/// With the latest rounds and evaluations, or with the `whole` run and all evaluations.
async fn show(remote: &Remote, name: &str, whole: bool) -> Result<TaskStatus> {
    let page = async |query: &[(&str, u32)]| {
        remote.call::<TaskStatus>(remote.request(Method::GET, &[name])?.query(query)).await
    };
    let mut status = page(&[("limit", if whole { PAGE } else { task_text::SHOWN })]).await?;
    if let Some(first) = status.history.first().filter(|_| whole) {
        let (mut earlier, missing) = (Vec::new(), first.record.round as usize - 1);
        let mut after = 0;
        while earlier.len() < missing {
            let more = page(&[("run", status.summary.run), ("after", after)]).await?.history;
            after = more.last().context("the task's history has changed")?.record.version;
            earlier.extend(more);
        }
        earlier.truncate(missing);
        status.history.splice(..0, earlier);
    }
    if whole && !std::mem::take(&mut status.evaluations).is_empty() {
        loop {
            let after = status.evaluations.last().map_or(-1, |last| i64::from(last.version));
            let request = remote.request(Method::GET, &[name, "evaluations"])?;
            let EvaluationList { evaluations } =
                remote.call(request.query(&[("after", after)])).await?;
            if evaluations.is_empty() {
                break;
            }
            status.evaluations.extend(evaluations);
        }
    }
    Ok(status)
}

impl Change {
    fn name_and_file(&self) -> Result<(String, Option<&Path>)> {
        let target = Path::new(&self.target);
        let is_file = target.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"));
        Ok(match &self.file {
            None if is_file => {
                (read_task(target).with_context(|| self.target.clone())?.1.name, Some(target))
            }
            file => (self.target.clone(), file.as_deref()),
        })
    }
}

impl Overrides {
    /// With every file that the settings name. A path after --set is from the current folder.
    fn form(&self, file: Option<&Path>) -> Result<Form> {
        let patch = self.patch()?;
        let mut form = Form::new().text("set", patch.to_string());
        let (mut model, mut test) = (None, None);
        if let Some(file) = file {
            let (bytes, task) = read_task(file).with_context(|| file.display().to_string())?;
            form = form.part("task", Part::bytes(bytes));
            model = task.statistics.is_none().then(|| file.with_file_name(task.model));
            test = task.test.data.map(|data| file.with_file_name(data));
        }
        let given = |pointer| patch.pointer(pointer).map(|path| path.as_str().map(PathBuf::from));
        if let Some(path) = given("/model").unwrap_or(model) {
            let read =
                read_model_files(&path).with_context(|| format!("`model` {}", path.display()));
            form = with_model(form, read?);
        }
        if let Some(path) = given("/test/data").unwrap_or(test) {
            for (name, bytes) in TestSet::read(&path)?.files()? {
                form = form.part(name, Part::bytes(bytes.to_vec()));
            }
        }
        Ok(form)
    }
}
