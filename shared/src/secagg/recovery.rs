//! Rebuilds a cohort's secrets and takes the masks off its sum.

use rayon::prelude::*;

use super::keys::{Context, PrivateKey, commitment};
use super::shamir::{Secret, rebuild};
use super::{Mask, Peer, Sizing, Step};
use crate::Digest;
use crate::vector::Vector;

/// Why a cohort ended without a sum.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Abort {
    #[error("only {clients} clients finished the {step} step, and {needed} are needed")]
    TooFewClients { step: Step, clients: u32, needed: u32 },
    #[error("too few clients revealed their shares to remove the masks")]
    TooFewShares,
    #[error("a client's shares do not rebuild the secret that it advertised")]
    FalseShares,
    #[error("the masks did not cancel: an upload was corrupt, or was made for another model")]
    CorruptSum,
}

/// A member of the cohort, with the revealed shares of one of its secrets.
pub(super) struct Owner {
    pub peer: Peer,
    pub commitment: Digest,
    pub uploaded: bool,
    /// Empty if it left before it dealt any, and so is in nobody's masks.
    pub shares: Vec<(u32, Secret)>,
}

/// A masked sum with enough survivors behind it and enough shares to unmask it. Only a cohort that
/// has checked both makes one.
pub struct Recovery {
    pub(super) context: Context,
    pub(super) sizing: Sizing,
    pub(super) sum: Vector,
    pub(super) owners: Vec<Owner>,
}

impl Recovery {
    /// `apply` must apply every mask to the vector. This is the heavy part of a round.
    pub fn unmask(mut self, apply: impl FnOnce(&mut Vector, &[Mask])) -> Result<Vector, Abort> {
        let dealers = self.owners.par_iter().filter(|owner| !owner.shares.is_empty());
        let masks: Option<Vec<Vec<Mask>>> = dealers.map(|owner| self.corrections(owner)).collect();
        let masks: Vec<Mask> = masks.ok_or(Abort::FalseShares)?.into_iter().flatten().collect();
        apply(&mut self.sum, &masks);
        self.sum.ends_with_zeros().then_some(self.sum).ok_or(Abort::CorruptSum)
    }

    /// The masks that cancel what `owner` left in the sum, if its secret is the one it advertised.
    fn corrections(&self, owner: &Owner) -> Option<Vec<Mask>> {
        let secret = rebuild(&owner.shares[..self.sizing.threshold() as usize]);
        if owner.uploaded {
            let mask = self.context.self_mask(&owner.peer, &secret).inverse();
            return (commitment(&secret) == owner.commitment).then(|| vec![mask]);
        }
        // Applying the pair masks that the dropout never sent cancels those of its neighbours.
        let key =
            PrivateKey::from_secret(&secret).filter(|key| key.public() == owner.peer.keys.mask)?;
        let neighbours = self.sizing.neighbours_of(owner.peer.id).into_iter();
        let survivors =
            neighbours.map(|id| &self.owners[id as usize]).filter(|other| other.uploaded);
        Some(
            survivors.map(|other| self.context.pair_mask(&owner.peer, &key, &other.peer)).collect(),
        )
    }
}
