//! The CPU back end: runs a plan's calls, one after another, on one thread.

use std::ops::{Deref, DerefMut};

pub use covey_kernels::Isa;
use covey_kernels::{PACKED, execute};

use crate::data::Column;
use crate::device::{self, Cache, Key, Planner};
use crate::error::{Error, Result};
use crate::plan::{Local, Plan, Slot};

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
            packed: Buffer::zeros(PACKED)?,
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
            execute(&call.kernel, inputs, &mut out[call.out.offset..], isa, packed);
            *memory.get_mut(call.out.slot) = out;
        }
    }
}

/// Runs a plan that reads only constants, and gives its results, which have these lengths.
pub fn evaluate(plan: Plan, lens: &[usize]) -> Result<Vec<Vec<f32>>> {
    let mut program = Program::new(plan)?;
    program.run(&mut [], Isa::best(), &mut Buffer::zeros(PACKED)?);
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
