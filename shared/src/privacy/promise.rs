//! What a task promises its clients, and what an app demands of it.

use serde::{Deserialize, Serialize};

use super::{Mechanism, epsilon};
use crate::encoding::Encoding;
use crate::secagg::client::Objection;
use crate::secagg::{Fraction, Sizing};

/// Platforms' logarithms differ in the last bits, which must not decide a refusal.
const SLACK: f64 = 1.0 + 1e-9;

/// A task's privacy, as a plan states it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    pub mechanism: Mechanism,
    /// Of one participation.
    pub cost: f64,
    pub delta: f64,
    pub max_participations: u32,
}

impl Promise {
    pub(crate) fn is_valid(self) -> bool {
        self.cost > 0.0 && self.delta > 0.0 && self.delta < 1.0
    }

    /// Of a client that takes part as often as it may.
    pub fn epsilon(self) -> f64 {
        epsilon(self.cost * f64::from(self.max_participations), self.delta)
    }

    /// The promise as a sealed cohort keeps it, if this share of the cohort tells the aggregator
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
pub struct Demand {
    /// Over all of the client's participations in a task.
    pub max_epsilon: f64,
    pub max_delta: f64,
    /// Nobody can check that an aggregator adds its noise.
    pub allow_central: bool,
    /// Whether the app chose `max_epsilon`, so that consent to exact sums does not lift it.
    pub is_stated: bool,
}

impl Demand {
    pub fn new(max_epsilon: f64) -> Self {
        Self { max_epsilon, max_delta: 1e-5, allow_central: false, is_stated: true }
    }

    pub fn check(self, promise: Option<Promise>) -> Result<(), Objection> {
        let promise = promise.ok_or(Objection::NoNoise)?;
        if promise.mechanism == Mechanism::Central && !self.allow_central {
            return Err(Objection::CentralNoise);
        }
        self.check_epsilon(promise)
    }

    pub(crate) fn check_epsilon(self, promise: Promise) -> Result<(), Objection> {
        let epsilon = self.epsilon(promise, promise.cost * f64::from(promise.max_participations));
        if epsilon > self.max_epsilon * SLACK {
            return Err(Objection::LittleNoise { hundredths: (epsilon * 100.0).ceil() as u64 });
        }
        Ok(())
    }

    /// Whether participations of this total cost are within it. The task may have changed between them.
    pub fn affords(self, promise: Promise, cost: f64) -> bool {
        self.epsilon(promise, cost) <= self.max_epsilon * SLACK
    }

    fn epsilon(self, promise: Promise, cost: f64) -> f64 {
        epsilon(cost, promise.delta.min(self.max_delta))
    }
}
