//! Shamir sharing over the scalars of P-256. The client numbered `id` holds the point x = id + 1.

use p256::Scalar;
use p256::elliptic_curve::{Field, PrimeField};
use rand::CryptoRng;
use zeroize::Zeroizing;

/// A secret or a share of one. Unlike a bare scalar it is wiped and has no `Debug`.
#[derive(Clone)]
pub(super) struct Secret(Zeroizing<Scalar>);

impl Secret {
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self::new(Scalar::random(rng))
    }

    pub fn new(scalar: Scalar) -> Self {
        Self(Zeroizing::new(scalar))
    }

    pub fn scalar(&self) -> &Scalar {
        &self.0
    }

    pub fn from_bytes(bytes: &[u8; 32]) -> Option<Self> {
        Scalar::from_repr((*bytes).into()).into_option().map(Self::new)
    }

    pub fn to_bytes(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(self.0.to_repr().into())
    }
}

fn point(holder: u32) -> Scalar {
    Scalar::from(u64::from(holder) + 1)
}

/// A random polynomial with a secret as its constant term.
pub(super) struct Dealer(Vec<Secret>);

impl Dealer {
    pub fn new(secret: &Secret, threshold: u32, rng: &mut impl CryptoRng) -> Self {
        let higher = (1..threshold).map(|_| Secret::random(rng));
        Self(std::iter::once(secret.clone()).chain(higher).collect())
    }

    pub fn share(&self, holder: u32) -> Secret {
        let x = point(holder);
        Secret::new(self.0.iter().rev().fold(Scalar::ZERO, |sum, term| sum * x + term.scalar()))
    }
}

/// Interpolates at zero. The holders must be distinct, and as many as the threshold.
#[cfg(feature = "server")]
pub(super) fn rebuild(shares: &[(u32, Secret)]) -> Secret {
    use p256::elliptic_curve::ff::BatchInverter;

    // The Lagrange weight of xᵢ is Πx ⁄ (xᵢ · Π(xⱼ − xᵢ)), so one inversion serves them all.
    let points: Vec<Scalar> = shares.iter().map(|(holder, _)| point(*holder)).collect();
    let denominator = |(i, x): (usize, &Scalar)| -> Scalar {
        points.iter().enumerate().map(|(j, other)| if i == j { *x } else { other - x }).product()
    };
    let mut weights: Vec<Scalar> = points.iter().enumerate().map(denominator).collect();
    BatchInverter::invert_with_external_scratch(
        &mut weights,
        &mut vec![Scalar::ZERO; points.len()],
    );
    let sum: Scalar = weights.iter().zip(shares).map(|(w, (_, share))| w * share.scalar()).sum();
    Secret::new(sum * points.iter().product::<Scalar>())
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn interpolates_a_known_polynomial() {
        // 7 + 3x + 2x² at x = 1, 3 and 10.
        let shares = [(0, 12u64), (2, 34), (9, 237)].map(|(id, y)| (id, Secret::new(y.into())));
        assert_eq!(*rebuild(&shares).scalar(), Scalar::from(7u64));
    }

    #[test]
    fn needs_the_threshold_and_no_particular_holders() {
        let mut rng = StdRng::seed_from_u64(1);
        let secret = Secret::random(&mut rng);
        let dealer = Dealer::new(&secret, 4, &mut rng);
        let from = |ids: &[u32]| {
            rebuild(&ids.iter().map(|&id| (id, dealer.share(id))).collect::<Vec<_>>())
        };
        assert_eq!(from(&[0, 1, 2, 3]).scalar(), secret.scalar());
        assert_eq!(from(&[9_999, 5, 70, 2]).scalar(), secret.scalar());
        assert_ne!(from(&[0, 1, 2]).scalar(), secret.scalar());
    }
}
