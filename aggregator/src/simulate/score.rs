//! Scores a model on labelled examples.

use anyhow::Result;
use covey_engine::{Dataset, FitOptions, Labels, Query, Values};
use covey_model::LocalModel;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Score {
    /// For a loss with classes.
    pub test_accuracy: Option<f64>,
    /// The mean absolute error, for a regression.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_mae: Option<f64>,
}

/// The labels scored so far, which may be of several models.
#[derive(Default)]
pub struct Scorer {
    total: f64,
    labels: usize,
}

impl Scorer {
    pub async fn add(
        &mut self,
        model: &mut LocalModel,
        test: &Dataset,
        options: &FitOptions,
    ) -> Result<()> {
        let Some(Values::F32(labels)) = &test.labels else { return Ok(()) };
        let (kind, _) = model.graph().labels(options)?;
        let outputs = model.compute(&test.inputs, Query::Logits(options)).await?;
        let pairs = outputs.chunks(outputs.len() / labels.len()).zip(labels);
        let ignored = options.ignore_label.filter(|_| matches!(kind, Labels::Classes(_)));
        let counts = |label: f32| kind.allow(label) && ignored != Some(label as i32);
        for (scores, &label) in pairs.filter(|&(_, &label)| counts(label)) {
            self.labels += 1;
            self.total += match kind {
                Labels::Classes(_) => f64::from(highest(scores) == label as usize),
                Labels::Probabilities | Labels::Signs => {
                    f64::from((scores[0] > 0.0) == (label > 0.5))
                }
                Labels::Numbers | Labels::Unused => (scores[0] - label).abs().into(),
            };
        }
        Ok(())
    }

    pub fn finish(self, options: &FitOptions) -> Score {
        let mean = (self.labels > 0).then(|| self.total / self.labels as f64);
        match options.loss.has_classes() {
            true => Score { test_accuracy: mean, test_mae: None },
            false => Score { test_accuracy: None, test_mae: mean },
        }
    }
}

/// As in training, the first of equal scores wins.
pub fn highest(scores: &[f32]) -> usize {
    (0..scores.len()).rev().max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or(0)
}
