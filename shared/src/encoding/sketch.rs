//! Compression that survives masking: it is linear, and the same for a whole cohort.
//!
//! A seeded subset of the trained values is sent. For a narrow ring it is first rotated, which
//! spreads its energy evenly, so that one range suits every lane (Konečný et al. 2016).

use std::ops::Range;

use zeroize::Zeroizing;

use crate::Digest;
use crate::secagg::Mask;
use crate::vector::{Segment, Sign, Width, hadamard};

/// Which of an update's values a cohort sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sketch {
    /// Public, and new for each cohort.
    pub seed: [u8; 16],
    /// How many of the trained values are sent.
    pub kept: u32,
    /// How many values are running statistics. An error could make a variance negative, so all of
    /// them are sent, in wide lanes.
    pub statistics: u32,
}

impl Sketch {
    /// Public random words, from the cipher that makes masks.
    fn words(self, purpose: &str, count: usize) -> impl Iterator<Item = u32> + use<> {
        let hash = Digest::of_parts(purpose, &[&self.seed]).0;
        let key = Zeroizing::new(std::array::from_fn(|i| hash[i]));
        let mut bytes = vec![0; 4 * count];
        let mut whole = Segment { offset: 0, width: Width::Bits32, bytes: &mut bytes };
        Mask { key, sign: Sign::Plus }.apply(&mut whole);
        (0..count).map(move |i| u32::from_le_bytes(bytes.as_chunks().0[i]))
    }

    /// Cuts the `trained` values into `kept` even runs, and draws one from each. Gives its place,
    /// and its run's length, by which it is multiplied to stand for the run without bias.
    pub(super) fn picks(self, trained: usize) -> impl Iterator<Item = (usize, usize)> {
        let start = move |run: u64| (run * trained as u64 / u64::from(self.kept)) as usize;
        (0..).zip(self.words("covey subset", self.kept as usize)).map(move |(run, word)| {
            let length = start(run + 1) - start(run);
            (start(run) + ((u64::from(word) * length as u64) >> 32) as usize, length)
        })
    }

    /// An orthogonal map. Two overlapping transforms cover a length that is no power of two, which
    /// padding would up to double.
    pub(super) fn rotate(self, values: &mut [f32]) {
        for (purpose, part) in passes(values.len()) {
            self.flip_signs(purpose, &mut values[part.clone()]);
            hadamard(&mut values[part]);
        }
    }

    #[cfg(feature = "server")]
    pub(super) fn rotate_back(self, values: &mut [f32]) {
        for (purpose, part) in passes(values.len()).into_iter().rev() {
            hadamard(&mut values[part.clone()]);
            self.flip_signs(purpose, &mut values[part]);
        }
    }

    fn flip_signs(self, purpose: &str, values: &mut [f32]) {
        let words = self.words(purpose, values.len().div_ceil(32));
        for (run, word) in values.chunks_mut(32).zip(words) {
            for (bit, value) in run.iter_mut().enumerate() {
                *value = f32::from_bits(value.to_bits() ^ (word >> bit << 31));
            }
        }
    }
}

/// The length of each transform. A rotated lane's deviation is at most the L2 norm over its root.
pub(crate) fn span(length: usize) -> usize {
    1 << length.max(1).ilog2()
}

fn passes(length: usize) -> [(&'static str, Range<usize>); 2] {
    [("covey first signs", 0..span(length)), ("covey last signs", length - span(length)..length)]
}

/// The places of an update's trained values, between its `statistics`.
pub(super) fn trained_places(
    length: usize,
    statistics: &[Range<usize>],
) -> impl Iterator<Item = usize> {
    let starts = [0].into_iter().chain(statistics.iter().map(|range| range.end));
    let ends = statistics.iter().map(|range| range.start).chain([length]);
    starts.zip(ends).flat_map(|(start, end)| start..end)
}

/// A linear hash, sent in a wide lane. The sum of the clients' hashes is the hash of the sum unless
/// a narrow lane wrapped around.
pub(super) fn checksum(lanes: impl Iterator<Item = i64>) -> i64 {
    const MULTIPLIER: i64 = 0x5851_f42d_4c95_7f2d;
    lanes.fold(0, |hash, lane| hash.wrapping_mul(MULTIPLIER).wrapping_add(lane))
}
