//! Turns a tape into kernel calls: drops what is not needed, and chooses layouts.

use super::view::{View, axes};
use super::{Call, Feed, Kernel, Local, Lookup, Plan, Product, Scan, Slot, SlotOffset, buffers};
use crate::error::{Result, ensure};
use crate::ir::{Descent, Func, Id, Node, Op, RowFunc, Tape, Update};
use crate::limits;

/// A descent comes before any update of the same tensor.
pub fn compile(
    tape: &Tape,
    results: &[Id],
    descents: &[Descent],
    updates: &[Update],
) -> Result<Plan> {
    let mut uses = vec![0usize; tape.nodes.len()];
    let mut need = |ids: &[Id]| ids.iter().for_each(|id| uses[id.0] += 1);
    need(results);
    updates.iter().for_each(|update| need(&[update.target, update.scale, update.delta]));
    for descent in descents {
        need(&[descent.target, descent.settings]);
        descent.moments.inspect(|&(gradient, moments)| need(&[gradient, moments]));
    }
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
    let updates = emitter.updates(descents, updates);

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

pub struct Tensor {
    pub view: View,
    /// The call that writes exactly these values, if no other tensor sees them.
    pub maker: Option<usize>,
}

pub struct Emitter<'a> {
    pub tape: &'a Tape,
    uses: Vec<usize>,
    /// By node; `None` for one that nothing needs.
    tensors: Vec<Option<Tensor>>,
    /// A call that absorbs a later node moves to the end, and leaves `None`.
    pub calls: Vec<Option<Call>>,
    plan: Plan,
}

impl Emitter<'_> {
    fn tensor(&self, id: Id) -> &Tensor {
        self.tensors[id.0].as_ref().expect("the arguments of a needed node are needed")
    }

    #[inline(never)]
    pub fn view(&self, id: Id) -> View {
        self.tensor(id).view.clone()
    }

    /// The call that makes `id`, if its one user may change what that call does.
    pub fn sole_maker(&self, id: Id) -> Option<usize> {
        self.tensor(id).maker.filter(|_| self.uses[id.0] == 1)
    }

    #[inline(never)]
    fn local(&mut self, local: Local) -> Slot {
        self.plan.locals.push(local);
        Slot::Local(self.plan.locals.len() - 1)
    }

    /// A new row-major tensor, with room after it for a second result of `extra` values.
    #[inline(never)]
    fn scratch(&mut self, shape: &[usize], extra: usize) -> View {
        let slot = self.local(Local::Scratch(shape.iter().product::<usize>() + extra));
        View::whole(slot, shape)
    }

    #[inline(never)]
    fn call(&mut self, kernel: Kernel, places: &[SlotOffset], view: View) -> Tensor {
        let inputs = std::array::from_fn(|index| places.get(index).copied());
        self.calls.push(Some(Call { kernel, inputs, out: view.place }));
        Tensor { view, maker: Some(self.calls.len() - 1) }
    }

    fn emit(&mut self, node: &Node) -> Tensor {
        let Node { op, args, shape, .. } = node;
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
                None => plain(View::whole(self.packed(args[0]).place.slot, shape)),
            },
            Op::Permute(ref order) => {
                Tensor { view: self.view(args[0]).permute(order), maker: self.sole_maker(args[0]) }
            }
            Op::Broadcast => plain(View { shape: shape.clone(), ..self.view(args[0]) }),
            Op::Slice { axis, start } => plain(self.view(args[0]).slice(axis, start, shape[axis])),
            Op::Concat { axis } => {
                let (whole, mut start) = (self.scratch(shape, 0), 0);
                for &arg in args {
                    let from = self.view(arg);
                    let to = whole.slice(axis, start, from.shape[axis]);
                    let axes = axes(&to.shape, [&from.strides, &to.strides], &to.order());
                    self.call(Kernel::Copy(axes), &[from.place], to);
                    start += from.shape[axis];
                }
                plain(whole)
            }
            Op::Detach => plain(self.view(args[0])),
            Op::Pack => plain(self.packed(args[0])),
            Op::Rows(func) => {
                let row = shape[shape.len() - 1];
                let kernel = Kernel::Rows { func, rows: len / row, len: row };
                let extra = if func == RowFunc::Normalize { len / row } else { 0 };
                self.row_major_call(kernel, node, extra)
            }
            Op::Scan(func) => {
                let len = self.tape.shape(args[0])[2];
                let scan = Scan { func, outer: shape[1], len, inner: shape[3], kept: shape[2] };
                self.row_major_call(Kernel::Scan(scan), node, 0)
            }
            Op::Take | Op::Scatter => {
                let (a, indexes) = (self.packed(args[0]), self.view(args[1]));
                let is_take = matches!(op, Op::Take);
                let lookup = Lookup {
                    outer: shape[0],
                    len: if is_take { a.shape[1] } else { shape[1] },
                    inner: shape[2],
                    count: indexes.shape[1],
                    strides: [0, 1, 2].map(|axis| indexes.strides[axis]),
                };
                let kernel = if is_take { Kernel::Take(lookup) } else { Kernel::Scatter(lookup) };
                let out = self.scratch(shape, 0);
                self.call(kernel, &[a.place, indexes.place], out)
            }
            Op::Noise { stream } => self.row_major_call(Kernel::Noise { stream, len }, node, 0),
            Op::Second => {
                let first = self.view(args[0]);
                let place = SlotOffset { offset: first.shape.iter().product(), ..first.place };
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
    #[inline(never)]
    pub fn copy(&mut self, view: &View) -> View {
        self.map(Func::Copy, view, view, &Vec::from_iter(0..view.shape.len())).view
    }

    /// The tensor, row-major.
    pub fn packed(&mut self, id: Id) -> View {
        let view = self.view(id);
        if view.is_row_major() {
            view
        } else {
            self.lay_out(id).unwrap_or_else(|| self.copy(&view))
        }
    }

    fn row_major_call(&mut self, kernel: Kernel, node: &Node, extra: usize) -> Tensor {
        let places: Vec<SlotOffset> = node.args.iter().map(|&arg| self.packed(arg).place).collect();
        let out = self.scratch(&node.shape, extra);
        self.call(kernel, &places, out)
    }

    fn result(&mut self, id: Id) -> usize {
        let mut view = self.view(id);
        loop {
            match view.place {
                SlotOffset { slot: Slot::Local(local), offset: 0 } if view.is_row_major() => {
                    return local;
                }
                _ => view = self.copy(&view),
            }
        }
    }
}
