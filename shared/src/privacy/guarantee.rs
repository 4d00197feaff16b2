//! The differential privacy that a task guarantees its clients, and that an app requires of it.

use serde::{Deserialize, Serialize};

use super::{Mechanism, epsilon};
use crate::encoding::Encoding;
use crate::secagg::client::Violation;
use crate::secagg::{Fraction, Sizing};

/// Platforms' logarithms differ in the last bits, which must not decide a refusal.
const SLACK: f64 = 1.0 + 1e-9;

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

    /// Of a client that takes part as often as it may.
    pub fn epsilon(self) -> f64 {
        epsilon(self.cost * f64::from(self.max_participations), self.delta)
    }

    /// The guarantee as a sealed cohort keeps it, if this share of the cohort tells the aggregator
    /// its noise. It rests on nothing but the noise that the client is to add, and the roster.
    pub fn as_kept(self, encoding: Encoding, sizing: Sizing, collusion: Fraction) -> Option<Self> {
        let noise = encoding.noise().filter(|noise| noise.mechanism == self.mechanism)?;
        let mut survivors = sizing.clients() - sizing.dropouts();
        if sizing.is_complete() {
            survivors = survivors.min(sizing.threshold());
        }
        // The client can always count on its own noise.
        let honest = survivors.saturating_sub(collusion.ceil_of(sizing.clients())).max(1);
        Some(Self { cost: noise.cost(encoding.layout().values, honest), ..self })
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
    /// Whether the app chose `max_epsilon`, so that consent to exact sums does not lift it.
    pub is_stated: bool,
}

impl DpPolicy {
    pub fn new(max_epsilon: f64) -> Self {
        Self { max_epsilon, max_delta: 1e-5, allow_central: false, is_stated: true }
    }

    pub fn check(self, guarantee: Option<DpGuarantee>) -> Result<(), Violation> {
        let guarantee = guarantee.ok_or(Violation::NoNoise)?;
        if guarantee.mechanism == Mechanism::Central && !self.allow_central {
            return Err(Violation::CentralNoise);
        }
        self.check_epsilon(guarantee)
    }

    pub(crate) fn check_epsilon(self, guarantee: DpGuarantee) -> Result<(), Violation> {
        let epsilon =
            self.epsilon(guarantee, guarantee.cost * f64::from(guarantee.max_participations));
        if epsilon > self.max_epsilon * SLACK {
            return Err(Violation::LittleNoise { hundredths: (epsilon * 100.0).ceil() as u64 });
        }
        Ok(())
    }

    /// Whether participations of this total cost are within it. The task may have changed between them.
    pub fn affords(self, guarantee: DpGuarantee, cost: f64) -> bool {
        self.epsilon(guarantee, cost) <= self.max_epsilon * SLACK
    }

    fn epsilon(self, guarantee: DpGuarantee, cost: f64) -> f64 {
        epsilon(cost, guarantee.delta.min(self.max_delta))
    }
}
