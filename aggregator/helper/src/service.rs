//! What a helper does with a batch: open it, verify its reports, release it once, and forget it.
//!
//! The database alone decides which release is the one. Noise that it has not stored is never shown.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use covey_shared::batch::{BatchKey, HelperKey, Part, SignedTerms, SigningKey, Terms};
use covey_shared::{Code, Digest, Refusal};
use covey_store::{
    Added, BatchName, HelperBatchState, HelperStore, NewKeyPair, StoreError, in_time,
};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinError, spawn_blocking};

use crate::aggregator::{Aggregator, Turn};
use crate::error::failing;
use crate::floors::Floors;
use crate::keys;
use crate::messages::write_json;
use crate::metrics::METRICS;
use crate::work::{self, List};

/// How long past its batch's expiry an answer waits for an aggregator that was down.
const ANSWER_GRACE: Duration = Duration::from_hours(7 * 24);
const EXPIRY_LIMIT: Duration = Duration::from_secs(30);

type Lock = tokio::sync::Mutex<()>;

#[derive(Clone)]
pub struct Service {
    store: HelperStore,
    floors: Floors,
    work: Arc<Semaphore>,
    /// By these, a retry waits for the release that is under way, and does not repeat its work.
    releases: Arc<Mutex<HashMap<BatchName, Weak<Lock>>>>,
}

struct Batch {
    signed: SignedTerms,
    /// `None` once it is released.
    key: Option<BatchKey>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn name_of(aggregator: &Aggregator, digest: Digest) -> BatchName {
    BatchName { aggregator: aggregator.name.clone(), digest }
}

fn unknown() -> Refusal {
    Code::Late.because("it has no such batch: that has expired, was discarded, or was never opened")
}

fn interrupted(error: JoinError) -> Refusal {
    tracing::error!("{error}");
    Code::Unavailable.because("the helper's work was interrupted")
}

impl Service {
    /// It works on at most `max_work` lists at once.
    pub fn new(store: HelperStore, floors: Floors, max_work: u16) -> Self {
        let work = Arc::new(Semaphore::new(max_work.into()));
        Self { store, floors, work, releases: Arc::default() }
    }

    pub fn store(&self) -> &HelperStore {
        &self.store
    }

    /// Whether terms like these could be opened, whatever their origin.
    pub async fn check(&self, terms: &Terms) -> Result<(), Refusal> {
        self.signing_key(terms).await.map(drop)
    }

    async fn signing_key(&self, terms: &Terms) -> Result<SigningKey, Refusal> {
        self.floors.check(terms, now())?;
        keys::signing(&self.store, terms.helper).await.map_err(failing)?.ok_or_else(|| {
            Code::Conflict.because(format!(
                "it does not sign with the key {}; set `helper.key` to one that its operator lists",
                terms.helper
            ))
        })
    }

    /// The same terms get the same key again, for as long as the batch is here.
    pub async fn open(&self, from: &Aggregator, terms: &Terms) -> Result<SignedTerms, Refusal> {
        let name = name_of(from, terms.digest());
        if let Some(batch) = self.find(&name).await? {
            return Ok(batch.signed);
        }
        let signing = self.signing_key(terms).await?;
        if from.origins.as_ref().is_some_and(|origins| !origins.contains(&terms.origin)) {
            return Err(Code::ForbiddenOrigin.because(format!(
                "it opens no batch of this aggregator's for the origin {}; its operator lists those",
                terms.origin
            )));
        }
        let key = BatchKey::random(&mut UnwrapErr(SysRng));
        let signed = signing.sign(terms.clone(), key.public());
        let pair = NewKeyPair {
            key: &signed.key.0,
            secret: &*key.to_bytes(),
            signed: &write_json(&signed),
            expiry: terms.expiry,
            bytes: terms.layout.upload_bytes() as u64,
        };
        match self.store.add_batch(&name, pair, from.quota).await.map_err(failing)? {
            Added::Now => {
                METRICS.count_batch(&from.name, "opened");
                Ok(signed)
            }
            Added::Already => Ok(self.batch(&name).await?.signed),
            Added::OverQuota => Err(Code::RateLimited.because(format!(
                "this aggregator may have {} batches (--max-batches) of {} MiB in all \
                 (--max-storage) at the helper",
                from.quota.batches,
                from.quota.bytes >> 20
            ))),
        }
    }

    /// An open batch that has expired is gone, even before [`Self::expire`] has deleted it.
    async fn find(&self, name: &BatchName) -> Result<Option<Batch>, Refusal> {
        let damaged = || failing(StoreError::Damaged("a helper's batch cannot be read".into()));
        let Some(row) = self.store.batch(name).await.map_err(failing)? else { return Ok(None) };
        let signed: SignedTerms = serde_json::from_slice(&row.signed).map_err(|_| damaged())?;
        if signed.terms.digest() != name.digest {
            return Err(damaged());
        }
        let key = match row.state {
            HelperBatchState::Open { .. } if signed.terms.expiry <= now() => return Ok(None),
            HelperBatchState::Open { secret } => {
                // With a wrong key, good reports would be dropped for not opening.
                let key = BatchKey::from_bytes(&secret).filter(|key| key.public() == signed.key);
                Some(key.ok_or_else(damaged)?)
            }
            HelperBatchState::Released => None,
        };
        Ok(Some(Batch { signed, key }))
    }

    async fn batch(&self, name: &BatchName) -> Result<Batch, Refusal> {
        self.find(name).await?.ok_or_else(unknown)
    }

    /// A helper that was started on the wrong database has none of an aggregator's batches. It
    /// must not say that they are gone, or their reports would be deleted.
    pub async fn require_known(&self, key: HelperKey) -> Result<(), Refusal> {
        let (known, key) = (self.store.keys().await.map_err(failing)?, key.to_string());
        if known.iter().any(|row| row.key == key) {
            return Ok(());
        }
        Err(Code::Unavailable.because(format!(
            "it has never had the key {key} that signed this batch; is it running on another \
             data folder or database than before?"
        )))
    }

    pub async fn terms(&self, from: &Aggregator, digest: Digest) -> Result<Terms, Refusal> {
        Ok(self.batch(&name_of(from, digest)).await?.signed.terms)
    }

    async fn take_up_work(&self) -> OwnedSemaphorePermit {
        self.work.clone().acquire_owned().await.expect("nothing closes it")
    }

    /// Says which parts open. It stores nothing.
    pub async fn verify(
        &self,
        from: &Aggregator,
        digest: Digest,
        parts: Vec<Part>,
        turn: Turn,
    ) -> Result<Vec<bool>, Refusal> {
        let permit = self.take_up_work().await;
        let Batch { signed, key } = self.batch(&name_of(from, digest)).await?;
        let key = key.ok_or_else(|| Code::Late.because("it has released the batch"))?;
        let opening = spawn_blocking(move || {
            let _held = (turn, permit);
            Vec::from_iter(work::open(&key, &signed.terms, &parts).map(|mask| mask.is_some()))
        });
        let opened = opening.await.map_err(interrupted)?;
        let good = opened.iter().filter(|&&opens| opens).count();
        METRICS.count_reports(&from.name, "verified", good);
        METRICS.count_reports(&from.name, "rejected", opened.len() - good);
        Ok(opened)
    }

    /// The noise less the masks. Once the work has begun, it goes on even if the caller leaves.
    pub async fn release(
        &self,
        from: &Aggregator,
        digest: Digest,
        parts: Vec<Part>,
        turn: Turn,
    ) -> Result<Vec<u8>, Refusal> {
        let name = name_of(from, digest);
        let held = (turn, self.lock(&name).await, self.take_up_work().await);
        let service = self.clone();
        let releasing = tokio::spawn(async move {
            let _held = held;
            service.release_once(&name, parts).await
        });
        releasing.await.map_err(interrupted)?
    }

    async fn lock(&self, name: &BatchName) -> OwnedMutexGuard<()> {
        let lock = {
            let mut releases = self.releases.lock().unwrap_or_else(PoisonError::into_inner);
            releases.retain(|_, lock| lock.strong_count() > 0);
            let lock = releases.get(name).and_then(Weak::upgrade).unwrap_or_default();
            releases.insert(name.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    async fn release_once(&self, name: &BatchName, parts: Vec<Part>) -> Result<Vec<u8>, Refusal> {
        let Batch { signed: SignedTerms { terms, key: public, .. }, key } =
            self.batch(name).await?;
        let summing = spawn_blocking(move || {
            let list = List::new(parts, &terms)?;
            let answer = key.map(|key| list.answer(&key, &terms)).transpose()?;
            Ok::<_, Refusal>((list.digest, list.len(), answer))
        });
        let (list, reports, answer) = summing.await.map_err(interrupted)??;
        if let Some(answer) = answer
            && self.store.release_batch(name, &public.0, list, &answer).await.map_err(failing)?
        {
            METRICS.count_batch(&name.aggregator, "released");
            METRICS.count_reports(&name.aggregator, "released", reports);
            tracing::info!(aggregator = name.aggregator, terms = %name.digest, reports, "released");
            return Ok(answer);
        }
        if let Some(answer) = self.store.answer(name, list).await.map_err(failing)? {
            return Ok(answer);
        }
        if self.batch(name).await?.key.is_some() {
            return Err(unknown());
        }
        METRICS.count_batch(&name.aggregator, "refused");
        tracing::warn!(aggregator = name.aggregator, terms = %name.digest, "refused a second release");
        Err(Code::Conflict.because("it has released the batch with another list of reports"))
    }

    /// Erases the batch's key, or forgets its answer.
    pub async fn discard(&self, from: &Aggregator, digest: Digest) -> Result<(), Refusal> {
        if self.store.discard_batch(&name_of(from, digest)).await.map_err(failing)? {
            METRICS.count_batch(&from.name, "discarded");
        }
        Ok(())
    }

    /// Deletes the batches that have expired. Returns whether the database worked.
    pub async fn expire(&self) -> bool {
        let now = now();
        let expiring = self.store.expire(now, now.saturating_sub(ANSWER_GRACE.as_secs()));
        match in_time(EXPIRY_LIMIT, expiring).await {
            Ok(0) => {}
            Ok(batches) => {
                METRICS.expired.inc_by(batches);
                tracing::info!(batches, "deleted the helper's expired batches");
            }
            Err(error) => {
                tracing::warn!("cannot look for the helper's expired batches: {error}");
                return false;
            }
        }
        true
    }
}
