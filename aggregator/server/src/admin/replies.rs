//! The JSON of the admin API, which the server writes, the commands read and OpenAPI describes.

use covey_rounds::record::{ClientCounts, Failure};
use covey_rounds::statistics::Results;
use covey_shared::evaluation::Metrics;
use covey_shared::privacy::Spent;
use covey_shared::task::Task;
use covey_store::{Round, Summary, Version};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The most rounds or versions in one reply.
pub const PAGE: u32 = 1000;
/// Says which version a pulled model is.
pub const VERSION_HEADER: &str = "covey-version";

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

/// One line of a task's records.
#[derive(Serialize, ToSchema)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub(crate) enum RecordLine {
    Committed(Round),
    Failed(FailedRound),
}

#[derive(Serialize, ToSchema)]
pub(crate) struct FailedRound {
    pub run: u32,
    #[serde(flatten)]
    pub failure: Failure,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct VersionList {
    /// One page, oldest first.
    pub versions: Vec<Version>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct NodeStatus {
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
pub(crate) struct NodeList {
    pub nodes: Vec<NodeStatus>,
}

/// A refused request. It has changed nothing, unless its code is `unavailable`.
#[derive(Deserialize, ToSchema)]
pub struct Refused {
    /// A stable name for the kind of fault, such as `conflict`.
    pub code: String,
    pub message: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TableSummary {
    pub name: String,
    /// The values in a row.
    pub dim: usize,
    /// Those that are stored: a round has changed them, or they were imported.
    pub rows: u64,
    pub shards: usize,
    /// Of a whole download.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TableList {
    pub version: u32,
    pub tables: Vec<TableSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub version: u32,
    /// The file's rows, those of them whose keys the table did not have, and the table's rows now.
    pub imported: usize,
    pub new: u64,
    pub rows: u64,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Row {
    /// Unsigned, in decimal.
    pub key: String,
    /// Otherwise the values are the initializer's.
    pub stored: bool,
    pub values: Vec<f32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RowList {
    pub version: u32,
    pub rows: Vec<Row>,
}
