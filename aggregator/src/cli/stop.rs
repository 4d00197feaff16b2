//! Turns SIGTERM and Ctrl-C into a graceful stop, with a limit on its time.

use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub struct Signals([Signal; 2]);

impl Signals {
    /// From here on, the signals no longer end the process by themselves.
    pub fn catch() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    /// Cancels `stop` at the first signal. Returns at the second, or after `limit`, and says which.
    pub async fn enforce(
        mut self,
        stop: &CancellationToken,
        limit: Duration,
        work: &str,
    ) -> &'static str {
        self.next().await;
        tracing::info!("stopping once the {work} under way have ended; signal again to stop now");
        stop.cancel();
        tokio::select! {
            () = self.next() => "stopped at a second signal",
            () = tokio::time::sleep(limit) => "stopped at --stop-timeout",
        }
    }
}
