//! What a sum shows of the [sizes](super::sizes) of its updates.

use serde::{Deserialize, Serialize};

use super::sizes::{BINS, BINS_PER_LANE, LANES, top_of};

/// How many clients had a size in each bin: of the trained values, and then of the statistics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Histograms(Vec<u32>);

impl Histograms {
    /// `None` unless each of the `clients` is in them once.
    pub(super) fn read(lanes: impl Iterator<Item = i64>, clients: u32) -> Option<Self> {
        let counts = |lane: i64| (0..BINS_PER_LANE).map(move |at| (lane >> (16 * at)) as u16);
        let counts = Vec::from_iter(lanes.take(LANES).flat_map(counts).map(u32::from));
        let is_whole = counts.chunks(BINS).all(|part| part.iter().sum::<u32>() == clients);
        is_whole.then_some(Self(counts))
    }

    pub(super) fn add(self, other: Self) -> Self {
        Self(self.0.into_iter().zip(other.0).map(|(own, other)| own + other).collect())
    }

    /// A part's bins, each with its count. An update that changed nothing says nothing of the scale.
    fn bins(&self, part: usize) -> impl Iterator<Item = (usize, u32)> {
        self.0.iter().copied().skip(part * BINS).take(BINS).enumerate().skip(1)
    }

    pub(super) fn count_from(&self, part: usize, size: f64) -> u32 {
        self.bins(part).filter(|&(bin, _)| top_of(bin - 1) >= size).map(|(_, count)| count).sum()
    }

    /// Rounded up to its bin's top. Of two middle ones, the smaller.
    pub(super) fn median(&self, part: usize) -> f64 {
        let (all, mut seen) = (self.count_from(part, 0.0), 0);
        let middle = self.bins(part).find(|(_, count)| {
            seen += count;
            2 * seen >= all
        });
        middle.map_or(0.0, |(bin, _)| top_of(bin))
    }
}
