//! What the two sides of a cohort say to each other. `wire` turns these into bytes.

use std::fmt;

use zeroize::{Zeroize, ZeroizeOnDrop};

use super::{Keys, Peer, Sizing};
use crate::Digest;
use crate::staleness::VersionWindow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Advertise,
    Share,
    Upload,
    Unmask,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Advertise => "advertise",
            Self::Share => "share",
            Self::Upload => "upload",
            Self::Unmask => "unmask",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advert {
    pub keys: Keys,
    /// To the seed of the client's self mask.
    pub commitment: Digest,
    /// The latest [revision](crate::ENCODING_REVISION) of the encodings that the client knows.
    pub revision: u16,
}

/// A client's place in a sealed cohort.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roster {
    pub id: u32,
    pub sizing: Sizing,
    /// Its neighbours, by ascending id.
    pub peers: Vec<Peer>,
    /// The versions that an asynchronous cohort accepts. The protocol itself does not read it.
    pub window: Option<VersionWindow>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SealedShare {
    pub ciphertext: [u8; 80],
    pub seed_hash: Digest,
    pub key_hash: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shares {
    /// One for each neighbour, in the roster's order.
    pub sealed: Vec<SealedShare>,
    /// Of the seed share that the client keeps. It is used on the complete graph only.
    pub own_seed_hash: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub sender: u32,
    pub ciphertext: [u8; 80],
}

/// An input under all of its masks. Only the client's state machine makes one.
pub struct Masked(pub(super) Vec<u8>);

impl Masked {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A share of the owner's seed if the owner uploaded, and else of its mask key.
#[derive(Clone, PartialEq, Eq, Zeroize, ZeroizeOnDrop)]
pub struct RevealedShare {
    pub owner: u32,
    pub value: [u8; 32],
}

/// By ascending owner. A share that could not be opened is left out.
pub type Reveal = Vec<RevealedShare>;
