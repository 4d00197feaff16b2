//! What the hardware kernels share. All of it is inlined into them, and so uses their features.

use crate::vector::{BLOCK, Segment, Sign, combine};

/// The AES-128 key schedule (FIPS 197, section 5.2), as little-endian words.
#[inline(always)]
pub fn round_keys(key: &[u8; 16], sub_word: impl Fn(u32) -> u32) -> [[u32; 4]; 11] {
    const ROUND_CONSTANTS: [u32; 10] = [1, 2, 4, 8, 16, 32, 64, 128, 0x1b, 0x36];
    let mut keys = [std::array::from_fn(|i| u32::from_le_bytes(key.as_chunks().0[i])); 11];
    for (round, constant) in ROUND_CONSTANTS.into_iter().enumerate() {
        let mut word = sub_word(keys[round][3].rotate_right(8)) ^ constant;
        keys[round + 1] = keys[round].map(|above| {
            word ^= above;
            word
        });
    }
    keys
}

/// Combines the segment with keystream that never leaves the registers. `keystream` gives `N`
/// bytes from the block with that number.
#[inline(always)]
pub fn apply<const N: usize>(
    segment: &mut Segment<'_>,
    sign: Sign,
    keystream: impl Fn(u32) -> [u8; N],
) {
    let mut block = (segment.offset / BLOCK) as u32;
    let (batches, rest) = segment.bytes.as_chunks_mut::<N>();
    for batch in batches {
        combine(batch, &keystream(block), segment.width, sign);
        block += (N / BLOCK) as u32;
    }
    combine(rest, &keystream(block), segment.width, sign);
}
