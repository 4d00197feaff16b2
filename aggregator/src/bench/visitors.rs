//! The clients of `covey bench --helper`. Each is a real one on a device of its own, which uploads
//! one report and is gone. They share their connections, as visitors behind a proxy do.

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, bail, ensure};
use covey_client::platform::System;
use covey_client::{AbortHandle, Boxed, Client, ClientOptions, Progress, SessionOptions};
use covey_shared::encoding::Encoding;
use covey_shared::vector::Vector;
use reqwest::Url;
use tokio::task::JoinSet;

use super::client::{TASK, random_input};
use super::job::sending;
use super::totals::Totals;

const MOST_AT_ONCE: usize = 64;
/// Fewer upload at a time if their values would take more than this.
const HELD_BYTES: usize = 256 << 20;

pub struct Visitors {
    server: Url,
    platform: Arc<System>,
    /// The sum of the inputs, made without masks.
    pub plain: Mutex<Totals>,
    /// That of the batch.
    pub encoding: OnceLock<Encoding>,
    pub at_once: usize,
}

impl Visitors {
    pub fn new(server: Url, length: usize) -> Result<Self> {
        Ok(Self {
            platform: Arc::new(System::new(server.as_str())?),
            server,
            plain: Mutex::new(Totals::new(length)),
            encoding: OnceLock::new(),
            at_once: (HELD_BYTES / (length * size_of::<i64>())).clamp(1, MOST_AT_ONCE),
        })
    }

    /// Returns once every report is stored.
    pub async fn run(self: &Arc<Self>, count: u32) -> Result<()> {
        let mut sessions = JoinSet::new();
        for _ in 0..count {
            if sessions.len() >= self.at_once {
                sessions.join_next().await.transpose()?.transpose()?;
            }
            sessions.spawn(self.clone().visit());
        }
        sessions.join_all().await.into_iter().collect()
    }

    async fn visit(self: Arc<Self>) -> Result<()> {
        let options = ClientOptions::default();
        let client = Client::on(self.platform.clone(), self.server.as_str(), options)?;
        let ((stop, registration), mut failure) = (AbortHandle::new_pair(), None);
        // A client would try again by itself, and the failure would hide in the figures.
        let on_progress = |progress| {
            if let Progress::Missed { .. } | Progress::Offline { .. } = progress {
                failure = Some(format!("{progress:?}"));
                stop.abort();
            }
        };
        let job = sending(move |to, encoding| self.clone().input(to.clients, encoding));
        let result =
            client.run(TASK, job, &SessionOptions::default(), registration, on_progress).await;
        if let Some(failure) = failure {
            bail!("a report was not stored: {failure}");
        }
        let result = result?;
        ensure!(result.rounds == 1, "a report was not stored: {}", result.reason);
        Ok(())
    }

    /// Under noise it is zeros, so that the sum is the noise alone.
    fn input(self: Arc<Self>, clients: u32, encoding: Encoding) -> Boxed<'static, Vector> {
        self.encoding.get_or_init(|| encoding);
        let input = move || match encoding.noise() {
            Some(_) => Vector::zeros(encoding.layout()),
            None => random_input(encoding.layout(), clients, &self.plain),
        };
        Box::pin(async {
            tokio::task::spawn_blocking(input).await.expect("a client's arithmetic does not panic")
        })
    }
}
