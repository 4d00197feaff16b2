//! Updates under differential privacy: clipped, rotated, rounded and noised, with equal weights.
//!
//! Nothing else is sent. A weight, a loss or a checksum would be a sum without noise.

use rand::Rng;
use zeroize::Zeroizing;

use super::numbers::{norm, round};
use super::{Contribution, Encoding, Failure};
use crate::privacy::Noise;
use crate::vector::Vector;

impl Encoding {
    /// Makes the range a clipping norm. It needs a sketch, for the rotation.
    pub fn with_noise(self, noise: Noise) -> Option<Self> {
        let valid = noise.is_valid() && self.sketch.is_some_and(|sketch| sketch.statistics == 0);
        valid.then_some(Self { noise: Some(noise), ..self })
    }

    pub fn noise(self) -> Option<Noise> {
        self.noise
    }

    /// Adds a total, with noise like any other. A client that diverged spends on it the norm that
    /// its update would have had, so it costs no privacy.
    pub fn counting_diverged(self) -> Option<Self> {
        self.noise.map(|_| Self { diverged: true, ..self })
    }

    pub fn counts_diverged(self) -> bool {
        self.diverged
    }

    /// [`Self::encode`] for an encoding that has noise. `draw` is [`Noise::of_client`], which the
    /// caller names so that a page fetches that code only for a sum that needs it.
    pub fn encode_noised<R: Rng>(
        self,
        Contribution { update, discount, failure, .. }: &Contribution,
        draw: fn(Noise, &mut R) -> i64,
        rng: &mut R,
    ) -> Vector {
        let (noise, sketch) = self.noise.zip(self.sketch).expect("the encoding has noise");
        // With the root of its run, a subset has about the norm of the whole update.
        let kept = sketch.picks(update.len());
        let kept = kept.map(|(place, run)| f64::from(update[place]) * (run as f64).sqrt());
        let kept = Zeroizing::new(Vec::from_iter(kept));
        let size = kept.iter().map(|value| value * value).sum::<f64>().sqrt();

        // Clipped first, so that the rotation cannot overflow a float.
        let scale = discount * noise.steps / size.max(self.range);
        let mut values = Zeroizing::new(Vec::from_iter(kept.iter().map(|v| (v * scale) as f32)));
        sketch.rotate(&mut values);
        // The rotation's own rounding may have lengthened it.
        let scale = noise.steps / norm(&values).max(noise.steps);

        let vote = if size <= self.range { noise.vote() } else { -noise.vote() };
        let vote = if failure.is_some() { 0 } else { vote };
        let diverged = i64::from(*failure == Some(Failure::Diverged)) * noise.steps as i64;
        let totals =
            noise.votes.then_some(vote).into_iter().chain(self.diverged.then_some(diverged));
        let totals = Zeroizing::new(Vec::from_iter(totals.map(|total| total + draw(noise, rng))));
        let lane = |&value: &f32| round(f64::from(value) * scale, rng) + draw(noise, rng);
        Vector::new(self.layout(), values.iter().map(lane), &totals)
    }
}
