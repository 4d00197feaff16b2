//! All that a host needs to offer a batch and to read its sum, whatever the task's settings have
//! become since. It holds no secret.

use covey_shared::Digest;
use covey_shared::batch::{Accepts, BatchId, SignedTerms};
use covey_shared::privacy::DpGuarantee;
use covey_shared::task::HelperSettings;
use covey_shared::wire::Reply;
use serde::{Deserialize, Serialize};

use crate::spec::Workload;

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
