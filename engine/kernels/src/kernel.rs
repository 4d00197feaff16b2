//! What each kernel is asked to do, on either back end.

use crate::Func;
use crate::integers::Scan;

/// The most axes that a tensor may have.
pub const RANK: usize = 8;

/// One loop over two tensors.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub len: usize,
    pub strides: [usize; 2],
}

/// `out = finish(a × b + c)`, where `finish` applies Relu if asked and then zeroes whatever
/// the gate, if any, has at or below 0. With a scale it is `out += scale * (a × b)` instead.
/// Strides are by batch, row and column.
#[derive(Clone, Copy, Debug, Default)]
pub struct Product {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: [usize; 3],
    pub b: [usize; 3],
    pub c: [usize; 3],
    pub gate: [usize; 3],
    pub out: [usize; 3],
    pub relu: bool,
}

/// Indexes `[outer, count, inner]` into the middle axis of a table `[outer, len, inner]`.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    pub count: usize,
    /// Those of the indexes, which are `b`.
    pub strides: [usize; 3],
}

/// Tensors are row-major unless strides are given. A second result follows the first in `out`.
#[derive(Clone, Debug)]
pub enum Kernel {
    /// The strides are those of `a` and `b`.
    Map(Func, Vec<Axis>),
    /// The strides are those of `a` and `out`, where 0 marks a reduced axis. With a scale, a sum
    /// is `out += scale * sum`.
    Reduce(Reduction, Vec<Axis>),
    /// The strides are those of `a` and `out`, the rest of which is left as it is.
    Copy(Vec<Axis>),
    Rows {
        func: RowFunc,
        rows: usize,
        len: usize,
    },
    MatMul(Product),
    Scan(Scan),
    Take(Lookup),
    /// With a scale it is `out += scale * sums`, which touches only the entries that are named.
    Scatter(Lookup),
    Noise {
        stream: u32,
        len: usize,
    },
    /// Updates the moments of `len` weights from the gradient `a`, the weights `b` and the
    /// settings `c`.
    Moments(Rule, usize),
    /// Moves that many weights by the moments `a` and the settings `c`.
    Descend(Rule, usize),
    Unfold(SlidingWindow),
    Fold(SlidingWindow),
    MaxPool(SlidingWindow),
    Unpool(SlidingWindow),
    /// `a` is the logits, `b` the labels and `c` the rows' shares.
    CrossEntropy {
        rows: usize,
        classes: usize,
    },
}

/// Positions among a kernel's inputs.
pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;
pub const GATE: usize = 3;
pub const SCALE: usize = 4;

/// A window that slides over planes. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub struct SlidingWindow {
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
impl SlidingWindow {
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
    /// Gives zeros, and not NaN, for a row that is all minus infinity.
    MaskedSoftmax = 4,
}

/// `optimizer.wgsl` switches on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Only shrinks the weights. Another kernel adds the gradient afterwards.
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
