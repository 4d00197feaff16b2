//! Hashes and random names.

use rand::{CryptoRng, RngExt};
use sha2::{Digest as _, Sha256};

/// A SHA-256 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The plain hash, by which blobs are named.
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The hash of a labelled list. Lengths are hashed too, so different lists never collide.
    pub fn of_parts(label: &str, parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in [label.as_bytes()].iter().chain(parts) {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }
}

/// Numbers as one part of a hash. Each is a little-endian double, which holds any `u32` exactly.
/// What is absent is an empty part.
pub(crate) fn doubles<const N: usize>(numbers: Option<[f64; N]>) -> Vec<u8> {
    numbers.map_or(Vec::new(), |numbers| numbers.map(f64::to_le_bytes).as_flattened().into())
}

/// The public name of a cohort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CohortId(pub [u8; 16]);

impl CohortId {
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self(rng.random())
    }
}

/// The public name of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchId(pub [u8; 16]);

impl BatchId {
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self(rng.random())
    }
}

/// A batch's name seeds its sketches and tables, as a cohort's does.
impl From<BatchId> for CohortId {
    fn from(batch: BatchId) -> Self {
        Self(batch.0)
    }
}

/// Gives a wrapper of an array of bytes its text, and its form in JSON.
macro_rules! written_in_hex {
    ($name:ident) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl std::str::FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let mut this = Self([0; _]);
                hex::decode_to_slice(text, &mut this.0).map(|()| this)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use written_in_hex;

written_in_hex!(BatchId);
written_in_hex!(Digest);
written_in_hex!(CohortId);

/// The secret by which the aggregator knows a client, from its check-in to the end of one cohort.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(pub [u8; Ticket::LEN]);

impl Ticket {
    pub const LEN: usize = 32;

    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self(rng.random())
    }

    /// Recognizes the ticket without being able to act as it, so it is safe to store.
    pub fn receipt(&self) -> Digest {
        Digest::of_parts("covey receipt", &[&self.0])
    }
}
