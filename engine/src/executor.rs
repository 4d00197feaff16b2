//! Runs a plan's calls, one after another, on one thread. The CPU back end takes its steps so, and
//! lowering folds constants so.

use std::ops::{Deref, DerefMut};

use covey_kernels::{Isa, PACKED, execute};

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

    pub fn zeros(len: usize) -> Result<Self> {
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

/// A plan with its buffers.
pub struct Program {
    pub plan: Plan,
    pub locals: Vec<Buffer>,
}

impl Program {
    pub fn new(plan: Plan) -> Result<Self> {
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

    pub fn run(&mut self, shared: &mut [Buffer], isa: Isa, packed: &mut [f32]) {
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
