//! The task file's `[evaluate]`, which switches federated evaluation on.

use serde::{Deserialize, Serialize};

use super::error::require;
use super::{Round, Secure, TaskError};
use crate::evaluation::{Limits, MAX_BINS, MAX_EXAMPLES, MAX_LOSS};
use crate::secagg::{MAX_CLIENTS, MIN_CLIENTS};
use crate::training::{Loss, Training};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Evaluate {
    /// `None`: as many as a round's cohort.
    pub clients: Option<u32>,
    /// `None`: as for a round.
    pub min_clients: Option<u32>,
    pub bins: u32,
    /// Whether clients may read the results.
    pub public: bool,
    /// Of the clients that offer to evaluate while the task trains, the share that is asked to.
    /// `None`: a tenth with a helper and noise, and else all.
    pub share: Option<f64>,
    /// Under noise, the most rows that a client counts as. `None`: 1, so that clients weigh the same.
    pub max_examples: Option<u32>,
    /// Under noise, what each client's mean loss is clipped to. `None`: from 0 to about 2 more than
    /// the logarithm of the classes.
    pub loss_range: Option<[f64; 2]>,
}

impl Default for Evaluate {
    fn default() -> Self {
        let (clients, min_clients, share, max_examples, loss_range) = Default::default();
        Self { clients, min_clients, bins: 500, public: false, share, max_examples, loss_range }
    }
}

impl Evaluate {
    /// From the size that is enough at the deadline to the size at which a cohort seals at once.
    pub fn sizes(&self, round: &Round) -> std::ops::RangeInclusive<u32> {
        let most = self.clients.unwrap_or_else(|| round.largest_cohort().min(MAX_CLIENTS));
        self.min_clients.unwrap_or(round.min_clients.min(most))..=most
    }

    pub(super) fn validate_scoring(
        &self,
        train: &Training,
        is_noised: bool,
    ) -> Result<(), TaskError> {
        require(
            self.bins != 1 && self.bins <= MAX_BINS,
            "evaluate.bins",
            format!("must be between 2 and {MAX_BINS}, or 0 for no AUC"),
        )?;
        require(
            self.share.is_none_or(|share| share > 0.0 && share <= 1.0),
            "evaluate.share",
            "must be above 0 and at most 1",
        )?;
        require(
            self.max_examples.is_none_or(|most| (1..=MAX_EXAMPLES).contains(&most)),
            "evaluate.max_examples",
            format!("must be between 1 and {MAX_EXAMPLES}"),
        )?;
        require(
            self.loss_range.is_none_or(Limits::is_range),
            "evaluate.loss_range",
            format!("must be [low, high], with the lower first and both within ±{MAX_LOSS:e}"),
        )?;
        let has_classes =
            matches!(&train.loss, Loss::Named(name) if name != "mse" && name != "mae");
        require(
            !is_noised || has_classes || self.loss_range.is_some(),
            "evaluate.loss_range",
            "is required under noise for a loss without classes: give [low, high], to which each \
             client's mean loss is clipped",
        )
    }

    /// `secure` is `None` with a helper.
    pub(super) fn validate_sizes(
        &self,
        round: &Round,
        secure: Option<Secure>,
    ) -> Result<(), TaskError> {
        let (least, most) = self.sizes(round).into_inner();
        require(
            (MIN_CLIENTS..=MAX_CLIENTS).contains(&most),
            "evaluate.clients",
            format!("must be between {MIN_CLIENTS} and {MAX_CLIENTS}"),
        )?;
        require(
            (MIN_CLIENTS..=most).contains(&least),
            "evaluate.min_clients",
            format!("must be between {MIN_CLIENTS} and `evaluate.clients`, which is {most}"),
        )?;
        let is_unsafe = |&size: &u32| secure.is_some_and(|secure| secure.sizing(size).is_none());
        let Some(size) = (least..=most).find(is_unsafe) else { return Ok(()) };
        let problem = format!(
            "allows a cohort of {size}, for which `[secure]` leaves no safe threshold; change \
             `evaluate.min_clients` and `evaluate.clients`"
        );
        Err(TaskError::value("evaluate", problem))
    }

    /// Under noise, for a model with so many `classes`.
    pub(super) fn limits(&self, classes: u32) -> Limits {
        // Guessing has a cross-entropy of the logarithm, and the rest is room for a client that does worse.
        let usual = [0.0, ((f64::from(classes.max(2)).ln() + 2.0) * 10.0).round() / 10.0];
        Limits {
            max_examples: self.max_examples.unwrap_or(1),
            loss_range: self.loss_range.unwrap_or(usual),
        }
    }
}
