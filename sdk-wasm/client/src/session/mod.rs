//! A client's session: check in, do its work, join a cohort, and again until it has counted enough.

mod admission;
mod budget;
mod cohort;
mod driver;
mod options;
mod wait;

use std::sync::Mutex;

use futures_util::future::AbortRegistration;

use self::driver::Session;
pub use self::options::{SessionOptions, SessionResult};
use crate::client::Client;
use crate::context::Context;
use crate::error::Error;
use crate::job::Job;
use crate::lock::lock;
use crate::platform::{Boxed, fast_rng};
use crate::progress::{Progress, Reporter};
use crate::transport::Endpoint;

impl Client {
    /// Contributes to `task` until the options are met or the task takes no more.
    pub async fn run(
        &self,
        task: &str,
        Job(mut work): Job<'_>,
        options: &SessionOptions,
        stop: AbortRegistration,
        on_progress: impl FnMut(Progress) + Send,
    ) -> Result<SessionResult, Error> {
        let (platform, on_progress) = (&*self.transport.platform, Mutex::new(on_progress));
        // This shows that the generator works, before anything unwraps it.
        fast_rng(platform)?;
        let callback = |progress| lock(&on_progress)(progress);
        let reporter = &Reporter::new(platform, &callback);
        let endpoint =
            Endpoint { reporter: Some(reporter), ..self.endpoint(task, options.max_wait) };
        let is_device = options.is_device;
        let cx = Context { client: self, task, platform, reporter, endpoint, is_device };
        // Boxed, which shows here that a native session may change threads.
        let session: Boxed<'_, _> = Box::pin(Session::new(cx, options, &mut *work).run(stop));
        session.await
    }
}
