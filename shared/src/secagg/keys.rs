//! Key pairs, and every key and hash that is derived within a cohort.

use aes_gcm::{AeadInOut, Aes128Gcm, KeyInit};
use hkdf::Hkdf;
use p256::ecdh::diffie_hellman;
use p256::elliptic_curve::{Generate, sec1::ToSec1Point};
use p256::{NonZeroScalar, PublicKey, SecretKey};
use rand::CryptoRng;
use sha2::Sha256;
use zeroize::Zeroizing;

use super::shamir::Secret;
use super::{Mask, Sizing};
use crate::vector::{Layout, Sign};
use crate::{CohortId, Digest, PROTOCOL_VERSION};

/// An uncompressed SEC1 point.
pub type Point = [u8; 65];
/// The x of the point that two parties agree on.
pub type SharedSecret = Zeroizing<[u8; 32]>;

fn encode(key: &PublicKey) -> Point {
    key.to_sec1_point(false).as_bytes().try_into().expect("an uncompressed point has 65 bytes")
}

/// A client's two public keys, known to be on the curve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    pub(super) channel: PublicKey,
    pub(super) mask: PublicKey,
}

impl Keys {
    pub fn from_bytes(channel: &Point, mask: &Point) -> Option<Self> {
        let parse = |point: &Point| PublicKey::from_sec1_bytes(point).ok();
        Some(Self { channel: parse(channel)?, mask: parse(mask)? })
    }

    /// The channel key, then the mask key.
    pub fn to_bytes(&self) -> [Point; 2] {
        [encode(&self.channel), encode(&self.mask)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub id: u32,
    pub keys: Keys,
}

/// The private half of one of [`Keys`].
pub(super) struct PrivateKey {
    key: SecretKey,
    /// What the platform has worked out ahead.
    agreed: Vec<(PublicKey, SharedSecret)>,
}

/// Key agreements for a platform to do.
pub struct Agreements {
    pub private: Zeroizing<[u8; 32]>,
    pub public: Point,
    pub others: Vec<Point>,
}

impl Agreements {
    /// Does them with the protocol's own code, for a platform that only wants another thread.
    pub fn finish(self) -> Vec<SharedSecret> {
        let Ok(key) = SecretKey::from_slice(&*self.private) else { return Vec::new() };
        let own = PrivateKey { key, agreed: Vec::new() };
        let others = self.others.iter().map_while(|point| PublicKey::from_sec1_bytes(point).ok());
        others.map(|other| own.agree(&other)).collect()
    }
}

impl PrivateKey {
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self { key: SecretKey::generate_from_rng(rng), agreed: Vec::new() }
    }

    pub fn to_secret(&self) -> Secret {
        Secret::new(*NonZeroScalar::from(&self.key))
    }

    pub fn public(&self) -> PublicKey {
        self.key.public_key()
    }

    pub fn agree(&self, other: &PublicKey) -> SharedSecret {
        if let Some((_, agreed)) = self.agreed.iter().find(|(known, _)| known == other) {
            return agreed.clone();
        }
        let agreed = diffie_hellman(self.key.to_nonzero_scalar(), other.as_affine());
        Zeroizing::new((*agreed.raw_secret_bytes()).into())
    }

    pub async fn agree_ahead<F: Future<Output = Vec<SharedSecret>>>(
        &mut self,
        public: &PublicKey,
        others: Vec<PublicKey>,
        agree: &impl Fn(Agreements) -> F,
    ) {
        let (private, public) = (self.to_secret().to_bytes(), encode(public));
        let agreed =
            agree(Agreements { private, public, others: others.iter().map(encode).collect() });
        self.agreed = others.into_iter().zip(agreed.await).collect();
    }
}

/// What all parties must agree on, besides the [`Sizing`].
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub cohort: CohortId,
    /// The encoding's hash of what is summed: the task, the model and its own parameters.
    pub binding: Digest,
    pub layout: Layout,
}

/// Which of a client's two secrets a share belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Seed,
    MaskKey,
}

/// Made before the client knows its cohort, so it binds no context.
pub(super) fn commitment(seed: &Secret) -> Digest {
    Digest::of_parts("covey seed", &[&*seed.to_bytes()])
}

/// The hash of a cohort's terms and sizing, which every derivation binds.
#[derive(Clone, Copy)]
pub(super) struct Context(Digest);

impl Context {
    pub fn new(terms: &Terms, sizing: Sizing) -> Self {
        let numbers = [
            PROTOCOL_VERSION.into(),
            sizing.clients(),
            sizing.neighbours(),
            sizing.threshold(),
            sizing.dropouts(),
            terms.layout.width.bits().into(),
            terms.layout.values as u32,
            terms.layout.totals as u32,
        ]
        .map(u32::to_le_bytes);
        Self(Digest::of_parts(
            "covey cohort",
            &[&terms.cohort.0, &terms.binding.0, numbers.as_flattened()],
        ))
    }

    fn derive(&self, secret: &[u8], purpose: &str, parties: &[&Peer]) -> Zeroizing<[u8; 16]> {
        let mut info = purpose.as_bytes().to_vec();
        for party in parties {
            info.extend(party.id.to_le_bytes());
            info.extend(party.keys.to_bytes().as_flattened());
        }
        let mut key = Zeroizing::new([0; 16]);
        Hkdf::<Sha256>::new(Some(&self.0.0), secret)
            .expand(&info, &mut *key)
            .expect("HKDF can give 16 bytes");
        key
    }

    pub fn self_mask(&self, owner: &Peer, seed: &Secret) -> Mask {
        Mask { key: self.derive(&*seed.to_bytes(), "self mask", &[owner]), sign: Sign::Plus }
    }

    /// The mask that `owner` applies for `other`, from what their mask keys agree on.
    /// The lower id adds and the higher subtracts.
    pub fn pair_mask(&self, owner: &Peer, agreed: &SharedSecret, other: &Peer) -> Mask {
        let (pair, sign) = if owner.id < other.id {
            ([owner, other], Sign::Plus)
        } else {
            ([other, owner], Sign::Minus)
        };
        Mask { key: self.derive(&**agreed, "pair mask", &pair), sign }
    }

    pub fn channel(&self, agreed: &SharedSecret, sender: &Peer, recipient: &Peer) -> Channel {
        Channel(self.derive(&**agreed, "channel", &[sender, recipient]))
    }

    pub fn share_hash(&self, kind: Kind, owner: u32, holder: u32, share: &Secret) -> Digest {
        let numbers = [kind as u32, owner, holder].map(u32::to_le_bytes);
        Digest::of_parts("covey share", &[&self.0.0, numbers.as_flattened(), &*share.to_bytes()])
    }
}

/// One holder's shares of a client's two secrets.
pub(super) struct SharePair {
    pub seed: Secret,
    pub mask_key: Secret,
}

/// An AES-GCM key for one direction. Using it consumes it, which makes the zero nonce safe.
pub(super) struct Channel(Zeroizing<[u8; 16]>);

impl Channel {
    pub fn seal(self, shares: &SharePair) -> [u8; 80] {
        let mut sealed = [0; 80];
        let (text, tag) = sealed.split_at_mut(64);
        text[..32].copy_from_slice(&*shares.seed.to_bytes());
        text[32..].copy_from_slice(&*shares.mask_key.to_bytes());
        let computed = Aes128Gcm::new((&*self.0).into())
            .encrypt_inout_detached(&[0; 12].into(), &[], text.into())
            .expect("64 bytes are within GCM's limit");
        tag.copy_from_slice(&computed);
        sealed
    }

    pub fn open(self, sealed: &[u8; 80]) -> Option<SharePair> {
        let mut text = Zeroizing::new(*sealed.first_chunk::<64>()?);
        let tag = sealed.last_chunk::<16>()?;
        Aes128Gcm::new((&*self.0).into())
            .decrypt_inout_detached(&[0; 12].into(), &[], text.as_mut_slice().into(), tag.into())
            .ok()?;
        let seed = Secret::from_bytes(text.first_chunk()?)?;
        Some(SharePair { seed, mask_key: Secret::from_bytes(text.last_chunk()?)? })
    }
}
