//! An aggregator's handle on a task's helper, which is the same whether that is remote or embedded.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use covey_shared::batch::{HelperKey, Part, SignedTerms, Terms};
use covey_shared::task::HelperSettings;
use covey_shared::vector::{Sign, Vector};
use covey_store::Store;
use tokio::sync::{Mutex, OnceCell};

use crate::aggregator::Aggregator;
use crate::error::{HelperError, failing};
use crate::floors::Floors;
use crate::keys;
use crate::messages::MAX_VERIFIED;
use crate::remote::{Credentials, Remote};
use crate::service::Service;

const EMBEDDED_WORK: u16 = 8;
const EXPIRY_PERIOD: Duration = Duration::from_mins(1);

struct Embedded {
    service: Service,
    aggregator: Aggregator,
}

/// The helpers of one node's tasks.
pub struct Helpers {
    embedded: Arc<Embedded>,
    /// It is drawn when a task first needs it, and all nodes share it through the database.
    embedded_key: OnceCell<HelperKey>,
    credentials: Credentials,
    /// By URL.
    remote: Mutex<HashMap<String, Arc<Remote>>>,
}

impl Helpers {
    pub fn new(store: &Store, credentials: Credentials) -> Self {
        let service = Service::new(store.helper(), Floors::NONE, EMBEDDED_WORK);
        let embedded = Arc::new(Embedded { service, aggregator: Aggregator::embedding() });
        Self { embedded, embedded_key: OnceCell::new(), credentials, remote: Mutex::default() }
    }

    /// It does not call the helper.
    pub async fn of(&self, settings: &HelperSettings) -> Result<Helper, HelperError> {
        let Some((url, key)) = settings.remote() else {
            let store = self.embedded.service.store();
            let key = self.embedded_key.get_or_try_init(|| keys::newest(store)).await;
            return Ok(Helper { key: *key.map_err(failing)?, at: At::Here(self.embedded.clone()) });
        };
        let mut known = self.remote.lock().await;
        if !known.contains_key(url) {
            known.insert(url.into(), Arc::new(Remote::new(url, &self.credentials)?));
        }
        Ok(Helper { key, at: At::Remote(known[url].clone()) })
    }

    /// Erases the keys of the embedded helper's batches as they expire.
    pub async fn keep_expiring(&self) -> Infallible {
        loop {
            tokio::time::sleep(EXPIRY_PERIOD).await;
            self.embedded.service.expire().await;
        }
    }
}

#[derive(Clone)]
enum At {
    Here(Arc<Embedded>),
    Remote(Arc<Remote>),
}

/// Every call can be dropped, and made again.
#[derive(Clone)]
pub struct Helper {
    key: HelperKey,
    at: At,
}

impl Helper {
    /// For new terms.
    pub fn key(&self) -> HelperKey {
        self.key
    }

    /// Whether the helper would open terms like these, whatever their origin. It stores nothing.
    pub async fn check(&self, terms: &Terms) -> Result<(), HelperError> {
        match &self.at {
            At::Here(here) => Ok(here.service.check(terms).await?),
            At::Remote(remote) => remote.check(terms).await,
        }
    }

    pub async fn open(&self, terms: &Terms) -> Result<SignedTerms, HelperError> {
        match &self.at {
            At::Here(here) => Ok(here.service.open(&here.aggregator, terms).await?),
            At::Remote(remote) => remote.open(terms).await,
        }
    }

    /// Says which parts open. With none, it asks whether the batch is still open.
    pub async fn verify(&self, terms: &Terms, parts: &[Part]) -> Result<Vec<bool>, HelperError> {
        let mut opened = Vec::with_capacity(parts.len());
        for parts in parts.chunks(MAX_VERIFIED).chain(parts.is_empty().then_some(parts)) {
            opened.extend(match &self.at {
                At::Here(here) => {
                    let (from, turn) = (&here.aggregator, here.aggregator.turn().await);
                    here.service.verify(from, terms.digest(), parts.into(), turn).await?
                }
                At::Remote(remote) => remote.verify(terms, parts).await?,
            });
        }
        Ok(opened)
    }

    /// What turns the sum of these reports' masked vectors into their noised sum, when it is added.
    /// The same reports, in any order, get the same vector again until the batch is discarded.
    pub async fn release(&self, terms: &Terms, parts: &[Part]) -> Result<Vector, HelperError> {
        let answer = match &self.at {
            At::Here(here) => {
                let (from, turn) = (&here.aggregator, here.aggregator.turn().await);
                here.service.release(from, terms.digest(), parts.into(), turn).await?
            }
            At::Remote(remote) => remote.release(terms, parts).await?,
        };
        if answer.len() != terms.layout.upload_bytes() {
            return Err(HelperError::Away("its sum is not of the size that the terms give".into()));
        }
        let (lanes, mut vector) = (terms.layout.unpack(&answer), Vector::zeros(terms.layout));
        for mut segment in vector.segments(lanes.len()) {
            segment.combine(&lanes[segment.offset..], Sign::Plus);
        }
        Ok(vector)
    }

    /// For a batch whose sum is stored, or that is given up.
    pub async fn discard(&self, terms: &Terms) -> Result<(), HelperError> {
        match &self.at {
            At::Here(here) => Ok(here.service.discard(&here.aggregator, terms.digest()).await?),
            At::Remote(remote) => remote.discard(terms).await,
        }
    }
}
