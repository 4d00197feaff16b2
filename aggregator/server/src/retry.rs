//! Waits out a failing store.

use std::time::Duration;

use covey_store::StoreError;

/// For work in the background, which nobody waits for.
pub const BACKGROUND_LIMIT: Duration = Duration::from_secs(15 * 60);

/// The node has lost its lease or the task has changed, so the work is another's now.
pub struct Superseded;

pub struct Attempts {
    pause: Duration,
    /// For the next attempt.
    pub limit: Duration,
}

impl Attempts {
    const LONGEST_PAUSE: Duration = Duration::from_secs(2);

    pub fn new() -> Self {
        Self { pause: Duration::from_millis(50), limit: Duration::from_secs(30) }
    }

    pub async fn failed(&mut self, error: StoreError) {
        if matches!(error, StoreError::Silent) {
            // It may only be slow, with a large model.
            self.limit = (self.limit * 2).min(BACKGROUND_LIMIT);
        }
        self.wait(error).await;
    }

    pub async fn wait(&mut self, error: impl std::fmt::Display) {
        tracing::error!("{error}; trying again");
        tokio::time::sleep(self.pause).await;
        self.pause = (self.pause * 2).min(Self::LONGEST_PAUSE);
    }
}

/// Evaluates a call to the store until it succeeds or is superseded. It is a macro so that the call
/// can borrow mutably on each attempt.
macro_rules! persist {
    ($attempt:expr $(, $first_limit:expr)?) => {{
        let mut attempts = $crate::retry::Attempts::new();
        $(attempts.limit = $first_limit;)?
        loop {
            match covey_store::in_time(attempts.limit, async { $attempt }).await {
                Ok(value) => break Ok(value),
                Err(covey_store::StoreError::Superseded) => break Err($crate::retry::Superseded),
                Err(error) => attempts.failed(error).await,
            }
        }
    }};
}
pub(crate) use persist;
