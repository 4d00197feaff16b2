//! Runs Rust's work on a thread of its own, while the calling thread waits without the GIL and makes
//! the calls into Python. Ctrl-C, a notebook's output and PyTorch's device all belong to that thread.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use covey_client::{AbortHandle, AbortRegistration, Error};
use futures_util::future::Abortable;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use crate::error::{describe, raise_client};

/// How often the calling thread looks for a reason to stop.
const TICK: Duration = Duration::from_millis(50);
/// How long it then waits for the work to take its leave.
const PATIENCE: Duration = Duration::from_secs(1);
/// As much as a main thread has.
const STACK: usize = 8 << 20;

/// Its error stops the work.
type Call = Box<dyn FnOnce(Python) -> PyResult<()> + Send>;

/// The way from the work to the thread that waits for it.
#[derive(Clone)]
pub struct Caller {
    calls: mpsc::Sender<Call>,
    outcome: Arc<Outcome>,
}

struct Outcome {
    /// A `threading.Event`.
    stop: Option<Py<PyAny>>,
    /// The first exception of a call. The work may go on after it, to hide it from the server.
    failure: OnceLock<PyErr>,
}

impl Outcome {
    fn check_stop(&self, py: Python) -> PyResult<()> {
        py.check_signals()?;
        match &self.stop {
            Some(stop) if stop.call_method0(py, "is_set")?.is_truthy(py)? => {
                Err(raise_client(Error::Aborted))
            }
            _ => Ok(()),
        }
    }

    /// The client takes this kind of error for one that may depend on its data.
    fn fail(&self, py: Python, error: PyErr) -> Error {
        let (code, message) = describe(py, &error);
        self.failure.get_or_init(|| error);
        Error::Model { code, message }
    }
}

impl Caller {
    /// Runs `call` on the calling thread, unless this future is dropped before its turn.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(Python) -> PyResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        let ((reply, replied), outcome) = (oneshot::channel(), self.outcome.clone());
        self.tell(move |py| {
            if reply.is_closed() {
                return Ok(());
            }
            let result = match call(py) {
                Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
                result => result.map_err(|error| outcome.fail(py, error)),
            };
            // A stop that came during the call keeps its result from being sent.
            outcome.check_stop(py)?;
            let _ = reply.send(result);
            Ok(())
        });
        replied.await.unwrap_or(Err(Error::Aborted))
    }

    /// Does not wait for `call`, any exception of which stops the work.
    pub fn tell(&self, call: impl FnOnce(Python) -> PyResult<()> + Send + 'static) {
        // The calling thread listens unless it has been stopped.
        let _ = self.calls.send(Box::new(call));
    }
}

/// Gives the result of `work`, or raises what stopped it, or else the first exception of its calls.
/// Each work has a runtime of its own, since one that outlasted it would not survive a fork.
pub fn drive<F: Future<Output: Send + 'static>>(
    py: Python,
    stop: Option<Py<PyAny>>,
    work: impl FnOnce(Caller, AbortRegistration) -> F + Send + 'static,
) -> PyResult<F::Output> {
    let outcome = Arc::new(Outcome { stop, failure: OnceLock::new() });
    outcome.check_stop(py)?;
    let ((calls, mut queue), (abort, registration)) = (mpsc::channel(), AbortHandle::new_pair());
    let caller = Caller { calls, outcome: outcome.clone() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let thread =
        std::thread::Builder::new().name("covey".into()).stack_size(STACK).spawn(|| {
            // The queue ends with the last `Caller`, which the work itself may drop early.
            let _open = caller.clone();
            let output = runtime.block_on(work(caller, registration));
            runtime.shutdown_background();
            output
        })?;

    let served = serve(py, &mut queue, &outcome);
    let failure = outcome.failure.get().map(|failure| failure.clone_ref(py));
    if let Err(stop) = served {
        abort.abort();
        py.detach(move || while queue.recv_timeout(PATIENCE).is_ok() {});
        if failure.is_some() {
            stop.set_context(py, failure);
        }
        return Err(stop);
    }
    let output = py.detach(|| thread.join());
    let output = output.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    failure.map_or(Ok(output), Err)
}

fn serve(py: Python, queue: &mut mpsc::Receiver<Call>, outcome: &Outcome) -> PyResult<()> {
    loop {
        let queue = &mut *queue;
        match py.detach(move || queue.recv_timeout(TICK)) {
            Ok(call) => call(py)?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        outcome.check_stop(py)?;
    }
}

/// For work that Ctrl-C may simply drop.
pub fn block_on<T: Send + 'static>(
    py: Python,
    work: impl Future<Output = T> + Send + 'static,
) -> PyResult<T> {
    drive(py, None, |_, stop| Abortable::new(work, stop))?.map_err(|_| raise_client(Error::Aborted))
}
