//! How `covey task show` gives the results of evaluation, each with its uncertainty.

use covey_shared::evaluation::{Limits, Metrics};

use super::cells::{Cells, cell, loss_cell, percent_cell, table};
use super::digits::{DIGITS, answer};
use crate::output::printable;

/// A wider matrix would not fit a terminal, and is left to the JSON.
const SHOWN_CLASSES: usize = 12;
/// A share of clipped losses is mentioned once it is this many of its errors.
const SIGNIFICANT: f64 = 3.0;

/// `None` if there are no results.
pub fn results_text(all: &[Metrics], classes: Option<&[String]>) -> Option<String> {
    let latest = all.last()?;
    let mut lines = vec![format!("\nEvaluated by clients:\n{}", table(all.iter().map(row)))];
    if all.iter().any(|metrics| auc_cell(metrics).contains(" to ")) {
        lines.push("Scores are counted in bins, which leave the AUC within that range.".into());
    }
    if all.iter().any(|metrics| metrics.standard_errors.is_some()) {
        lines.push("± gives the standard deviation that the noise adds.".into());
    }
    lines.extend(clipping(latest));
    lines.extend(confusion(latest, classes));
    Some(lines.join("\n"))
}

/// A figure whose whole `range` is so wide, with the `error` that noise gives it.
fn estimate(value: f64, error: f64, range: f64) -> String {
    if error < range { answer(value, Some(error), DIGITS) } else { "unknown".into() }
}

/// Those that a figure with this `error` has, up to four.
fn decimals(error: f64) -> usize {
    (-error.log10()).ceil().clamp(0.0, 4.0) as usize
}

fn percent_estimate(share: f64, error: f64) -> String {
    estimate(100.0 * share, 100.0 * error, 100.0) + if error < 1.0 { "%" } else { "" }
}

/// The range is that of the bins. After a ± it would pass for the error of a sample.
fn auc_cell(metrics: &Metrics) -> String {
    cell(metrics.auc.zip(metrics.auc_error).map(|(auc, error)| {
        let noise = metrics.standard_errors.and_then(|errors| errors.auc);
        let places = noise.map_or(4, |noise| decimals(noise).max(2));
        let ends = [auc - error, auc + error].map(|end| end.clamp(0.0, 1.0));
        let [least, most] = ends.map(|end| format!("{end:.places$}"));
        let range = if least == most { least } else { format!("{least} to {most}") };
        match noise {
            None => range,
            Some(1.0..) => "unknown".into(),
            Some(noise) => format!("{range} ± {noise:.places$}"),
        }
    }))
}

fn row(metrics: &Metrics) -> Cells<6> {
    let [examples, loss, accuracy] = match metrics.standard_errors.zip(metrics.limits) {
        Some((errors, Limits { loss_range: [low, high], .. })) => [
            answer(metrics.examples as f64, Some(errors.examples), DIGITS),
            estimate(metrics.loss, errors.loss, high - low),
            cell(
                metrics.accuracy.zip(errors.accuracy).map(|(a, error)| percent_estimate(a, error)),
            ),
        ],
        None => [
            metrics.examples.to_string(),
            loss_cell(Some(metrics.loss)),
            percent_cell(metrics.accuracy),
        ],
    };
    [
        ("version", metrics.version.to_string()),
        ("clients", metrics.clients.to_string()),
        ("examples", examples),
        ("loss", loss),
        ("accuracy", accuracy),
        ("AUC", auc_cell(metrics)),
    ]
}

fn clipping(metrics: &Metrics) -> Option<String> {
    let (clipped, error) = (metrics.clipped?, metrics.standard_errors?.clipped);
    let [low, high] = metrics.limits?.loss_range;
    (clipped > SIGNIFICANT * error).then(|| {
        format!(
            "Warning: in version {}, the loss of {} of the examples was clipped to [{low}, {high}]. \
             Widen `evaluate.loss_range`.",
            metrics.version,
            percent_estimate(clipped, error)
        )
    })
}

fn confusion(metrics: &Metrics, classes: Option<&[String]>) -> Option<String> {
    let rows = metrics.confusion.as_ref().filter(|rows| rows.len() <= SHOWN_CLASSES)?;
    let name = |class: usize| {
        classes.and_then(|all| all.get(class)).map_or(class.to_string(), |name| printable(name))
    };
    let noise = metrics.standard_errors.and_then(|errors| errors.confusion);
    let places = noise.map_or(0, decimals);
    let mut text = format!(
        "\nVersion {}, a row for each label and a column for each prediction{}:",
        metrics.version,
        cell(noise.map(|noise| format!(", each ± {noise:.places$}")))
    );
    for (class, row) in rows.iter().enumerate() {
        text.push('\n');
        text.extend(row.iter().map(|weight| format!("{weight:>7.places$} ")));
        text += &format!(" {}", name(class));
    }
    Some(text)
}
