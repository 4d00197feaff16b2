//! What the command line says of a task's statistics: before it runs, and of its results.

use std::sync::Arc;

use anyhow::Result;
use covey_rounds::statistics::{Results, StatisticsJob, Summary, no_statistics};
use covey_server::task_file::warnings;
use covey_shared::CohortId;
use covey_shared::statistics::{Kind, StatisticsQuery};
use covey_shared::task::{Calibration, Operator, Statistics, Task};
use covey_shared::weights::Shape;
use indicatif::DecimalBytes;
use serde::Serialize;

use super::cells::{Cells, cell, table};
use super::digits::{ALL_DIGITS, DIGITS, answer, counted};
use super::policy::Elsewhere;
use super::privacy::Outlook;
use super::sums::Sums;
use super::traffic::Traffic;
use crate::output::{Output, printable, word};

/// More elements of an array, or bins of a histogram, are left to the JSON.
const SHOWN_ELEMENTS: usize = 20;
const SHOWN_BINS: usize = 100;

/// `covey check`. The figures are those of a full cohort or batch.
#[derive(Serialize)]
struct Check<'a> {
    name: &'a str,
    /// No model has any.
    parameters: usize,
    fields: Vec<Resolution<'a>>,
    warnings: Vec<String>,
    #[serde(flatten)]
    sums: Sums,
    upload_bytes: usize,
    #[serde(flatten)]
    privacy: Option<Outlook>,
    /// The deviation of a count.
    #[serde(skip_serializing_if = "Option::is_none")]
    noise: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic: Option<Traffic>,
    elsewhere: Elsewhere,
    task: &'a Task,
}

#[derive(Serialize)]
struct Resolution<'a> {
    name: &'a str,
    operators: &'a [Operator],
    /// To which a float is rounded.
    step: Option<f64>,
    bin_width: Option<f64>,
}

pub fn check(task: &Task, has_tokens: bool, visitors: Option<u32>, output: Output) -> Result<()> {
    let statistics = task.statistics.as_ref().ok_or_else(|| no_statistics(task))?;
    let (clients, query) = (task.round.clients, StatisticsQuery::of(statistics));
    let calibration = Calibration::of(task, &Shape::NONE)?;
    let job = StatisticsJob::of(Arc::new(task.clone()), 1).expect("it has statistics");
    let spec = job.spec(0, CohortId([0; 16]), clients);
    let fields = statistics.fields.iter().zip(&query.measures).map(|((name, field), measure)| {
        let is_rounded = field.kind == Kind::Float && field.range.is_some();
        Resolution {
            name,
            operators: &field.operators,
            step: is_rounded.then_some(measure.step),
            bin_width: field.has_bins().then_some(measure.bin_width),
        }
    });
    let traffic = visitors.map(|visitors| Traffic::new(task, calibration, visitors));
    let mut warnings = warnings::of_statistics(task);
    warnings.extend(traffic.iter().flat_map(|traffic| traffic.warnings.clone()));
    let check = Check {
        name: &task.name,
        parameters: 0,
        fields: fields.collect(),
        warnings,
        sums: Sums::of(task),
        upload_bytes: spec.layout().upload_bytes(),
        privacy: calibration.map(|noise| Outlook::new(task, noise, has_tokens)),
        noise: spec.count_variance(&query, clients).map(f64::sqrt),
        traffic,
        elsewhere: Elsewhere::new(task, calibration),
        task,
    };
    output.print(&check, || check.to_text(statistics))
}

impl Check<'_> {
    fn to_text(&self, statistics: &Statistics) -> String {
        let row = |field: &Resolution| {
            let operators = Vec::from_iter(field.operators.iter().map(word)).join(", ");
            [
                ("field", field.name.into()),
                ("operators", operators),
                ("rounded to", number(field.step)),
                ("bin width", number(field.bin_width)),
            ]
        };
        let window = statistics.window.map(word);
        let mut lines = vec![
            format!("Task {} is valid. It has no model.\n", self.name),
            table(self.fields.iter().map(row)),
            format!(
                "\nCounts      a client once{}",
                cell(window.map(|time| format!(" in {time}")))
            ),
            self.sums.to_text(false),
            format!("Upload      {} a report", DecimalBytes(self.upload_bytes as u64)),
        ];
        lines.extend(self.privacy.as_ref().map(|outlook| {
            let (sum, _) = self.task.largest_sum();
            outlook.with_effect(&format!("a {sum}'s counts deviate by {}", number(self.noise)))
        }));
        lines.extend(self.traffic.as_ref().map(|traffic| traffic.to_text(self.task)));
        lines.push(self.elsewhere.to_text());
        lines.extend(self.warnings.iter().map(|warning| format!("\nWarning: {warning}")));
        lines.join("\n")
    }
}

pub fn results_text(results: &Results) -> String {
    let Results { window, clients, cohorts, .. } = results;
    let cohorts = counted(*cohorts, "cohort");
    let span = results.start.as_ref().zip(results.end.as_ref());
    let title = span.map(|(start, end)| format!("Window {window}, {start} to {end}"));
    let noise =
        results.noise.map(|noise| format!(" Noise deviates counts by {}.", number(Some(noise))));
    let mut rows = Vec::new();
    for (name, field) in &results.fields {
        flatten(name, "", field, &mut rows);
    }
    let mut lines = vec![
        format!(
            "{}: {clients} clients in {cohorts}.{}",
            printable(title.as_deref().unwrap_or("Results")),
            cell(noise)
        ),
        table(rows.iter().map(row)),
    ];
    let label = |(name, key, _): &Row| {
        printable(&if key.is_empty() { name.clone() } else { format!("{name}, {key}") })
    };
    for each @ (_, _, summary) in &rows {
        if let Some(counts) = summary.histogram.as_ref().filter(|all| all.len() <= SHOWN_BINS) {
            let counts = Vec::from_iter(counts.iter().map(i64::to_string)).join(" ");
            lines.push(format!("Histogram of {}: {counts}", label(each)));
        }
        let Some(strings) = &summary.frequent else { continue };
        // With a warning, the strings may instead have been too many to read or to keep.
        let are_rare = summary.count > Some(0) && results.warning.is_none();
        let listed = strings.iter().map(|each| format!("{:?} {}", each.text, each.count));
        let text = match strings[..] {
            [] if are_rare => "none, because no string has the field's `min_clients`".into(),
            [] => continue,
            _ => Vec::from_iter(listed).join(", "),
        };
        lines.push(format!("Frequent in {}: {text}", label(each)));
    }
    if lines[1].contains(" ± ") {
        lines.push(match results.noise {
            Some(_) => "± gives the noise's standard deviation, or a bin's width if larger.".into(),
            None => "± gives about how far the bins or rounding can move an answer.".into(),
        });
    }
    lines.extend(results.warning.iter().map(|warning| format!("Warning: {}", printable(warning))));
    lines.join("\n")
}

/// A field or an element, a key, and their answers.
type Row<'a> = (String, &'a str, &'a Summary);

fn flatten<'a>(name: &str, key: &'a str, summary: &'a Summary, rows: &mut Vec<Row<'a>>) {
    match &summary.elements {
        Some(elements) => {
            let shown = elements.iter().take(SHOWN_ELEMENTS).enumerate();
            rows.extend(shown.map(|(at, element)| (format!("{name}[{at}]"), key, element)));
        }
        None => rows.push((name.into(), key, summary)),
    }
    summary.by.iter().flatten().for_each(|(key, part)| flatten(name, key, part, rows));
}

fn row((name, key, summary): &Row) -> Cells<10> {
    let text = |name: &str, value: Option<f64>, most| {
        value.map(|value| answer(value, summary.errors.get(name).copied(), most))
    };
    let sum = summary.sum.as_ref().and_then(|sum| match summary.errors.contains_key("sum") {
        true => text("sum", sum.as_f64(), ALL_DIGITS),
        false if sum.is_f64() => summary.digits.clone().or(text("sum", sum.as_f64(), DIGITS)),
        false => Some(sum.to_string()),
    });
    let beyond = text("logarithm", summary.logarithm, DIGITS).map(|log| format!("±e^({log})"));
    let quantile = |(share, &value): (&String, _)| {
        format!("{share}: {}", cell(text(share, Some(value), DIGITS)))
    };
    let quantiles = Vec::from_iter(summary.quantiles.iter().flatten().map(quantile));
    [
        ("field", name.clone()),
        ("key", (*key).into()),
        ("count", cell(text("count", summary.count.map(|count| count as f64), ALL_DIGITS))),
        ("sum", cell(sum)),
        ("mean", cell(text("mean", summary.mean, DIGITS))),
        ("variance", cell(text("variance", summary.variance, DIGITS))),
        ("product", cell(text("product", summary.product, DIGITS).or(beyond))),
        ("minimum", cell(text("minimum", summary.minimum, DIGITS))),
        ("maximum", cell(text("maximum", summary.maximum, DIGITS))),
        ("quantiles", quantiles.join(", ")),
    ]
}

fn number(value: Option<f64>) -> String {
    cell(value.map(|value| answer(value, None, DIGITS)))
}
