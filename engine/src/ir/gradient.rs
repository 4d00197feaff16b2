//! Reverse-mode differentiation: the gradient of each primitive, written in primitives.

use std::f32::consts::FRAC_2_SQRT_PI;

use super::{Func, Id, Op, Reduction, Tape};
use crate::error::Result;

impl Tape {
    /// Given the gradient of `output`, appends the gradient of each of `sources`. It is `None`
    /// for a source that does not reach `output`. Nothing is derived for any other tensor, so
    /// the model's input costs no backward product.
    pub fn gradients(&mut self, output: Id, seed: Id, sources: &[Id]) -> Result<Vec<Option<Id>>> {
        let mut wanted = vec![false; self.nodes.len()];
        sources.iter().for_each(|source| wanted[source.0] = true);
        for (index, node) in self.nodes.iter().enumerate() {
            wanted[index] |= node.args.iter().any(|arg| wanted[arg.0]);
        }

        let mut gradients = vec![None; self.nodes.len()];
        gradients[output.0] = Some(seed);
        for index in (0..=output.0).rev() {
            let Some(gradient) = gradients[index] else { continue };
            for (which, arg) in self.nodes[index].args.clone().into_iter().enumerate() {
                if wanted[arg.0]
                    && let Some(part) = self.pull_back(Id(index), which, gradient)?
                {
                    gradients[arg.0] = Some(match gradients[arg.0] {
                        Some(sum) => self.binary(Func::Add, part, sum)?,
                        None => part,
                    });
                }
            }
        }
        Ok(sources.iter().map(|source| gradients[source.0]).collect())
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
            Op::Reduce(Reduction::Max) | Op::Second => return Ok(None),
            Op::Shared(_) | Op::Feed(_) | Op::Constant(_) => unreachable!("it has no arguments"),
            Op::Unpool(_) | Op::CrossEntropy => unreachable!("it is not part of a forward pass"),
        };
        part.map(Some)
    }

    fn pull_back_map(&mut self, func: Func, y: Id, which: usize, g: Id) -> Result<Option<Id>> {
        let args = &self.nodes[y.0].args;
        let (a, b) = (args[0], args[args.len() - 1]);
        let part = match (func, which) {
            (Func::Sign, _) | (Func::Gate, 1) => return Ok(None),
            (Func::Copy | Func::Add, _) | (Func::Sub, 0) => Ok(g),
            (Func::Neg | Func::Sub, _) => self.unary(Func::Neg, g),
            // Gating by the result, not the argument, lets a product absorb the Relu.
            (Func::Relu, _) => self.binary(Func::Gate, g, y),
            (Func::Gate, _) => self.binary(Func::Gate, g, b),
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
            (Func::Sigmoid | Func::Tanh, _) => {
                let square = self.binary(Func::Mul, y, y)?;
                let from = if func == Func::Tanh { self.scalar(1.0)? } else { y };
                let slope = self.binary(Func::Sub, from, square)?;
                self.binary(Func::Mul, g, slope)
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
        };
        part.map(Some)
    }
}
