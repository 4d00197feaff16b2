//! The task definition, with its defaults. docs/task-file.md describes each key.

mod data;
mod duration;
mod parse;
mod validate;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::data::Data;
use crate::encoding::Compression;
use crate::secagg::{Fraction, MIN_CLIENTS, Sizing};
use crate::training::Training;

#[derive(Debug, thiserror::Error)]
pub enum TaskError {
    #[error("{0}")]
    Syntax(String),
    #[error("unknown key `{key}`; did you mean `{nearest}`?")]
    UnknownKey { key: String, nearest: String },
    #[error("`{key}` {problem}")]
    Value { key: String, problem: String },
}

impl TaskError {
    pub fn value(key: &str, problem: impl Into<String>) -> Self {
        Self::Value { key: key.into(), problem: problem.into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub name: String,
    /// Relative to the task file.
    pub model: String,
    pub rounds: Option<u32>,
    pub data: Data,
    pub train: Training,
    pub round: Round,
    pub secure: Secure,
    pub compression: Compression,
    pub server: Server,
}

impl Task {
    pub fn has_ended(&self, version: u32) -> bool {
        self.rounds.is_some_and(|rounds| version >= rounds)
    }

    /// The graph for a cohort of this size. A valid task has one for each size that it can reach.
    pub fn sizing(&self, clients: u32) -> Option<Sizing> {
        let Secure { max_dropout, max_collusion } = self.secure;
        Sizing::plan(clients, Fraction::new(max_dropout)?, Fraction::new(max_collusion)?)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Round {
    pub clients: u32,
    /// `None`: a round is one cohort.
    pub cohort_size: Option<u32>,
    pub min_clients: u32,
    #[serde(with = "duration")]
    pub deadline: Duration,
    #[serde(with = "duration")]
    pub step_timeout: Duration,
    pub max_weight: Option<u32>,
}

impl Round {
    /// The size at which a cohort seals, once the round has `seated` clients in earlier ones.
    pub fn next_cohort(&self, seated: u32) -> u32 {
        // After a restart with other settings, what is left may split less well than a whole round.
        self.share_of(self.clients.saturating_sub(seated)).min(self.largest_cohort())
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
            clients: 10,
            cohort_size: None,
            min_clients: MIN_CLIENTS,
            deadline: Duration::from_secs(120),
            step_timeout: Duration::from_secs(10),
            max_weight: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Secure {
    pub max_dropout: f64,
    pub max_collusion: f64,
}

impl Default for Secure {
    fn default() -> Self {
        Self { max_dropout: 0.3, max_collusion: 0.05 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    pub optimizer: ServerOptimizer,
    pub learning_rate: f64,
}

impl Default for Server {
    fn default() -> Self {
        Self { optimizer: ServerOptimizer::FedAvg, learning_rate: 1.0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerOptimizer {
    FedAvg,
}
