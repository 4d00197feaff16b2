//! What a client reports to its app while it trains. None of it goes to the aggregator.

use std::sync::Mutex;
use std::time::Duration;

use crate::lock::lock;
use crate::platform::Platform;

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// Waiting for leave to go on, from the `app`, an `other-tab`, its `last-round`, a busy `server`
    /// or a task that is `paused`.
    Held {
        cause: String,
    },
    /// Requests fail, and are being retried.
    Offline {
        cause: String,
    },
    /// Asking to be admitted to a round.
    Queued,
    Downloading {
        version: u32,
    },
    /// The data had this many rows that the task says to skip.
    Skipped {
        rows: usize,
    },
    /// The data had so many cells that got the task's `fill`, and words that it does not list.
    Replaced {
        filled: usize,
        unlisted: usize,
    },
    Training {
        step: u64,
        steps: u64,
        backend: &'static str,
        /// Rows in the steps so far, over all epochs.
        examples: u64,
        examples_per_second: f64,
    },
    /// So many of the `total` rows are scored.
    Evaluating {
        examples: usize,
        total: usize,
    },
    /// Trained, and waiting for the cohort to fill.
    Waiting {
        joined: u32,
        needed: u32,
    },
    Sharing,
    Uploading {
        preview: Option<Preview>,
    },
    Unmasking,
    /// This client's update is in `version`. `rounds` counts such updates in this call.
    Committed {
        version: u32,
        rounds: u32,
    },
    /// The aggregator has stored a report of work on `version`, and needs no more of this client.
    /// `rounds` counts such reports in this call.
    Uploaded {
        version: u32,
        rounds: u32,
    },
    /// Training failed in a task with noise. The client goes on with zeros, so that the aggregator
    /// cannot tell, and the call fails when it ends.
    Failed {
        cause: String,
    },
    /// The round went on without this client, which now tries the next.
    Missed {
        cause: String,
    },
}

/// The start of a client's update, and of the bytes that it sends in its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Preview {
    pub update: Vec<f32>,
    /// Little-endian words.
    pub masked: Vec<u32>,
}

impl Preview {
    pub(crate) fn new(update: Vec<f32>, sent: &[u8]) -> Self {
        let words = sent.as_chunks().0.iter().take(update.len());
        Self { masked: words.map(|&word| u32::from_le_bytes(word)).collect(), update }
    }
}

/// The way to the app's callback, which a call's training and its requests share.
pub struct Reporter<'a> {
    platform: &'a dyn Platform,
    callback: &'a (dyn Fn(Progress) + Sync),
    /// The phase to return to after an interruption.
    phase: Mutex<Option<Progress>>,
}

impl<'a> Reporter<'a> {
    pub fn new(platform: &'a dyn Platform, callback: &'a (dyn Fn(Progress) + Sync)) -> Self {
        Self { platform, callback, phase: Mutex::new(None) }
    }

    pub(crate) fn tell(&self, progress: Progress) {
        *lock(&self.phase) = Some(progress.clone());
        (self.callback)(progress);
    }

    /// Also yields, so that a stop asked for in the callback comes before the next request.
    pub async fn report(&self, progress: Progress) {
        self.tell(progress);
        self.platform.sleep(Duration::ZERO).await;
    }

    pub(crate) fn interrupt(&self, progress: Progress) {
        (self.callback)(progress);
    }

    pub(crate) fn resume(&self) {
        let phase = lock(&self.phase).clone();
        phase.into_iter().for_each(self.callback);
    }
}
