//! Batches and their reports, for the tasks that have a helper.
//!
//! Every change is made under the lock on the task's row. So a report is stored either before its
//! batch closes, and is then in the final list, or not at all.

mod clearing;
mod report;
mod rules;
mod states;
mod summing;
mod uploads;
mod verifying;

pub use self::report::NewReport;
pub use self::rules::Stored;
pub use self::states::{BatchRow, BatchState};
pub(crate) use self::states::{end_summed, fail_unfinished};
pub use self::summing::{Fixing, NewSum};
pub use self::verifying::Unverified;
