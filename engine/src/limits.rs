//! The sizes past which a model is refused. They keep every index within 32 bits.

use crate::error::{Result, ensure};

/// Bytes in a file, and in all the tensors that it keeps in other files.
pub const FILE_BYTES: usize = 1 << 29;
/// Protobuf fields in a file, each of which can decode to a few hundred bytes.
pub const FIELDS: usize = 1 << 19;
pub const NODES: usize = 20_000;
/// Primitives in one step, with recurrent layers unrolled and the gradients included.
pub const PRIMITIVES: usize = 1 << 18;
pub const PARAMETERS: usize = 1 << 26;
/// In a model with no graph, which must be stored within [`FIELDS`].
#[cfg(not(target_arch = "wasm32"))]
pub const TENSORS: usize = 30_000;
pub const RANK: usize = covey_kernels::RANK;
/// Values in one tensor, and in all the buffers of one plan.
pub const VALUES: usize = 1 << 28;
/// Values that constant folding may produce for one plan.
pub const FOLDED: usize = 1 << 22;
/// A node with more results than this is computed by each step, and not folded.
pub const FOLDED_AT_ONCE: usize = 1 << 16;
/// Multiply-adds in one run of a plan.
pub const WORK: u64 = 1 << 38;
/// Tensors hold integers as `f32`, which is exact up to here.
pub const WHOLE: usize = 1 << 24;

/// The number of values in a tensor of this shape, if the shape is within the limits.
#[inline(never)]
pub fn values(shape: &[usize]) -> Result<usize> {
    let rank = shape.len();
    ensure!(rank <= RANK, "a tensor has {rank} axes, and the limit is {RANK}");
    // An empty axis does not excuse the others, whose products are used as strides.
    let bound = shape.iter().fold(1usize, |all, &len| all.saturating_mul(len.max(1)));
    ensure!(bound <= VALUES, "a tensor of shape {shape:?} is past the limit of {VALUES} values");
    Ok(shape.iter().product())
}

/// Reads a shape as ONNX writes it.
pub fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    let rank = dims.len();
    ensure!(rank <= RANK, "a tensor has {rank} axes, and the limit is {RANK}");
    ensure!(dims.iter().all(|&len| len >= 0), "the shape {dims:?} has a negative length");
    let shape: Vec<usize> =
        dims.iter().map(|&len| usize::try_from(len).unwrap_or(usize::MAX)).collect();
    values(&shape)?;
    Ok(shape)
}
