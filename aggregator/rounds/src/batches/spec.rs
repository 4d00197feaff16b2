//! All that a host needs to offer a batch and to read its sum, whatever the task's settings have
//! become since. It holds no secret.

use std::time::{Duration, SystemTime};

use covey_shared::Digest;
use covey_shared::batch::{Accepts, BatchId, Kind, SignedTerms, Terms};
use covey_shared::privacy::DpGuarantee;
use covey_shared::task::{HelperSettings, Task};
use covey_shared::vector::Vector;
use covey_shared::weights::Shape;
use covey_shared::wire::Reply;
use serde::{Deserialize, Serialize};

use crate::record::CohortStats;
use crate::spec::Workload;
use crate::unmask::{Inputs, Sum};

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Stored", try_from = "Stored")]
pub struct BatchSpec {
    pub signed: SignedTerms,
    pub accepts: Accepts,
    /// The reply that gives a client the newest plan that the batch accepts.
    pub plan: Reply,
    pub workload: Workload,
    pub guarantee: Option<DpGuarantee>,
    /// Of the helper that has signed it, which alone can release it.
    pub helper: HelperSettings,
    /// The hash of the task's settings when it was opened.
    pub settings: Digest,
}

impl BatchSpec {
    pub fn id(&self) -> BatchId {
        self.signed.terms.batch
    }

    pub fn offer(&self) -> Reply {
        Reply::Offer(Box::new(self.signed.clone()), self.accepts.clone())
    }

    pub fn trains(&self) -> bool {
        self.accepts.kind == Kind::Training
    }

    /// Until it expires.
    pub fn time_left(&self, now: SystemTime) -> Duration {
        Duration::from_secs(self.signed.terms.expiry).saturating_sub(since_1970(now))
    }

    /// Since it expired.
    pub(super) fn time_over(&self, now: SystemTime) -> Duration {
        since_1970(now).saturating_sub(Duration::from_secs(self.signed.terms.expiry))
    }

    /// Reads the released sum of so many `reports`. This is heavy work, and draws the aggregator's
    /// noise. The error is why the sum cannot be read.
    pub fn read(
        &self,
        task: &Task,
        shape: &Shape,
        sum: &Vector,
        (reports, rejected): (u32, u32),
    ) -> (CohortStats, Result<Sum, String>) {
        let (terms, stored) = (&self.signed.terms, reports + rejected);
        let received_bytes = u64::from(stored) * terms.layout.upload_bytes() as u64;
        let mut stats = CohortStats {
            seated: stored,
            uploaded: stored,
            rejected,
            received_bytes,
            ..Default::default()
        };
        let inputs =
            Inputs { encoding: self.accepts.encoding, capacity: terms.max_reports, count: reports };
        let mut sum = Sum::read(self.workload, task, shape, sum, inputs, &mut stats);
        if let Ok(Sum::Train(aggregate)) = &mut sum {
            // The capacity that a batch leaves unused was nobody's.
            aggregate.dropped = 0;
        }
        (stats, sum)
    }
}

pub(super) fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

/// A batch that its helper has yet to sign.
pub struct Draft {
    pub terms: Terms,
    pub helper: HelperSettings,
    pub(super) accepts: Accepts,
    pub(super) plan: Reply,
    pub(super) workload: Workload,
    pub(super) guarantee: Option<DpGuarantee>,
    pub(super) settings: Digest,
}

impl Draft {
    pub fn with_signature(self, signed: SignedTerms) -> BatchSpec {
        let Self { accepts, plan, workload, guarantee, helper, settings, .. } = self;
        BatchSpec { signed, accepts, plan, workload, guarantee, helper, settings }
    }
}

/// The offer and the plan are kept as clients get them, so that their hashes cannot drift.
#[derive(Serialize, Deserialize)]
struct Stored {
    offer: String,
    plan: String,
    workload: Workload,
    guarantee: Option<DpGuarantee>,
    helper: HelperSettings,
    settings: Digest,
}

impl From<BatchSpec> for Stored {
    fn from(spec: BatchSpec) -> Self {
        let [offer, plan] = [&spec.offer(), &spec.plan].map(|reply| hex::encode(reply.encode()));
        let BatchSpec { workload, guarantee, helper, settings, .. } = spec;
        Self { offer, plan, workload, guarantee, helper, settings }
    }
}

impl TryFrom<Stored> for BatchSpec {
    type Error = &'static str;

    fn try_from(stored: Stored) -> Result<Self, Self::Error> {
        let Stored { offer, plan, workload, guarantee, helper, settings } = stored;
        match [offer, plan].map(|text| Reply::decode(&hex::decode(text).ok()?).ok()) {
            [Some(Reply::Offer(signed, accepts)), Some(plan)] => {
                Ok(Self { signed: *signed, accepts, plan, workload, guarantee, helper, settings })
            }
            _ => Err("a batch's offer or plan cannot be read"),
        }
    }
}
