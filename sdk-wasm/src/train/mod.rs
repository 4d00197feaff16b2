//! A client's session: check in, do its work, join a cohort, and again until it has counted enough.

mod budget;
mod cohort;
mod dedup_tag;
mod device;
mod evaluator;
mod model_and_data;
mod notes;
mod place;
mod session;
mod statistics;
mod trainer;
mod update;
mod wait;
mod work;

use std::time::Duration;

use futures_util::future::{AbortRegistration, Abortable};

use self::device::Device;
pub use self::evaluator::Evaluation;
use self::evaluator::Evaluator;
use self::model_and_data::ModelAndData;
pub use self::model_and_data::{Source, Wanted};
use self::session::Session;
use self::statistics::StatisticsReporter;
use self::trainer::Trainer;
use self::work::Work;
use crate::platform::{self, Eligibility, StatisticsEncoder};
use crate::progress::Reporter;
use crate::transport::Endpoint;
use crate::{Client, Error};

#[derive(Clone, Debug)]
pub struct TrainOptions {
    /// Scores a version in place of training. That counts as one round.
    pub evaluate: Option<Evaluation>,
    /// How many committed rounds to contribute to. `None`: until the task ends.
    pub rounds: Option<u32>,
    /// The longest wait, per contribution, for a place, for other clients or for the server.
    /// Work that misses its round counts as waiting.
    pub max_wait: Option<Duration>,
    /// Whether to wait while the task is paused, in place of ending.
    pub outlasts_pause: bool,
    pub schema: Option<String>,
    /// Fixes the order of the examples, and nothing secret.
    pub shuffle_seed: Option<u64>,
    /// How long a client that stops early may spend on telling the aggregator so.
    pub leave_timeout: Duration,
    /// How many values of the update to report with [`Progress::Uploading`].
    pub preview: Option<usize>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            evaluate: None,
            rounds: Some(1),
            max_wait: None,
            outlasts_pause: false,
            schema: None,
            shuffle_seed: None,
            leave_timeout: Duration::from_millis(250),
            preview: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrainResult {
    pub rounds: u32,
    /// An open set: `done`, `task-ended`, `max-wait`, …
    pub reason: String,
    /// The newest version that the client heard of.
    pub version: u32,
}

/// Why an attempt at a round did not reach an outcome.
enum Exit {
    /// The session is over, for this reason.
    Over(String),
    Failed(Error),
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What the TypeScript layer lends to a call.
#[derive(Clone, Copy)]
pub(crate) struct Page<'a> {
    pub eligibility: &'a Eligibility,
    /// Makes the call report statistics.
    pub encoder: Option<&'a StatisticsEncoder>,
    /// As in [`Evaluation`].
    pub is_device: bool,
}

pub(crate) async fn run(
    client: &Client,
    task: &str,
    source: impl Source,
    options: &TrainOptions,
    page: Option<Page<'_>>,
    stop: AbortRegistration,
    reporter: &Reporter<'_>,
) -> Result<TrainResult, Error> {
    // This also shows that the system's generator works, before anything unwraps it.
    let rng = platform::fast_rng()?;
    let endpoint = Endpoint {
        transport: &client.transport,
        task,
        patience: options.max_wait,
        reporter: Some(reporter),
    };
    let model_and_data = || ModelAndData::new(client, endpoint, source);
    let device = Device { client, task, is_device: page.is_none_or(|page| page.is_device) };
    let work = match (page, options.evaluate) {
        (Some(Page { encoder: Some(encoder), .. }), _) => {
            Work::Report(StatisticsReporter { device, encoder, rng, answered: None })
        }
        (_, Some(wanted)) => Work::Evaluate(Evaluator::new(model_and_data(), wanted)),
        (_, None) => Work::Train(Trainer::new(model_and_data(), options, rng)),
    };
    let eligibility = page.map(|page| page.eligibility);
    let mut session = Session::new(device, endpoint, options, work, eligibility, reporter);
    let ending =
        Abortable::new(session.contribute(), stop).await.unwrap_or(Err(Error::Aborted.into()));
    if let Err(exit) = &ending {
        session.leave(matches!(exit, Exit::Failed(error) if error.code() == "diverged")).await;
    }
    session.end().await;
    let reason = match ending {
        Ok(()) => "done".into(),
        Err(Exit::Over(reason)) => reason,
        // A server that has answered before is retried until `max_wait`.
        Err(Exit::Failed(Error::Network { .. })) => "max-wait".into(),
        Err(Exit::Failed(error @ Error::BudgetSpent)) => error.code().into(),
        Err(Exit::Failed(error)) => return Err(error),
    };
    if let Work::Train(trainer) = &mut session.work
        && let Some(failure) = trainer.failure.take()
    {
        return Err(failure);
    }
    if let Some(error) = client.transport.never_reached().filter(|_| session.has_tried) {
        return Err(error);
    }
    Ok(TrainResult { rounds: session.rounds, reason, version: session.version })
}
