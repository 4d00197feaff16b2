//! The task file's `[evaluate]`, which switches federated evaluation on.

use serde::{Deserialize, Serialize};

use super::error::require;
use super::{Round, Secure, TaskError};
use crate::evaluation::MAX_BINS;
use crate::secagg::{MAX_CLIENTS, MIN_CLIENTS};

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

    pub(super) fn validate(
        &self,
        round: &Round,
        secure: Secure,
        is_noised: bool,
    ) -> Result<(), TaskError> {
        let problem = "reveals exact totals, which the budget of `[privacy]` would not cover; leave out one of the two";
        require(!is_noised, "evaluate", problem)?;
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
        require(
            self.bins != 1 && self.bins <= MAX_BINS,
            "evaluate.bins",
            format!("must be between 2 and {MAX_BINS}, or 0 for no AUC"),
        )?;
        let Some(size) = (least..=most).find(|&size| secure.sizing(size).is_none()) else {
            return Ok(());
        };
        let problem = format!(
            "allows a cohort of {size}, for which `[secure]` leaves no safe threshold; change \
             `evaluate.min_clients` and `evaluate.clients`"
        );
        Err(TaskError::value("evaluate", problem))
    }
}
