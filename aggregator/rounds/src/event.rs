//! The work that a task's host leaves to its driver, because it needs the store or much time.

use covey_shared::CohortId;

use crate::batches::{OpeningEvent, StepEvent};
use crate::record::RoundCounts;
use crate::spec::{CohortSpec, RoundBase};

pub enum Event {
    /// To be stored for some node to run, and then followed by `Host::placed`.
    Sealed(Box<CohortSpec>),
    /// These must be worked off in their order.
    Round(RoundEvent),
    /// A client has left because its training reached NaN or infinity.
    Diverged,
    /// These three are of a task that has a helper.
    Opening(OpeningEvent),
    Step(StepEvent),
    /// For the task's failures and the log.
    Warning(String),
}

pub enum RoundEvent {
    /// The deadline passed with too few clients, or many have diverged. The round stays open, and
    /// seals when it has its clients.
    Stalled { cause: String },
    /// One of the round's cohorts runs no more. To be followed by `Host::settle`.
    Ended(CohortId),
    /// The round has all the sums that it will get, and at least one. To be followed by
    /// `Host::finish`.
    Closed(Box<RoundBase>, RoundCounts),
}
