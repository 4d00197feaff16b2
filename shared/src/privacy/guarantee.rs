//! The differential privacy that a task guarantees its clients, and that an app requires of it.

use serde::{Deserialize, Serialize};

use super::{Mechanism, epsilon};

/// A task's privacy, as a plan states it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DpGuarantee {
    pub mechanism: Mechanism,
    /// Of one participation.
    pub cost: f64,
    pub delta: f64,
    pub max_participations: u32,
}

impl DpGuarantee {
    pub(crate) fn is_valid(self) -> bool {
        self.cost > 0.0 && self.delta > 0.0 && self.delta < 1.0
    }

    /// As a plan's digest holds it.
    pub(crate) fn numbers(self) -> [f64; 4] {
        [(self.mechanism as u8).into(), self.cost, self.delta, self.max_participations.into()]
    }

    /// Of a client that takes part as often as it may.
    pub fn epsilon(self) -> f64 {
        epsilon(self.cost * f64::from(self.max_participations), self.delta)
    }
}

/// The weakest differential privacy that an app accepts.
#[derive(Clone, Copy, Debug)]
pub struct DpPolicy {
    /// Over all of the client's participations in a task.
    pub max_epsilon: f64,
    pub max_delta: f64,
    /// Nobody can check that an aggregator adds its noise.
    pub allow_central: bool,
    /// Whether the client pins its helpers, or the server is local. Else a helper may be the server.
    pub trusts_helper: bool,
    /// Whether the app chose `max_epsilon`, so that consent to exact sums does not lift it.
    pub is_stated: bool,
}

impl DpPolicy {
    pub fn new(max_epsilon: f64) -> Self {
        Self {
            max_epsilon,
            max_delta: 1e-5,
            allow_central: false,
            trusts_helper: false,
            is_stated: true,
        }
    }
}
