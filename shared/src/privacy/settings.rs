//! The settings from which a task's noise follows.

use serde::{Deserialize, Serialize};

use super::Mechanism;

/// The task file's `[privacy]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default)]
pub struct Privacy {
    pub mechanism: Mechanism,
    /// With `clip_quantile`, only the first round's.
    pub clip_norm: f64,
    /// The share of updates that the norm is moved to fit. `None`: it stays.
    pub clip_quantile: Option<f64>,
    pub clip_rate: f64,
    pub noise_multiplier: Option<f64>,
    pub epsilon: Option<f64>,
    pub delta: f64,
    pub max_participations: u32,
}

impl Default for Privacy {
    fn default() -> Self {
        Self {
            mechanism: Mechanism::Distributed,
            clip_norm: 1.0,
            clip_quantile: None,
            clip_rate: 0.2,
            noise_multiplier: None,
            epsilon: None,
            delta: 1e-6,
            max_participations: 20,
        }
    }
}
