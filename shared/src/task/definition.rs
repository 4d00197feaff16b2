//! A whole task, and what follows from more than one of its sections.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Evaluate, Round, Schedule, Secure, Server, Statistics, TableSettings};
use crate::data::Data;
use crate::encoding::Compression;
use crate::policy::CohortSizes;
use crate::privacy::Privacy;
use crate::secagg::Sizing;
use crate::training::Training;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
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

    /// The graph for a cohort of this size. A valid task has one for each size that it can reach.
    pub fn sizing(&self, clients: u32) -> Option<Sizing> {
        self.secure.sizing(clients)
    }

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

    /// How clients train for this round. The first is round 1.
    pub fn training_in(&self, round: u32) -> Training {
        let learning_rate = self.train.learning_rate * self.schedule.multiplier(round.max(1));
        Training { learning_rate, ..self.train.clone() }
    }
}

/// The operator's own examples, on which the server scores each version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Test {
    /// A CSV file or a folder of IDX files, relative to the task file.
    pub data: Option<String>,
}
