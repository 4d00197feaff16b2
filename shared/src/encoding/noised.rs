//! Reads a sum under differential privacy, and moves the clipping norm (Andrew et al. 2021).

use super::scale::NoisedCount;
use super::{Aggregate, Clipping, Encoding, Precision, Scale, Sketch};
use crate::privacy::{DiscreteGaussian, Mechanism, Noise, Privacy};
use crate::vector::Vector;

/// Noise alone passes this many of its deviations in one round of 30,000.
const SIGNIFICANT: f64 = 4.0;
/// A count that has not stood out after this many rounds is dropped, and its noise with it.
const COUNTED_ROUNDS: u32 = 16;

impl Encoding {
    pub(super) fn decode_noised(
        self,
        vector: &Vector,
        (noise, sketch): (Noise, Sketch),
        clients: u32,
        survivors: u32,
    ) -> Aggregate {
        // The aggregator's noise is added in the ring. Added later, it would not hide whether a lane
        // wrapped around, which clients that collude could make depend on one update.
        let sigma = if noise.mechanism == Mechanism::Distributed { 0 } else { noise.sigma() };
        let own = DiscreteGaussian::new(sigma).expect("an encoding's noise is valid");
        let (own, add) = (own.vector(self.layout()), |(a, b): (i64, i64)| a.wrapping_add(b));
        let totals = Vec::from_iter(vector.totals().zip(own.totals()).map(add));
        let vector =
            Vector::new(self.layout(), vector.values().zip(own.values()).map(add), &totals);

        let mut lanes: Vec<f32> = vector.values().map(|lane| lane as f32).collect();
        sketch.rotate_back(&mut lanes);
        let mut sum = vec![0.0; self.parameters()];
        for ((place, run), lane) in sketch.picks(sum.len()).zip(lanes) {
            sum[place] = f64::from(lane) * (run as f64).sqrt() * self.range / noise.steps;
        }
        let mut clipping = Clipping { norm: self.range, votes: 0.0, diverged: Default::default() };
        if noise.votes {
            clipping.votes = totals[0] as f64 / noise.vote() as f64;
        }
        if self.diverged {
            let one = noise.steps.floor();
            clipping.diverged.count = totals[usize::from(noise.votes)] as f64 / one;
            clipping.diverged.variance = noise.variance_in_sum(survivors) / (one * one);
        }
        Aggregate {
            sum,
            tables: Vec::new(),
            weight: survivors.into(),
            steps: None,
            cohorts: 1,
            clients: survivors,
            dropped: clients - survivors,
            examples: 0,
            loss: None,
            accuracy: None,
            saturated_clients: 0,
            precision: Precision::Noised,
            bits: self.width.bits(),
            upload_bytes: self.layout().upload_bytes(),
            next: Scale::FIRST,
            clipping: Some(clipping),
            sizes: None,
        }
    }
}

impl Aggregate {
    /// An estimate of the clients of a noised round that diverged. A count that does not stand out
    /// from its noise gives 0, and is carried on from the `former` scale to the next.
    pub fn count_diverged(&mut self, former: Scale) -> Option<u32> {
        let all = self.clipping?.diverged.add(former.diverged.unwrap_or_default());
        let stands_out = all.count > SIGNIFICANT * all.variance.sqrt();
        let carried = NoisedCount { rounds: all.rounds + 1, ..all };
        self.next.diverged = (!stands_out && carried.rounds < COUNTED_ROUNDS).then_some(carried);
        Some(if stands_out { all.count.round() as u32 } else { 0 })
    }

    /// Closes a private round that wanted this many `clients`. They are the denominator however
    /// many came, so a short round takes a shorter step, and not a noisier one.
    pub fn close_noised(&mut self, privacy: &Privacy, clients: u32) {
        let Some(Clipping { norm, votes, .. }) = self.clipping else { return };
        self.weight = clients.max(self.clients).into();
        if let Some(quantile) = privacy.clip_quantile {
            let fitted = 0.5 + 0.5 * votes / f64::from(self.clients);
            // Bounded evenly. Holding `fitted` within 0 and 1 would bias it, and the norm would drift.
            let error = (quantile - fitted).clamp(-1.0, 1.0);
            self.next = self.next.with_clip_norm(norm * (privacy.clip_rate * error).exp());
        }
    }
}
