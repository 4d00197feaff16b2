//! How much of `max_wait` a client has left for its next contribution.

use std::time::Duration;

use web_time::Instant;

use super::Exit;
use crate::platform::within;

pub(super) struct Wait {
    limit: Option<Duration>,
    left: Option<Duration>,
    began: Instant,
}

fn over() -> Exit {
    Exit::Over("max-wait".into())
}

impl Wait {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit, left: limit, began: Instant::now() }
    }

    /// Waits for as long as is left, and deducts the time taken.
    pub async fn on<T, E>(&mut self, wait: impl Future<Output = Result<T, E>>) -> Result<T, Exit>
    where
        Exit: From<E>,
    {
        let began = Instant::now();
        let reply = within(self.left, wait).await;
        self.left = self.left.map(|left| left.saturating_sub(began.elapsed()));
        Ok(reply.ok_or_else(over)??)
    }

    /// Work that went into no round was waiting too. Else a slow client would never give up.
    pub fn count_lost_work(&mut self) -> Result<(), Exit> {
        self.left = self.limit.map(|limit| limit.saturating_sub(self.began.elapsed()));
        if self.left == Some(Duration::ZERO) { Err(over()) } else { Ok(()) }
    }
}
