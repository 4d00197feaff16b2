//! The tape on which a step is recorded as primitives.
//!
//! Every tensor is `f32` with a fixed shape. A node comes after its arguments, and is never
//! changed: differentiation only appends. Shapes are checked here, so nothing later has to.
//!
//! Planning calls the small helpers here, in `lower/node.rs` and in `plan` from hundreds of places.
//! They are `inline(never)` because their copies would add 14 kB to the gzipped wasm.

mod bounds;
mod composite;
mod gradient;
mod integers;
mod op;

use std::collections::HashMap;

pub use bounds::Bounds;
pub use covey_kernels::integers::IntFunc;
pub use covey_kernels::{ADAM_RATES, Func, Reduction, RowFunc, Rule, Setting, SlidingWindow};
pub use op::{Descent, Id, Op, Update};

use crate::error::{Result, ensure};
use crate::limits;

pub struct Node {
    pub op: Op,
    pub args: Vec<Id>,
    pub shape: Vec<usize>,
    /// These two mean something only for [integers].
    bounds: Bounds,
    parts: Option<[Id; 3]>,
}

#[derive(Default)]
pub struct Tape {
    pub nodes: Vec<Node>,
    /// By their bits, so that each number has one buffer however often it is used.
    scalars: HashMap<usize, usize>,
}

impl Tape {
    /// Appends a node. The caller answers for `shape` agreeing with the arguments.
    pub fn push(&mut self, op: Op, args: &[Id], shape: Vec<usize>) -> Result<Id> {
        ensure!(limits::values(&shape)? > 0, "a tensor of shape {shape:?} is empty");
        let (bounds, parts) = self.follow(&op, args, &shape)?;
        let limit = limits::PRIMITIVES;
        ensure!(self.nodes.len() < limit, "a step is past the limit of {limit} operations");
        self.nodes.push(Node { op, args: args.to_vec(), shape, bounds, parts });
        Ok(Id(self.nodes.len() - 1))
    }

    #[inline(never)]
    pub fn shape(&self, x: Id) -> Vec<usize> {
        self.nodes[x.0].shape.clone()
    }

    #[inline(never)]
    pub fn len(&self, x: Id) -> usize {
        self.nodes[x.0].shape.iter().product()
    }

    pub fn scalar(&mut self, value: f32) -> Result<Id> {
        let bits = value.to_bits() as usize;
        if let Some(&index) = self.scalars.get(&bits) {
            return Ok(Id(index));
        }
        let id = self.push(Op::Constant([value].into()), &[], Vec::new())?;
        self.scalars.insert(bits, id.0);
        Ok(id)
    }

    #[inline(never)]
    pub fn filled(&mut self, value: f32, shape: &[usize]) -> Result<Id> {
        let value = self.scalar(value)?;
        self.broadcast(value, shape)
    }

    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Result<Id> {
        let old = self.shape(x);
        ensure!(
            limits::values(shape)? == self.len(x),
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
        if order.is_sorted() {
            return Ok(x);
        }
        let shape = order.iter().map(|&axis| old[axis]).collect();
        self.push(Op::Permute(order.to_vec()), &[x], shape)
    }

    pub fn swap(&mut self, x: Id, a: usize, b: usize) -> Result<Id> {
        let mut order = Vec::from_iter(0..self.shape(x).len());
        order.swap(a, b);
        self.permute(x, &order)
    }

    /// Transposes each matrix of a `[batch, m, n]` tensor.
    #[inline(never)]
    pub fn transpose(&mut self, x: Id) -> Result<Id> {
        self.permute(x, &[0, 2, 1])
    }

    pub fn broadcast(&mut self, x: Id, shape: &[usize]) -> Result<Id> {
        let old = self.shape(x);
        ensure!(broadcast(&old, shape)? == shape, "shape {old:?} does not broadcast to {shape:?}");
        let padded = with_rank(&old, shape.len());
        let x = self.reshape(x, &padded)?;
        if padded == shape { Ok(x) } else { self.push(Op::Broadcast, &[x], shape.to_vec()) }
    }

    pub fn slice(&mut self, x: Id, axis: usize, start: usize, len: usize) -> Result<Id> {
        let mut shape = self.shape(x);
        ensure!(start + len <= shape[axis], "a slice reaches past axis {axis} of {shape:?}");
        if len == shape[axis] {
            return Ok(x);
        }
        shape[axis] = len;
        self.push(Op::Slice { axis, start }, &[x], shape)
    }

    /// There is at least one part.
    pub fn concat(&mut self, parts: &[Id], axis: usize) -> Result<Id> {
        let mut shape = self.shape(parts[0]);
        let mut total = 0usize;
        for &part in parts {
            let own = self.shape(part);
            shape[axis] = own.get(axis).copied().unwrap_or(0);
            ensure!(own == shape, "shapes {shape:?} and {own:?} cannot be joined on axis {axis}");
            total = total.saturating_add(shape[axis]);
        }
        shape[axis] = total;
        if let [only] = parts { Ok(*only) } else { self.push(Op::Concat { axis }, parts, shape) }
    }

    #[inline(never)]
    pub fn detach(&mut self, x: Id) -> Result<Id> {
        self.push(Op::Detach, &[x], self.shape(x))
    }

    /// What `x` repeats, if it is a broadcast: a function of it need not be computed many times.
    pub fn unrepeated(&self, mut x: Id) -> Id {
        while let Op::Broadcast = self.nodes[x.0].op {
            x = self.nodes[x.0].args[0];
        }
        x
    }

    /// The number that fills `x`, where that is plain to see.
    pub fn uniform(&self, x: Id) -> Option<f32> {
        let mut node = &self.nodes[x.0];
        for _ in 0..limits::RANK {
            match &node.op {
                Op::Constant(values) if values.len() == 1 => return Some(values[0]),
                Op::Reshape | Op::Broadcast | Op::Slice { .. } | Op::Detach => {
                    node = &self.nodes[node.args[0].0]
                }
                _ => break,
            }
        }
        None
    }

    pub fn unary(&mut self, func: Func, x: Id) -> Result<Id> {
        let core = self.unrepeated(x);
        let y = self.push(Op::Map(func), &[core], self.shape(core))?;
        self.broadcast(y, &self.shape(x))
    }

    /// Broadcasts as NumPy does.
    pub fn binary(&mut self, func: Func, a: Id, b: Id) -> Result<Id> {
        let whole = broadcast(&self.shape(a), &self.shape(b))?;
        let (a, b) = (self.unrepeated(a), self.unrepeated(b));
        let shape = broadcast(&self.shape(a), &self.shape(b))?;
        let args = [self.broadcast(a, &shape)?, self.broadcast(b, &shape)?];
        let y = self.push(Op::Map(func), &args, shape)?;
        self.broadcast(y, &whole)
    }

    #[inline(never)]
    pub fn with_scalar(&mut self, func: Func, a: Id, b: f32) -> Result<Id> {
        let b = self.scalar(b)?;
        self.binary(func, a, b)
    }

    #[inline(never)]
    pub fn scalar_with(&mut self, func: Func, a: f32, b: Id) -> Result<Id> {
        let a = self.scalar(a)?;
        self.binary(func, a, b)
    }

    #[inline(never)]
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

#[inline(never)]
pub fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank - shape.len()], shape].concat()
}

/// The values before, along and after an axis.
#[inline(never)]
pub fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}
