//! What a helper promises of one batch, and its signature on that.

use p256::ecdsa::{self, signature::Verifier};

use super::BatchPublicKey;
use crate::Digest;
use crate::helper_key::HelperKey;
use crate::ids::{BatchId, written_in_hex};
use crate::privacy::{MAX_SIGMA, gaussian_cost};
use crate::vector::Layout;

/// The version of this protocol. Terms of another are refused.
pub const PROTOCOL: u16 = 1;
/// The most reports that one batch takes.
pub const MAX_REPORTS: u32 = crate::encoding::MAX_INPUTS;
/// More than any encoding has, and few enough that a vector's size fits a 32-bit `usize`.
const MAX_LANES: usize = 1 << 28;
const MAX_NAME_BYTES: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "server", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "server", serde(deny_unknown_fields))]
pub struct Terms {
    pub protocol: u16,
    pub batch: BatchId,
    /// The aggregator's, as [`origin`](super::origin) gives it.
    pub origin: String,
    pub task: String,
    pub helper: HelperKey,
    #[cfg_attr(feature = "server", serde(with = "layout"))]
    pub layout: Layout,
    /// B, the most that an honest report's L2 norm can be, in a lane's steps. 0 in an exact sum.
    pub bound: u64,
    /// σ of the helper's noise, in the same steps. 0 in an exact sum.
    pub sigma: u64,
    /// The helper releases no sum of fewer reports.
    pub min_reports: u32,
    /// Nor of more. Exact encodings leave room in a lane for this many.
    pub max_reports: u32,
    /// In seconds since 1970. The helper releases nothing after it.
    pub expiry: u64,
    /// [`Accepts::binding`](super::Accepts::binding).
    pub binding: Digest,
}

impl Terms {
    /// T, which the helper signs and every seed is sealed under.
    pub fn digest(&self) -> Digest {
        let Self { protocol, batch, origin, task, helper, layout, binding, .. } = self;
        let numbers = [
            (*protocol).into(),
            layout.width.bits().into(),
            layout.values as u64,
            layout.totals as u64,
            self.bound,
            self.sigma,
            self.min_reports.into(),
            self.max_reports.into(),
            self.expiry,
        ]
        .map(u64::to_le_bytes);
        let (origin, task) = (origin.as_bytes(), task.as_bytes());
        let parts = [&batch.0[..], origin, task, &helper.0, numbers.as_flattened(), &binding.0];
        Digest::of_parts("covey terms", &parts)
    }

    /// What a report costs its client: B² ⁄ 2σ². It is infinite in an exact sum.
    pub fn cost(&self) -> f64 {
        if self.sigma == 0 { f64::INFINITY } else { gaussian_cost(self.bound, self.sigma) }
    }

    /// Says what is wrong with terms that no batch can have. Whoever receives terms asks first.
    pub fn validate(&self) -> Result<(), &'static str> {
        let Self { min_reports, max_reports, bound, sigma, layout, .. } = *self;
        let is_name = |name: &str| {
            (1..=MAX_NAME_BYTES).contains(&name.len())
                && !name.bytes().any(|byte| byte.is_ascii_control())
        };
        let rules = [
            (self.protocol == PROTOCOL, "the terms are of an unknown version of the protocol"),
            (
                is_name(&self.origin) && is_name(&self.task),
                "the terms' origin and task must have 1 to 300 bytes, and no control character",
            ),
            (
                layout.values.saturating_add(layout.totals) <= MAX_LANES,
                "the terms' vector has over 2^28 lanes",
            ),
            (bound.max(sigma) <= MAX_SIGMA, "the terms' bound or noise is over 2^40"),
            (sigma == 0 || bound > 0, "the terms have noise but no bound"),
            (
                (1..=max_reports).contains(&min_reports) && max_reports <= MAX_REPORTS,
                "the terms must have 1 <= min_reports <= max_reports <= 1,000,000",
            ),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, problem)| Err(problem))
    }
}

/// ECDSA on P-256 with SHA-256: r and then s, both big-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub [u8; 64]);
written_in_hex!(Signature);

/// Terms, and the key that their helper drew for them alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "server", derive(serde::Serialize, serde::Deserialize))]
pub struct SignedTerms {
    pub terms: Terms,
    pub key: BatchPublicKey,
    pub signature: Signature,
}

impl SignedTerms {
    /// Whether the helper that the terms name has signed them. Anyone can be such a helper, so the
    /// caller must also compare its key.
    pub fn verify(&self) -> bool {
        let message = signed_message(&self.terms, &self.key);
        let helper = ecdsa::VerifyingKey::from_sec1_bytes(&self.terms.helper.0).ok();
        let signature = ecdsa::Signature::from_slice(&self.signature.0).ok();
        helper.zip(signature).is_some_and(|(key, signed)| key.verify(&message.0, &signed).is_ok())
    }
}

pub(super) fn signed_message(terms: &Terms, key: &BatchPublicKey) -> Digest {
    Digest::of_parts("covey batch key", &[&terms.digest().0, &key.0])
}

/// A layout in JSON.
#[cfg(feature = "server")]
mod layout {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    use crate::vector::{Layout, Width};

    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Fields {
        bits: u8,
        values: usize,
        totals: usize,
    }

    pub fn serialize<S: Serializer>(layout: &Layout, serializer: S) -> Result<S::Ok, S::Error> {
        let Layout { width, values, totals } = *layout;
        Fields { bits: width.bits(), values, totals }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Layout, D::Error> {
        let Fields { bits, values, totals } = Fields::deserialize(deserializer)?;
        let width = Width::from_bits(bits)
            .ok_or_else(|| de::Error::custom("a lane has 4 to 16, 32 or 64 bits"))?;
        Ok(Layout { width, values, totals })
    }
}
