//! The batches of a task that has a helper, at the task's host. Clients' reports go straight to the
//! store, on any node. The host keeps batches open for them, counts what has come, and has each batch
//! verified, released and committed in its turn.

mod batch;
mod event;
mod offers;
mod origins;
mod planner;
mod retry;
mod spec;
mod steps;
mod table;

pub use self::batch::{BatchCounts, BatchStage};
pub use self::event::{BatchStep, OpeningEvent, StepEvent, StepOutcome};
pub(crate) use self::offers::{Choice, OfferRequest};
pub(crate) use self::planner::Work;
pub use self::retry::HelperFault;
pub use self::spec::{BatchSpec, Draft};
pub use self::table::{BatchStart, Batches};
