//! The rotation that spreads an update's energy over all of its lanes.

/// Floats that fit in any first-level cache.
const CACHED_VALUES: usize = 4096;

/// The normalized Walsh–Hadamard transform, which is its own inverse.
#[inline(never)] // As `Segment::combine`.
pub fn hadamard(values: &mut [f32]) {
    let norm = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= norm);
    butterflies(values);
}

/// Depth first, so that most passes run in the cache.
fn butterflies(values: &mut [f32]) {
    let mut half = 1;
    if values.len() > CACHED_VALUES {
        half = values.len() / 2;
        values.chunks_mut(half).for_each(butterflies);
    }
    while half < values.len() {
        for pair in values.chunks_exact_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
        half *= 2;
    }
}
