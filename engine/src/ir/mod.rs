//! The primitives to which ONNX operators are lowered, and the tape that records them.
//!
//! Every tensor is `f32` with a fixed shape. A node comes after its arguments, and is never
//! changed: differentiation only appends. Shapes are checked here, so nothing later has to.

mod func;
mod gradient;

use std::sync::Arc;

pub use func::Func;

use crate::error::{Result, ensure};
use crate::limits;

/// A tensor: the position of the node that makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub usize);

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
    /// Passes no gradient: it serves to shift exponents, which does not change a softmax.
    Max,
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
    /// One or two arguments, of the node's own shape.
    Map(Func),
    /// Reduces the axes on which the node's shape has length 1.
    Reduce(Reduction),
    /// `[batch, m, k]` times `[batch, k, n]`.
    MatMul,
    /// Lays out what each tap of the window sees, with zeros for the padding.
    Unfold(Window),
    /// The transpose of `Unfold`.
    Fold(Window),
    /// Its second result is where in its plane each maximum was.
    MaxPool(Window),
    /// Adds each value of its first argument at the position that the second gives.
    Unpool(Window),
    /// From logits, labels and each row's share of the loss, gives the gradient of the logits.
    /// Its second result is `[rows, 2]`: the row's loss, and 1 if it was classified right.
    CrossEntropy,
    /// The second result of its argument.
    Second,
}

pub struct Node {
    pub op: Op,
    pub args: Vec<Id>,
    pub shape: Vec<usize>,
}

/// `target += scale * delta`, for a shared `target` and a scalar `scale`. Updates are the only
/// writes that outlast a step, and all of them see the values from before any of them.
pub struct Update {
    pub target: Id,
    pub scale: Id,
    pub delta: Id,
}

#[derive(Default)]
pub struct Tape {
    pub nodes: Vec<Node>,
}

impl Tape {
    /// Appends a node. The caller answers for `shape` agreeing with the arguments.
    pub fn push(&mut self, op: Op, args: &[Id], shape: Vec<usize>) -> Result<Id> {
        ensure!(limits::values(&shape)? > 0, "a tensor of shape {shape:?} is empty");
        self.nodes.push(Node { op, args: args.to_vec(), shape });
        Ok(Id(self.nodes.len() - 1))
    }

    pub fn shape(&self, x: Id) -> Vec<usize> {
        self.nodes[x.0].shape.clone()
    }

    pub fn scalar(&mut self, value: f32) -> Result<Id> {
        self.push(Op::Constant([value].into()), &[], Vec::new())
    }

    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Result<Id> {
        let old = self.shape(x);
        ensure!(
            limits::values(shape)? == limits::values(&old)?,
            "shape {old:?} cannot be reshaped to {shape:?}"
        );
        if old == shape { Ok(x) } else { self.push(Op::Reshape, &[x], shape.to_vec()) }
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn permute(&mut self, x: Id, order: &[usize]) -> Result<Id> {
        let old = self.shape(x);
        ensure!(
            order.len() == old.len() && (0..old.len()).all(|axis| order.contains(&axis)),
            "{order:?} is not an order for the axes of shape {old:?}"
        );
        let shape = order.iter().map(|&axis| old[axis]).collect();
        self.push(Op::Permute(order.to_vec()), &[x], shape)
    }

    pub fn broadcast(&mut self, x: Id, shape: &[usize]) -> Result<Id> {
        let old = self.shape(x);
        ensure!(broadcast(&old, shape)? == shape, "shape {old:?} does not broadcast to {shape:?}");
        let padded = with_rank(&old, shape.len());
        let x = self.reshape(x, &padded)?;
        if padded == shape { Ok(x) } else { self.push(Op::Broadcast, &[x], shape.to_vec()) }
    }

    pub fn unary(&mut self, func: Func, x: Id) -> Result<Id> {
        self.push(Op::Map(func), &[x], self.shape(x))
    }

    /// Broadcasts as NumPy does.
    pub fn binary(&mut self, func: Func, a: Id, b: Id) -> Result<Id> {
        let shape = broadcast(&self.shape(a), &self.shape(b))?;
        let args = [self.broadcast(a, &shape)?, self.broadcast(b, &shape)?];
        self.push(Op::Map(func), &args, shape)
    }

    pub fn with_scalar(&mut self, func: Func, a: Id, b: f32) -> Result<Id> {
        let b = self.scalar(b)?;
        self.binary(func, a, b)
    }

    pub fn scale(&mut self, x: Id, factor: f32) -> Result<Id> {
        if factor == 1.0 { Ok(x) } else { self.with_scalar(Func::Mul, x, factor) }
    }

    /// Keeps the reduced axes, with length 1.
    pub fn reduce(&mut self, reduction: Reduction, x: Id, axes: &[usize]) -> Result<Id> {
        let mut shape = self.shape(x);
        if axes.iter().all(|&axis| shape[axis] == 1) {
            return Ok(x);
        }
        axes.iter().for_each(|&axis| shape[axis] = 1);
        self.push(Op::Reduce(reduction), &[x], shape)
    }

    pub fn matmul(&mut self, a: Id, b: Id) -> Result<Id> {
        let (left, right) = (self.shape(a), self.shape(b));
        ensure!(
            left.len() == 3 && right.len() == 3 && left[0] == right[0] && left[2] == right[1],
            "matrices of shapes {left:?} and {right:?} cannot be multiplied"
        );
        self.push(Op::MatMul, &[a, b], vec![left[0], left[1], right[2]])
    }

    /// Transposes each matrix of a `[batch, m, n]` tensor.
    pub fn transpose(&mut self, x: Id) -> Result<Id> {
        self.permute(x, &[0, 2, 1])
    }
}

/// The shape to which two shapes broadcast.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let rank = a.len().max(b.len());
    let mut shape = with_rank(a, rank);
    for (len, other) in shape.iter_mut().zip(with_rank(b, rank)) {
        ensure!(
            *len == other || *len == 1 || other == 1,
            "shapes {a:?} and {b:?} do not broadcast"
        );
        if *len == 1 {
            *len = other;
        }
    }
    limits::values(&shape)?;
    Ok(shape)
}

fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank - shape.len()], shape].concat()
}
