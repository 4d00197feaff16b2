//! The task definition, with its defaults. docs/task-file.md describes each key.

mod change;
mod data;
mod derived;
mod duration;
mod evaluate;
mod field;
mod learning;
mod parse;
mod statistics;
mod tables;
mod validate;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::evaluate::Evaluate;
pub use self::field::{Field, Kind, Operator};
pub use self::learning::{Decay, Schedule, Server, ServerOptimizer};
pub use self::statistics::{OutOfRange, Period, Statistics};
pub use self::tables::{RowOptimizer, TableSettings};
pub(crate) use self::validate::require;
use crate::CohortId;
use crate::data::Data;
use crate::encoding::{Compression, Encoding, Scale};
use crate::privacy::{Calibration, Privacy};
use crate::secagg::{Fraction, MIN_CLIENTS, Sizing};
use crate::training::Training;
use crate::weights::Shape;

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
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Task {
    pub name: String,
    /// Relative to the task file. Empty in a task with `statistics`.
    pub model: String,
    pub rounds: Option<u32>,
    pub data: Data,
    pub train: Training,
    pub schedule: Schedule,
    pub round: Round,
    pub secure: Secure,
    pub compression: Compression,
    pub server: Server,
    pub evaluate: Option<Evaluate>,
    pub privacy: Option<Privacy>,
    pub test: Test,
    /// By the name of an embedding, or of its parameter.
    pub tables: BTreeMap<String, TableSettings>,
    pub statistics: Option<Statistics>,
    /// The keys that were left out, and whose values follow from the noise. No file has this key.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub derived: Vec<String>,
}

impl Task {
    pub fn has_ended(&self, committed: u32) -> bool {
        self.rounds.is_some_and(|rounds| committed >= rounds)
    }

    /// How a cohort of this size encodes its updates, if all its members know this
    /// [`revision`](crate::encoding::REVISION). It fails only as [`Calibration::of`] does.
    pub fn encoding(
        &self,
        shape: &Shape,
        scale: Scale,
        cohort: CohortId,
        clients: u32,
        revision: u16,
    ) -> Result<Encoding, TaskError> {
        let encoding = match Calibration::of(self, shape)? {
            Some(calibration) => calibration.encoding(scale, cohort, clients),
            None => scale
                .encoding(shape, self.compression, cohort, clients)
                .with_steps(self.train.normalize_steps),
        };
        let revised = || {
            let bounded = || encoding.with_bounds(scale.update_bounds(self));
            encoding.counting_diverged().or_else(bounded)
        };
        Ok((revision >= 1).then(revised).flatten().unwrap_or(encoding))
    }

    /// The graph for a cohort of this size. A valid task has one for each size that it can reach.
    pub fn sizing(&self, clients: u32) -> Option<Sizing> {
        self.secure.sizing(clients)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(as = RoundSettings))]
#[serde(default)]
pub struct Round {
    pub mode: Mode,
    pub clients: u32,
    /// `None`: a round is one cohort.
    pub cohort_size: Option<u32>,
    pub min_clients: u32,
    #[serde(with = "duration")]
    #[cfg_attr(feature = "server", schema(value_type = Period, default = json!(Period(Round::default().deadline))))]
    pub deadline: Duration,
    #[serde(with = "duration")]
    #[cfg_attr(feature = "server", schema(value_type = Period, default = json!(Period(Round::default().step_timeout))))]
    pub step_timeout: Duration,
    pub max_weight: Option<u32>,
    /// Between two contributions of one token's subject.
    #[serde(with = "duration")]
    #[cfg_attr(feature = "server", schema(value_type = Period, default = json!(Period(Round::default().min_interval))))]
    pub min_interval: Duration,
    /// How many clients train at once in asynchronous rounds. `None`: three times `clients`.
    pub concurrency: Option<u32>,
    /// How many versions an update may be behind in asynchronous rounds.
    pub max_staleness: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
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
            min_clients: MIN_CLIENTS,
            deadline: Duration::from_secs(120),
            step_timeout: Duration::from_secs(10),
            max_weight: None,
            min_interval: Duration::ZERO,
            concurrency: None,
            max_staleness: 20,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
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

/// The operator's own examples, on which the server scores each version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Test {
    /// A CSV file or a folder of IDX files, relative to the task file.
    pub data: Option<String>,
}
