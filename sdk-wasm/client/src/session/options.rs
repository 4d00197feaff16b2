//! How long a session goes on, whatever its work, and how it ended.

use std::time::Duration;

use crate::platform::Eligibility;

pub struct SessionOptions {
    /// How many committed rounds, or batches, to contribute to. `None`: until the task ends.
    pub rounds: Option<u32>,
    /// The longest wait, per contribution, for admission, for other clients or for the server.
    /// Work that misses its round counts as waiting.
    pub max_wait: Option<Duration>,
    /// Whether to wait while the task is paused, in place of ending.
    pub outlasts_pause: bool,
    pub schema: Option<String>,
    /// How long a client that stops early may spend on telling the aggregator so.
    pub leave_timeout: Duration,
    /// Whether the client counts as one with all others that share its device state.
    pub is_device: bool,
    /// What may hold the session back, in a page.
    pub eligibility: Eligibility,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            rounds: Some(1),
            max_wait: None,
            outlasts_pause: false,
            schema: None,
            leave_timeout: Duration::from_millis(250),
            is_device: true,
            eligibility: Eligibility::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionResult {
    pub rounds: u32,
    /// An open set: `done`, `task-ended`, `max-wait`, …
    pub reason: String,
    /// The newest version that the client heard of.
    pub version: u32,
}
