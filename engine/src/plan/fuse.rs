//! Fuses calls, and ends a step with its updates.
//!
//! A product absorbs the bias, Relu or Relu gradient that follows it. A product, a sum or a scatter
//! absorbs the update that it feeds, so with SGD the gradient of a weight is never stored.

use std::collections::HashSet;

use super::emit::{Emitter, Tensor};
use super::view::{View, axes};
use super::{A, B, C, Call, GATE, Kernel, Product, SCALE, Slot, SlotOffset};
use crate::ir::{Descent, Func, Id, Op, Reduction, Update};

impl Emitter<'_> {
    /// Has the product that makes `id` write it row-major, where that saves a copy.
    pub fn lay_out(&mut self, id: Id) -> Option<View> {
        let (maker, view) = (self.sole_maker(id)?, self.view(id));
        let Kernel::MatMul(product) = &mut self.calls[maker].as_mut()?.kernel else { return None };
        let whole = View::whole(view.place.slot, &view.shape);
        product.out = align(&whole, &view, product)?.matrix_strides();
        Some(whole)
    }

    /// Folds `func` into the product that makes one of its arguments, where it can.
    pub fn absorb(&mut self, func: Func, args: &[Id]) -> Option<Tensor> {
        match func {
            Func::Relu => self.absorb_into(args[0], func, None),
            Func::Gate => self.absorb_into(args[0], func, Some(args[1])),
            Func::Add => self
                .absorb_into(args[0], func, Some(args[1]))
                .or_else(|| self.absorb_into(args[1], func, Some(args[0]))),
            _ => None,
        }
    }

    fn absorb_into(&mut self, made: Id, func: Func, other: Option<Id>) -> Option<Tensor> {
        let maker = self.sole_maker(made)?;
        let mut call = self.calls[maker].clone()?;
        let Kernel::MatMul(product) = &mut call.kernel else { return None };
        let view = self.view(made);
        let other = other.and_then(|other| align(&self.view(other), &view, product));
        // The kernel's order is fixed: the addend, then Relu, then the gate.
        match (func, other) {
            _ if call.inputs[GATE].is_some() => return None,
            (Func::Relu, _) => product.relu = true,
            (Func::Gate, Some(gate)) => {
                (product.gate, call.inputs[GATE]) = (gate.matrix_strides(), Some(gate.place));
            }
            (Func::Add, Some(addend)) if !product.relu && call.inputs[C].is_none() => {
                (product.c, call.inputs[C]) = (addend.matrix_strides(), Some(addend.place));
            }
            _ => return None,
        }
        self.calls[maker] = None;
        self.calls.push(Some(call));
        Some(Tensor { view, maker: Some(self.calls.len() - 1) })
    }

    /// The calls that end the step. None of them reads a buffer that an earlier one writes, but
    /// for a descent's own moments.
    pub fn updates(&mut self, descents: &[Descent], updates: &[Update]) -> Vec<Call> {
        let shared = |target: Id| match self.tape.nodes[target.0].op {
            Op::Shared(index) => index,
            _ => unreachable!("only shared buffers are updated"),
        };
        let targets = descents.iter().map(|descent| descent.target);
        let written: HashSet<usize> =
            targets.chain(updates.iter().map(|update| update.target)).map(shared).collect();
        let is_stable = |place: &SlotOffset| !matches!(place.slot, Slot::Shared(index) if written.contains(&index));

        let (mut calls, mut moves) = (Vec::new(), Vec::new());
        for &Descent { rule, target, settings, moments } in descents {
            let (len, out) = (self.tape.len(target), self.view(target).place);
            let mut inputs = [None, None, Some(self.packed(settings).place), None, None];
            if let Some((gradient, moments)) = moments {
                let moments = self.view(moments).place;
                (inputs[A], inputs[B]) = (Some(self.packed(gradient).place), Some(out));
                calls.push(Call { kernel: Kernel::Moments(rule, len), inputs, out: moments });
                (inputs[A], inputs[B]) = (Some(moments), None);
            }
            moves.push(Call { kernel: Kernel::Descend(rule, len), inputs, out });
        }
        calls.append(&mut moves);
        for update in updates {
            let [scale, delta] = [update.scale, update.delta].map(|id| {
                let view = self.view(id);
                if is_stable(&view.place) { view } else { self.copy(&view) }
            });
            let target = self.view(update.target);
            let mut call = self.redirect(update.delta, &target, &is_stable).unwrap_or_else(|| {
                let axes = axes(&target.shape, [&delta.strides, &target.strides], &target.order());
                let inputs = [Some(delta.place), None, None, None, None];
                Call { kernel: Kernel::Reduce(Reduction::Sum, axes), inputs, out: target.place }
            });
            call.inputs[SCALE] = Some(scale.place);
            calls.push(call);
        }
        calls
    }

    /// Takes the call that makes `delta` out of the step, and points it at `target`.
    fn redirect(
        &mut self,
        delta: Id,
        target: &View,
        is_stable: &dyn Fn(&SlotOffset) -> bool,
    ) -> Option<Call> {
        let maker = self.sole_maker(delta)?;
        let mut call = self.calls[maker].clone()?;
        let view = self.view(delta);
        let is_plain = call.inputs[C].is_none() && call.inputs[GATE].is_none();
        if !is_plain || ![A, B].iter().flat_map(|&input| &call.inputs[input]).all(is_stable) {
            return None;
        }
        match &mut call.kernel {
            Kernel::MatMul(product) if !product.relu => {
                product.out = align(target, &view, product)?.matrix_strides();
            }
            Kernel::Reduce(Reduction::Sum, _) | Kernel::Scatter(_) if view.is_row_major() => {}
            _ => return None,
        }
        self.calls[maker] = None;
        Some(Call { out: target.place, ..call })
    }
}

/// Given `made`, a reshaped or permuted view of a product's result, and `other` of the same
/// shape, gives the view of `other` that lines up with the product itself.
fn align(other: &View, made: &View, product: &Product) -> Option<View> {
    other.permute(&made.order()).reshape(&[product.batch, product.m, product.n])
}
