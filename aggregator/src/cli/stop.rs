//! Turns SIGTERM and Ctrl-C into a graceful stop, with a limit on its time.

use std::time::Duration;

use anyhow::{Result, bail};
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

    /// Cancels `stop` at the first signal. Returns an error at the second, or after `limit`.
    pub async fn enforce(mut self, stop: &CancellationToken, limit: Duration) -> Result<()> {
        self.next().await;
        tracing::info!("stopping once the cohorts under way have ended; signal again to stop now");
        stop.cancel();
        let cause = tokio::select! {
            () = self.next() => "at a second signal",
            () = tokio::time::sleep(limit) => "at --stop-timeout",
        };
        bail!("stopped {cause}; the clients of unfinished cohorts will start again")
    }
}
