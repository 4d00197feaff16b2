//! Federated evaluation as an encoding: what a client counts on its held-out data, and what the sum
//! of a cohort's counts says. docs/protocol.md gives the lanes.

mod tally;
#[cfg(feature = "server")]
mod totals;

use serde::{Deserialize, Serialize};
pub use tally::{Tally, TallyError};
#[cfg(feature = "server")]
pub use totals::{Metrics, Totals};

use crate::training::{Loss, Training};
use crate::vector::{Layout, Width};
use crate::{Digest, ModelInfo};

/// With more, there is no confusion matrix and no AUC.
pub const MAX_CLASSES: u32 = 100;
pub const MAX_BINS: u32 = 1000;

/// A lane's units to a weight of 1.
const WEIGHT_UNIT: f64 = (1 << 20) as f64;
/// The sum of losses is three signed digits of this base, since a squared error can have any size.
const LOSS_BASE: f64 = (1u64 << 48) as f64;
const LOSS_DIGITS: [f64; 3] = [LOSS_BASE, 1.0, 1.0 / LOSS_BASE];
/// Rows, the labels' weight, the weight of those classified right, and the loss.
const TOTALS: usize = 3 + LOSS_DIGITS.len();

/// What is counted beside the loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scoring {
    classes: u32,
    bins: u32,
}

impl Scoring {
    /// `classes` is 0 for a loss that has none, and 2 for a single score. With no `bins` there is no AUC.
    pub fn new(classes: u32, bins: u32) -> Option<Self> {
        (classes != 1 && bins <= MAX_BINS).then_some(Self { classes, bins })
    }

    pub fn classes(self) -> u32 {
        self.classes
    }

    pub fn bins(self) -> u32 {
        self.bins
    }

    /// The side of the confusion matrix.
    fn side(self) -> usize {
        if self.classes <= MAX_CLASSES { self.classes as usize } else { 0 }
    }

    /// The classes whose scores are binned. Of two, the first would mirror the second.
    fn ranked(self) -> std::ops::Range<usize> {
        let end = if self.bins == 0 { 0 } else { self.side() };
        usize::from(end == 2)..end
    }

    /// The confusion matrix, then for each ranked class the bins of the others' labels and of its own.
    pub fn layout(self) -> Layout {
        let values = self.side().pow(2) + self.ranked().len() * 2 * self.bins as usize;
        Layout { width: Width::Bits64, values, totals: TOTALS }
    }

    /// Names what a cohort sums. Clients that disagree on any of it derive different keys.
    pub fn binding(self, task: &str, model: &ModelInfo, training: &Training) -> Digest {
        let (loss, output) = match &training.loss {
            Loss::Named(name) => (name.as_str(), training.output.as_deref().unwrap_or("")),
            Loss::Output { output } => ("", output.as_str()),
        };
        Digest::of_parts(
            "covey evaluation",
            &[
                task.as_bytes(),
                &model.version.to_le_bytes(),
                &model.graph.0,
                &model.content().0,
                &model.data.0,
                loss.as_bytes(),
                output.as_bytes(),
                &training.ignore_label.to_le_bytes(),
                &self.classes.to_le_bytes(),
                &self.bins.to_le_bytes(),
            ],
        )
    }
}

/// By this the aggregator knows a device that comes again for one version. Without the device's
/// secret, its dedup tags for different versions cannot be linked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DedupTag {
    pub version: u32,
    pub digest: Digest,
}

impl DedupTag {
    pub fn new(secret: &[u8], task: &str, version: u32) -> Self {
        let parts = [secret, task.as_bytes(), &version.to_le_bytes()];
        Self { version, digest: Digest::of_parts("covey mark", &parts) }
    }
}
