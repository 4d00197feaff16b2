//! The blobs that hold a version's weights, in the graph's parameter order: little-endian `f32`s,
//! or for a smaller download, blocks of 8 or 16 bits with a range each.

mod shape;

pub use shape::{Shape, Tensor};

/// A block's count and bits as `u16`s, and its offset and step as `f32`s.
const HEADER: usize = 12;

pub fn to_bytes(weights: &[f32]) -> Vec<u8> {
    weights.iter().flat_map(|weight| weight.to_le_bytes()).collect()
}

/// The number of weights is checked against the graph by whoever uses them.
pub fn from_bytes(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

/// Reads what [`Shape::quantize`] wrote. A corrupt blob gives no weights, which fits no graph.
pub fn from_blocks(mut bytes: &[u8]) -> Vec<f32> {
    let mut weights = Vec::new();
    while !bytes.is_empty() {
        let Some(rest) = read_block(bytes, &mut weights) else { return Vec::new() };
        bytes = rest;
    }
    weights
}

fn read_block<'a>(bytes: &'a [u8], weights: &mut Vec<f32>) -> Option<&'a [u8]> {
    let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
    let [count, bits] = [0, 1].map(|i| usize::from(u16::from_le_bytes(header.as_chunks().0[i])));
    let [offset, step] = [1, 2].map(|i| f64::from(f32::from_le_bytes(header.as_chunks().0[i])));
    let (block, rest) = rest.split_at_checked(count * (bits / 8))?;
    let real = |level: u16| (offset + f64::from(level) * step) as f32;
    match bits {
        8 => weights.extend(block.iter().map(|&level| real(level.into()))),
        16 => weights.extend(block.as_chunks().0.iter().map(|&b| real(u16::from_le_bytes(b)))),
        32 => weights.extend(from_bytes(block)),
        _ => return None,
    }
    Some(rest)
}
