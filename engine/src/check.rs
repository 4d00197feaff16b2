//! Checks a GPU against the CPU, with one small step of the work that it is about to do.
//!
//! The step runs in buffers of its own, so it changes nothing in the model.

use std::ops::Range;

use crate::cache::Key;
use crate::data::{Column, Table};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ir::{Op, Tape};
use crate::step::{self, Job, Labels, State};
use crate::{FitOptions, Graph, cpu, executor, fit, plan};

/// With fewer, BatchNorm passes on little of a gradient but its rounding.
const ROWS: usize = 4;
/// How far a tensor's change may be from the CPU's, as a share of that change.
const TOLERANCE: f64 = 1e-3;
/// Likewise as a share of the largest change, for a gradient that is 0 but for rounding.
const NOISE: f64 = 1e-5;
/// A few times the rounding of one `f32`.
const ROUNDING: f64 = 2e-7;
/// A relative change of the weights that does more to a result than any GPU's rounding.
const NUDGE: f32 = 3e-5;
/// From moments of 0, Adam's step is the sign of the gradient, even of one that is only rounding.
const FIRST_MOMENTS: f32 = 1e-6;

/// A job on a few rows of the data.
pub struct Trial<'a> {
    graph: &'a Graph,
    pub key: Key,
    columns: Vec<Column<'static>>,
    options: FitOptions,
    /// Whether a row has a weight and an input that is not 0. Zeros hide most faults.
    pub is_telling: bool,
}

impl<'a> Trial<'a> {
    /// The work takes `batch` rows at a time. Only training has `options`.
    pub fn new(
        graph: &'a Graph,
        job: Job,
        (table, batch): (&Table, usize),
        options: Option<&FitOptions>,
    ) -> Result<Self> {
        let batch = batch.min(table.rows);
        let has_values = |column: Option<&Column>, row: usize| {
            column.is_none_or(|column| column.row(row).iter().any(|&value| value != 0.0))
        };
        let weights = table.columns.last().filter(|_| table.weighted);
        let tells =
            |&row: &usize| has_values(table.columns.first(), row) && has_values(weights, row);
        let all = 0..table.rows;
        let chosen = all.clone().filter(tells).chain(all.filter(|row| !tells(row)));
        let chosen: Vec<usize> = chosen.take(batch.min(ROWS)).collect();
        let pick = |column: &Column| Column {
            values: chosen.iter().flat_map(|&row| column.row(row)).copied().collect(),
            width: column.width,
        };
        let mut columns: Vec<Column> = table.columns.iter().map(pick).collect();

        // A model that already fits its labels would have no gradient to compare.
        let kind = options.map_or(Ok(Labels::Unused), |given| graph.labels(given).map(|l| l.0))?;
        if kind != Labels::Unused {
            for label in columns[graph.inputs().len()].values.to_mut() {
                *label = match kind {
                    Labels::Classes(count) => ((*label as usize + 1) % count) as f32,
                    Labels::Signs => -*label,
                    _ => 1.0 - *label,
                };
            }
        }
        Ok(Self {
            graph,
            key: Key { job, rows: chosen.len() },
            columns,
            // The step of a small rate would be lost in the weights' own rounding.
            options: FitOptions { learning_rate: 1.0, ..options.cloned().unwrap_or_default() },
            is_telling: tells(&chosen[0]),
        })
    }

    /// Fails unless `gpu`, which has new buffers for the graph, agrees with the CPU.
    pub async fn check(&self, mut gpu: Device, given: Vec<f32>) -> Result<()> {
        check_large_shaders(&mut gpu).await?;
        let mut cpu = Device::Cpu(cpu::Device::new(&step::shared_lens(self.graph))?);
        let (mut weights, mut random) = (given.clone(), fastrand::Rng::with_seed(0));
        for parameter in self.graph.parameters().iter().filter(|one| !one.statistic) {
            let zeros = weights[parameter.range.clone()].iter_mut().filter(|value| **value == 0.0);
            zeros.for_each(|value| *value = 0.04 * (random.f32() - 0.5));
        }
        let mut expected = self.run(&mut cpu, &weights).await?;
        // The model may have a value only where those weights are 0.
        if !expected.iter().all(|one| one.is_finite) {
            weights = given;
            expected = self.run(&mut cpu, &weights).await?;
        }
        let found = self.run(&mut gpu, &weights).await?;

        let tensors = expected.iter().skip(1);
        let floor = NOISE * tensors.map(Change::size).fold(0.0, f64::max);
        let least = |one: &Change| TOLERANCE * one.size() + ROUNDING * one.before + floor;
        let mut allowed: Vec<f64> = expected.iter().map(least).collect();
        // A NaN agrees with nothing.
        let agrees = |allowed: &[f64]| {
            (0..allowed.len()).all(|at| found[at].distance(&expected[at]) <= allowed[at])
        };
        // Rounding can switch a Relu, and a deep model magnifies it. How much it may matter shows
        // in what a nudge of the weights, one way or the other, does on the CPU.
        for nudge in [NUDGE, -NUDGE] {
            if agrees(&allowed) {
                break;
            }
            let mut random = fastrand::Rng::with_seed(1);
            let nudge = |value: &f32| value * (1.0 + nudge * (2.0 * random.f32() - 1.0));
            let nudged = self.run(&mut cpu, &weights.iter().map(nudge).collect::<Vec<_>>()).await?;
            for (at, allowed) in allowed.iter_mut().enumerate() {
                *allowed += 2.0 * nudged[at].distance(&expected[at]);
            }
        }
        if agrees(&allowed) { Ok(()) } else { Err(disagreement()) }
    }

    /// Gives the output or the scores, and then what training did to each parameter and moment.
    async fn run(&self, device: &mut Device, weights: &[f32]) -> Result<Vec<Change>> {
        let Self { graph, key: Key { job, rows }, .. } = self;
        device.write_weights(graph, weights)?;
        device.write_frozen(graph)?;
        let (first, mut moments) = (State::first_moment(graph), Vec::new());
        if let Job::Train(recipe, _) = job {
            fit::prepare(graph, device, recipe, &self.options)?;
            moments = step::moment_lens(graph, recipe);
            for (index, &len) in (first..).zip(&moments) {
                device.write(index, &vec![FIRST_MOMENTS; len])?;
            }
        }
        let columns = self.columns.iter().map(|c| Column { values: c.values[..].into(), ..*c });
        let mut run = device.start(graph, job.clone(), columns.collect(), (*rows, *rows))?;
        run.step(&[0, 1, 2, 3][..*rows]).await?;
        if let Some(output) = job.output() {
            let values = run.result(*rows, graph.output_len(output, *rows)?).await?;
            return Ok(vec![Change::new(&values, &[])]);
        }
        let mut changes = vec![Change::new(&run.shared(State::Totals.index(graph)).await?, &[])];
        drop(run);
        let after = device.read(0..graph.parameters().len()).await?;
        let change =
            |range: &Range<usize>| Change::new(&after[range.clone()], &weights[range.clone()]);
        changes.extend(graph.parameters().iter().map(|one| change(&one.range)));
        drop(after);
        let mut rest = &device.read(first..first + moments.len()).await?[..];
        for len in moments {
            changes.push(Change::new(&rest[..len], &[]));
            rest = &rest[len..];
        }
        Ok(changes)
    }
}

/// How a tensor changed, as sums of its values with random signs. Those keep about the lengths and
/// distances of the changes themselves, in next to no memory.
struct Change {
    sums: [f64; 32],
    /// The length of the tensor as it was.
    before: f64,
    is_finite: bool,
}

impl Change {
    /// An empty `before` is zeros.
    fn new(after: &[f32], before: &[f32]) -> Self {
        let (mut sums, mut squares, mut random) = ([0.0; 32], 0.0, fastrand::Rng::with_seed(2));
        for (at, &new) in after.iter().enumerate() {
            let old = f64::from(before.get(at).copied().unwrap_or(0.0));
            // The infinities of a mask must not hide the values beside them.
            let change = f64::from(if new.abs() > 1e30 { new.signum() } else { new }) - old;
            sums[at % 32] += if random.bool() { change } else { -change };
            squares += old * old;
        }
        Self { sums, before: f64::sqrt(squares), is_finite: after.iter().all(|v| v.is_finite()) }
    }

    fn size(&self) -> f64 {
        self.distance(&Self::new(&[], &[]))
    }

    fn distance(&self, other: &Self) -> f64 {
        self.sums.iter().zip(&other.sums).map(|(a, b)| (a - b) * (a - b)).sum::<f64>().sqrt()
    }
}

/// Products and sums choose their shader by their size, so a whole batch may need some that a few
/// rows do not. These shapes reach each of them, on whole numbers, which leave nothing to round.
async fn check_large_shaders(gpu: &mut Device) -> Result<()> {
    let (mut tape, mut random) = (Tape::default(), fastrand::Rng::with_seed(3));
    let mut parts = Vec::new();
    for [m, k, n] in [[5, 3, 7], [17, 9, 18], [33, 17, 65], [65, 9, 129], [1, 30_001, 2]] {
        let [a, b] = [[1, m, k], [1, k, n]].map(|shape| {
            let values = (0..shape[1] * shape[2]).map(|_| random.u32(..7) as f32 - 3.0);
            tape.push(Op::Constant(values.collect()), &[], shape.to_vec())
        });
        let (a, b) = (a?, b?);
        for part in [tape.matmul(a, b)?, tape.sum(a, &[2])?] {
            parts.push(tape.reshape(part, &[tape.len(part)])?);
        }
    }
    let all = tape.concat(&parts, 0)?;
    let (plan, len) = (plan::compile(&tape, &[all], &[], &[])?, tape.len(all));
    // No model has such an output, so no other plan has this key.
    let key = Key { job: Job::Predict { output: usize::MAX }, rows: 1 };
    let mut run = gpu.start_plans(&[key], &|_| Ok(plan.clone()), Vec::new())?;
    run.step(&[0]).await?;
    let found = run.result(1, len).await?;
    if found == executor::evaluate(plan, &[len])?[0] { Ok(()) } else { Err(disagreement()) }
}

fn disagreement() -> Error {
    Error::DeviceLost("its results are not the CPU's".into())
}
