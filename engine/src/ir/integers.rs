//! Integers on a tape of floats.
//!
//! A tensor of integers holds the float nearest to each. That is all that an index, a cast or a
//! comparison with a small number needs. Each node has bounds on its values, and where those pass
//! what a float holds exactly, it also has three tensors of parts from which [`Op::Scan`] computes
//! in 64 bits. Planning drops the parts that nothing reads.

use covey_kernels::integers::split;

use super::{Bounds, Func, Id, IntFunc, Op, Reduction, Tape, around, broadcast};
use crate::error::Result;
use crate::limits;

impl Tape {
    /// The bounds and the parts of a new node. One that only moves values moves their parts too.
    pub(super) fn follow(
        &mut self,
        op: &Op,
        args: &[Id],
        shape: &[usize],
    ) -> Result<(Bounds, Option<[Id; 3]>)> {
        let (moved, mut bounds) = match op {
            Op::Concat { .. } => (args, self.bounds(args[0])),
            Op::Reshape | Op::Permute(_) | Op::Broadcast | Op::Slice { .. } | Op::Take => {
                (&args[..1], self.bounds(args[0]))
            }
            Op::Map(Func::Gate | Func::Unless) => (&args[..1], Bounds::ZERO),
            Op::Map(Func::Less | Func::AtMost | Func::Equal) => (&[][..], Bounds::BOOLEAN),
            Op::Map(Func::Sign) => (&[][..], Bounds(-1.0, 1.0)),
            Op::Constant(all) if all.len() == 1 => (&[][..], Bounds(all[0].into(), all[0].into())),
            _ => (&[][..], Bounds::ANY),
        };
        moved.iter().for_each(|&arg| bounds = bounds.or(self.bounds(arg)));
        if !moved.iter().any(|&arg| self.is_rounded(arg)) {
            return Ok((bounds, None));
        }
        let mut parts = [Id(0); 3];
        for (which, part) in parts.iter_mut().enumerate() {
            let mut args = args.to_vec();
            for arg in &mut args[..moved.len()] {
                *arg = self.part(*arg, which)?;
            }
            *part = self.push(op.clone(), &args, shape.to_vec())?;
        }
        Ok((bounds, Some(parts)))
    }

    #[inline(never)]
    pub fn bounds(&self, x: Id) -> Bounds {
        self.nodes[x.0].bounds
    }

    /// Says what the caller knows of a node that it has just made.
    #[inline(never)]
    pub fn within(&mut self, x: Id, bounds: Bounds) -> Id {
        self.nodes[x.0].bounds = bounds;
        x
    }

    /// Whether the floats of `x` may differ from its integers.
    #[inline(never)]
    pub fn is_rounded(&self, x: Id) -> bool {
        self.nodes[x.0].parts.is_some()
    }

    /// One of the three floats that [`split`] gives, for each value.
    pub fn part(&mut self, x: Id, which: usize) -> Result<Id> {
        match self.nodes[x.0].parts {
            Some(parts) => Ok(parts[which]),
            None if which == 0 => Ok(x),
            None => self.filled(0.0, &self.shape(x)),
        }
    }

    /// The parts go on a node of their own, since `nearest` may be shared, or be one of them.
    fn with_parts(&mut self, nearest: Id, parts: [Id; 3], bounds: Bounds) -> Result<Id> {
        let x = self.detach(nearest)?;
        self.nodes[x.0].parts = (!bounds.fit_floats()).then_some(parts);
        Ok(self.within(x, bounds))
    }

    /// A constant. With one value, that fills the shape.
    pub fn integers(&mut self, values: &[i64], shape: &[usize]) -> Result<Id> {
        let mut bounds = Bounds(f64::MAX, f64::MIN);
        values.iter().for_each(|&value| bounds = bounds.or(Bounds(value as f64, value as f64)));
        let mut part = |which: usize| match values {
            &[value] => self.filled(split(value)[which], shape),
            _ => {
                let floats = values.iter().map(|&value| split(value)[which]).collect();
                self.push(Op::Constant(floats), &[], shape.to_vec())
            }
        };
        let nearest = part(0)?;
        if bounds.fit_floats() {
            return Ok(self.within(nearest, bounds));
        }
        let parts = [nearest, part(1)?, part(2)?];
        self.with_parts(nearest, parts, bounds)
    }

    /// The sum of two tensors of which one is always 0.
    pub(super) fn either(&mut self, a: Id, b: Id) -> Result<Id> {
        let (sum, bounds) = (self.binary(Func::Add, a, b)?, self.bounds(a).or(self.bounds(b)));
        if !self.is_rounded(a) && !self.is_rounded(b) {
            return Ok(self.within(sum, bounds));
        }
        let mut parts = [sum; 3];
        for (which, part) in parts.iter_mut().enumerate() {
            let (a, b) = (self.part(a, which)?, self.part(b, which)?);
            *part = self.binary(Func::Add, a, b)?;
        }
        self.with_parts(sum, parts, bounds)
    }

    /// The parts of the last `kept` running totals along the middle axis of three.
    fn scan(&mut self, func: IntFunc, x: Id, kept: usize, shape: &[usize]) -> Result<[Id; 3]> {
        let mut own = [&[1], &self.shape(x)[..]].concat();
        let x = self.reshape(x, &own)?;
        let mut parts = [self.part(x, 0)?, self.part(x, 1)?, self.part(x, 2)?];
        let stacked = self.concat(&parts, 0)?;
        (own[0], own[2]) = (3, kept);
        let totals = self.push(Op::Scan(func), &[stacked], own)?;
        for (which, part) in parts.iter_mut().enumerate() {
            let slice = self.slice(totals, 0, which, 1)?;
            *part = self.reshape(slice, shape)?;
        }
        Ok(parts)
    }

    /// Like [`Tape::binary`], for integers.
    pub fn exact(&mut self, func: IntFunc, a: Id, b: Id) -> Result<Id> {
        let bounds = self.bounds(a).after(func, self.bounds(b));
        let are_floats = !self.is_rounded(a) && !self.is_rounded(b);
        // One operation on exact floats gives the float nearest to its result.
        let rounds_once = are_floats && bounds != Bounds::ANY;
        let (float, chooses) = match func {
            IntFunc::Add if rounds_once => (Some(Func::Add), false),
            IntFunc::Sub if rounds_once => (Some(Func::Sub), false),
            IntFunc::Mul if rounds_once => (Some(Func::Mul), false),
            IntFunc::Max => (Some(Func::Max), are_floats),
            IntFunc::Min => (Some(Func::Min), are_floats),
            _ => (None, false),
        };
        let nearest = float.map(|func| self.binary(func, a, b)).transpose()?;
        if let Some(y) = nearest.filter(|_| chooses || bounds.fit_floats()) {
            return Ok(self.within(y, bounds));
        }
        let (shape, mut pair) = (broadcast(&self.shape(a), &self.shape(b))?, [a, b]);
        for x in &mut pair {
            let spread = self.broadcast(*x, &shape)?;
            *x = self.reshape(spread, &[1, 1, self.len(spread)])?;
        }
        let pair = self.concat(&pair, 1)?;
        let parts = self.scan(func, pair, 1, &shape)?;
        self.with_parts(nearest.unwrap_or(parts[0]), parts, bounds)
    }

    #[inline(never)]
    pub fn exact_with(&mut self, func: IntFunc, a: Id, b: i64) -> Result<Id> {
        let b = self.integers(&[b], &[])?;
        self.exact(func, a, b)
    }

    /// Applies `func` along an axis, and gives each running total, or only the last.
    pub fn exact_along(&mut self, func: IntFunc, x: Id, axis: usize, all: bool) -> Result<Id> {
        let (mut shape, own) = (self.shape(x), self.bounds(x));
        let (bounds, float) = match func {
            IntFunc::Add => {
                let bounds = own.after(IntFunc::Mul, Bounds(1.0, shape[axis] as f64));
                (bounds, bounds.fit_floats().then_some(Reduction::Sum))
            }
            IntFunc::Max => (own, (!self.is_rounded(x)).then_some(Reduction::Max)),
            IntFunc::Min => (own, None),
            _ => (Bounds::ANY, None),
        };
        if let Some(reduction) = float.filter(|_| !all) {
            let y = self.reduce(reduction, x, &[axis])?;
            return Ok(self.within(y, bounds));
        }
        let lines = self.reshape(x, &around(&shape, axis))?;
        if !all {
            shape[axis] = 1;
        }
        let parts = self.scan(func, lines, shape[axis], &shape)?;
        self.with_parts(parts[0], parts, bounds)
    }

    /// Two tensors of floats that compare with each other as `a` and `b` do.
    pub fn comparable(&mut self, a: Id, b: Id) -> Result<(Id, Id)> {
        let is_small = |x: Id| self.bounds(x).size() < limits::WHOLE as f64;
        if is_small(a) || is_small(b) || !(self.is_rounded(a) || self.is_rounded(b)) {
            return Ok((a, b));
        }
        Ok((self.exact(IntFunc::Compare, a, b)?, self.scalar(0.0)?))
    }
}
