//! The primitives to which ONNX operators are lowered.

use std::sync::Arc;

use super::{Func, IntFunc, Reduction, RowFunc, Rule, SlidingWindow};

/// A tensor: the position of the node that makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub usize);

#[derive(Clone)]
pub enum Op {
    /// A buffer that outlives the step, such as a parameter.
    Shared(usize),
    /// The batch's rows of a column of the data.
    Feed(usize),
    Constant(Arc<[f32]>),
    Reshape,
    Permute(Vec<usize>),
    /// Repeats axes of length 1.
    Broadcast,
    /// As many entries of an axis as the node's shape has.
    Slice {
        axis: usize,
        start: usize,
    },
    Concat {
        axis: usize,
    },
    /// Its argument, through which no gradient passes.
    Detach,
    /// Its argument, row-major in memory.
    Pack,
    /// One or two arguments, of the node's own shape.
    Map(Func),
    /// Reduces the axes on which the node's shape has length 1.
    Reduce(Reduction),
    Rows(RowFunc),
    /// `[batch, m, k]` times `[batch, k, n]`.
    MatMul,
    /// From the three parts of integers, as `[3, outer, len, inner]`, gives those of their running
    /// totals along `len`: as many of the last as the node's shape has.
    Scan(IntFunc),
    /// From a table `[outer, len, inner]` and indexes `[outer, count, inner]`, gives the entries
    /// that they name on the middle axis. A negative index counts from the end, and one that is
    /// out of range gives NaN.
    Take,
    /// The transpose of `Take`: adds each value of its first argument where the second says.
    Scatter,
    /// Lays out what each tap of the window sees, with zeros for the padding.
    Unfold(SlidingWindow),
    /// The transpose of `Unfold`.
    Fold(SlidingWindow),
    /// Its second result is where in its plane each maximum was.
    MaxPool(SlidingWindow),
    /// Adds each value of its first argument at the position that the second gives.
    Unpool(SlidingWindow),
    /// Numbers from 0 up to 1, which depend on nothing but the stream, their position and the
    /// three whole numbers of the argument.
    Noise {
        stream: u32,
    },
    /// From logits, labels and each row's share of the loss, gives the gradient of the logits.
    /// Its second result is `[rows, 2]`: the row's loss, and 1 if it was classified right.
    CrossEntropy,
    /// The second result of its argument.
    Second,
}

/// `target += scale * delta`, for a shared `target` and a scalar `scale`. Updates and descents are
/// the only writes that outlast a step, and all of them see the values from before any of them.
pub struct Update {
    pub target: Id,
    pub scale: Id,
    pub delta: Id,
}

/// An optimizer's step on one shared tensor.
pub struct Descent {
    pub rule: Rule,
    pub target: Id,
    /// One value for each [`Setting`](super::Setting).
    pub settings: Id,
    /// The gradient, and the shared tensor of moments. `Rule::Shrink` has neither.
    pub moments: Option<(Id, Id)>,
}
