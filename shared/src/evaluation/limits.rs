//! The limits on one client's part in an evaluation with noise.

use serde::{Deserialize, Serialize};

pub const MAX_EXAMPLES: u32 = 1_000_000;
/// Of either end of a range of losses. Sums of such losses, and their squares, stay finite.
pub const MAX_LOSS: f64 = 1e30;

/// What one client can add to an evaluation with noise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[cfg_attr(feature = "server", schema(as = EvaluationLimits))]
pub struct Limits {
    /// A client with more rows scores them all, and counts as this many.
    pub max_examples: u32,
    /// Each client's mean loss is clipped to it.
    pub loss_range: [f64; 2],
}

impl Limits {
    pub fn is_valid(self) -> bool {
        (1..=MAX_EXAMPLES).contains(&self.max_examples) && Self::is_range(self.loss_range)
    }

    pub(super) fn numbers(self) -> [f64; 3] {
        [self.max_examples.into(), self.loss_range[0], self.loss_range[1]]
    }

    pub(crate) fn is_range([low, high]: [f64; 2]) -> bool {
        -MAX_LOSS <= low && low < high && high <= MAX_LOSS
    }
}
