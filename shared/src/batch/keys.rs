//! A helper's two kinds of secret key. Both are wiped when dropped, and print as redacted.

use std::fmt;

use hpke::{Deserializable, Kem as _, OpModeR, Serializable};
use p256::ecdsa::{self, signature::Signer};
use p256::elliptic_curve::{Generate, subtle::ConstantTimeEq};
use rand::CryptoRng;
use zeroize::Zeroizing;

use super::part::closing;
use super::report::{Aead, Kdf, Kem, POINT_BYTES, SEED_BYTES, info};
use super::terms::signed_message;
use super::{BatchPublicKey, Part, Signature, SignedTerms, Terms};
use crate::Digest;
use crate::helper_key::HelperKey;
use crate::secagg::Mask;
use crate::vector::{BLOCK, Layout, Segment, Sign, Width};

/// The private half of a [`HelperKey`]. It outlives batches.
#[derive(Clone)]
pub struct SigningKey(ecdsa::SigningKey);

impl SigningKey {
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self(ecdsa::SigningKey::generate_from_rng(rng))
    }

    /// From a big-endian scalar of 32 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        ecdsa::SigningKey::from_bytes(bytes.try_into().ok()?).ok().map(Self)
    }

    pub fn to_bytes(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(self.0.to_bytes().into())
    }

    pub fn public(&self) -> HelperKey {
        let point = self.0.verifying_key().to_sec1_point(true);
        HelperKey(point.as_bytes().try_into().expect("a compressed point has 33 bytes"))
    }

    /// The same terms and key always get the same signature (RFC 6979).
    pub fn sign(&self, terms: Terms, key: BatchPublicKey) -> SignedTerms {
        let signature: ecdsa::Signature = self.0.sign(&signed_message(&terms, &key).0);
        SignedTerms { terms, key, signature: Signature(signature.to_bytes().into()) }
    }
}

/// Opens the seeds of one batch. Erasing it is what ends the batch.
pub struct BatchKey(<Kem as hpke::Kem>::PrivateKey);

impl BatchKey {
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self(Kem::gen_keypair_with_rng(rng).0)
    }

    /// From a big-endian scalar of 32 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Deserializable::from_bytes(bytes).ok().map(Self)
    }

    pub fn to_bytes(&self) -> Zeroizing<[u8; 32]> {
        let mut bytes = Zeroizing::new([0; 32]);
        self.0.write_exact(&mut *bytes);
        bytes
    }

    pub fn public(&self) -> BatchPublicKey {
        BatchPublicKey(Kem::sk_to_pk(&self.0).to_bytes().into())
    }

    /// The mask that the client added, given the digest and the layout of the batch's terms.
    /// `None` if the seed was sealed to anything else, or the vector does not end in its mask.
    pub fn open(&self, terms: Digest, layout: Layout, part: &Part) -> Option<Mask> {
        let (point, rest) = part.sealed.0.split_at(POINT_BYTES);
        let (text, tag) = rest.split_first_chunk::<SEED_BYTES>()?;
        let mut seed = Zeroizing::new(*text);
        hpke::single_shot_open_inout_detached::<Aead, Kdf, Kem>(
            &OpModeR::Base,
            &self.0,
            &Deserializable::from_bytes(point).ok()?,
            &info(terms),
            seed.as_mut_slice().into(),
            &part.nonce.0,
            &Deserializable::from_bytes(tag).ok()?,
        )
        .ok()?;

        let (mask, mut last) = (Mask { key: seed, sign: Sign::Plus }, Zeroizing::new([0; BLOCK]));
        let offset = layout.bytes() - BLOCK;
        mask.apply(&mut Segment { offset, width: Width::Bits64, bytes: &mut *last });
        bool::from(closing(layout, *last).ct_eq(&part.closing)).then_some(mask)
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SigningKey(redacted)")
    }
}

impl fmt::Debug for BatchKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BatchKey(redacted)")
    }
}
