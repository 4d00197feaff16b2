//! Federated evaluation as an encoding: what a client counts on its held-out data, and what the sum
//! of a cohort's counts says. docs/protocol.md gives the lanes.

#[cfg(feature = "server")]
mod errors;
mod limits;
mod tally;
#[cfg(feature = "server")]
mod totals;

#[cfg(feature = "server")]
pub use errors::StandardErrors;
pub use limits::{Limits, MAX_EXAMPLES, MAX_LOSS};
use serde::{Deserialize, Serialize};
pub use tally::{Tally, TallyError};
#[cfg(feature = "server")]
pub use totals::{Metrics, Totals};

use crate::encoding::Encoding;
use crate::ids::doubles;
use crate::training::{Loss, Training};
use crate::vector::{Layout, Width};
use crate::{Digest, ModelInfo};

/// With more, there is no confusion matrix and no AUC.
pub const MAX_CLASSES: u32 = 100;
pub const MAX_BINS: u32 = 1000;
/// Each bin brings noise of its own to the AUC.
pub const MAX_NOISED_BINS: u32 = 8;

/// A lane's units to a weight of 1.
const WEIGHT_UNIT: f64 = (1 << 20) as f64;
/// The sum of losses is three signed digits of this base, since a squared error can have any size.
const LOSS_BASE: f64 = (1u64 << 48) as f64;
const LOSS_DIGITS: [f64; 3] = [LOSS_BASE, 1.0, 1.0 / LOSS_BASE];
/// Rows, the labels' weight, the weight of those classified right, and the loss.
const TOTALS: usize = 3 + LOSS_DIGITS.len();
/// Under noise, the values before the cells: the count, the loss, the accuracy, and whether the loss
/// was clipped.
const HEADLINES: usize = 4;
/// The size of the last of those, over that of the others.
const CLIPPED_SCALE: f64 = 0.5;

/// What is counted beside the loss.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scoring {
    classes: u32,
    bins: u32,
    /// Only under noise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    limits: Option<Limits>,
}

impl Scoring {
    /// For a model with no graph whose task does not list its classes.
    pub const UNKNOWN_CLASSES: u32 = u32::MAX;

    /// `classes` is 0 for a loss that has none, and 2 for a single score. With no `bins` there is no AUC.
    pub fn new(classes: u32, bins: u32) -> Option<Self> {
        (classes != 1 && bins <= MAX_BINS).then_some(Self { classes, bins, limits: None })
    }

    /// The same for a sum with noise. Only two classes keep an AUC: with more, each label would be in
    /// a histogram of every class, and the noise would swamp them all.
    pub fn limited(self, limits: Limits) -> Option<Self> {
        let bins = if self.classes == 2 { self.bins.min(MAX_NOISED_BINS) } else { 0 };
        limits.is_valid().then_some(Self { bins, limits: Some(limits), ..self })
    }

    /// With as many bins as memory easily allows, for a tally that is not sent.
    pub fn finer(self) -> Self {
        Self { bins: self.bins.max((1 << 17) / self.ranked().len().max(1) as u32), ..self }
    }

    pub fn limits(self) -> Option<Limits> {
        self.limits
    }

    pub fn classes(self) -> u32 {
        self.classes
    }

    pub fn bins(self) -> u32 {
        self.bins
    }

    pub fn has_confusion(self) -> bool {
        self.side() > 0
    }

    /// For the digest of a plan.
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = doubles(Some([self.classes.into(), self.bins.into()]));
        bytes.extend(doubles(self.limits.map(Limits::numbers)));
        bytes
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
    fn cells(self) -> usize {
        self.side().pow(2) + self.ranked().len() * 2 * self.bins as usize
    }

    /// Of a sum without noise.
    pub fn layout(self) -> Layout {
        Layout { width: Width::Bits64, values: self.cells(), totals: TOTALS }
    }

    /// How many values a client gives to an encoding with noise.
    pub fn noised_values(self) -> usize {
        HEADLINES + self.cells()
    }

    /// Under noise, the largest that a headline and a cell can be. The count, the loss and the accuracy
    /// each get as much of the squared norm as all cells together, and the whole norm is at most 1.
    fn scales(self) -> (f64, f64) {
        let shares = 2 + u32::from(self.classes > 0) + u32::from(self.side() > 0);
        let headline = 1.0 / (f64::from(shares) + CLIPPED_SCALE * CLIPPED_SCALE).sqrt();
        // A label is in one cell of the matrix, and in one bin for each ranked class.
        (headline, headline / (1.0 + self.ranked().len() as f64).sqrt())
    }

    /// Names what is summed, so that only sums of one meaning are added up. Clients that disagree on
    /// any of it derive different keys.
    pub fn binding(self, task: &str, model: &ModelInfo, training: &Training) -> Digest {
        let (loss, output) = match &training.loss {
            Loss::Named(name) => (name.as_str(), training.output.as_deref().unwrap_or("")),
            Loss::Output { output } => ("", output.as_str()),
        };
        let binding = Digest::of_parts(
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
        );
        self.limits.map_or(binding, |limits| {
            Digest::of_parts("covey limits", &[&binding.0, &doubles(Some(limits.numbers()))])
        })
    }
}

/// What one cohort's keys depend on: the [`Scoring::binding`], and the cohort's noise if it has any.
pub fn cohort_binding(
    task: &str,
    version: u32,
    binding: Digest,
    noised: Option<Encoding>,
) -> Digest {
    noised.map_or(binding, |encoding| encoding.binding(task, version, binding, binding))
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
