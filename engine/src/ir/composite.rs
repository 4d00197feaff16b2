//! Functions of several primitives that operators and losses share.

use super::{Bounds, Func, Id, Op, Reduction, RowFunc, Tape, around};
use crate::error::{Result, ensure};
use crate::limits;

/// A GPU gives each row of a [`RowFunc`] one thread, so longer rows are left to reductions.
const LONGEST_ROW: usize = 2048;

impl Tape {
    pub fn sum(&mut self, x: Id, axes: &[usize]) -> Result<Id> {
        self.reduce(Reduction::Sum, x, axes)
    }

    pub fn mean(&mut self, x: Id, axes: &[usize]) -> Result<Id> {
        let total = self.sum(x, axes)?;
        // A product with the reciprocal would leave a constant row a little off its own mean.
        self.with_scalar(Func::Div, total, (self.len(x) / self.len(total)) as f32)
    }

    pub fn square(&mut self, x: Id) -> Result<Id> {
        self.binary(Func::Mul, x, x)
    }

    pub fn not(&mut self, condition: Id) -> Result<Id> {
        self.with_scalar(Func::Equal, condition, 0.0)
    }

    /// `then` where the condition is above 0. Infinity or NaN on the other side does no harm.
    pub fn select(&mut self, condition: Id, then: Id, otherwise: Id) -> Result<Id> {
        let then = self.binary(Func::Gate, then, condition)?;
        let otherwise = self.binary(Func::Unless, otherwise, condition)?;
        self.either(then, otherwise)
    }

    /// 0, 1, 2… along one axis of a shape whose other axes have length 1.
    pub fn iota(&mut self, len: usize, axis: usize, rank: usize) -> Result<Id> {
        let limit = limits::FOLDED;
        ensure!(len <= limit, "an axis to count along is past the limit of {limit} values");
        let mut shape = vec![1; rank];
        shape[axis] = len;
        self.push(Op::Constant((0..len).map(|at| at as f32).collect()), &[], shape)
    }

    /// The position of the first maximum along an axis, or of the last.
    pub fn arg_max(&mut self, x: Id, axis: usize, last: bool) -> Result<Id> {
        let shape = self.shape(x);
        let peak = self.reduce(Reduction::Max, x, &[axis])?;
        let below = self.binary(Func::Less, x, peak)?;
        let mut ranks = self.iota(shape[axis], axis, shape.len())?;
        let end = (shape[axis] - 1) as f32;
        if !last {
            ranks = self.scalar_with(Func::Sub, end, ranks)?;
        }
        let ranks = self.binary(Func::Unless, ranks, below)?;
        let best = self.reduce(Reduction::Max, ranks, &[axis])?;
        let best = if last { best } else { self.scalar_with(Func::Sub, end, best)? };
        Ok(self.within(best, Bounds(0.0, end.into())))
    }

    /// The entries of an axis that `indexes` names, whose shape takes the axis's place.
    pub fn gather(&mut self, x: Id, axis: usize, indexes: Id) -> Result<Id> {
        let shape = self.shape(x);
        let (count, [outer, _, inner]) = (self.len(indexes), around(&shape, axis));
        let result = [&shape[..axis], &self.shape(indexes), &shape[axis + 1..]].concat();
        let indexes = self.reshape(indexes, &[1, count, 1])?;
        let indexes = self.broadcast(indexes, &[outer, count, inner])?;
        let taken = self.take(x, axis, indexes)?;
        self.reshape(taken, &result)
    }

    /// [`Op::Take`] on any axis, for indexes that are already `[outer, count, inner]`.
    pub fn take(&mut self, x: Id, axis: usize, indexes: Id) -> Result<Id> {
        let table = around(&self.shape(x), axis);
        let limit = limits::WHOLE;
        ensure!(table[1] <= limit, "an axis to index is past the limit of {limit} values");
        let x = self.reshape(x, &table)?;
        self.push(Op::Take, &[x, indexes], self.shape(indexes))
    }

    /// `x` less its maximum, which does not change a softmax and keeps its exponents small.
    pub fn shifted(&mut self, x: Id, axis: usize) -> Result<Id> {
        let peak = self.reduce(Reduction::Max, x, &[axis])?;
        let peak = self.detach(peak)?;
        self.binary(Func::Sub, x, peak)
    }

    /// A maximum to shift by. Values that are all masked then stay minus infinity, and not NaN.
    pub fn finite_shift(&mut self, peak: Id) -> Result<Id> {
        let peak = self.with_scalar(Func::Max, peak, f32::MIN)?;
        self.detach(peak)
    }

    /// One of the two softmaxes, on any axis.
    pub fn softmax(&mut self, func: RowFunc, x: Id, axis: usize) -> Result<Id> {
        let shape = self.shape(x);
        if axis + 1 == shape.len() && shape[axis] <= LONGEST_ROW {
            return self.push(Op::Rows(func), &[x], shape);
        }
        let peak = self.reduce(Reduction::Max, x, &[axis])?;
        let peak = self.finite_shift(peak)?;
        let shifted = self.binary(Func::Sub, x, peak)?;
        let powers = self.unary(Func::Exp, shifted)?;
        let mut total = self.sum(powers, &[axis])?;
        if func == RowFunc::MaskedSoftmax {
            // The peak's own power is 1, so only a row that is all masked has less.
            total = self.scalar_with(Func::Max, 0.5, total)?;
        }
        self.binary(Func::Div, powers, total)
    }

    /// Gives the mean over `axes`, `x` less that mean, and the variance.
    pub fn moments(&mut self, x: Id, axes: &[usize]) -> Result<[Id; 3]> {
        let mean = self.mean(x, axes)?;
        let centred = self.binary(Func::Sub, x, mean)?;
        let squares = self.square(centred)?;
        Ok([mean, centred, self.mean(squares, axes)?])
    }

    /// `1 / sqrt(variance + epsilon)`.
    pub fn inverse_deviation(&mut self, variance: Id, epsilon: f32) -> Result<Id> {
        let padded = self.with_scalar(Func::Add, variance, epsilon)?;
        let deviation = self.unary(Func::Sqrt, padded)?;
        self.scalar_with(Func::Div, 1.0, deviation)
    }

    /// Gives each run of `len` values, in row-major order, a mean of 0 and a variance of 1.
    pub fn normalize(&mut self, x: Id, len: usize, epsilon: f32) -> Result<Id> {
        let shape = vec![self.len(x) / len, len];
        let rows = self.reshape(x, &shape)?;
        let normalized = if len <= LONGEST_ROW {
            let epsilon = self.scalar(epsilon)?;
            self.push(Op::Rows(RowFunc::Normalize), &[rows, epsilon], shape)?
        } else {
            let [_, centred, variance] = self.moments(rows, &[1])?;
            let factor = self.inverse_deviation(variance, epsilon)?;
            self.binary(Func::Mul, centred, factor)?
        };
        self.reshape(normalized, &self.shape(x))
    }

    /// Puts `before` and `after` entries of the scalar `value` around an axis.
    pub fn pad(
        &mut self,
        x: Id,
        axis: usize,
        [before, after]: [usize; 2],
        value: Id,
    ) -> Result<Id> {
        let mut shape = self.shape(x);
        let mut parts = vec![x];
        for (len, place) in [(after, 1), (before, 0)] {
            if len > 0 {
                shape[axis] = len;
                parts.insert(place, self.broadcast(value, &shape)?);
            }
        }
        self.concat(&parts, axis)
    }
}
