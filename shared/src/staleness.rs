//! The versions that an asynchronous cohort accepts, and what an update to an older one is worth.

use serde::{Deserialize, Serialize};

use crate::{Digest, ModelInfo};

/// The limit on `round.max_staleness`.
pub const MAX_STALENESS: u32 = 100;

/// Consecutive versions of one graph. A cohort's keys bind all of them, and each client checks that
/// the one it trained on is among them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionWindow {
    pub newest: u32,
    /// Each version's [`ModelInfo::content`], from the newest back.
    pub weights: Vec<Digest>,
}

impl VersionWindow {
    /// Takes the place of one version's weights in a cohort's terms.
    pub fn digest(&self) -> Digest {
        let parts: Vec<&[u8]> = self.weights.iter().map(|digest| &digest.0[..]).collect();
        Digest::of_parts("covey window", &parts)
    }

    /// How many versions `model` is behind, if it is in the window.
    pub fn staleness(&self, model: &ModelInfo) -> Option<u32> {
        let behind = self.newest.checked_sub(model.version)?;
        (*self.weights.get(behind as usize)? == model.content()).then_some(behind)
    }
}

/// The factor on an update that is this many versions behind (Nguyen et al. 2022, FedBuff).
pub fn discount(staleness: u32) -> f64 {
    (1.0 + f64::from(staleness)).sqrt().recip()
}
