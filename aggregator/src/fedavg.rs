//! Federated averaging (McMahan et al. 2017): moves the model by the weighted mean of the updates.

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

pub fn step(
    weights: &[f32],
    aggregate: &Aggregate,
    learning_rate: f64,
) -> Result<Vec<f32>, StepError> {
    if aggregate.weight <= 0.0 {
        return Err(if aggregate.saturated_clients > 0 {
            StepError::Saturated
        } else {
            StepError::NoWeight
        });
    }
    let scale = learning_rate / aggregate.weight;
    let moved =
        weights.iter().zip(&aggregate.sum).map(|(&old, sum)| (f64::from(old) + scale * sum) as f32);
    let moved: Vec<f32> = moved.collect();
    moved.iter().all(|weight| weight.is_finite()).then_some(moved).ok_or(StepError::NotFinite)
}
