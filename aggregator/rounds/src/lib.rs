//! A task's part of the aggregator, as state machines without I/O. They take requests and the time,
//! and give replies, a deadline, and the events that need storage or heavy work.
//!
//! A [`Host`] runs on the task's host. It admits clients and seals them into cohorts, each with a
//! [`Workload`]. A cohort then runs as a [`Sealed`] on some node, until it has [`Ended`]. In a task
//! that has a helper, the host keeps [`Batches`] open for clients' reports instead.

mod admission;
mod batch_check_in;
mod batches;
mod call;
mod check_in;
mod cohorts;
mod dispatch;
mod divergence;
mod evaluation;
mod event;
mod facts;
mod host;
mod measurements;
pub mod names;
mod open_cohort;
pub mod optimizer;
pub mod record;
pub mod row_optimizer;
mod sealed;
mod spec;
pub mod statistics;
#[cfg(test)]
mod tests;
mod training;
mod unmask;

pub use self::batches::{
    BatchCounts, BatchSpec, BatchStage, BatchStart, BatchStep, Batches, Draft, HelperFault,
    OpeningEvent, StepEvent, StepOutcome,
};
pub use self::call::{
    Call, Now, Response, TokenSubject, Topic, hold_time, not_sealed, unknown_cohort,
};
pub use self::evaluation::{EvaluationJob, EvaluationSpec};
pub use self::event::{Event, RoundEvent};
pub use self::facts::{Declined, Facts, Participation, Query, SubjectRecord, Who};
pub use self::host::{Host, Start};
pub use self::record::RoundCounts;
pub use self::sealed::Sealed;
pub use self::spec::{CohortSpec, Member, RoundBase, Workload};
pub use self::unmask::{Ended, Ending, Sum, Unmasked};
