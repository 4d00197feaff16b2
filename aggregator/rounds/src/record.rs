//! What is kept of each round.

use std::time::Duration;

use covey_shared::encoding::{Capacity, Precision};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A committed round. Every figure is a total or a mean over its cohorts.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RoundRecord {
    pub round: u32,
    pub version: u32,
    /// Those whose sums are in the version, and those that failed.
    pub cohorts: u32,
    pub failed_cohorts: u32,
    /// The clients that were given a place.
    pub admitted: u32,
    /// Those whose updates are in the sum.
    pub clients: u32,
    /// The other members of the cohorts that were summed.
    pub dropped: u32,
    /// These three are `None` under `[privacy]`.
    pub examples: Option<u64>,
    /// On the clients' own data, while they trained. `None` if one of them gave no loss.
    pub loss: Option<f64>,
    /// `None` if the loss has no classes, or if a client gave no accuracy.
    pub accuracy: Option<f64>,
    /// Under `[privacy]`: the most that any client had spent by now, and this round's clipping norm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epsilon: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clip_norm: Option<f64>,
    /// By how many versions its clients were behind, on average. Only asynchronous rounds have any.
    pub staleness: f64,
    pub precision: Precision,
    pub saturated_clients: u32,
    /// The clients whose updates were so far above the normal ones that they gave up weight.
    #[serde(default)]
    pub outliers: u32,
    /// What the mean update was multiplied by, if it was itself far above the normal ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaled_by: Option<f64>,
    /// The clients whose training reached NaN or infinity since the last round. Under `[privacy]`
    /// it is an estimate over up to 16 rounds, and 0 until that stands out from the noise.
    #[serde(default)]
    pub diverged: u32,
    pub bits: u8,
    /// Of one client's masked update, and of the weights that it trained on.
    pub upload_bytes: usize,
    pub download_bytes: usize,
    /// What became of each embedding table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<TableRecord>,
    /// Of all the round's cohorts, the failed ones too.
    #[serde(flatten)]
    pub stats: CohortStats,
    pub time: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TableRecord {
    pub name: String,
    /// The rows that some client changed, and all that are stored.
    pub touched: usize,
    pub rows: u64,
    /// All of its shards, and those that were written anew.
    pub shards: usize,
    pub written: usize,
    /// The new keys that a full table had no room for. Absent if there were none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unstored: Option<usize>,
}

/// What became of the members of one or more cohorts, and how long that took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = Report)]
pub struct CohortStats {
    /// The clients that were members of a cohort, and those that sent it an update.
    pub seated: u32,
    pub uploaded: u32,
    /// The reports that a batch dropped, because the helper could not open them or they were damaged.
    pub rejected: u32,
    pub dropped_by_step: Dropouts,
    pub seconds: Seconds,
    /// Of all masked updates.
    pub received_bytes: u64,
    /// Whether a sum did not fit the ring of `compression.bits`.
    pub overflowed: bool,
    /// Whether a sum had too many rows to peel, and then the capacity that the next cohort got.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stalled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_room: Option<Capacity>,
    /// Whether one cohort's sum could not be read, and the next cohort's encoding allows for that.
    #[serde(skip)]
    pub rescales: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Dropouts {
    /// They lost their places before a cohort sealed: they left, fell silent or took too long.
    pub train: u32,
    pub share: u32,
    pub upload: u32,
    /// A cohort goes on once it has enough shares, so these are known only if it did not get them.
    pub unmask: u32,
}

/// Cohorts run side by side, so each of their phases is the longest that any of them took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Seconds {
    /// From the first place to the last seal, in which clients download and train.
    pub gather: f64,
    pub share: f64,
    pub upload: f64,
    pub unmask: f64,
    /// Rebuilding secrets and removing masks.
    pub recover: f64,
    /// Making the next version.
    pub commit: f64,
}

impl CohortStats {
    pub fn add(&mut self, other: &Self) {
        self.seated += other.seated;
        self.uploaded += other.uploaded;
        self.rejected += other.rejected;
        self.received_bytes += other.received_bytes;
        self.overflowed |= other.overflowed;
        self.stalled |= other.stalled;
        self.next_room = self.next_room.into_iter().chain(other.next_room).reduce(Capacity::cover);
        let (dropped, more) = (&mut self.dropped_by_step, other.dropped_by_step);
        dropped.share += more.share;
        dropped.upload += more.upload;
        dropped.unmask += more.unmask;
        let (seconds, other) = (&mut self.seconds, other.seconds);
        seconds.share = seconds.share.max(other.share);
        seconds.upload = seconds.upload.max(other.upload);
        seconds.unmask = seconds.unmask.max(other.unmask);
        seconds.recover = seconds.recover.max(other.recover);
    }
}

/// What only the host knows of a round.
#[derive(Clone, Copy, Default)]
pub struct RoundCounts {
    pub admitted: u32,
    /// Those that lost their places without becoming members.
    pub lost: u32,
    /// Those of them whose training reached NaN or infinity.
    pub diverged: u32,
    pub gathering: Duration,
    /// By how many versions the members were behind, on average.
    pub staleness: f64,
}

/// A cohort or a batch, or an attempt at a round, that added nothing to the model.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    /// `train`, or for a cohort that is in no round, `evaluate` or `report`.
    pub kind: String,
    pub round: u32,
    pub cause: String,
    pub time: String,
    /// Of a cohort that its node saw to the end.
    #[serde(rename = "report")]
    pub stats: Option<CohortStats>,
}

/// The clients that wait for a place, that have one, and that have trained and joined the round.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Crowd)]
pub struct ClientCounts {
    pub queued: usize,
    pub admitted: usize,
    pub joined: u32,
    /// Those that have left since the last round because their training reached NaN or infinity.
    pub diverged: u32,
    /// Only in a task with `[helper]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<BatchProgress>,
}

/// The batch of training or statistics that is next to be summed, and the task's helper.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BatchProgress {
    /// Those that it holds, and how many fill it.
    pub reports: u32,
    pub needed: u32,
    /// The reports in all of the task's unfinished batches.
    pub waiting: u32,
    /// The same for evaluation, while a batch holds reports.
    pub evaluating: Option<EvaluationProgress>,
    pub helper: HelperState,
    /// Unless the helper is ready: what is wrong, and the cure.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct EvaluationProgress {
    pub version: u32,
    pub reports: u32,
    pub needed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HelperState {
    /// It has done all that it was asked to.
    Ready,
    /// It cannot be reached, or does not serve this aggregator just now. Reports wait for it.
    Away,
    /// It opens no batch on the task's terms.
    Refusing,
}

/// To the millisecond, which is as far as a record's times mean anything.
pub fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
