//! What a client has to add to a round, before it is encoded.

use std::ops::Range;

use zeroize::Zeroizing;

/// With this, a count or weight stays under 2⁴⁸ and fits its lane in the largest cohort.
const MAX_EXAMPLES: u64 = 1 << 24;

/// A figure for the trained values, and one for the running statistics. BatchNorm hides wrongly
/// scaled inputs from the gradients, so only the statistics show them.
pub type Sizes = [f64; 2];

/// What a client's training changed in one table. Each key is there once.
pub struct Rows {
    pub dim: usize,
    pub keys: Zeroizing<Vec<u64>>,
    pub values: Zeroizing<Vec<f32>>,
}

/// One client's result of training, known to be finite.
pub struct Contribution {
    pub(super) update: Zeroizing<Vec<f32>>,
    pub(super) statistics: Vec<Range<usize>>,
    /// For each of the task's tables.
    pub(super) rows: Vec<Rows>,
    pub(super) examples: u64,
    pub(super) weight: u64,
    pub(super) discount: f64,
    /// Each is `None` if the trainer did not measure it.
    pub(super) loss: Option<f32>,
    pub(super) accuracy: Option<f32>,
    pub(super) steps: Option<f32>,
    /// What its norms are divided by to give its sizes.
    pub(super) allowance: Sizes,
    pub(super) failure: Option<Failure>,
}

/// Why a client has only zeros to add to a sum with noise.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Diverged,
    Other,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ContributionError {
    #[error("there are no examples to train on")]
    NoExamples,
    #[error("training reached NaN or infinity; scale the inputs or lower the learning rate")]
    NotFinite,
}

impl Contribution {
    /// `update` is the new parameters minus the old. Checks what nobody can once it is masked.
    pub fn new(
        update: Vec<f32>,
        examples: u64,
        max_weight: Option<u32>,
        loss: Option<f32>,
        accuracy: Option<f32>,
    ) -> Result<Self, ContributionError> {
        if examples == 0 {
            return Err(ContributionError::NoExamples);
        }
        let means = [loss.unwrap_or(0.0), accuracy.unwrap_or(0.0)];
        if !update.iter().chain(&means).all(|value| value.is_finite()) {
            return Err(ContributionError::NotFinite);
        }
        let examples = examples.min(MAX_EXAMPLES);
        let weight = examples.min(max_weight.map_or(u64::MAX, u64::from));
        let (update, statistics) = (update.into(), Vec::new());
        Ok(Self {
            update,
            statistics,
            rows: Vec::new(),
            examples,
            weight,
            discount: 1.0,
            loss,
            accuracy,
            steps: None,
            allowance: [1.0; 2],
            failure: None,
        })
    }

    /// Stands in for an update that could not be made. Staying away would tell the aggregator so.
    pub fn failed(length: usize, failure: Failure) -> Self {
        let zeros = Self::new(vec![0.0; length], 1, None, None, None).expect("zeros are finite");
        Self { failure: Some(failure), ..zeros }
    }

    /// For a caller that keeps the values elsewhere for a while, and puts the same ones back.
    pub fn update_mut(&mut self) -> &mut Vec<f32> {
        &mut self.update
    }

    /// Gives the [`allowance`](super::allowance) for the steps that were taken.
    pub fn with_allowance(self, allowance: Sizes) -> Self {
        Self { allowance, ..self }
    }

    pub fn with_rows(self, rows: Vec<Rows>) -> Result<Self, ContributionError> {
        let is_finite = rows.iter().all(|rows| rows.values.iter().all(|value| value.is_finite()));
        is_finite.then_some(Self { rows, ..self }).ok_or(ContributionError::NotFinite)
    }

    /// Gives the steps that the update was divided by, if it was.
    pub fn with_steps(self, steps: Option<f32>) -> Self {
        Self { steps, ..self }
    }

    /// Shrinks the update to a share of itself, after any clipping. Its weight stays, for two
    /// reasons: full steps from old versions make a model swing, and a total of weights that had
    /// each been multiplied by a known root could be solved for one client's.
    pub fn discounted(self, share: f64) -> Self {
        Self { discount: share.clamp(0.0, 1.0), ..self }
    }

    /// Marks where the running statistics lie, in ascending order. They are never compressed.
    pub fn with_statistics(self, statistics: Vec<Range<usize>>) -> Self {
        Self { statistics, ..self }
    }
}
