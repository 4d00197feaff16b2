//! The CPU back end: keeps a model's buffers and plans, and feeds them batches.

pub use covey_kernels::Isa;
use covey_kernels::PACKED;

use crate::cache::{self, Cache, Key, Planner};
use crate::data::Column;
use crate::error::Result;
use crate::executor::{Buffer, Program};

pub struct Device {
    pub shared: Vec<Buffer>,
    pub isa: Isa,
    /// Where products pack blocks of their operands.
    packed: Buffer,
    programs: Cache<Program>,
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

impl Run<'_> {
    pub fn step(&mut self, rows: &[u32]) {
        let index = cache::position(self.programs, rows.len());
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
        let Program { plan, locals } = &self.programs[cache::position(self.programs, rows)].1;
        &locals[plan.results[0]]
    }
}
