//! What the store says of a task, its rounds and its versions. The admin API serves these as they
//! are, so their comments are in its description too.

use std::collections::BTreeMap;

use covey_rounds::record::RoundRecord;
use covey_shared::{Code, Refusal};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_METRICS: usize = 100;
const MAX_METRIC_NAME: usize = 100;
const MAX_NOTE: usize = 1000;

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TaskState {
    Running,
    Paused,
    Ended,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Summary {
    pub name: String,
    /// The time of its first version.
    pub created: String,
    pub state: TaskState,
    /// From 1. A restart begins the next.
    pub run: u32,
    /// The rounds that the run has committed.
    pub round: u32,
    /// The round after which the run ends.
    pub rounds: Option<u32>,
    /// The latest. It rises with every round, push and restart.
    pub version: u32,
    /// That of the latest version, whether a round or a push made it.
    #[serde(flatten)]
    pub score: TestScore,
    /// The published version of the newest schema that has one.
    pub published: Option<u32>,
    /// What the pages of each `data.schema` get, newest first. Absent in a task without a model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub served: Vec<Served>,
    /// The run's latest round.
    pub last: Option<Round>,
    /// Only in a task with `[statistics]`: how many reports the run has counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reports: Option<u64>,
}

/// The version that `client.model` gives to the pages of one schema.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Served {
    /// Null for the runs that had none.
    pub schema: Option<String>,
    pub version: u32,
    pub published: bool,
}

/// How a version does on the task's test set. It is there a moment after the version.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct TestScore {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_loss: Option<f64>,
    /// For a loss with classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_accuracy: Option<f64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Round {
    pub run: u32,
    #[serde(flatten)]
    pub record: RoundRecord,
    #[serde(flatten)]
    pub score: TestScore,
}

/// What a trainer says of a version.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Notes {
    /// Up to 100 numbers, by names of up to 100 characters.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, f64>,
    /// Up to 1,000 characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Notes {
    pub fn check(&self) -> Result<(), Refusal> {
        let is_name = |name: &String| (1..=MAX_METRIC_NAME).contains(&name.chars().count());
        let fault = if self.metrics.len() > MAX_METRICS {
            format!("a version may have {MAX_METRICS} metrics")
        } else if !self.metrics.keys().all(is_name) {
            format!("a metric's name must have from 1 to {MAX_METRIC_NAME} characters")
        } else if self.note.as_ref().is_some_and(|note| note.chars().count() > MAX_NOTE) {
            format!("a note may have {MAX_NOTE} characters")
        } else {
            return Ok(());
        };
        Err(Code::Malformed.because(fault))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Version {
    pub version: u32,
    pub run: u32,
    /// The rounds that its run had committed, with any that made it.
    pub round: u32,
    /// `start` for a run's first model, `round`, `push` or `import`. A later release may have more.
    pub origin: String,
    pub time: String,
    /// Whether it can still be pulled.
    pub retained: bool,
    pub published: bool,
    #[serde(flatten)]
    pub score: TestScore,
    #[serde(flatten)]
    pub notes: Notes,
}
