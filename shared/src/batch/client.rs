//! A client's side: only an offer that has passed every check can be sealed to.

use hpke::{Deserializable, OpModeS, Serializable};
use rand::CryptoRng;
use zeroize::Zeroizing;

use super::report::{Aead, Kdf, Kem, POINT_BYTES, SEED_BYTES, info};
use super::{Accepts, Kind, Nonce, SealedSeed, SignedTerms};
use crate::Digest;
use crate::helper_key::HelperKey;
use crate::privacy::Mechanism;
use crate::secagg::Mask;
use crate::vector::{Layout, Sign};

/// What a client knows without the offer.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a> {
    /// The plan's, which the client has compared with those that it pins.
    pub helper: HelperKey,
    /// Of the client's server, as [`origin`](super::origin) gives it.
    pub origin: &'a str,
    pub task: &'a str,
    pub kind: Kind,
    /// The version or window of the plan that the client worked to, and that plan's digest.
    pub version: u32,
    pub plan: Digest,
}

/// Why a client sends nothing to a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the batch's terms name another helper")]
    Helper,
    #[error("the helper has not signed the batch's terms and key")]
    Signature,
    #[error("the batch is for a server at another origin")]
    Origin,
    #[error("the batch is for another task or kind of work")]
    Work,
    #[error("the batch's terms do not bind its plans and encoding")]
    Binding,
    #[error("the batch does not accept the plan that this client was given")]
    Plan,
    #[error("the batch is an exact sum of several plans, which could single out a client")]
    SeveralPlans,
    #[error("the batch's bound and noise are not those of its encoding")]
    Noise,
    #[error("the batch is for vectors of another shape")]
    Layout,
}

/// An offer that is signed, and is for the client's own work. The client's policy has yet to judge
/// the terms' `cost` and `min_reports`.
pub struct Checked {
    key: <Kem as hpke::Kem>::PublicKey,
    terms: Digest,
    layout: Layout,
    /// How many versions the client's plan is behind the batch's newest.
    pub staleness: u32,
}

impl Expected<'_> {
    /// The expiry is left to the helper, since a device's clock may be far off.
    pub fn check(&self, signed: &SignedTerms, accepts: &Accepts) -> Result<Checked, Mismatch> {
        let require = |holds: bool, mismatch| if holds { Ok(()) } else { Err(mismatch) };
        let terms = &signed.terms;
        terms.validate().map_err(Mismatch::Invalid)?;
        require(terms.helper == self.helper, Mismatch::Helper)?;
        require(signed.verify(), Mismatch::Signature)?;
        require(terms.origin == self.origin, Mismatch::Origin)?;
        require(terms.binding == accepts.binding(), Mismatch::Binding)?;
        require(terms.task == self.task && accepts.kind == self.kind, Mismatch::Work)?;
        let staleness = accepts.staleness(self.version, self.plan).ok_or(Mismatch::Plan)?;
        require(terms.sigma > 0 || accepts.plans.len() == 1, Mismatch::SeveralPlans)?;

        let noise = accepts.encoding.and_then(|encoding| encoding.noise());
        let is_helpers = noise.is_none_or(|noise| noise.mechanism == Mechanism::Helper);
        let is_stated = (terms.bound, terms.sigma) == accepts.bound_and_sigma();
        require(is_helpers && is_stated, Mismatch::Noise)?;
        let layout = accepts.encoding.map_or(terms.layout, |encoding| encoding.layout());
        require(terms.layout == layout, Mismatch::Layout)?;
        let too_many = Mismatch::Invalid("the batch takes more reports than its lanes can hold");
        require(terms.max_reports <= accepts.most_reports(), too_many)?;

        let key = Deserializable::from_bytes(&signed.key.0)
            .map_err(|_| Mismatch::Invalid("the batch's key is not a point on P-256"))?;
        Ok(Checked { key, terms: terms.digest(), layout, staleness })
    }
}

impl Checked {
    /// Draws a mask for a vector of that `layout`, and seals its seed. It consumes the offer,
    /// because a client sends one report to a batch.
    pub fn seal(
        self,
        layout: Layout,
        rng: &mut impl CryptoRng,
    ) -> Result<(Nonce, SealedSeed, Mask), Mismatch> {
        // The helper adds noise to the lanes that the terms name, and to no others.
        if layout != self.layout {
            return Err(Mismatch::Layout);
        }
        let (mut nonce, mut seed) = (Nonce([0; 16]), Zeroizing::new([0; SEED_BYTES]));
        rng.fill_bytes(&mut nonce.0);
        rng.fill_bytes(&mut *seed);

        let mut sealed = SealedSeed([0; SealedSeed::LEN]);
        let (point, rest) = sealed.0.split_at_mut(POINT_BYTES);
        let (text, tag) = rest.split_at_mut(SEED_BYTES);
        text.copy_from_slice(&*seed);
        let (encapsulated, computed) =
            hpke::single_shot_seal_inout_detached_with_rng::<Aead, Kdf, Kem>(
                &OpModeS::Base,
                &self.key,
                &info(self.terms),
                text.into(),
                &nonce.0,
                rng,
            )
            .map_err(|_| Mismatch::Invalid("nothing can be sealed to the batch's key"))?;
        encapsulated.write_exact(point);
        computed.write_exact(tag);
        Ok((nonce, sealed, Mask { key: seed, sign: Sign::Plus }))
    }
}
