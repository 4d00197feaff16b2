//! Scores a model on labelled data, in prediction mode, with the losses that training uses.

use std::future::ready;
use std::time::Duration;

use covey_engine::{Dataset, FitOptions, Form, Graph, Labels, Loss, Port, Query, Values};
use covey_shared::evaluation::{Scoring, Tally};
use web_time::Instant;

use crate::error::Error;
use crate::model::LocalModel;

const SLICE: Duration = Duration::from_millis(40);
const FEWEST_ROWS: usize = 64;
/// Each prediction costs a GPU a round trip, so it takes more rows, up to this many values of them.
const MOST_GPU_ROWS: usize = 2048;
const MOST_GPU_VALUES: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// The weighted mean over the labels that are not ignored.
    pub loss: f64,
    /// `None` where the loss has no classes.
    pub accuracy: Option<f64>,
}

/// What there is to count for that model and loss, with scores in so many `bins`.
pub fn scoring(graph: &Graph, options: &FitOptions, bins: u32) -> Result<Scoring, Error> {
    let classes = match graph.labels(options)?.0 {
        Labels::Classes(classes) => classes as u32,
        Labels::Probabilities | Labels::Signs => 2,
        Labels::Numbers | Labels::Unused => 0,
    };
    Scoring::new(classes, bins)
        .ok_or_else(|| Error::InvalidOptions(format!("{bins} bins are too many")))
}

impl LocalModel {
    pub async fn score(&mut self, data: &Dataset, options: &FitOptions) -> Result<Score, Error> {
        let scoring = scoring(self.graph(), options, 0)?;
        let tally = self.tally(data, options, scoring, |_, _| ready(())).await?;
        let (loss, accuracy) = tally.means();
        Ok(Score { loss, accuracy })
    }

    fn rows_at_once(&self) -> usize {
        let ports = self.graph().inputs().iter().chain(self.graph().outputs());
        let fitting = MOST_GPU_VALUES / ports.map(Port::row_len).fold(1, usize::saturating_add);
        if self.on_gpu() { fitting.clamp(FEWEST_ROWS, MOST_GPU_ROWS) } else { FEWEST_ROWS }
    }

    /// `scoring` must be what [`scoring`] gives. Between slices it waits for `report`, which takes
    /// the rows that are done and the rows in all.
    pub async fn tally<F: Future>(
        &mut self,
        data: &Dataset,
        options: &FitOptions,
        scoring: Scoring,
        report: impl Fn(usize, usize) -> F,
    ) -> Result<Tally, Error> {
        let rows = data.validate(self.graph(), options)?;
        let (kind, per_row) = self.graph().labels(options)?;
        let ignored = options.ignore_label.filter(|_| kind != Labels::Numbers).map(f64::from);
        let form = self.graph().form(options)?;
        let (mut tally, mut start) = (Tally::new(scoring, rows), 0);
        let (mut scores, mut reported) = (Vec::new(), None::<Instant>);
        while start < rows {
            if reported.is_none_or(|at| at.elapsed() >= SLICE) {
                report(start, rows).await;
                reported = Some(Instant::now());
            }
            let batch = match &options.loss {
                // It may be a mean over its batch, so the batches are those of training.
                Loss::Output(_) => options.batch_size,
                _ => options.batch_size.max(self.rows_at_once()),
            };
            let (end, was_on_gpu) = (rows.min(start.saturating_add(batch)), self.on_gpu());
            let cut = |(name, values): &(String, Values)| {
                let values = match values {
                    Values::F32(all) => Values::F32(cut(all, rows, start, end)),
                    Values::I32(all) => Values::I32(cut(all, rows, start, end)),
                    Values::I64(all) => Values::I64(cut(all, rows, start, end)),
                };
                (name.clone(), values)
            };
            let inputs: Vec<_> = data.inputs.iter().map(cut).collect();
            let logits = self.compute(&inputs, Query::Logits(options)).await?;
            // Its margins are those of the probabilities themselves.
            let margins = match options.loss == Loss::Hinge && form != Form::Logits {
                true => Some(self.predict(&inputs, options.output.as_deref()).await?),
                false => None,
            };
            // What a GPU gave before it was found faulty may be wrong too.
            if was_on_gpu && !self.on_gpu() {
                (tally, start) = (Tally::new(scoring, rows), 0);
                continue;
            }
            let outputs = margins.as_ref().unwrap_or(&logits);

            // A batch's one loss stands for each of its rows.
            let width = outputs.len().div_ceil((end - start) * per_row);
            let pairs = outputs.chunks(width).zip(logits.chunks(width)).cycle();
            for (at, (outputs, logits)) in (start * per_row..end * per_row).zip(pairs) {
                let weight = data.weights.as_ref().map_or(1.0, |all| all[at / per_row].into());
                let label = data.labels.as_ref().filter(|_| kind != Labels::Unused);
                let label = label.map(|labels| match labels {
                    Values::F32(all) => f64::from(all[at]),
                    Values::I32(all) => f64::from(all[at]),
                    Values::I64(all) => all[at] as f64,
                });
                if weight > 0.0 && (label.is_none() || label != ignored) {
                    let label = Label { value: label.unwrap_or(0.0), weight, outputs, logits };
                    label.count(&mut tally, &options.loss, form, &mut scores);
                }
            }
            start = end;
        }
        report(rows, rows).await;
        Ok(tally)
    }
}

/// A label that is not ignored, and what the model made of its example.
pub(crate) struct Label<'a> {
    pub value: f64,
    pub weight: f64,
    /// What the loss takes. They are the logits, except for a hinge loss on probabilities.
    pub outputs: &'a [f32],
    pub logits: &'a [f32],
}

impl Label<'_> {
    pub fn count(self, tally: &mut Tally, kind: &Loss, form: Form, buffer: &mut Vec<f64>) {
        let Self { value, weight, outputs, logits } = self;
        tally.add(weight, loss(kind, form, value, widen(outputs, buffer)));
        match widen(logits, buffer) {
            _ if !kind.has_classes() => {}
            &[logit] => tally.classify(weight, (value > 0.5).into(), &[0.0, logit]),
            logits => tally.classify(weight, value as usize, logits),
        }
    }
}

fn cut<T: Copy>(all: &[T], rows: usize, start: usize, end: usize) -> Vec<T> {
    let width = all.len() / rows;
    all[start * width..end * width].to_vec()
}

fn widen<'a>(values: &[f32], buffer: &'a mut Vec<f64>) -> &'a [f64] {
    buffer.clear();
    buffer.extend(values.iter().copied().map(f64::from));
    buffer
}

fn loss(loss: &Loss, form: Form, label: f64, scores: &[f64]) -> f64 {
    // Unlike `max`, it keeps a NaN.
    let positive = |value: f64| if value < 0.0 { 0.0 } else { value };
    let (class, is_true) = (label as usize, label > 0.5);
    match (loss, scores) {
        (Loss::Output(_), &[score]) => score,
        (Loss::Mse, &[score]) => (score - label).powi(2),
        (Loss::Mae, &[score]) => (score - label).abs(),
        (Loss::BinaryCrossEntropy, &[logit]) => {
            positive(logit) - logit * label + (1.0 + (-logit.abs()).exp()).ln()
        }
        (Loss::Hinge, &[score]) => positive(1.0 - if is_true { score } else { -score }),
        (Loss::Hinge, _) => {
            // The label's own score adds exactly 1.
            let all: f64 = scores.iter().map(|score| positive(1.0 + (score - scores[class]))).sum();
            (all - 1.0) / scores.len() as f64
        }
        _ if form != Form::Logits => -scores[class],
        _ => {
            let top = scores.iter().copied().fold(f64::MIN, f64::max);
            top - scores[class] + scores.iter().map(|score| (score - top).exp()).sum::<f64>().ln()
        }
    }
}
