//! A plan: the kernel calls and buffers of one step, which is all that a back end sees.

mod buffers;
mod emit;
mod fuse;
mod view;

use std::sync::Arc;

pub use emit::compile;

use crate::ir::{Func, Reduction, RowFunc, Rule, Window};

/// A buffer of `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// Belongs to the model, and keeps its values from step to step and from plan to plan.
    Shared(usize),
    /// Belongs to the plan.
    Local(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub slot: Slot,
    pub offset: usize,
}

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
    Unfold(Window),
    Fold(Window),
    MaxPool(Window),
    Unpool(Window),
    /// `a` is the logits, `b` the labels and `c` the rows' shares.
    CrossEntropy {
        rows: usize,
        classes: usize,
    },
}

/// Positions in [`Call::inputs`].
pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;
pub const GATE: usize = 3;
pub const SCALE: usize = 4;

/// No input is in the buffer that the call writes.
#[derive(Clone, Debug)]
pub struct Call {
    pub kernel: Kernel,
    pub inputs: [Option<Place>; 5],
    pub out: Place,
}

#[derive(Clone)]
pub enum Local {
    /// This many values, which a step writes before it reads them.
    Scratch(usize),
    Constant(Arc<[f32]>),
}

impl Local {
    pub fn len(&self) -> usize {
        match self {
            Self::Scratch(len) => *len,
            Self::Constant(values) => values.len(),
        }
    }
}

/// Before each step, the batch's rows of a column of the data are copied into a local buffer.
#[derive(Clone, Copy)]
pub struct Feed {
    pub column: usize,
    pub local: usize,
}

#[derive(Clone, Default)]
pub struct Plan {
    pub locals: Vec<Local>,
    pub feeds: Vec<Feed>,
    pub calls: Vec<Call>,
    /// The local buffers at whose starts the results lie, row-major.
    pub results: Vec<usize>,
}

impl Plan {
    /// The values in its local buffers.
    pub fn memory(&self) -> u64 {
        self.locals.iter().map(|local| local.len() as u64).sum()
    }

    /// The multiply-adds, or the like, of one step.
    pub fn work(&self) -> u64 {
        let product =
            |lens: &[usize]| lens.iter().fold(1u64, |n, &len| n.saturating_mul(len as u64));
        let work = |call: &Call| match &call.kernel {
            Kernel::Map(_, axes) | Kernel::Reduce(_, axes) | Kernel::Copy(axes) => {
                axes.iter().map(|axis| axis.len as u64).product()
            }
            Kernel::MatMul(p) => product(&[p.batch, p.m, p.n, p.k]),
            Kernel::Unfold(w) | Kernel::Fold(w) | Kernel::MaxPool(w) | Kernel::Unpool(w) => {
                product(&w.unfolded_shape())
            }
            Kernel::Rows { rows, len, .. } | Kernel::CrossEntropy { rows, classes: len } => {
                product(&[*rows, *len])
            }
            Kernel::Take(l) | Kernel::Scatter(l) => product(&[l.outer, l.count, l.inner]),
            Kernel::Noise { len, .. } | Kernel::Moments(_, len) | Kernel::Descend(_, len) => {
                *len as u64
            }
        };
        self.calls.iter().map(work).fold(0, u64::saturating_add)
    }
}
