//! The primitives to which ONNX operators are lowered.

use std::sync::Arc;

use super::{Func, Id};

/// A window that slides over planes. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub channels: usize,
    pub images: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Before the first row and column. The padding after the last follows from `output`.
    pub pad: [usize; 2],
}

/// Channels come before images in the input as in these shapes, so that a convolution over a whole
/// batch is one matrix product, whose result is already in order for the next window.
impl Window {
    pub fn output_shape(&self) -> Vec<usize> {
        vec![self.channels, self.images, self.output[0], self.output[1]]
    }

    pub fn unfolded_shape(&self) -> Vec<usize> {
        let (kernel, output) = (self.kernel, self.output);
        vec![self.channels, kernel[0], kernel[1], self.images, output[0], output[1]]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    /// Equal maxima share the gradient.
    Max,
}

/// A function of each row, that is, along the last axis. `rows.wgsl` switches on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowFunc {
    Softmax = 0,
    /// Takes the softmax and its gradient.
    SoftmaxGradient = 1,
    /// Takes the rows and epsilon, and gives rows of mean 0 and variance 1. Its second result is
    /// the factor by which each row was scaled.
    Normalize = 2,
    /// Takes the normalized rows, their gradient and their factors.
    NormalizeGradient = 3,
}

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
    /// From a table `[outer, len, inner]` and indexes `[outer, count, inner]`, gives the entries
    /// that they name on the middle axis. A negative index counts from the end, and one that is
    /// out of range gives NaN.
    Take,
    /// The transpose of `Take`: adds each value of its first argument where the second says.
    Scatter,
    /// Lays out what each tap of the window sees, with zeros for the padding.
    Unfold(Window),
    /// The transpose of `Unfold`.
    Fold(Window),
    /// Its second result is where in its plane each maximum was.
    MaxPool(Window),
    /// Adds each value of its first argument at the position that the second gives.
    Unpool(Window),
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

/// `optimizer.wgsl` switches on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Only shrinks the weights. An [`Update`] adds the gradient afterwards.
    Shrink = 0,
    /// Keeps one moment for each weight.
    Momentum = 1,
    /// Keeps two: all the means, and then all the mean squares.
    Adam = 2,
}

/// The numbers that an optimizer's kernels read, in this order.
#[derive(Clone, Copy)]
pub enum Setting {
    /// Minus the learning rate.
    Rate,
    Momentum,
    /// The multiple of the weights that is added to their gradient.
    Decay,
    /// The factor on the weights before they move.
    Shrink,
    /// The factor on the gradient, which clips it.
    Clip,
    /// Adam's `1 - βᵗ`, for its two moments.
    FirstCorrection,
    SecondCorrection,
}

/// Adam's `1 - β` for its two moments, and its epsilon: PyTorch's defaults.
pub const ADAM_RATES: [f32; 2] = [0.1, 0.001];
pub const ADAM_EPSILON: f32 = 1e-8;

/// An optimizer's step on one shared tensor.
pub struct Descent {
    pub rule: Rule,
    pub target: Id,
    /// One value for each [`Setting`].
    pub settings: Id,
    /// The gradient, and the shared tensor of moments. `Rule::Shrink` has neither.
    pub moments: Option<(Id, Id)>,
}
