//! What a check-in needs to know from the store. The dispatch asks for one fact at a time.

use std::time::Duration;

use covey_shared::batch::BatchId;
use covey_shared::evaluation::{DedupTag, Scoring};
use covey_shared::{Digest, ModelInfo, Refusal};

/// The names under which a client counts once for a version, or in a window.
#[derive(Clone, Copy)]
pub struct Who {
    pub dedup_tag: Digest,
    pub subject: Option<Digest>,
}

impl Who {
    pub fn names(self) -> impl Iterator<Item = Digest> {
        [self.dedup_tag].into_iter().chain(self.subject)
    }
}

#[derive(Clone, Copy, Default)]
pub struct SubjectRecord {
    /// It is a member of a running cohort, or its update is in the open round.
    pub is_in_round: bool,
    /// How long ago its update last counted.
    pub since_counted: Option<Duration>,
    /// The cohorts to which it uploaded, or may have, and those that failed after it dealt and left.
    pub uploads: u32,
    /// It has dealt false shares.
    pub is_barred: bool,
}

/// What a client has done in one version's evaluation, or in one window.
#[derive(Clone, Copy)]
pub enum Participation {
    Free,
    /// In a cohort that is running.
    Member,
    Counted,
}

/// Why a batch does not take a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declined {
    /// The batch is closed, full or expired, or there is none.
    Late,
    Barred,
    BudgetSpent,
    /// By this much, for `round.min_interval`.
    TooSoon(Duration),
    /// The subject or the device has sent this training batch another report.
    InBatch,
    /// The subject or the device counts for this version already.
    AlreadyEvaluated,
    /// Likewise, in this window.
    AlreadyReported,
    /// By a report with other bytes.
    NonceTaken,
    /// The batch evaluates or has statistics, and no dedup tag for its version or window came.
    NoDedupTag,
}

/// Each is answered in the field of [`Facts`] that has its name.
#[derive(Clone, Copy)]
pub enum Query {
    Published,
    Subject(Digest),
    Participation { who: Who, version: u32 },
    WindowClosed { run: u32, window: u32 },
    Model { version: u32, bins: u32 },
    ReleasedFault { graph: Digest },
    Declined { batch: BatchId, dedup_tag: Option<DedupTag> },
}

#[derive(Default)]
pub struct Facts {
    /// The node is shutting down.
    pub is_stopping: bool,
    /// The version that is published for the task's schema, if any is.
    pub published: Option<Option<u32>>,
    pub subject: Option<SubjectRecord>,
    pub participation: Option<Participation>,
    pub window_closed: Option<bool>,
    /// A version as it is served, and how it is scored.
    pub model: Option<(ModelInfo, Scoring)>,
    /// What version 0.1.0 of the SDK does wrongly with a graph under the task's loss, if anything.
    pub released_fault: Option<Option<&'static str>>,
    /// Why a batch would not take the client's report, if it would not.
    pub declined: Option<Option<Declined>>,
    /// Why the last query has no answer.
    pub failure: Option<Refusal>,
    /// Noted before the store is asked, to show whether its answers still hold when they come.
    pub(crate) stamp: Option<u64>,
}

impl Facts {
    /// One of these facts. If it is missing, the error is the query to make, or why that failed.
    pub(crate) fn need<T>(
        &self,
        fact: Option<T>,
        query: Query,
    ) -> Result<T, Result<Query, Refusal>> {
        fact.ok_or_else(|| self.failure.clone().map_or(Ok(query), Err))
    }
}
