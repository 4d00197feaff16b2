//! The WebGPU back end. Weights and data stay on the device, and all that a step sends is the
//! numbers of its rows.

mod context;
mod launch;
mod program;
#[cfg(target_arch = "wasm32")]
mod scopes;
mod shader;
mod sums;

use std::ops::Range;

pub use context::Context;
pub use sums::Adapter;

use self::context::Buffer;
use self::program::{ALIGNMENT, Dispatches, Program, Request};
use crate::cache::{self, Cache, Key, Planner};
use crate::data::Column;
use crate::error::Result;

const MOST_STEPS_PER_SUBMISSION: u64 = 32;
/// Operating systems reset a GPU that spends more than a few seconds on one submission.
const MOST_WORK_PER_SUBMISSION: u64 = 1 << 32;
/// Enough to keep the device busy while the next are recorded, without queueing a whole run.
const MOST_SUBMISSIONS_IN_FLIGHT: usize = 8;
/// Results are read together, since each wait for them takes Firefox 100 ms.
const MOST_RESULTS_HELD: usize = 32;
const MOST_VALUES_HELD: usize = 1 << 22;

pub struct Device {
    shared: Vec<Buffer>,
    programs: Cache<Program>,
    pub context: Context,
}

/// Some consecutive rows of a column. A column is split where it is too long for one buffer.
struct Piece {
    column: usize,
    rows: Range<usize>,
    buffer: Buffer,
}

pub struct Run<'a> {
    context: &'a Context,
    shared: &'a [Buffer],
    programs: &'a [(Key, Program)],
    /// For each program, the dispatches that copy its batch out of the pieces.
    feeds: Vec<Dispatches>,
    _pieces: Vec<Piece>,
    /// The program of each step that has not been submitted.
    queued: Vec<usize>,
    /// The rows of those steps, `stride` apart, and the device's copy of them.
    rows: Vec<u32>,
    stride: usize,
    rows_buffer: Buffer,
    rows_group: wgpu::BindGroup,
    in_flight: usize,
    /// Copies of the results that have not been read.
    held: Vec<Buffer>,
}

impl Device {
    pub async fn new(context: Context, shared: &[usize]) -> Result<Self> {
        let shared = shared.iter().map(|&len| context.storage(len)).collect::<Result<_>>()?;
        // A failed allocation is heard of only later, and `Auto` can still choose the CPU now.
        context.wait().await?;
        Ok(Self { shared, programs: Cache::new(), context })
    }

    pub fn write(&mut self, shared: usize, values: &[f32]) -> Result<()> {
        self.context.write(&self.shared[shared], values);
        self.context.check()
    }

    /// Replaces the shared buffers from `first` on with zeros of these lengths.
    pub fn reset(&mut self, first: usize, lens: &[usize]) -> Result<()> {
        let Self { shared, programs, context } = self;
        if shared[first..].iter().map(|buffer| whole(buffer).1).eq(lens.iter().copied()) {
            let mut encoder = context.device.create_command_encoder(&Default::default());
            shared[first..].iter().for_each(|buffer| encoder.clear_buffer(buffer, 0, None));
            context.queue.submit([encoder.finish()]);
            return context.check();
        }
        // Their bind groups name the old buffers.
        *programs = Cache::new();
        shared.truncate(first);
        for &len in lens {
            shared.push(context.storage(len)?);
        }
        context.check()
    }

    pub fn copy(&mut self, pairs: &[(usize, usize)]) -> Result<()> {
        let Self { shared, context, .. } = self;
        let mut encoder = context.device.create_command_encoder(&Default::default());
        for &(from, to) in pairs {
            encoder.copy_buffer_to_buffer(&shared[from], 0, &shared[to], 0, shared[to].size());
        }
        context.queue.submit([encoder.finish()]);
        context.check()
    }

    pub async fn read(&mut self, shared: Range<usize>) -> Result<Vec<f32>> {
        let parts: Vec<_> = self.shared[shared].iter().map(whole).collect();
        self.context.read(&parts).await
    }

    pub fn start(&mut self, keys: &[Key], plan: &Planner, columns: &[Column]) -> Result<Run<'_>> {
        let Self { shared, programs, context } = self;
        context.check()?;
        let programs = &*programs.get(keys, |key| Program::new(context, shared, plan(key)?))?;
        let pieces = upload(context, columns)?;
        let mut feeds = Vec::new();
        for (key, program) in programs {
            let mut requests = Vec::new();
            for feed in &program.feeds {
                for Piece { rows, buffer, .. } in pieces.iter().filter(|p| p.column == feed.column)
                {
                    requests.push(Request {
                        launch: shader::feed(
                            key.rows,
                            columns[feed.column].width,
                            rows.start,
                            rows.len(),
                        ),
                        inputs: [Some((buffer, 0)), None, None, None, None],
                        out: (&program.locals[feed.local], 0),
                    });
                }
            }
            feeds.push(Dispatches::new(context, &requests)?);
        }

        let (largest, program) = &programs[0];
        let stride = largest.rows.next_multiple_of(ALIGNMENT);
        let steps = (MOST_WORK_PER_SUBMISSION / program.work.max(1)).min(MOST_STEPS_PER_SUBMISSION);
        let steps = (steps as usize).min(context.largest_buffer / stride).max(1);
        let rows_buffer = context.storage(steps * stride)?;
        let binding = program::part(&rows_buffer, 0, stride);
        let rows_group = program::bind(context, &context.batch_layout, vec![binding]);
        // Starts the uploads, which frees their staging memory even if no step follows.
        context.queue.submit([]);
        context.check()?;
        Ok(Run {
            context,
            shared,
            programs,
            feeds,
            _pieces: pieces,
            queued: Vec::with_capacity(steps),
            rows: vec![0; steps * stride],
            stride,
            rows_buffer,
            rows_group,
            in_flight: 0,
            held: Vec::new(),
        })
    }
}

fn whole(buffer: &Buffer) -> (&Buffer, usize) {
    (buffer, (buffer.size() / 4) as usize)
}

fn upload(context: &Context, columns: &[Column]) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    for (column, Column { values, width }) in columns.iter().enumerate() {
        let most = (context.largest_buffer / width).max(1);
        for (index, values) in values.chunks(most * width).enumerate() {
            let buffer = context.storage(values.len())?;
            context.write(&buffer, values);
            let first = index * most;
            pieces.push(Piece { column, rows: first..first + values.len() / width, buffer });
        }
    }
    Ok(pieces)
}

impl Run<'_> {
    pub async fn step(&mut self, rows: &[u32]) -> Result<()> {
        self.rows[self.queued.len() * self.stride..][..rows.len()].copy_from_slice(rows);
        self.queued.push(cache::position(self.programs, rows.len()));
        if self.queued.len() * self.stride == self.rows.len() {
            self.submit();
        }
        if self.in_flight >= MOST_SUBMISSIONS_IN_FLIGHT { self.wait().await } else { Ok(()) }
    }

    fn submit(&mut self) {
        if self.queued.is_empty() {
            return;
        }
        self.context.write(&self.rows_buffer, &self.rows[..self.queued.len() * self.stride]);
        let mut encoder = self.context.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (step, index) in self.queued.drain(..).enumerate() {
            pass.set_bind_group(1, &self.rows_group, &[(4 * step * self.stride) as u32]);
            self.feeds[index].record(&mut pass);
            self.programs[index].1.calls.record(&mut pass);
        }
        drop(pass);
        self.context.queue.submit([encoder.finish()]);
        self.in_flight += 1;
    }

    pub async fn wait(&mut self) -> Result<()> {
        self.submit();
        self.in_flight = 0;
        self.context.wait().await
    }

    pub async fn result_so_far(&mut self, rows: usize, len: usize) -> Result<Vec<f32>> {
        if self.held.len() + 1 >= MOST_RESULTS_HELD.min(MOST_VALUES_HELD / len) {
            return self.result(rows, len).await;
        }
        self.hold_result(rows, len).map(|()| Vec::new())
    }

    pub async fn result(&mut self, rows: usize, len: usize) -> Result<Vec<f32>> {
        self.hold_result(rows, len)?;
        self.context.fetch(&std::mem::take(&mut self.held)).await
    }

    fn hold_result(&mut self, rows: usize, len: usize) -> Result<()> {
        self.submit();
        self.in_flight = 0;
        let program = &self.programs[cache::position(self.programs, rows)].1;
        self.held.extend(self.context.copy_out(&[(&program.locals[program.results[0]], len)])?);
        Ok(())
    }

    pub async fn shared(&mut self, index: usize) -> Result<Vec<f32>> {
        self.submit();
        self.context.read(&[whole(&self.shared[index])]).await
    }
}
