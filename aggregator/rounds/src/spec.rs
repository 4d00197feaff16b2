//! All that a node needs to run a cohort that the task's host has sealed. It holds no secret.

use covey_shared::evaluation::Scoring;
use covey_shared::secagg::{Advert, Keys};
use covey_shared::staleness::VersionWindow;
use covey_shared::task::Secure;
use covey_shared::{CohortId, Digest};
use hex::FromHex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::RoundBase;
use crate::statistics::StatisticsSpec;

#[derive(Serialize, Deserialize)]
pub struct CohortSpec {
    pub id: CohortId,
    pub purpose: Purpose,
    /// The versions that an asynchronous cohort accepts.
    pub window: Option<VersionWindow>,
    pub members: Vec<Member>,
}

/// What the members' inputs are.
#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a cohort has one")]
pub enum Purpose {
    Train(RoundBase),
    Evaluate(EvaluationSpec),
    Report(StatisticsSpec),
}

impl Purpose {
    /// Or for a report, its window.
    pub fn version(&self) -> u32 {
        match self {
            Self::Train(base) => base.model.version,
            Self::Evaluate(evaluation) => evaluation.version,
            Self::Report(spec) => spec.window,
        }
    }
}

/// How a version is scored. New settings do not wait for such a cohort, so it has its own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EvaluationSpec {
    pub version: u32,
    pub scoring: Scoring,
    #[serde(rename = "subject")]
    pub binding: Digest,
    pub secure: Secure,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Member {
    pub receipt: Digest,
    #[serde(serialize_with = "write_advert", deserialize_with = "read_advert")]
    pub advert: Advert,
    /// Of its token, if the server asks for tokens.
    pub subject: Option<Digest>,
    /// Of its device, if it evaluates or reports.
    #[serde(rename = "mark")]
    pub dedup_tag: Option<Digest>,
}

impl Member {
    pub fn names(&self) -> impl Iterator<Item = Digest> {
        self.dedup_tag.into_iter().chain(self.subject)
    }
}

/// The keys, the commitment and the revision.
#[derive(Serialize, Deserialize)]
struct StoredAdvert([String; 2], Digest, #[serde(default)] u16);

fn write_advert<S: Serializer>(advert: &Advert, serializer: S) -> Result<S::Ok, S::Error> {
    StoredAdvert(advert.keys.to_bytes().map(hex::encode), advert.commitment, advert.revision)
        .serialize(serializer)
}

fn read_advert<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Advert, D::Error> {
    let StoredAdvert(keys, commitment, revision) = StoredAdvert::deserialize(deserializer)?;
    let [channel, mask] = keys.map(|key| <[u8; 65]>::from_hex(key).ok());
    let keys = channel.zip(mask).and_then(|(channel, mask)| Keys::from_bytes(&channel, &mask));
    let keys = keys.ok_or_else(|| D::Error::custom("invalid public keys"))?;
    Ok(Advert { keys, commitment, revision })
}
