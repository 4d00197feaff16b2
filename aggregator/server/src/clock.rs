//! The time that this process gives to its state machines, and by which it waits for their deadlines.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use covey_rounds::Now;
use tokio::time::{Instant, timeout_at};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Now {
    Now { steady: START.elapsed(), wall: SystemTime::now() }
}

/// Waits for `change`, but not past the deadline.
pub async fn wait_until(deadline: Option<Duration>, change: impl Future) {
    match deadline {
        Some(deadline) => drop(timeout_at(*START + deadline, change).await),
        None => drop(change.await),
    }
}
