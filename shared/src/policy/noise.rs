//! Whether the noise of a task, and of each of its cohorts, is enough for a client.

use crate::encoding::Encoding;
use crate::privacy::{DpGuarantee, DpPolicy, Mechanism, epsilon};
use crate::secagg::client::Violation;
use crate::secagg::{Fraction, Sizing};

/// Platforms' logarithms differ in the last bits, which must not decide a refusal.
const SLACK: f64 = 1.0 + 1e-9;

impl DpGuarantee {
    /// The guarantee as a sealed cohort keeps it, if this share of the cohort tells the aggregator
    /// its noise. It rests on nothing but the noise that the client is to add, and the roster.
    pub fn as_kept(self, encoding: Encoding, sizing: Sizing, collusion: Fraction) -> Option<Self> {
        // A cohort has no helper, so nobody would add that noise.
        let noise = (encoding.noise()).filter(|noise| {
            noise.mechanism == self.mechanism && noise.mechanism != Mechanism::Helper
        })?;
        let mut survivors = sizing.clients() - sizing.dropouts();
        if sizing.is_complete() {
            survivors = survivors.min(sizing.threshold());
        }
        // The client can always count on its own noise.
        let honest = survivors.saturating_sub(collusion.ceil_of(sizing.clients())).max(1);
        Some(Self { cost: noise.cost(encoding.layout().values, honest), ..self })
    }
}

impl DpPolicy {
    pub fn check(self, guarantee: Option<DpGuarantee>) -> Result<(), Violation> {
        let guarantee = guarantee.ok_or(Violation::NoNoise)?;
        match guarantee.mechanism {
            Mechanism::Central if !self.allow_central => Err(Violation::CentralNoise),
            Mechanism::Helper if !self.allow_central && !self.trusts_helper => {
                Err(Violation::UnpinnedHelper)
            }
            _ => self.check_epsilon(guarantee),
        }
    }

    pub(super) fn check_epsilon(self, guarantee: DpGuarantee) -> Result<(), Violation> {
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
