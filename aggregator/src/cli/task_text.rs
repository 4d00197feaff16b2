//! How `covey task` shows tasks to a person.

use covey_rounds::record::{BatchProgress, ClientCounts, EvaluationProgress};
use covey_server::admin::replies::{StorageFaults, TaskStatus};
use covey_shared::encoding::Precision;
use covey_store::{Round, Served, Summary};

use super::cells::{Cells, cell, loss_cell, percent_cell, table};
use super::digits::counted;
use crate::output::{printable, word};

/// The text form shows this many of the latest rounds and failures.
pub const SHOWN: u32 = 20;

fn progress(task: &Summary) -> String {
    format!("{}{}", task.round, cell(task.rounds.map(|rounds| format!(" of {rounds}"))))
}

pub fn headline(task: &Summary) -> String {
    let Summary { name, state, run, version, published, .. } = task;
    if let Some(reports) = task.reports {
        return format!("Task {name} is {}, with {reports} reports in run {run}.", word(state));
    }
    let published = cell(published.map(|version| format!(", and version {version} is published")));
    format!(
        "Task {name} is {}, with {} rounds committed in run {run}. The latest version is \
         {version}{published}.{}",
        word(state),
        progress(task),
        served(task)
    )
}

/// Which version pages get, where the latest and the published one do not make that plain.
fn served(task: &Summary) -> String {
    let sentence = |Served { schema, version, .. }: &Served| match schema {
        Some(schema) => format!(" Pages of schema {schema:?} get version {version}."),
        None => format!(" Pages that name no schema get version {version}."),
    };
    match &task.served[..] {
        [only] if only.published || only.version == task.version => String::new(),
        [only] => format!(" Pages get version {} until this run has trained.", only.version),
        several => several.iter().map(sentence).collect(),
    }
}

pub fn list(tasks: &[Summary]) -> String {
    if tasks.is_empty() {
        return "There are no tasks. `covey task create TASK.toml` makes one.".into();
    }
    let row = |task: &Summary| {
        let last = task.last.as_ref();
        [
            ("name", task.name.clone()),
            ("state", word(task.state)),
            ("run", task.run.to_string()),
            ("round", cell(task.reports.is_none().then(|| progress(task)))),
            ("version", cell(task.reports.is_none().then_some(task.version))),
            ("reports", cell(task.reports)),
            ("published", cell(task.published)),
            ("loss", loss_cell(last.and_then(|last| last.record.loss))),
            ("test accuracy", percent_cell(task.score.test_accuracy)),
        ]
    };
    table(tasks.iter().map(row))
}

fn batch_text(batch: &BatchProgress) -> String {
    let BatchProgress { reports, needed, waiting, evaluating, helper, problem } = batch;
    let mut text = format!("The batch has {reports} of {needed} reports.");
    if let Some(EvaluationProgress { version, reports, needed }) = evaluating {
        text += &format!(" The evaluation of version {version} has {reports} of {needed}.");
    }
    if *waiting > reports + evaluating.map_or(0, |own| own.reports) {
        text += &format!(" All unfinished batches hold {waiting}.");
    }
    let warning = cell(problem.as_ref().map(|text| format!("\nWarning: {}.", printable(text))));
    format!("{text}\nThe helper is {}.{warning}", word(helper))
}

pub fn status(status: &TaskStatus) -> String {
    let TaskStatus { summary, history, failures, task, .. } = status;
    let (ClientCounts { queued, admitted, joined, batch, .. }, wanted) =
        (&status.client_counts, task.round.clients);
    let clients = || {
        format!("Clients now: {queued} queued, {admitted} admitted, {joined} of {wanted} joined.")
    };
    let mut lines = vec![headline(summary), batch.as_ref().map_or_else(clients, batch_text)];
    if let diverged @ 1.. = status.client_counts.diverged {
        lines.push(format!("{diverged} clients have diverged to NaN or infinity in this round."));
    }
    lines.extend(status.privacy.map(super::privacy::spent_text));
    if status.next_task.is_some() {
        lines.push("New settings apply once this round ends.".into());
    }
    let StorageFaults { damage, mismatch } = &status.storage;
    lines.extend(mismatch.as_ref().map(|text| format!("\nWarning: {}.", printable(text))));
    if !damage.is_empty() {
        lines.push("\nDamaged or lost:".into());
        lines.extend(damage.iter().map(|text| printable(text)));
    }
    if !history.is_empty() {
        lines.push(format!("\n{}", table(history.iter().map(round_row))));
    }
    if let Some(latest) = status.statistics.iter().flatten().last() {
        lines.push(format!("\n{}", super::statistics::results_text(latest)));
    }
    lines
        .extend(super::evaluation::results_text(&status.evaluations, task.data.classes.as_deref()));
    if !failures.is_empty() {
        lines.push("\nFailed attempts:".into());
        for failure in &failures[failures.len().saturating_sub(SHOWN as usize)..] {
            let cause = printable(&failure.cause);
            let what = match failure.kind.as_str() {
                "train" => format!("round {}: ", failure.round),
                "evaluate" => "evaluation: ".into(),
                _ => String::new(),
            };
            lines.push(format!("{}  {what}{cause}", failure.time));
        }
    }
    lines.join("\n")
}

fn round_row(Round { record, score, .. }: &Round) -> Cells<10> {
    let precision = match record.precision {
        Precision::Ok | Precision::Compressed | Precision::Noised => None,
        Precision::Saturated => {
            Some(format!("saturated: {} clients lowered their weights", record.saturated_clients))
        }
        Precision::Coarse => Some("coarse: the updates were too small for the encoding".into()),
    };
    let remarks = [
        (record.diverged > 0).then(|| format!("{} diverged", record.diverged)),
        (record.stats.rejected > 0).then(|| format!("{} rejected", record.stats.rejected)),
        (record.outliers > 0).then(|| counted(record.outliers, "outlier")),
        record.scaled_by.map(|factor| format!("the mean was scaled by {factor:.1e}")),
        precision,
    ];
    [
        ("round", record.round.to_string()),
        ("version", record.version.to_string()),
        ("clients", record.clients.to_string()),
        ("dropped", record.dropped.to_string()),
        ("examples", cell(record.examples)),
        ("loss", loss_cell(record.loss)),
        ("accuracy", percent_cell(record.accuracy)),
        ("test loss", loss_cell(score.test_loss)),
        ("test accuracy", percent_cell(score.test_accuracy)),
        ("", Vec::from_iter(remarks.into_iter().flatten()).join("; ")),
    ]
}
