//! The task file's `[round]` and `[secure]`, which size its cohorts.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::duration::{self, Period};
use crate::secagg::{DEFAULT_MIN_CLIENTS, Fraction, Sizing};

/// Every member of a cohort holds a connection until its round commits, and a batch's release lists
/// every report.
pub const MAX_ROUND: u32 = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = RoundSettings)]
#[serde(default)]
pub struct Round {
    pub mode: Mode,
    pub clients: u32,
    /// `None`: a round is one cohort.
    pub cohort_size: Option<u32>,
    pub min_clients: u32,
    #[serde(with = "duration")]
    #[schema(value_type = Period, default = json!(Period(Round::default().deadline)))]
    pub deadline: Duration,
    #[serde(with = "duration")]
    #[schema(value_type = Period, default = json!(Period(Round::default().step_timeout)))]
    pub step_timeout: Duration,
    pub max_weight: Option<u32>,
    /// Between two contributions of one token's subject.
    #[serde(with = "duration")]
    #[schema(value_type = Period, default = json!(Period(Round::default().min_interval)))]
    pub min_interval: Duration,
    /// How many clients train at once in asynchronous rounds. `None`: three times `clients`.
    pub concurrency: Option<u32>,
    /// How many versions an update may be behind in asynchronous rounds, or with a helper's noise.
    pub max_staleness: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// A round's clients all train on its version.
    Sync,
    /// Clients train all the time, and a round takes the first that finish.
    Async,
}

impl Round {
    /// How many clients may train at once. A synchronous round admits more than it needs, since
    /// some will leave or be slow.
    pub fn places(&self) -> u32 {
        match self.mode {
            Mode::Sync => (self.clients * 130).div_ceil(100),
            Mode::Async => self.concurrency.unwrap_or(3 * self.clients),
        }
    }

    /// The size at which a cohort seals, once the round has `members` clients in earlier ones.
    pub fn next_cohort(&self, members: u32) -> u32 {
        // After a restart with other settings, what is left may split less well than a whole round.
        self.share_of(self.clients.saturating_sub(members)).min(self.largest_cohort())
    }

    pub fn largest_cohort(&self) -> u32 {
        self.share_of(self.clients)
    }

    /// Splits clients evenly. Cohorts exceed `cohort_size` only to stay at `min_clients`.
    fn share_of(&self, clients: u32) -> u32 {
        let cohorts = clients.div_ceil(self.cohort_size.unwrap_or(self.clients));
        clients.div_ceil(cohorts.min(clients / self.min_clients).max(1)).max(self.min_clients)
    }
}

impl Default for Round {
    fn default() -> Self {
        Self {
            mode: Mode::Sync,
            clients: 10,
            cohort_size: None,
            min_clients: DEFAULT_MIN_CLIENTS,
            deadline: Duration::from_secs(120),
            step_timeout: Duration::from_secs(10),
            max_weight: None,
            min_interval: Duration::ZERO,
            concurrency: None,
            max_staleness: 20,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Secure {
    pub max_dropout: f64,
    pub max_collusion: f64,
}

impl Secure {
    pub fn sizing(self, clients: u32) -> Option<Sizing> {
        Sizing::plan(clients, Fraction::new(self.max_dropout)?, Fraction::new(self.max_collusion)?)
    }
}

impl Default for Secure {
    fn default() -> Self {
        Self { max_dropout: 0.3, max_collusion: 0.05 }
    }
}
