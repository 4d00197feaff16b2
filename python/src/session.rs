//! One call that contributes to a task: its options, its progress and its end.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use covey_client::{Error, Job, Progress, SessionOptions, SessionResult};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::caller::{Caller, drive};
use crate::client::Client;
use crate::error::raise_client;

/// The rounds, the reason and the version.
pub type Ending = (u32, String, u32);

#[pyclass(frozen)]
pub struct Session {
    client: Arc<covey_client::Client>,
    task: String,
    rounds: Option<u32>,
    max_wait: Option<Duration>,
    schema: Option<String>,
    on_progress: Arc<Py<PyAny>>,
    stop: Option<Py<PyAny>>,
    version: Arc<OnceLock<u32>>,
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        client: &Client,
        task: String,
        rounds: Option<u32>,
        max_wait: Option<f64>,
        schema: Option<String>,
        on_progress: Py<PyAny>,
        stop: Option<Py<PyAny>>,
    ) -> Self {
        // A wait of more than a century is as none.
        let max_wait = max_wait.filter(|seconds| (0.0..f64::from(u32::MAX)).contains(seconds));
        let (client, max_wait) = (client.0.clone(), max_wait.map(Duration::from_secs_f64));
        let (on_progress, version) = (Arc::new(on_progress), Arc::default());
        Self { client, task, rounds, max_wait, schema, on_progress, stop, version }
    }

    /// The result's, if the server has seen an ordinary end, which may hide a failure.
    #[getter]
    fn version(&self) -> Option<u32> {
        self.version.get().copied()
    }
}

impl Session {
    pub fn run(
        &self,
        py: Python,
        job: impl FnOnce(Caller) -> Job<'static> + Send + 'static,
    ) -> PyResult<Ending> {
        let options = SessionOptions {
            rounds: self.rounds,
            max_wait: self.max_wait,
            outlasts_pause: self.rounds.is_none(),
            schema: self.schema.clone(),
            ..SessionOptions::default()
        };
        let (client, task) = (self.client.clone(), self.task.clone());
        let (on_progress, ended) = (self.on_progress.clone(), self.version.clone());
        let stop = self.stop.as_ref().map(|stop| stop.clone_ref(py));
        let ending = drive(py, stop, async move |caller, stop| {
            let job = job(caller.clone());
            let report = |progress| {
                let on_progress = on_progress.clone();
                caller.tell(move |py| report(on_progress.bind(py), progress));
            };
            let ending = client.run(&task, job, &options, stop, report).await;
            if let Ok(SessionResult { version, .. }) | Err(Error::Hidden { version, .. }) = ending {
                ended.get_or_init(|| version);
            }
            ending
        })?;
        let SessionResult { rounds, reason, version } = ending.map_err(raise_client)?;
        Ok((rounds, reason, version))
    }
}

/// Calls the function with the fields of `covey.Progress`.
fn report(on_progress: &Bound<PyAny>, progress: Progress) -> PyResult<()> {
    let fields = PyDict::new(on_progress.py());
    let counted = |version: u32, rounds: u32| {
        fields.set_item("version", version).and_then(|()| fields.set_item("rounds", rounds))
    };
    let (phase, filled) = match progress {
        Progress::Held { cause } => ("held", fields.set_item("cause", cause)),
        Progress::Offline { cause } => ("offline", fields.set_item("cause", cause)),
        Progress::Queued => ("queued", Ok(())),
        Progress::Downloading { version } => ("downloading", fields.set_item("version", version)),
        Progress::Training { .. } => ("training", Ok(())),
        Progress::Evaluating { .. } => ("evaluating", Ok(())),
        Progress::Waiting { joined, needed } => {
            fields.set_item("joined", joined)?;
            ("waiting", fields.set_item("needed", needed))
        }
        Progress::Sharing => ("sharing", Ok(())),
        Progress::Uploading { .. } => ("uploading", Ok(())),
        Progress::Unmasking => ("unmasking", Ok(())),
        Progress::Committed { version, rounds } => ("committed", counted(version, rounds)),
        Progress::Uploaded { version, rounds } => ("uploaded", counted(version, rounds)),
        Progress::Failed { cause } => ("failed", fields.set_item("cause", cause)),
        Progress::Missed { cause } => ("missed", fields.set_item("cause", cause)),
        // Only the engine's reader of data has these.
        Progress::Skipped { .. } | Progress::Replaced { .. } => return Ok(()),
    };
    filled?;
    on_progress.call((phase,), Some(&fields)).map(drop)
}
