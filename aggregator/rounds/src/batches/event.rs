//! The work on batches that a host leaves to its driver. Opening and the steps of batches go on side
//! by side, and of each the host asks for one thing at a time.

use std::sync::Arc;

use super::retry::HelperFault;
use super::spec::{BatchSpec, Draft};
use crate::record::{CohortStats, RoundCounts};
use crate::spec::RoundBase;

pub enum OpeningEvent {
    /// Asks the helper whether it would open such a batch. To be followed by `Batches::checked`.
    Check(Box<Draft>),
    /// Has the helper sign a batch, and stores it. To be followed by `Batches::opened`.
    Open(Box<Draft>),
}

/// To be followed by the batch's new counts, and then by `Batches::stepped`.
pub struct StepEvent {
    pub spec: Arc<BatchSpec>,
    pub step: BatchStep,
}

pub enum BatchStep {
    /// Has the helper say which of the new reports open, and drops the others.
    Verify,
    /// Closes the batch, fixes its list, has it released, and stores its sum.
    Release,
    /// Makes the next version of its sum.
    Commit(Box<RoundBase>, RoundCounts),
    /// Gives it up, with a record if it has reports.
    Fail(String),
    /// Gives it up, unless a report has come after all.
    Drop,
}

pub enum StepOutcome {
    /// It takes reports, still or again.
    Open,
    /// The sum of its updates is in the store.
    Summed,
    /// Its totals have been added to those of its version or window.
    Added,
    /// With the base of the next round, whether or not this one made a version.
    Committed(Box<RoundBase>),
    /// It has been failed or dropped.
    Gone,
    /// Its sum cannot be had or read. The stats may say what the next batch should do differently.
    Lost(String, CohortStats),
    Fault(HelperFault),
}
