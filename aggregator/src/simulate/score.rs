//! Scores a model on labelled examples, as evaluation does.

use anyhow::Result;
use covey_engine::{Dataset, FitOptions, Loss};
use covey_model::{LocalModel, scoring};
use covey_shared::evaluation::{MAX_BINS, Totals};
use serde::Serialize;
use tokio::task::yield_now;

#[derive(Default, Serialize)]
pub struct Score {
    pub test_loss: Option<f64>,
    /// For a loss with classes.
    pub test_accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_auc: Option<f64>,
    /// The most by which the exact AUC can differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_auc_error: Option<f64>,
    /// The mean absolute error, for a regression.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_mae: Option<f64>,
}

/// The labels scored so far, which may be of several models.
pub struct Scorer<'a> {
    options: &'a FitOptions,
    /// Finer bins would cost more than a small set's predictions do, so only a single set has them.
    is_single: bool,
    /// Only the ratios of weights matter, and the metrics need a total that is not tiny.
    unit: Option<f32>,
    totals: Option<Totals>,
    absolute_errors: Option<Totals>,
}

impl<'a> Scorer<'a> {
    pub fn new(options: &'a FitOptions, is_single: bool) -> Self {
        Self { options, is_single, unit: None, totals: None, absolute_errors: None }
    }

    pub async fn add(&mut self, model: &mut LocalModel, mut test: Dataset) -> Result<()> {
        if let Some(weights) = &mut test.weights {
            let largest = weights.iter().copied().fold(0.0, f32::max);
            if largest == 0.0 {
                return Ok(());
            }
            let unit = *self.unit.get_or_insert(largest);
            weights.iter_mut().for_each(|weight| *weight /= unit);
        }
        let test = &test;
        let usual = scoring(model.graph(), self.options, MAX_BINS)?;
        let scoring = if self.is_single { usual.finer() } else { usual };
        let mut add = async |options: &FitOptions, all: &mut Option<Totals>| {
            let more = Totals::from(model.tally(test, options, scoring, |_, _| yield_now()).await?);
            *all = Some(all.iter().fold(more, Totals::merge));
            anyhow::Ok(())
        };
        add(self.options, &mut self.totals).await?;
        if self.options.loss == Loss::Mse {
            let options = FitOptions { loss: Loss::Mae, ..self.options.clone() };
            add(&options, &mut self.absolute_errors).await?;
        }
        Ok(())
    }

    pub fn finish(self) -> Score {
        let metrics = |totals: Option<Totals>| Some(totals.filter(Totals::has_labels)?.metrics(0));
        let Some(own) = metrics(self.totals) else { return Score::default() };
        let test_mae = match self.options.loss {
            Loss::Mae => Some(own.loss),
            _ => metrics(self.absolute_errors).map(|errors| errors.loss),
        };
        Score {
            test_loss: Some(own.loss),
            test_accuracy: own.accuracy,
            test_auc: own.auc,
            test_auc_error: own.auc_error,
            test_mae,
        }
    }
}
