//! What is kept of each round, and the status of a task as the admin API shows it.

use covey_shared::encoding::Precision;
use covey_shared::task::Task;
use serde::{Deserialize, Serialize};

/// A committed round. Every figure is a total or a mean over its cohorts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoundRecord {
    pub round: u32,
    pub cohorts: u32,
    /// Those whose updates are in the sum.
    pub clients: u32,
    pub dropped: u32,
    pub examples: u64,
    /// On the clients' own data, while they trained.
    pub loss: f64,
    /// `None` if the loss has no classes.
    pub accuracy: Option<f64>,
    pub precision: Precision,
    pub saturated_clients: u32,
    pub bits: u8,
    /// Of one client's masked update.
    pub upload_bytes: usize,
    pub time: String,
}

/// An attempt at a round that made no version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub round: u32,
    pub cause: String,
    pub time: String,
}

#[derive(Serialize, Deserialize)]
pub struct TaskStatus {
    pub name: String,
    /// `running` or `ended`.
    pub state: String,
    /// Rounds committed, which is also the latest version.
    pub round: u32,
    /// Clients that wait for a place, that have one, and that have trained and joined the round.
    pub queued: usize,
    pub admitted: usize,
    pub joined: u32,
    pub history: Vec<RoundRecord>,
    pub failures: Vec<Failure>,
    pub task: Task,
}

/// The time in RFC 3339.
pub fn timestamp() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}
