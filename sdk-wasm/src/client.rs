//! A client of one aggregator.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use covey_engine::Backend;
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::client::Policy;
use covey_shared::{CohortId, Ticket};
use futures_util::future::AbortRegistration;

use crate::download::Loaded;
use crate::platform::{Cache, DeviceState, is_offline};
use crate::progress::Reporter;
use crate::train::{self, Source, TrainOptions, TrainResult};
use crate::transport::{FIRST_PATIENCE, Transport, is_local, lock};
use crate::{Error, Progress, TokenSource};

pub struct ClientOptions {
    pub token: Option<TokenSource>,
    pub backend: Backend,
    pub policy: PolicyOptions,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { token: None, backend: Backend::Auto, policy: PolicyOptions::default() }
    }
}

/// What a client remembers of a task from one session to the next.
#[derive(Default)]
pub(crate) struct Memory {
    /// A cohort that may have counted this client while the server was out of reach.
    pub unconfirmed: Option<(CohortId, Ticket)>,
    /// The cohort and ticket of an upload whose outcome it has not heard, in case its device state
    /// cannot be stored.
    pub last_upload: Option<(CohortId, Ticket)>,
    pub loaded: Option<Loaded>,
    /// The secret of its dedup tags.
    pub secret: Option<Vec<u8>>,
}

pub struct Client {
    pub(crate) transport: Transport,
    pub(crate) backend: Backend,
    pub(crate) policy: Policy,
    pub(crate) cache: Option<Cache>,
    pub(crate) device_state: DeviceState,
    memory: Mutex<BTreeMap<String, Memory>>,
}

impl Client {
    /// Makes no request.
    pub fn connect(server: &str, options: ClientOptions) -> Result<Self, Error> {
        let ClientOptions { token, backend, policy: stated } = options;
        let policy = stated.resolve(is_local(server));
        if stated.max_delta.is_some() && policy.privacy.is_none() {
            let fault = "policy.maxDelta demands nothing without policy.maxEpsilon";
            return Err(Error::InvalidOptions(fault.into()));
        }
        let transport = Transport::new(server, token)?.allowing_http(policy.http)?;
        Ok(Self {
            transport,
            backend,
            policy,
            cache: None,
            device_state: DeviceState::default(),
            memory: Mutex::default(),
        })
    }

    /// Makes this the client of the device that has this state.
    pub fn with_device_state(self, device_state: DeviceState) -> Self {
        Self { device_state, ..self }
    }

    /// Contributes to rounds of `task` until the options are met or the task takes no more.
    /// `source` is called once the client is admitted.
    pub async fn train(
        &self,
        task: &str,
        source: impl Source,
        options: &TrainOptions,
        stop: AbortRegistration,
        on_progress: impl FnMut(Progress) + Send,
    ) -> Result<TrainResult, Error> {
        let on_progress = Mutex::new(on_progress);
        let callback = |progress| lock(&on_progress)(progress);
        train::run(self, task, source, options, None, stop, &Reporter::new(&callback)).await
    }

    /// Gets a token, if the client has none. That tells whose device state is its own.
    pub async fn authenticate(&self) -> Result<(), Error> {
        let patience = Some(if is_offline() { Duration::ZERO } else { FIRST_PATIENCE });
        self.transport.authenticate(patience, None).await
    }

    /// What the aggregator tells clients of a task, as JSON.
    pub async fn status(&self, task: &str) -> Result<String, Error> {
        let patience = Some(if is_offline() { Duration::ZERO } else { FIRST_PATIENCE });
        let json = self.transport.get(self.transport.url(&["tasks", task, "status"]), patience);
        Ok(String::from_utf8_lossy(&json.await?).into())
    }

    pub(crate) fn remember<T>(&self, task: &str, edit: impl FnOnce(&mut Memory) -> T) -> T {
        edit(lock(&self.memory).entry(task.into()).or_default())
    }
}
