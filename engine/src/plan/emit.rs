//! Turns a tape into kernel calls: drops what is not needed, chooses layouts, and fuses.
//!
//! A product absorbs the bias, Relu or Relu gradient that follows it, and a product or a sum
//! absorbs the update that it feeds, so the gradient of a weight is never stored.

use std::collections::HashSet;

use super::view::{View, axes};
use super::{A, B, C, Call, Feed, GATE, Kernel, Local, Place, Plan, Product, SCALE, Slot, buffers};
use crate::error::{Result, ensure};
use crate::ir::{Func, Id, Node, Op, Reduction, Tape, Update};
use crate::limits;

pub fn compile(tape: &Tape, results: &[Id], updates: &[Update]) -> Result<Plan> {
    let mut uses = vec![0usize; tape.nodes.len()];
    let updated = updates.iter().flat_map(|update| [update.target, update.scale, update.delta]);
    updated.chain(results.iter().copied()).for_each(|id| uses[id.0] += 1);
    for (index, node) in tape.nodes.iter().enumerate().rev() {
        if uses[index] > 0 {
            node.args.iter().for_each(|arg| uses[arg.0] += 1);
        }
    }

    let mut emitter =
        Emitter { tape, uses, tensors: Vec::new(), calls: Vec::new(), plan: Plan::default() };
    for (index, node) in tape.nodes.iter().enumerate() {
        let tensor = (emitter.uses[index] > 0).then(|| emitter.emit(node));
        emitter.tensors.push(tensor);
    }
    for &result in results {
        let local = emitter.result(result);
        emitter.plan.results.push(local);
    }
    let updates = emitter.updates(updates);

    let mut plan = emitter.plan;
    plan.calls = emitter.calls.into_iter().flatten().chain(updates).collect();
    buffers::share(&mut plan);
    let (memory, work) = (plan.memory(), plan.work());
    ensure!(
        memory <= limits::VALUES as u64,
        "a step needs {memory} values of memory, and the limit is {}",
        limits::VALUES
    );
    ensure!(
        work <= limits::WORK,
        "a step needs {work} operations, and the limit is {}",
        limits::WORK
    );
    Ok(plan)
}

struct Tensor {
    view: View,
    /// The call that writes exactly these values, if no other tensor sees them.
    maker: Option<usize>,
}

struct Emitter<'a> {
    tape: &'a Tape,
    uses: Vec<usize>,
    /// By node; `None` for one that nothing needs.
    tensors: Vec<Option<Tensor>>,
    /// A call that absorbs a later node moves to the end, and leaves `None`.
    calls: Vec<Option<Call>>,
    plan: Plan,
}

impl Emitter<'_> {
    fn tensor(&self, id: Id) -> &Tensor {
        self.tensors[id.0].as_ref().expect("the arguments of a needed node are needed")
    }

    fn view(&self, id: Id) -> View {
        self.tensor(id).view.clone()
    }

    /// The call that makes `id`, if its one user may change what that call does.
    fn sole_maker(&self, id: Id) -> Option<usize> {
        self.tensor(id).maker.filter(|_| self.uses[id.0] == 1)
    }

    fn local(&mut self, local: Local) -> Slot {
        self.plan.locals.push(local);
        Slot::Local(self.plan.locals.len() - 1)
    }

    /// A new row-major tensor, with room after it for a second result of `extra` values.
    fn scratch(&mut self, shape: &[usize], extra: usize) -> View {
        let slot = self.local(Local::Scratch(shape.iter().product::<usize>() + extra));
        View::whole(slot, shape)
    }

    fn call(&mut self, kernel: Kernel, places: &[Place], view: View) -> Tensor {
        let inputs = std::array::from_fn(|index| places.get(index).copied());
        self.calls.push(Some(Call { kernel, inputs, out: view.place }));
        Tensor { view, maker: Some(self.calls.len() - 1) }
    }

    fn emit(&mut self, node: &Node) -> Tensor {
        let Node { op, args, shape } = node;
        let len = shape.iter().product();
        let plain = |view| Tensor { view, maker: None };
        match *op {
            Op::Shared(index) => plain(View::whole(Slot::Shared(index), shape)),
            Op::Constant(ref values) => {
                plain(View::whole(self.local(Local::Constant(values.clone())), shape))
            }
            Op::Feed(column) => {
                self.plan.feeds.push(Feed { column, local: self.plan.locals.len() });
                plain(self.scratch(shape, 0))
            }
            Op::Reshape => match self.view(args[0]).reshape(shape) {
                Some(view) => Tensor { view, maker: self.sole_maker(args[0]) },
                None => plain(View::whole(self.copy(&self.view(args[0])).place.slot, shape)),
            },
            Op::Permute(ref order) => {
                Tensor { view: self.view(args[0]).permute(order), maker: self.sole_maker(args[0]) }
            }
            Op::Broadcast => plain(View { shape: shape.clone(), ..self.view(args[0]) }),
            Op::Second => {
                let first = self.view(args[0]);
                let place = Place { offset: first.shape.iter().product(), ..first.place };
                plain(View { place, ..View::whole(place.slot, shape) })
            }
            Op::Map(func) => self.absorb(func, args).unwrap_or_else(|| {
                let views = [args[0], args[args.len() - 1]].map(|arg| self.view(arg));
                // Keeping an argument's layout lets a convolution's result reach the next window
                // without being copied.
                let lead = views.iter().find(|view| !view.is_broadcast());
                let order = lead.map_or_else(|| (0..shape.len()).collect(), View::order);
                self.map(func, &views[0], &views[1], &order)
            }),
            Op::Reduce(reduction) => {
                let (a, out) = (self.view(args[0]), self.scratch(shape, 0));
                let axes = axes(&a.shape, [&a.strides, &out.strides], &a.order());
                self.call(Kernel::Reduce(reduction, axes), &[a.place], out)
            }
            Op::MatMul => {
                let (a, b, out) = (self.view(args[0]), self.view(args[1]), self.scratch(shape, 0));
                let product = Product {
                    batch: shape[0],
                    m: shape[1],
                    n: shape[2],
                    k: a.shape[2],
                    a: a.matrix_strides(),
                    b: b.matrix_strides(),
                    out: out.matrix_strides(),
                    ..Product::default()
                };
                self.call(Kernel::MatMul(product), &[a.place, b.place], out)
            }
            Op::Unfold(window) => self.row_major_call(Kernel::Unfold(window), node, 0),
            Op::Fold(window) => self.row_major_call(Kernel::Fold(window), node, 0),
            Op::MaxPool(window) => self.row_major_call(Kernel::MaxPool(window), node, len),
            Op::Unpool(window) => self.row_major_call(Kernel::Unpool(window), node, 0),
            Op::CrossEntropy => {
                let (rows, classes) = (shape[0], shape[1]);
                self.row_major_call(Kernel::CrossEntropy { rows, classes }, node, 2 * rows)
            }
        }
    }

    fn map(&mut self, func: Func, a: &View, b: &View, order: &[usize]) -> Tensor {
        let out = View::in_order(self.scratch(&a.shape, 0).place.slot, &a.shape, order);
        let axes = axes(&a.shape, [&a.strides, &b.strides], order);
        self.call(Kernel::Map(func, axes), &[a.place, b.place], out)
    }

    /// A row-major copy.
    fn copy(&mut self, view: &View) -> View {
        self.map(Func::Copy, view, view, &Vec::from_iter(0..view.shape.len())).view
    }

    fn row_major_call(&mut self, kernel: Kernel, node: &Node, extra: usize) -> Tensor {
        let mut places = Vec::new();
        for &arg in &node.args {
            let view = self.view(arg);
            places.push(if view.is_row_major() { view.place } else { self.copy(&view).place });
        }
        let out = self.scratch(&node.shape, extra);
        self.call(kernel, &places, out)
    }

    fn result(&mut self, id: Id) -> usize {
        let mut view = self.view(id);
        loop {
            match view.place {
                Place { slot: Slot::Local(local), offset: 0 } if view.is_row_major() => {
                    return local;
                }
                _ => view = self.copy(&view),
            }
        }
    }

    /// Folds `func` into the product that makes one of its arguments, where it can.
    fn absorb(&mut self, func: Func, args: &[Id]) -> Option<Tensor> {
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

    /// The calls that end the step. None of them reads a buffer that any of them writes.
    fn updates(&mut self, updates: &[Update]) -> Vec<Call> {
        let shared = |update: &Update| match self.tape.nodes[update.target.0].op {
            Op::Shared(index) => index,
            _ => unreachable!("only shared buffers are updated"),
        };
        let written: HashSet<usize> = updates.iter().map(shared).collect();
        let is_stable =
            |place: &Place| !matches!(place.slot, Slot::Shared(index) if written.contains(&index));

        let mut calls = Vec::new();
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

    /// Takes the product or sum that makes `delta` out of the step, and points it at `target`.
    fn redirect(
        &mut self,
        delta: Id,
        target: &View,
        is_stable: &dyn Fn(&Place) -> bool,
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
            Kernel::Reduce(Reduction::Sum, _) if view.is_row_major() => {}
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
