//! Where a model's tensors lie among its weights, and the smaller download that the aggregator
//! makes of them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

const BLOCK_VALUES: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    pub range: Range<usize>,
    /// Whether it is a running statistic, which is averaged and not trained.
    pub statistic: bool,
}

/// Where each tensor lies among the weights, in ascending order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shape(pub Vec<Tensor>);

impl Shape {
    /// Of a task that has no model.
    pub const NONE: Self = Self(Vec::new());

    /// One trained tensor.
    pub fn flat(length: usize) -> Self {
        Self(vec![Tensor { range: 0..length, statistic: false }])
    }

    #[allow(clippy::len_without_is_empty, reason = "a model has at least one weight")]
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |tensor| tensor.range.end)
    }

    pub fn statistics(&self) -> Vec<Range<usize>> {
        self.0.iter().filter(|each| each.statistic).map(|each| each.range.clone()).collect()
    }

    /// Rounds to 8 or 16 `bits`. No block spans two tensors, whose scales may be far apart, and
    /// running statistics stay exact.
    pub fn quantize(&self, weights: &[f32], bits: u8) -> Vec<u8> {
        let mut blob = Vec::new();
        for tensor in &self.0 {
            for block in weights[tensor.range.clone()].chunks(BLOCK_VALUES) {
                write_block(block, if tensor.statistic { 32 } else { bits }, &mut blob);
            }
        }
        blob
    }
}

fn write_block(block: &[f32], bits: u8, blob: &mut Vec<u8>) {
    blob.extend([block.len() as u16, bits.into()].map(u16::to_le_bytes).as_flattened());
    if bits == 32 {
        blob.extend([0; 8].into_iter().chain(super::to_bytes(block)));
        return;
    }
    let low = block.iter().copied().fold(f32::MAX, f32::min);
    let high = block.iter().copied().fold(f32::MIN, f32::max);
    let levels = f64::from((1u32 << bits) - 1);
    let step = ((f64::from(high) - f64::from(low)) / levels) as f32;
    blob.extend(super::to_bytes(&[low, step]));
    for &weight in block {
        // A block of equal weights gives NaN here, which the cast makes 0.
        let level = ((f64::from(weight) - f64::from(low)) / f64::from(step)).round();
        let level = level.clamp(0.0, levels) as u16;
        blob.extend(&level.to_le_bytes()[..usize::from(bits / 8)]);
    }
}
