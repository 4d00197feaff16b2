//! What a report holds beside its masked vector, and the HPKE suite (RFC 9180) that seals it.

use crate::Digest;
use crate::ids::written_in_hex;

pub(super) type Kem = hpke::kem::DhP256HkdfSha256;
pub(super) type Kdf = hpke::kdf::HkdfSha256;
pub(super) type Aead = hpke::aead::AesGcm128;

/// An uncompressed SEC1 point.
pub(super) const POINT_BYTES: usize = 65;
/// A seed is the AES key of its mask.
pub(super) const SEED_BYTES: usize = 16;
const TAG_BYTES: usize = 16;

/// The random name of a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Nonce(pub [u8; 16]);

/// The HPKE key to which one batch's seeds are sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchPublicKey(pub [u8; POINT_BYTES]);

/// HPKE's encapsulated key, the encrypted seed and the tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SealedSeed(pub [u8; SealedSeed::LEN]);

impl SealedSeed {
    pub const LEN: usize = POINT_BYTES + SEED_BYTES + TAG_BYTES;
}

written_in_hex!(Nonce);
written_in_hex!(BatchPublicKey);
written_in_hex!(SealedSeed);

/// HPKE's `info`, by which a seed opens only under the terms that its client checked.
pub(super) fn info(terms: Digest) -> Vec<u8> {
    [b"covey report seed", &terms.0[..]].concat()
}
