//! The CPU back end: runs a plan's calls, one after another, on one thread.

mod elementwise;
mod lookup;
mod matmul;
mod optimizer;
mod rows;
mod simd;
mod tile;
mod window;

use std::ops::{Deref, DerefMut};

pub use simd::Isa;

use crate::data::Column;
use crate::device::{self, Cache, Key, Planner};
use crate::error::{Error, Result};
use crate::plan::{A, B, C, Call, Kernel, Local, Plan, SCALE, Slot};

/// Values that start on a cache line, so that few vector loads straddle two.
#[derive(Default)]
pub struct Buffer {
    values: Vec<f32>,
    start: usize,
}

impl Buffer {
    const LINE: usize = 64;

    fn zeros(len: usize) -> Result<Self> {
        let mut values: Vec<f32> = Vec::new();
        values.try_reserve_exact(len + Self::LINE / size_of::<f32>()).map_err(|_| {
            Error::BackendUnavailable(format!("there is no memory for {len} more values"))
        })?;
        let start = values.as_ptr().addr().wrapping_neg() % Self::LINE / size_of::<f32>();
        values.resize(start + len, 0.0);
        Ok(Self { values, start })
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}

pub struct Device {
    pub shared: Vec<Buffer>,
    pub isa: Isa,
    /// Where products pack blocks of their operands.
    packed: Buffer,
    programs: Cache<Program>,
}

/// A plan with its buffers.
struct Program {
    plan: Plan,
    locals: Vec<Buffer>,
}

pub struct Run<'a> {
    pub shared: &'a mut [Buffer],
    isa: Isa,
    packed: &'a mut [f32],
    programs: &'a mut [(Key, Program)],
    columns: Vec<Column<'a>>,
}

impl Device {
    pub fn new(shared: &[usize]) -> Result<Self> {
        Ok(Self {
            shared: shared.iter().map(|&len| Buffer::zeros(len)).collect::<Result<_>>()?,
            isa: Isa::best(),
            packed: Buffer::zeros(tile::PACKED)?,
            programs: Cache::new(),
        })
    }

    /// Replaces the shared buffers from `first` on with zeros of these lengths.
    pub fn reset(&mut self, first: usize, lens: &[usize]) -> Result<()> {
        if self.shared[first..].iter().map(|buffer| buffer.len()).eq(lens.iter().copied()) {
            self.shared[first..].iter_mut().for_each(|buffer| buffer.fill(0.0));
            return Ok(());
        }
        self.shared.truncate(first);
        for &len in lens {
            self.shared.push(Buffer::zeros(len)?);
        }
        Ok(())
    }

    pub fn start<'a>(
        &'a mut self,
        keys: &[Key],
        plan: &Planner,
        columns: Vec<Column<'a>>,
    ) -> Result<Run<'a>> {
        let programs = self.programs.get(keys, |key| Program::new(plan(key)?))?;
        Ok(Run {
            shared: &mut self.shared,
            isa: self.isa,
            packed: &mut self.packed,
            programs,
            columns,
        })
    }
}

impl Program {
    fn new(plan: Plan) -> Result<Self> {
        let mut locals = Vec::new();
        for local in &plan.locals {
            let mut buffer = Buffer::zeros(local.len())?;
            if let Local::Constant(values) = local {
                buffer.copy_from_slice(values);
            }
            locals.push(buffer);
        }
        Ok(Self { plan, locals })
    }

    fn run(&mut self, shared: &mut [Buffer], isa: Isa, packed: &mut [f32]) {
        let mut memory = Memory { shared, locals: &mut self.locals };
        for call in &self.plan.calls {
            // With the output's buffer taken out, the inputs can be borrowed from the rest.
            let mut out = std::mem::take(memory.get_mut(call.out.slot));
            let inputs = call.inputs.map(|input| Some(&memory.get(input?.slot)[input?.offset..]));
            execute(call, inputs, &mut out[call.out.offset..], isa, packed);
            *memory.get_mut(call.out.slot) = out;
        }
    }
}

/// Runs a plan that reads only constants, and gives its results, which have these lengths.
pub fn evaluate(plan: Plan, lens: &[usize]) -> Result<Vec<Vec<f32>>> {
    let mut program = Program::new(plan)?;
    program.run(&mut [], Isa::best(), &mut Buffer::zeros(tile::PACKED)?);
    let results = program.plan.results.iter().zip(lens);
    Ok(results.map(|(&local, &len)| program.locals[local][..len].to_vec()).collect())
}

impl Run<'_> {
    pub fn step(&mut self, rows: &[u32]) {
        let index = device::position(self.programs, rows.len());
        let program = &mut self.programs[index].1;
        for feed in &program.plan.feeds {
            let Column { values, width } = &self.columns[feed.column];
            for (to, &row) in program.locals[feed.local].chunks_mut(*width).zip(rows) {
                to.copy_from_slice(&values[row as usize * width..][..*width]);
            }
        }
        program.run(self.shared, self.isa, self.packed);
    }

    pub fn result(&self, rows: usize) -> &[f32] {
        let Program { plan, locals } = &self.programs[device::position(self.programs, rows)].1;
        &locals[plan.results[0]]
    }
}

struct Memory<'a> {
    shared: &'a mut [Buffer],
    locals: &'a mut [Buffer],
}

impl Memory<'_> {
    fn get(&self, slot: Slot) -> &Buffer {
        match slot {
            Slot::Shared(index) => &self.shared[index],
            Slot::Local(index) => &self.locals[index],
        }
    }

    fn get_mut(&mut self, slot: Slot) -> &mut Buffer {
        match slot {
            Slot::Shared(index) => &mut self.shared[index],
            Slot::Local(index) => &mut self.locals[index],
        }
    }
}

/// The slices may run on past their tensors.
fn execute(
    call: &Call,
    inputs: [Option<&[f32]>; 5],
    out: &mut [f32],
    isa: Isa,
    packed: &mut [f32],
) {
    let [a, b, c] = [A, B, C].map(|input| inputs[input].unwrap_or_default());
    let scale = inputs[SCALE].map(|scale| scale[0]);
    match &call.kernel {
        Kernel::Map(func, axes) => elementwise::map(*func, axes, a, b, out),
        Kernel::Reduce(reduction, axes) => elementwise::reduce(*reduction, axes, a, scale, out),
        Kernel::Copy(axes) => elementwise::copy(axes, a, out),
        Kernel::Noise { stream, len } => elementwise::noise(*stream, a, &mut out[..*len]),
        Kernel::Rows { func, rows, len } => rows::apply(*func, *len, [&a[..rows * len], b, c], out),
        Kernel::MatMul(product) => matmul::multiply(isa, product, inputs, out, packed),
        Kernel::Take(lookup) => lookup::take(lookup, a, b, out),
        Kernel::Scatter(lookup) => lookup::scatter(lookup, a, b, scale, out),
        Kernel::Unfold(window) => window::unfold(window, a, out),
        Kernel::Fold(window) => window::fold(window, a, out),
        Kernel::MaxPool(window) => window::max_pool(window, a, out),
        Kernel::Unpool(window) => window::unpool(window, a, b, out),
        Kernel::CrossEntropy { rows, classes } => {
            rows::cross_entropy(*classes, a, &b[..*rows], c, out);
        }
        Kernel::Moments(rule, len) => optimizer::moments(*rule, &a[..*len], b, c, out),
        Kernel::Descend(rule, len) => optimizer::descend(*rule, a, c, &mut out[..*len]),
    }
}
