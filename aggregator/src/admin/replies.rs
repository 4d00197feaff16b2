//! The JSON of the admin API, which the server writes, the commands read and OpenAPI describes.

use std::collections::BTreeMap;

use covey_shared::evaluation::Metrics;
use covey_shared::privacy::Spent;
use covey_shared::task::Task;
use covey_shared::{Code, Refusal};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::record::{ClientCounts, Failure, RoundRecord};
use crate::statistics::Results;

/// The most rounds or versions in one reply.
pub const PAGE: u32 = 1000;
/// Says which version a pulled model is.
pub const VERSION_HEADER: &str = "covey-version";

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

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TaskList {
    pub tasks: Vec<Summary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TaskStatus {
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(flatten)]
    pub client_counts: ClientCounts,
    /// One page of the run's rounds, oldest first.
    pub history: Vec<Round>,
    /// The run's latest 100.
    pub failures: Vec<Failure>,
    /// The results of federated evaluation for the highest 20 versions that have some, lowest first.
    pub evaluations: Vec<Metrics>,
    /// Only in a task with `[statistics]`: the results of the run's latest windows, oldest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub statistics: Option<Vec<Results>>,
    /// The privacy spent, over all runs. Null for a task that has never had `[privacy]`.
    pub privacy: Option<Spent>,
    /// The settings in force: the keys of a task file, with their defaults filled in.
    pub task: Task,
    /// Settings that wait for the open round to end.
    pub next_task: Option<Task>,
    #[serde(flatten)]
    pub storage: StorageFaults,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StorageFaults {
    /// Up to 20 of the task's blobs that have been found missing or altered, each as a sentence.
    #[serde(default)]
    pub damage: Vec<String>,
    /// Only while the database and the blob store are from different times: what to do about it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WindowList {
    /// One page, oldest first.
    pub windows: Vec<Results>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct EvaluationList {
    /// One page, lowest version first.
    pub evaluations: Vec<Metrics>,
}

/// A task that has taken new files or settings.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Changed {
    #[serde(flatten)]
    pub summary: Summary,
    /// Whether the settings wait for the open round to end.
    pub pending: bool,
    /// What is allowed, but probably not meant.
    pub warnings: Vec<String>,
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

/// One line of a task's records.
#[derive(Serialize, ToSchema)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum RecordLine {
    Committed(Round),
    Failed(FailedRound),
}

#[derive(Serialize, ToSchema)]
pub struct FailedRound {
    pub run: u32,
    #[serde(flatten)]
    pub failure: Failure,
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

#[derive(Serialize, Deserialize, ToSchema)]
pub struct VersionList {
    /// One page, oldest first.
    pub versions: Vec<Version>,
}

#[derive(Serialize, ToSchema)]
pub struct NodeStatus {
    pub id: String,
    /// Where the other nodes reach it.
    pub url: String,
    /// `up`, or `leaving` while it finishes its cohorts.
    pub state: &'static str,
    pub started: String,
    pub release: String,
    /// The tasks that it hosts.
    pub tasks: Vec<String>,
    /// The cohorts that it runs now, and their clients.
    pub cohorts: usize,
    pub clients: u32,
}

#[derive(Serialize, ToSchema)]
pub struct NodeList {
    pub nodes: Vec<NodeStatus>,
}

/// A refused request. It has changed nothing, unless its code is `unavailable`.
#[derive(Deserialize, ToSchema)]
pub struct Refused {
    /// A stable name for the kind of fault, such as `conflict`.
    pub code: String,
    pub message: String,
}
