//! One simulated client's session. It is admitted and gets a plan at once, and trains when told to.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use covey_client::{AbortHandle, Boxed, Error, Progress, SessionOptions};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::machine::{Machine, Share};
use super::population::Population;

/// Simulated clients share a few cores and always answer in the end, so nothing should time out.
pub const PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);

/// From a client's position in its open cohort and the size of its cohort, whether it leaves before
/// the upload.
type Leaves = Box<dyn Fn(u32, u32) -> bool + Send>;

pub struct Session {
    has_plan: Option<oneshot::Receiver<u32>>,
    /// That of its plan.
    version: u32,
    /// Also gives what its features are multiplied by.
    go: oneshot::Sender<(Leaves, f32)>,
    stop: AbortHandle,
    running: JoinHandle<Result<()>>,
}

/// Whether the session failed because its client's training diverged, which leaves a round short.
pub fn has_diverged(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &Error| error.code() == "diverged")
}

pub struct SessionSetup {
    pub machine: Arc<Machine>,
    pub task: String,
    pub schema: Option<String>,
    pub shuffle_seed: u64,
    pub population: Arc<Population>,
    /// Which of the population it is.
    pub index: usize,
    /// The server's count of failures that it has adapted to.
    pub rescales: Arc<AtomicU32>,
}

impl Session {
    pub fn begin(setup: SessionSetup) -> Self {
        let SessionSetup { machine, task, schema, shuffle_seed, population, index, rescales } =
            setup;
        let ((admitted, has_plan), (go, told)) = (oneshot::channel(), oneshot::channel());
        let (stop, registration) = AbortHandle::new_pair();
        let own_stop = stop.clone();
        let running = tokio::spawn(async move {
            let (hand, mut leaves) = oneshot::channel::<Leaves>();
            // What its features are multiplied by, and the server's rescales until then.
            let orders = &OnceLock::new();
            let (rescales, population) = (&rescales, &population);
            let start = |version| -> Boxed<_> {
                _ = admitted.send(version);
                Box::pin(async move {
                    let (leaves, scale) = told.await.map_err(|_| Error::Aborted)?;
                    _ = hand.send(leaves);
                    orders.get_or_init(|| (scale, rescales.load(SeqCst)));
                    Ok(())
                })
            };
            let data = move |_| async move {
                let &(scale, _) = orders.get().expect("a client trains once it is told to");
                let data = population.client_data(index, scale);
                data.map_err(|error| Error::Data(format!("{error:#}")))
            };
            let (mut leaving, mut missed, mut counted) = (false, None, false);
            let on_progress = |progress| match progress {
                Progress::Waiting { joined, needed } => {
                    leaving |= leaves.try_recv().is_ok_and(|leaves| leaves(joined, needed));
                }
                Progress::Uploading { .. } if leaving => own_stop.abort(),
                // Those who left are not coming back, so a second attempt could never fill.
                Progress::Missed { cause } => {
                    missed = Some(cause);
                    own_stop.abort();
                }
                Progress::Committed { .. } | Progress::Uploaded { .. } => counted = true,
                _ => {}
            };
            let options =
                SessionOptions { schema, leave_timeout: PATIENCE, ..SessionOptions::default() };
            let share = Share::of(&machine);
            let client = share.connect()?.with_device_state(population.device_state(index));
            let job =
                share.train(start, || machine.engine.trainer(&task, data, Some(shuffle_seed)));
            let result = client.run(&task, job, &options, registration, on_progress).await;
            let is_rescaled = orders.get().is_some_and(|&(_, count)| count < rescales.load(SeqCst));
            match (result, missed) {
                // The server has another range, other bounds or more rows, and the round goes on or starts again.
                (_, Some(_)) if is_rescaled => Ok(()),
                (_, Some(cause)) => bail!(cause),
                (Ok(result), None) if result.rounds == 0 => {
                    bail!("client {index} stopped: {}", result.reason)
                }
                (Ok(_) | Err(Error::Aborted), None) => Ok(()),
                // Under noise it has uploaded zeros, and the round's record counts it.
                (Err(error), None) if counted && error.code() == "diverged" => Ok(()),
                (Err(error), None) => Err(error).with_context(|| format!("client {index}")),
            }
        });
        Self { has_plan: Some(has_plan), version: 0, go, stop, running }
    }

    /// The version that the client will train on, once it has been admitted.
    pub async fn admitted(&mut self) -> Result<u32> {
        if let Some(has_plan) = self.has_plan.take() {
            let Ok(version) = has_plan.await else {
                (&mut self.running).await??;
                bail!("a client stopped before it was admitted");
            };
            self.version = version;
        }
        Ok(self.version)
    }

    /// Trains on its features times `scale` and joins the open round. Returns when that has ended,
    /// or with a helper, once its report is stored.
    pub async fn finish(
        self,
        scale: f32,
        leaves: impl Fn(u32, u32) -> bool + Send + 'static,
    ) -> Result<()> {
        // A session that has failed gives its cause below.
        _ = self.go.send((Box::new(leaves), scale));
        self.running.await?
    }

    /// Leaves the round.
    pub async fn abandon(self) -> Result<()> {
        self.stop.abort();
        self.running.await?
    }
}
