//! Federated averaging (McMahan et al. 2017): moves the model by the weighted mean of the updates.

use std::ops::Range;

use covey_shared::encoding::Aggregate;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StepError {
    #[error("every update was beyond the encoding's range, which is wider now")]
    Saturated,
    #[error("the cohort's total weight is zero")]
    NoWeight,
    #[error("the mean update would make the model infinite")]
    NotFinite,
}

/// The `statistics`, such as BatchNorm's running means, are averaged whatever the rate.
pub fn step(
    weights: &[f32],
    aggregate: &Aggregate,
    learning_rate: f64,
    statistics: &[Range<usize>],
) -> Result<Vec<f32>, StepError> {
    if aggregate.weight <= 0.0 {
        return Err(if aggregate.saturated_clients > 0 {
            StepError::Saturated
        } else {
            StepError::NoWeight
        });
    }
    let moved = |i: usize, rate: f64| {
        (f64::from(weights[i]) + rate * aggregate.sum[i] / aggregate.weight) as f32
    };
    let mut next: Vec<f32> = (0..weights.len()).map(|i| moved(i, learning_rate)).collect();
    statistics.iter().cloned().flatten().for_each(|i| next[i] = moved(i, 1.0));
    next.iter().all(|weight| weight.is_finite()).then_some(next).ok_or(StepError::NotFinite)
}
