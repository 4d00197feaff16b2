//! How much of `max_wait` a client has left for its next contribution.

use std::time::Duration;

use crate::error::Error;
use crate::platform::{Platform, within};

pub(super) struct Wait<'a> {
    platform: &'a dyn Platform,
    limit: Option<Duration>,
    left: Option<Duration>,
    began: Duration,
}

fn over() -> Error {
    Error::Over("max-wait".into())
}

impl<'a> Wait<'a> {
    pub fn new(platform: &'a dyn Platform, limit: Option<Duration>) -> Self {
        Self { platform, limit, left: limit, began: platform.now() }
    }

    /// Waits for as long as is left, and deducts the time taken.
    pub async fn on<T>(
        &mut self,
        wait: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let began = self.platform.now();
        let reply = within(self.platform, self.left, wait).await;
        self.left = self.left.map(|left| left.saturating_sub(self.platform.now() - began));
        reply.ok_or_else(over)?
    }

    pub async fn sleep(&mut self, duration: Duration) -> Result<(), Error> {
        let sleep = self.platform.sleep(duration);
        self.on(async {
            sleep.await;
            Ok(())
        })
        .await
    }

    /// Work that went into no round was waiting too. Else a slow client would never give up.
    pub fn count_lost_work(&mut self) -> Result<(), Error> {
        self.left = self.limit.map(|limit| limit.saturating_sub(self.platform.now() - self.began));
        if self.left == Some(Duration::ZERO) { Err(over()) } else { Ok(()) }
    }
}
