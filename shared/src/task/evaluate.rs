//! The task file's `[evaluate]`, which switches federated evaluation on.

use serde::{Deserialize, Serialize};

use super::validate::require;
use super::{Round, Task, TaskError};
use crate::evaluation::MAX_BINS;
use crate::policy::CohortSizes;
use crate::secagg::{MAX_CLIENTS, MIN_CLIENTS};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Evaluate {
    /// `None`: as many as a round's cohort.
    pub clients: Option<u32>,
    /// `None`: as for a round.
    pub min_clients: Option<u32>,
    pub bins: u32,
    /// Whether clients may read the results.
    pub public: bool,
}

impl Default for Evaluate {
    fn default() -> Self {
        Self { clients: None, min_clients: None, bins: 500, public: false }
    }
}

impl Evaluate {
    /// From the size that is enough at the deadline to the size at which a cohort seals at once.
    pub fn sizes(&self, round: &Round) -> std::ops::RangeInclusive<u32> {
        let most = self.clients.unwrap_or_else(|| round.largest_cohort());
        self.min_clients.unwrap_or(round.min_clients.min(most))..=most
    }
}

impl Task {
    /// Of the cohorts that train.
    pub fn round_sizes(&self) -> CohortSizes {
        let (least, most) = (self.round.min_clients, self.round.largest_cohort());
        CohortSizes { least, most, max_dropout: self.secure.max_dropout }
    }

    /// Of the cohorts that evaluate or report.
    pub fn evaluation_sizes(&self) -> CohortSizes {
        let (least, most) =
            self.evaluate.clone().unwrap_or_default().sizes(&self.round).into_inner();
        CohortSizes { least, most, max_dropout: self.secure.max_dropout }
    }

    pub(super) fn validate_evaluate(&self) -> Result<(), TaskError> {
        let Some(evaluate) = &self.evaluate else { return Ok(()) };
        let problem = "reveals exact totals, which the budget of `[privacy]` would not cover; leave out one of the two";
        require(self.privacy.is_none(), "evaluate", problem)?;
        let (least, most) = evaluate.sizes(&self.round).into_inner();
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
        require(
            evaluate.bins != 1 && evaluate.bins <= MAX_BINS,
            "evaluate.bins",
            format!("must be between 2 and {MAX_BINS}, or 0 for no AUC"),
        )?;
        let Some(size) = (least..=most).find(|&size| self.sizing(size).is_none()) else {
            return Ok(());
        };
        let problem = format!(
            "allows a cohort of {size}, for which `[secure]` leaves no safe threshold; change \
             `evaluate.min_clients` and `evaluate.clients`"
        );
        Err(TaskError::value("evaluate", problem))
    }
}
