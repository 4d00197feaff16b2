//! Reverse-mode differentiation: the gradient of each primitive, written in primitives.

use std::f32::consts::FRAC_2_SQRT_PI;

use super::{Func, Id, Op, Reduction, RowFunc, Tape};
use crate::error::Result;

/// The gradient of one slice of a tensor.
#[derive(Clone, Copy)]
struct Piece {
    axis: usize,
    start: usize,
    gradient: Id,
}

impl Tape {
    /// Given the gradient of `output`, appends the gradient of each of `sources`. It is `None`
    /// for a source that does not reach `output`. Nothing is derived for any other tensor, so
    /// the model's input costs no backward product.
    pub fn gradients(&mut self, output: Id, seed: Id, sources: &[Id]) -> Result<Vec<Option<Id>>> {
        let mut wanted = vec![false; self.nodes.len()];
        sources.iter().for_each(|source| wanted[source.0] = true);
        for (index, node) in self.nodes.iter().enumerate() {
            let is_flat = matches!(
                node.op,
                Op::Detach
                    | Op::Second
                    | Op::Scan(_)
                    | Op::Noise { .. }
                    | Op::Map(Func::Less | Func::AtMost | Func::Equal)
            );
            wanted[index] |= !is_flat && node.args.iter().any(|arg| wanted[arg.0]);
        }

        let mut gradients = vec![None; self.nodes.len()];
        let mut pieces: Vec<Vec<Piece>> = vec![Vec::new(); self.nodes.len()];
        gradients[output.0] = wanted[output.0].then_some(seed);
        for index in (0..=output.0).rev() {
            let mut left = std::mem::take(&mut pieces[index]);
            while !left.is_empty() {
                let part = self.join(Id(index), &mut left)?;
                self.accumulate(&mut gradients[index], part)?;
            }
            let Some(gradient) = gradients[index] else { continue };
            let args = self.nodes[index].args.clone();
            match self.nodes[index].op {
                Op::Slice { axis, start } => {
                    pieces[args[0].0].push(Piece { axis, start, gradient });
                }
                Op::Concat { axis } => {
                    let mut start = 0;
                    for arg in args {
                        let len = self.nodes[arg.0].shape[axis];
                        if wanted[arg.0] {
                            let part = self.slice(gradient, axis, start, len)?;
                            self.accumulate(&mut gradients[arg.0], part)?;
                        }
                        start += len;
                    }
                }
                _ => {
                    for (which, arg) in args.into_iter().enumerate() {
                        if wanted[arg.0]
                            && let Some(part) = self.pull_back(Id(index), which, gradient)?
                        {
                            self.accumulate(&mut gradients[arg.0], part)?;
                        }
                    }
                }
            }
        }
        Ok(sources.iter().map(|source| gradients[source.0]).collect())
    }

    fn accumulate(&mut self, sum: &mut Option<Id>, part: Id) -> Result<()> {
        *sum = Some(match *sum {
            Some(sum) => self.binary(Func::Add, part, sum)?,
            None => part,
        });
        Ok(())
    }

    /// Takes out pieces that lie side by side, and joins them into one gradient of `whole`.
    /// Padding each by itself would make a recurrent layer quadratic in its steps.
    fn join(&mut self, whole: Id, pieces: &mut Vec<Piece>) -> Result<Id> {
        let (axis, mut shape) = (pieces[0].axis, self.shape(whole));
        let len = shape[axis];
        pieces.sort_by_key(|piece| piece.start);
        let (mut parts, mut left, mut end) = (Vec::new(), Vec::new(), 0);
        let mut gap = |tape: &mut Self, parts: &mut Vec<Id>, len: usize| -> Result<()> {
            if len > 0 {
                shape[axis] = len;
                parts.push(tape.filled(0.0, &shape)?);
            }
            Ok(())
        };
        for &piece @ Piece { start, .. } in &*pieces {
            if piece.axis != axis || start < end {
                left.push(piece);
                continue;
            }
            gap(self, &mut parts, start - end)?;
            parts.push(piece.gradient);
            end = start + self.nodes[piece.gradient.0].shape[axis];
        }
        gap(self, &mut parts, len - end)?;
        *pieces = left;
        self.concat(&parts, axis)
    }

    /// What the gradient `g` of `y` adds to the gradient of `y`'s argument number `which`.
    fn pull_back(&mut self, y: Id, which: usize, g: Id) -> Result<Option<Id>> {
        let args = self.nodes[y.0].args.clone();
        let shape = self.shape(args[which]);
        let part = match self.nodes[y.0].op.clone() {
            Op::Reshape => self.reshape(g, &shape),
            Op::Permute(order) => {
                let mut inverse = vec![0; order.len()];
                order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
                self.permute(g, &inverse)
            }
            Op::Broadcast => self.push(Op::Reduce(Reduction::Sum), &[g], shape),
            Op::Reduce(Reduction::Sum) => self.broadcast(g, &shape),
            Op::Map(func) => return self.pull_back_map(func, y, which, g),
            Op::MatMul if which == 0 => {
                let b = self.transpose(args[1])?;
                self.matmul(g, b)
            }
            Op::MatMul => {
                let a = self.transpose(args[0])?;
                self.matmul(a, g)
            }
            Op::Unfold(window) => self.push(Op::Fold(window), &[g], shape),
            Op::Fold(window) => self.push(Op::Unfold(window), &[g], shape),
            Op::MaxPool(window) => {
                let positions = self.push(Op::Second, &[y], window.output_shape())?;
                self.push(Op::Unpool(window), &[g, positions], shape)
            }
            Op::Reduce(Reduction::Max) => {
                let winners = self.binary(Func::Equal, args[0], y)?;
                let ties = self.push(Op::Reduce(Reduction::Sum), &[winners], self.shape(y))?;
                let share = self.binary(Func::Div, g, ties)?;
                self.binary(Func::Mul, winners, share)
            }
            Op::Rows(RowFunc::Softmax | RowFunc::MaskedSoftmax) => {
                self.push(Op::Rows(RowFunc::SoftmaxGradient), &[y, g], shape)
            }
            Op::Rows(RowFunc::Normalize) => {
                let factors = self.push(Op::Second, &[y], vec![shape[0]])?;
                self.push(Op::Rows(RowFunc::NormalizeGradient), &[y, g, factors], shape)
            }
            Op::Take if which == 0 => self.push(Op::Scatter, &[g, args[1]], shape),
            Op::Take => return Ok(None),
            _ => unreachable!("it has no arguments, no slope, or no place in a forward pass"),
        };
        part.map(Some)
    }

    fn pull_back_map(&mut self, func: Func, y: Id, which: usize, g: Id) -> Result<Option<Id>> {
        let args = &self.nodes[y.0].args;
        let (a, b) = (args[0], args[args.len() - 1]);
        let part = match (func, which) {
            // PyTorch gives a step function a gradient of 0, not none, so its weights still decay.
            (Func::Sign | Func::Floor | Func::Round, _) => self.filled(0.0, &self.shape(y)),
            (Func::Gate | Func::Unless, 1) => return Ok(None),
            (Func::Copy | Func::Add, _) | (Func::Sub, 0) => Ok(g),
            (Func::Neg | Func::Sub, _) => self.unary(Func::Neg, g),
            // Gating by the result, not the argument, lets a product absorb the Relu.
            (Func::Relu, _) => self.binary(Func::Gate, g, y),
            (Func::Gate | Func::Unless, _) => self.binary(func, g, b),
            (Func::Max | Func::Min, _) => {
                let (low, high) = if func == Func::Max { (b, a) } else { (a, b) };
                let first_wins = self.binary(Func::Less, low, high)?;
                self.binary([Func::Gate, Func::Unless][which], g, first_wins)
            }
            (Func::Sigmoid, _) => self.binary(Func::SigmoidSlope, g, y),
            (Func::Tanh, _) => self.binary(Func::TanhSlope, g, y),
            (Func::Gelu, _) => self.binary(Func::GeluSlope, g, a),
            (Func::Softplus | Func::Sin, _) => {
                let slope = if func == Func::Sin { Func::Cos } else { Func::Sigmoid };
                let slope = self.unary(slope, a)?;
                self.binary(Func::Mul, g, slope)
            }
            (Func::Cos, _) => {
                let sine = self.unary(Func::Sin, a)?;
                let slope = self.unary(Func::Neg, sine)?;
                self.binary(Func::Mul, g, slope)
            }
            (Func::Exp, _) => self.binary(Func::Mul, g, y),
            (Func::Log, _) => self.binary(Func::Div, g, a),
            (Func::Mul, _) => self.binary(Func::Mul, g, [b, a][which]),
            (Func::Div, 0) => self.binary(Func::Div, g, b),
            (Func::Div, _) => {
                let ratio = self.binary(Func::Div, y, b)?;
                let slope = self.unary(Func::Neg, ratio)?;
                self.binary(Func::Mul, g, slope)
            }
            (Func::Abs, _) => {
                let slope = self.unary(Func::Sign, a)?;
                self.binary(Func::Mul, g, slope)
            }
            (Func::Sqrt, _) => {
                let twice = self.scale(y, 2.0)?;
                self.binary(Func::Div, g, twice)
            }
            (Func::Erf, _) => {
                let negated = self.unary(Func::Neg, a)?;
                let exponent = self.binary(Func::Mul, negated, a)?;
                let bell = self.unary(Func::Exp, exponent)?;
                let slope = self.scale(bell, FRAC_2_SQRT_PI)?;
                self.binary(Func::Mul, g, slope)
            }
            (Func::Pow, 0) => {
                // Where the exponent is 0 the slope is 0, even if the power below is infinite.
                let lower = self.with_scalar(Func::Sub, b, 1.0)?;
                let power = self.binary(Func::Pow, a, lower)?;
                let size = self.unary(Func::Abs, b)?;
                let power = self.binary(Func::Gate, power, size)?;
                let slope = self.binary(Func::Mul, power, b)?;
                self.binary(Func::Mul, g, slope)
            }
            (Func::Pow, _) => {
                let log = self.unary(Func::Log, a)?;
                let size = self.unary(Func::Abs, a)?;
                let log = self.binary(Func::Gate, log, size)?;
                let slope = self.binary(Func::Mul, y, log)?;
                self.binary(Func::Mul, g, slope)
            }
            _ => unreachable!("it has no slope, or no place in a forward pass"),
        };
        part.map(Some)
    }
}
