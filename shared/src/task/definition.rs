//! A whole task, and what follows from more than one of its sections.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::error::require;
use super::{
    BatchSizes, Evaluate, HelperSettings, Learner, Mode, Round, Schedule, Secure, Server,
    Statistics, TableSettings, TaskError,
};
use crate::data::Data;
use crate::encoding::Compression;
use crate::evaluation::Scoring;
use crate::policy::CohortSizes;
use crate::privacy::Privacy;
use crate::secagg::{MAX_CLIENTS, Sizing};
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
    /// `None`: sums are exact. A file with `[helper]` says that with `mechanism = "none"`.
    pub privacy: Option<Privacy>,
    /// `None`: clients form cohorts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub helper: Option<HelperSettings>,
    pub test: Test,
    /// By the name of an embedding, or of its parameter.
    pub tables: BTreeMap<String, TableSettings>,
    pub statistics: Option<Statistics>,
    /// The keys that were left out, and whose values follow from the noise or the helper. No file has this key.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub derived: Vec<String>,
}

impl Task {
    pub fn has_ended(&self, committed: u32) -> bool {
        self.rounds.is_some_and(|rounds| committed >= rounds)
    }

    /// The graph for a cohort of this size. A valid task without a helper has one for each size
    /// that it can reach.
    pub fn sizing(&self, clients: u32) -> Option<Sizing> {
        self.secure.sizing(clients)
    }

    /// Of the cohorts that train.
    pub fn round_sizes(&self) -> CohortSizes {
        let (least, most) = (self.round.min_clients, self.round.largest_cohort());
        CohortSizes { least, most, max_dropout: self.max_dropout() }
    }

    /// Of the cohorts that evaluate or report.
    pub fn evaluation_sizes(&self) -> CohortSizes {
        let (least, most) =
            self.evaluate.clone().unwrap_or_default().sizes(&self.round).into_inner();
        CohortSizes { least, most, max_dropout: self.max_dropout() }
    }

    /// Of the clients that offer to evaluate while the task trains, the share that is asked to. A
    /// helper's visitors mostly have one participation, which training needs more.
    pub fn evaluation_share(&self) -> f64 {
        let usual = if self.helper.is_some() && self.privacy.is_some() { 0.1 } else { 1.0 };
        self.evaluate.as_ref().map_or(0.0, |evaluate| evaluate.share.unwrap_or(usual))
    }

    /// What evaluators count, of all that a version's graph `allows`.
    pub fn scoring(&self, allows: Scoring) -> Scoring {
        let noised = self.evaluate.as_ref().filter(|_| self.privacy.is_some());
        noised.map_or(allows, |evaluate| {
            allows.limited(evaluate.limits(allows.classes())).expect("the task is valid")
        })
    }

    /// Nobody drops out of a batch, whose reports are stored before they count.
    fn max_dropout(&self) -> f64 {
        if self.helper.is_some() { 0.0 } else { self.secure.max_dropout }
    }

    /// With a helper, of the batches that train.
    pub fn round_batch(&self) -> BatchSizes {
        BatchSizes::new(self.round_sizes(), if self.is_dense() { u32::MAX } else { MAX_CLIENTS })
    }

    /// With a helper, of the batches that evaluate or report.
    pub fn evaluation_batch(&self) -> BatchSizes {
        let sizes = BatchSizes::new(self.evaluation_sizes(), MAX_CLIENTS);
        // A window that fits one batch gets the noise once.
        let takes_all = self.statistics.is_some() && self.privacy.is_some();
        BatchSizes { most: if takes_all { MAX_CLIENTS } else { sizes.most }, ..sizes }
    }

    /// What training or statistics are summed in, and the most inputs that one has.
    pub fn largest_sum(&self) -> (&'static str, u32) {
        match self.helper {
            Some(_) if self.statistics.is_some() => ("batch", self.evaluation_batch().most),
            Some(_) => ("batch", self.round_batch().most),
            None => ("cohort", self.round.largest_cohort()),
        }
    }

    /// Refuses noise if it `is_needed` to go without. A helper's noise may be one that nobody asked for.
    pub(super) fn require_exact(
        &self,
        is_needed: bool,
        key: &str,
        problem: &str,
    ) -> Result<(), TaskError> {
        let cure = match self.helper {
            Some(_) => {
                ". `[helper]` adds noise by default; for exact sums, set `privacy.mechanism = \"none\"`"
            }
            None => "",
        };
        require(!is_needed || self.privacy.is_none(), key, format!("{problem}{cure}"))
    }

    /// Whether it sums only a model's updates. Statistics and the keys of tables have lanes that
    /// hold no more inputs than a cohort has.
    pub(super) fn is_dense(&self) -> bool {
        self.statistics.is_none() && self.tables.is_empty()
    }

    /// How many versions an update may be behind. An exact batch takes one plan only, or the
    /// aggregator could give one client a model of its own, and find that client in the sum.
    pub fn max_staleness(&self) -> u32 {
        let has_window = match self.helper {
            Some(_) => self.privacy.is_some(),
            None => self.round.mode == Mode::Async,
        };
        if has_window { self.round.max_staleness } else { 0 }
    }

    /// How the server steps in this round. The first is round 1.
    pub fn server_in(&self, round: u32) -> Server {
        let learning_rate =
            self.server.learning_rate * self.schedule.factor_of(Learner::Server, round);
        Server { learning_rate, ..self.server }
    }

    /// How clients train for this round. The first is round 1.
    pub fn training_in(&self, round: u32) -> Training {
        let learning_rate =
            self.train.learning_rate * self.schedule.factor_of(Learner::Clients, round);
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
