//! What the reports of a batch mean. The helper sees only its hash.

use super::MAX_REPORTS;
use crate::Digest;
use crate::encoding::Encoding;
use crate::secagg::MAX_CLIENTS;

/// The kind of work whose results a batch sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "server", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "server", serde(rename_all = "lowercase"))]
pub enum Kind {
    Training,
    Evaluation,
    Statistics,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Accepts {
    pub kind: Kind,
    /// An update has one, and so has any sum with noise. Else the plan says what is summed.
    pub encoding: Option<Encoding>,
    /// A version, or for statistics a window.
    pub newest: u32,
    /// The digest of each version's plan, from the newest back. An exact sum has one.
    pub plans: Vec<Digest>,
}

impl Accepts {
    /// Stands for all of this in the terms.
    pub fn binding(&self) -> Digest {
        let numbers = [self.kind as u32, self.newest].map(u32::to_le_bytes);
        let encoding = self.encoding.map(Encoding::digest);
        let encoding = encoding.as_ref().map_or(&[][..], |digest| &digest.0);
        let plans = Vec::from_iter(self.plans.iter().flat_map(|plan| plan.0));
        Digest::of_parts("covey accepts", &[numbers.as_flattened(), encoding, &plans])
    }

    /// How many versions a plan is behind, if it is among those accepted.
    pub fn staleness(&self, version: u32, plan: Digest) -> Option<u32> {
        let behind = self.newest.checked_sub(version)?;
        (*self.plans.get(behind as usize)? == plan).then_some(behind)
    }

    /// The terms' B and σ. Both are 0 without noise.
    pub fn bound_and_sigma(&self) -> (u64, u64) {
        let of = |encoding: Encoding| {
            encoding.noise().map(|noise| (noise.bound(encoding.layout().values), noise.sigma()))
        };
        self.encoding.and_then(of).unwrap_or((0, 0))
    }

    /// The most that the terms' `max_reports` can be. Exact tallies and statistics leave room in a
    /// lane for the largest cohort, and the sums of several such batches add up with no loss.
    pub fn most_reports(&self) -> u32 {
        if self.encoding.is_some() { MAX_REPORTS } else { MAX_CLIENTS }
    }
}
