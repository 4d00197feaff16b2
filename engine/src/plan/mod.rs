//! A plan: the kernel calls and buffers of one step, which is all that a back end sees.

mod buffers;
mod emit;
mod fuse;
mod view;

use std::sync::Arc;

pub use covey_kernels::{A, Axis, B, C, GATE, Kernel, Lookup, Product, SCALE, Scan};
pub use emit::compile;

/// A buffer of `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// Belongs to the model, and keeps its values from step to step and from plan to plan.
    Shared(usize),
    /// Belongs to the plan.
    Local(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct SlotOffset {
    pub slot: Slot,
    pub offset: usize,
}

/// No input is in the buffer that the call writes.
#[derive(Clone, Debug)]
pub struct Call {
    pub kernel: Kernel,
    pub inputs: [Option<SlotOffset>; 5],
    pub out: SlotOffset,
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
            Kernel::Scan(s) => product(&[s.outer, s.len, s.inner]),
            Kernel::Take(l) | Kernel::Scatter(l) => product(&[l.outer, l.count, l.inner]),
            Kernel::Noise { len, .. } | Kernel::Moments(_, len) | Kernel::Descend(_, len) => {
                *len as u64
            }
        };
        self.calls.iter().map(work).fold(0, u64::saturating_add)
    }
}
