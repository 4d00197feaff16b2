//! Rebuilds a cohort's secrets and takes the masks off its sum.

use std::iter::successors;

use p256::elliptic_curve::point::AffineCoordinates;
use p256::elliptic_curve::{BatchNormalize, Group};
use p256::{ProjectivePoint, PublicKey};
use rayon::prelude::*;

use super::keys::{Context, SharedSecret, commitment};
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
    /// With the receipts of those who dealt them.
    #[error("a client's shares do not rebuild the secret that it advertised")]
    FalseShares { dealers: Vec<Digest> },
    #[error("the masks did not cancel: an upload was corrupt, or was made for another model")]
    CorruptSum,
}

/// A member of the cohort, with the revealed shares of one of its secrets.
pub(super) struct Owner {
    pub peer: Peer,
    pub receipt: Digest,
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
        let (dealers, secrets): (Vec<_>, Vec<_>) =
            self.owners.par_iter().partition_map(|owner| self.secret(owner).into());
        if !dealers.is_empty() {
            return Err(Abort::FalseShares { dealers });
        }
        let survivors = self.owners.par_iter().zip(&secrets).filter(|(owner, _)| owner.uploaded);
        let masks: Vec<Mask> = survivors
            .flat_map_iter(|(owner, seed)| {
                let own =
                    seed.iter().map(|seed| self.context.self_mask(&owner.peer, seed).inverse());
                own.chain(self.unsent_masks(&owner.peer, &secrets))
            })
            .collect();
        apply(&mut self.sum, &masks);
        self.sum.ends_with_zeros().then_some(self.sum).ok_or(Abort::CorruptSum)
    }

    /// A survivor's seed or a dropout's mask key. The error is the receipt of an owner that
    /// advertised another: each share has matched the owner's own hash, so no holder is at fault.
    fn secret(&self, owner: &Owner) -> Result<Option<Secret>, Digest> {
        if owner.shares.is_empty() {
            return Ok(None);
        }
        let secret = rebuild(&owner.shares[..self.sizing.threshold() as usize]);
        let is_true = if owner.uploaded {
            commitment(&secret) == owner.commitment
        } else {
            ProjectivePoint::GENERATOR * secret.scalar() == owner.peer.keys.mask.to_projective()
        };
        is_true.then_some(Some(secret)).ok_or(owner.receipt)
    }

    /// The pair masks that a survivor's dropped neighbours never sent, which cancel its own.
    fn unsent_masks(&self, survivor: &Peer, secrets: &[Option<Secret>]) -> Vec<Mask> {
        let dropout = |id: u32| {
            let owner = &self.owners[id as usize];
            secrets[id as usize].as_ref().filter(|_| !owner.uploaded).map(|key| (&owner.peer, key))
        };
        let (dropouts, keys): (Vec<_>, Vec<_>) =
            self.sizing.neighbours_of(survivor.id).into_iter().filter_map(dropout).unzip();
        let agreed = dropouts.into_iter().zip(agree_all(&keys, &survivor.keys.mask));
        agreed.map(|(dropout, agreed)| self.context.pair_mask(dropout, &agreed, survivor)).collect()
    }
}

/// ECDH of several private keys with one public key, which shares the doublings among them (Yao's
/// method). Its time depends on the keys, which are dropouts' and mask no input in the sum.
fn agree_all(keys: &[&Secret], public: &PublicKey) -> Vec<SharedSecret> {
    if keys.is_empty() {
        return Vec::new();
    }
    let times_16 = |point: &ProjectivePoint| Some(point.double().double().double().double());
    let powers: Vec<_> = successors(Some(public.to_projective()), times_16).take(64).collect();
    let multiply = |key: &&Secret| {
        let bytes = key.to_bytes();
        let digits = bytes.iter().rev().flat_map(|byte| [byte & 15, byte >> 4]);
        let mut by_digit = [ProjectivePoint::IDENTITY; 16];
        for (digit, power) in digits.zip(&powers).filter(|&(digit, _)| digit != 0) {
            by_digit[usize::from(digit)] += power;
        }
        // The sum of the running totals counts each entry as often as its digit.
        let mut running = ProjectivePoint::IDENTITY;
        by_digit[1..]
            .iter()
            .rev()
            .map(|entry| {
                running += entry;
                running
            })
            .sum()
    };
    let points: Vec<ProjectivePoint> = keys.iter().map(multiply).collect();
    let points = <ProjectivePoint as BatchNormalize<[_]>>::batch_normalize(&points);
    points.iter().map(|point| SharedSecret::new(point.x().into())).collect()
}
