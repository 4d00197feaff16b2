//! A client of one aggregator.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::client::Policy;
use covey_shared::{CohortId, Ticket};

use crate::cache::{Cache, CacheStore};
use crate::download::{Downloader, Retained};
use crate::error::Error;
use crate::lock::lock;
use crate::platform::{DeviceState, Platform, System, TokenSource, is_local, origin_of};
use crate::transport::{Endpoint, Transport};

#[derive(Default)]
pub struct ClientOptions {
    pub token: Option<TokenSource>,
    pub policy: PolicyOptions,
}

/// What a client remembers of a task from one session to the next.
#[derive(Default)]
pub(crate) struct Memory {
    /// A cohort that may have counted this client while the server was out of reach.
    pub unconfirmed: Option<(CohortId, Ticket)>,
    /// The cohort and ticket of an upload whose outcome it has not heard, in case its device state
    /// cannot be stored.
    pub last_upload: Option<(CohortId, Ticket)>,
    /// The version of an update that an earlier session left unsent, which has since been stored.
    pub resent: Option<u32>,
    pub is_sending: bool,
    /// Stands in for the ledger of batches, in exact sums on a device without storage.
    pub payments: Vec<u8>,
    pub retained: Retained,
    /// The secret of its dedup tags.
    pub secret: Option<Vec<u8>>,
}

pub struct Client {
    pub(crate) transport: Transport,
    /// The server's, as a batch's terms must name it.
    pub(crate) origin: String,
    pub(crate) policy: Policy,
    cache: Option<Cache>,
    pub device_state: DeviceState,
    /// By task. There are few, and a map would add to what a page downloads.
    memory: Mutex<Vec<(String, Memory)>>,
}

impl Client {
    /// Makes no request.
    pub fn connect(server: &str, options: ClientOptions) -> Result<Self, Error> {
        Self::on(Arc::new(System::new(server)?), server, options)
    }

    /// Like [`Self::connect`], for a simulation or a benchmark that brings its own platform.
    pub fn on(
        platform: Arc<dyn Platform>,
        server: &str,
        ClientOptions { token, policy: stated }: ClientOptions,
    ) -> Result<Self, Error> {
        let has_delta = stated.max_delta.is_some();
        let policy = stated.resolve(is_local(server));
        if has_delta && policy.privacy.is_none() {
            let fault = "policy.maxDelta demands nothing without policy.maxEpsilon";
            return Err(Error::InvalidOptions(fault.into()));
        }
        let transport = Transport::new(platform, server, token, policy.http)?;
        Ok(Self {
            origin: origin_of(&transport.server),
            transport,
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

    /// `shard_bytes` bounds the shards of embedding tables, which come on top of the models.
    pub fn with_cache(self, store: Option<CacheStore>, shard_bytes: Option<usize>) -> Self {
        Self { cache: store.map(|store| Cache::new(store, shard_bytes)), ..self }
    }

    /// Gets a token, if the client has none. That tells whose device state is its own.
    pub async fn authenticate(&self) -> Result<(), Error> {
        self.transport.exchange(None, self.transport.call_patience(), None).await.map(drop)
    }

    /// What the aggregator tells clients of a task, as JSON.
    pub async fn status(&self, task: &str) -> Result<String, Error> {
        let json = self.endpoint(task, self.transport.call_patience()).status().await?;
        Ok(String::from_utf8_lossy(&json).into())
    }

    /// Gets the task's models outside a session.
    pub fn downloader<'a>(&'a self, task: &'a str) -> Downloader<'a> {
        let endpoint = self.endpoint(task, self.transport.call_patience());
        Downloader { endpoint, cache: self.cache.as_ref(), by_shard: self.policy.shards }
    }

    pub(crate) fn endpoint<'a>(
        &'a self,
        task: &'a str,
        patience: Option<Duration>,
    ) -> Endpoint<'a> {
        Endpoint { transport: &self.transport, task, patience, reporter: None }
    }

    pub(crate) fn remember<T>(&self, task: &str, edit: impl FnOnce(&mut Memory) -> T) -> T {
        let mut all = lock(&self.memory);
        let at = all.iter().position(|(known, _)| known == task).unwrap_or(all.len());
        if at == all.len() {
            all.push((task.into(), Memory::default()));
        }
        edit(&mut all[at].1)
    }
}
