//! The noise in one sum: how it is drawn, and what a participation costs with it.

use rand::{Rng, RngExt};
use rand_distr::Poisson;
use serde::{Deserialize, Serialize};

/// The largest variance of a client's noise. Its Poisson draws are then near 2⁴⁴, where a float
/// still has 8 bits after the point. From 2⁵³ it would skip integers, and bare an update's low bits.
pub(crate) const MAX_VARIANCE: f64 = (1u64 << 45) as f64;
/// The largest σ of a discrete Gaussian, and the largest bound on a report's norm.
pub const MAX_SIGMA: u64 = 1 << 40;
/// A vote's size over the clipping norm's. Its square is the share of the cost that it adds.
const VOTE: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Mechanism {
    /// Clients add Skellam noise before they mask.
    Distributed,
    /// The aggregator adds Gaussian noise to the unmasked sum.
    Central,
    /// A helper adds Gaussian noise to the sum of a batch's masks, and the aggregator adds as much
    /// again, since the helper knows its own.
    Helper,
}

/// What it costs to move a discrete Gaussian in each lane by an integer vector of this L2 norm
/// (Canonne, Kamath and Steinke 2020).
pub(crate) fn gaussian_cost(bound: u64, sigma: u64) -> f64 {
    let ratio = bound as f64 / sigma as f64;
    ratio * ratio / 2.0
}

/// In the integer steps of a sum's lanes, each of which gets its own draw.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Noise {
    pub mechanism: Mechanism,
    /// The clipping norm.
    pub steps: f64,
    /// Of each client's noise, or of each server's.
    pub variance: f64,
    /// Whether one more lane sums votes on the next clipping norm.
    pub votes: bool,
}

impl Noise {
    pub(crate) fn is_valid(self) -> bool {
        let most = match self.mechanism {
            Mechanism::Distributed => MAX_VARIANCE,
            Mechanism::Central | Mechanism::Helper => (MAX_SIGMA as f64).powi(2),
        };
        (1.0..=f64::from(i32::MAX)).contains(&self.steps)
            && self.variance.is_normal()
            && (0.0..=most).contains(&self.variance)
    }

    /// What a client adds to the votes' lane if its update fits the norm, and else subtracts.
    pub(crate) fn vote(self) -> i64 {
        if self.votes { (VOTE * self.steps) as i64 } else { 0 }
    }

    /// Of anything that a client encodes in this many `lanes` of values, with its totals.
    fn l2_squared(self, lanes: usize) -> f64 {
        // Rounding moves each lane by less than one step.
        let (values, vote) = (self.steps + (lanes as f64).sqrt(), self.vote() as f64);
        values * values + vote * vote
    }

    /// B: a whole number above the L2 norm of any such vector. The one more covers the rounding of
    /// floats in the clipping. Every platform gets the same, since IEEE 754 fixes each operation.
    pub fn bound(self, lanes: usize) -> u64 {
        self.l2_squared(lanes).sqrt().ceil() as u64 + 1
    }

    /// σ of a server's noise, which is a whole number.
    pub fn sigma(self) -> u64 {
        self.variance.sqrt().ceil() as u64
    }

    /// The variance of all the noise in a lane, once a sum of so many `clients` has been decoded.
    pub fn variance_in_sum(self, clients: u32) -> f64 {
        let of_server = (self.sigma() as f64).powi(2);
        match self.mechanism {
            Mechanism::Distributed => f64::from(clients) * self.variance,
            Mechanism::Central => of_server,
            Mechanism::Helper => 2.0 * of_server,
        }
    }

    /// The cost of being in a sum of this many `lanes`, with `honest` clients that keep their noise
    /// secret, against the same sum with zeros for this client.
    pub fn cost(self, lanes: usize, honest: u32) -> f64 {
        if self.mechanism == Mechanism::Helper {
            return gaussian_cost(self.bound(lanes), self.sigma());
        }
        let l2_squared = self.l2_squared(lanes);
        if self.mechanism == Mechanism::Central {
            return l2_squared / (2.0 * self.variance);
        }
        // Agarwal, Kairouz and Liu 2021, with 2α − 1 ≤ 2α and 6 ≤ 3α to make it linear in the order.
        let variance = self.variance * f64::from(honest);
        let l1 = ((lanes + 1) as f64 * l2_squared).sqrt().min(l2_squared);
        l2_squared / (2.0 * variance) + (2.0 * l2_squared + 3.0 * l1) / (4.0 * variance * variance)
    }

    /// One client's noise for one lane. The Skellam distribution is a difference of two Poissons,
    /// so a sum of such draws is Skellam too. `rng` must be cryptographic.
    #[inline(never)] // The sampler is large, and a page downloads each copy.
    pub fn of_client(self, rng: &mut impl Rng) -> i64 {
        if self.mechanism != Mechanism::Distributed {
            return 0;
        }
        let poisson = Poisson::new(self.variance / 2.0).expect("an encoding's noise is valid");
        let [up, down] = [(); 2].map(|()| rng.sample(poisson) as i64);
        up - down
    }
}
