//! All that a node needs to run a cohort that the task's host has sealed. It holds no secret.

use covey_shared::encoding::Scale;
use covey_shared::privacy::DpGuarantee;
use covey_shared::secagg::{Advert, Keys};
use covey_shared::staleness::VersionWindow;
use covey_shared::task::Task;
use covey_shared::wire::Plan;
use covey_shared::{CohortId, Digest, ModelInfo};
use hex::FromHex;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::evaluation::EvaluationSpec;
use crate::record::CohortStats;
use crate::statistics::StatisticsSpec;

#[derive(Serialize, Deserialize)]
pub struct CohortSpec {
    pub id: CohortId,
    #[serde(rename = "purpose")]
    pub workload: Workload,
    /// The versions that an asynchronous cohort accepts.
    pub window: Option<VersionWindow>,
    pub members: Vec<Member>,
}

/// The kind of work whose results a cohort sums, with all that is needed to read the sum.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a cohort has one")]
pub enum Workload {
    Train(RoundBase),
    Evaluate(EvaluationSpec),
    Report(StatisticsSpec),
}

impl Workload {
    /// As the database spells it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Train(_) => "train",
            Self::Evaluate(_) => "evaluate",
            Self::Report(_) => "report",
        }
    }

    /// Whether it counts as a participation of each member's subject.
    pub fn spends_budget(&self) -> bool {
        !matches!(self, Self::Evaluate(spec) if !spec.is_noised())
    }

    /// Or for a report, its window.
    pub fn version(&self) -> u32 {
        match self {
            Self::Train(base) => base.model.version,
            Self::Evaluate(evaluation) => evaluation.version,
            Self::Report(spec) => spec.window,
        }
    }
}

/// The version that a round trains, and the scale that its updates are expected to have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RoundBase {
    pub model: ModelInfo,
    /// The rounds committed before this one.
    pub round: u32,
    pub scale: Scale,
}

impl RoundBase {
    /// What a client is to train. It names no helper.
    pub(crate) fn plan(&self, task: &Task, privacy: Option<DpGuarantee>) -> Plan {
        Plan {
            model: self.model,
            training: task.training_in(self.round + 1),
            max_weight: task.round.max_weight,
            heartbeat: task.round.step_timeout / 3,
            scoring: None,
            privacy,
            sizes: Some(task.round_sizes()),
            helper: None,
        }
    }

    /// A sum that could not be read changes the scale of those that follow.
    pub(crate) fn after(self, stats: &CohortStats) -> Self {
        let scale = if stats.overflowed { self.scale.without_ring() } else { self.scale };
        Self {
            scale: stats.next_room.map_or(scale, |wanted| scale.with_capacity_for(wanted)),
            ..self
        }
    }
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
