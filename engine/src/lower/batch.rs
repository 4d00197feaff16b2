//! Runs a model at other batch sizes than the one that its exporter baked into its constants.
//!
//! The graph is lowered once at the baked size, where its constants are right, and each `Reshape`
//! and `Expand` is recorded. A second lowering at another size follows the batch from tensor to
//! tensor, and so finds the axis of each recorded shape that must change with it. Later lowerings
//! only apply what it found, since in a batch of one row there is nothing to follow.

use std::collections::HashMap;

use super::{Node, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Id, Op, Tape, around, with_rank};

/// What a `Reshape` or an `Expand` did.
#[derive(Clone)]
pub struct Record {
    input: Vec<usize>,
    /// As the file gives it, with any 0 and -1.
    target: Vec<i64>,
    output: Vec<usize>,
    /// The axis of the output that holds the batch.
    axis: Option<usize>,
}

#[derive(Clone)]
pub struct Baked {
    pub rows: usize,
    /// By the node's position in the graph.
    records: HashMap<usize, Record>,
    /// Whether a tensor without rows that is expanded to the baked size is taken to get rows, as a
    /// learned first token does.
    expands_to_rows: bool,
    is_settled: bool,
}

/// Where a tensor has the batch: on which axis, and how many entries of it are one row apart.
type Position = (usize, usize);

/// Gives an output shape from an input shape and a target.
type Resolver<'a> = &'a dyn Fn(&[usize], &[i64]) -> Result<Vec<usize>>;

/// What one lowering has seen of the batch.
#[derive(Default)]
pub struct Batch {
    records: HashMap<usize, Record>,
    /// By node, for as many as have been asked about.
    positions: Vec<Option<Position>>,
    /// Whether some function paired values of different rows.
    pub mixes_rows: bool,
    /// Whether rows were chosen by their index, or multiplied with each other. In an example of
    /// one row, the `arange` or `eye` that goes with that looks like a number to broadcast.
    pub crosses_rows: bool,
    /// Whether rows were reduced, after which a model often divides by their number.
    pub pools_rows: bool,
}

impl Baked {
    /// From the lowering at the baked size.
    pub fn new(rows: usize, seen: &Batch, expands_to_rows: bool) -> Self {
        Self { rows, records: seen.records.clone(), expands_to_rows, is_settled: false }
    }

    /// Keeps what the second lowering found.
    pub fn settle(&mut self, seen: &Batch) {
        for (node, record) in &mut self.records {
            record.axis = seen.records.get(node).and_then(|record| record.axis);
        }
        self.is_settled = true;
    }
}

/// The position in `shape` of a batch of `rows` whose rows are `stride` values apart.
fn locate(shape: &[usize], stride: usize, rows: usize) -> impl Iterator<Item = Position> {
    (0..shape.len()).filter_map(move |axis| {
        let [_, len, inner] = around(shape, axis);
        let fits = stride.is_multiple_of(inner)
            && len.is_multiple_of((stride / inner).saturating_mul(rows));
        fits.then(|| (axis, stride / inner))
    })
}

impl Batch {
    /// Where `x` has the batch, if anywhere. `rows` is at least 2.
    pub fn position(&mut self, tape: &Tape, x: Id, rows: usize) -> Option<Position> {
        for node in tape.nodes.iter().take(x.0 + 1).skip(self.positions.len()) {
            let of = |which: usize| self.positions[node.args.get(which)?.0];
            let position = match node.op {
                Op::Feed(_) => Some((0, 1)),
                Op::Reshape => of(0).and_then(|(axis, apart)| {
                    let stride = apart * around(&tape.nodes[node.args[0].0].shape, axis)[2];
                    locate(&node.shape, stride, rows).next()
                }),
                Op::Permute(ref order) => of(0).and_then(|(axis, apart)| {
                    Some((order.iter().position(|&from| from == axis)?, apart))
                }),
                Op::MatMul => {
                    self.crosses_rows |= of(0).zip(of(1)).is_some_and(|(a, b)| a.0 + b.0 > 0);
                    of(0).filter(|at| at.0 != 2).or(of(1).filter(|at| at.0 != 1))
                }
                Op::Take => {
                    self.crosses_rows |= of(0).is_some_and(|at| at.0 == 1);
                    of(1).or(of(0).filter(|at| at.0 != 1))
                }
                Op::Unfold(_) => of(0).map(|(_, apart)| (3, apart)),
                Op::Fold(_) => of(0).map(|(_, apart)| (1, apart)),
                Op::Map(_) => {
                    self.mixes_rows |= of(0).zip(of(1)).is_some_and(|(a, b)| a != b);
                    of(0).or(of(1))
                }
                _ => (0..node.args.len()).find_map(of),
            };
            // A reduction or a slice may have left no rows.
            let has_rows = |&(axis, apart): &Position| {
                node.shape
                    .get(axis)
                    .is_some_and(|len| len.is_multiple_of(apart.saturating_mul(rows)))
            };
            let kept = position.filter(has_rows);
            if kept.is_none() && of(0).is_some() {
                self.crosses_rows |= matches!(node.op, Op::Slice { .. });
                self.pools_rows |= matches!(node.op, Op::Reduce(_) | Op::MatMul | Op::Scan(_));
            }
            self.positions.push(kept);
        }
        self.positions[x.0]
    }
}

impl Node<'_> {
    /// The output shape of a `Reshape` or an `Expand`. `resolve` gives it where the target can be
    /// taken as it is: the input has no batch axis, or the graph computed the target from it.
    pub fn adapt(&mut self, target: Vec<i64>, resolve: Resolver) -> Result<Vec<usize>> {
        let input = self.shape(0)?;
        let recorded = self.mode.baked.and_then(|baked| {
            Some((baked, baked.records.get(&self.index).filter(|record| record.target == target)?))
        });
        let axis = match recorded {
            Some((baked, record)) if baked.is_settled => record.axis,
            Some((baked, record)) => self.find_axis(baked, record, &input)?,
            None => None,
        };
        let output = match recorded.zip(axis) {
            Some(((baked, record), axis)) => {
                let mut output = record.output.clone();
                output[axis] = (output[axis] / baked.rows).saturating_mul(self.mode.rows);
                output
            }
            None => resolve(&input, &target)?,
        };
        let record = Record { input, target, output: output.clone(), axis };
        self.notes.batch.records.insert(self.index, record);
        Ok(output)
    }

    fn find_axis(
        &mut self,
        baked: &Baked,
        record: &Record,
        input: &[usize],
    ) -> Result<Option<usize>> {
        let (value, output, rows) = (self.value(0)?, &record.output, self.mode.rows);
        if output.contains(&0) || input.contains(&0) || input.len() != record.input.len() {
            return Ok(None);
        }
        let changed = input.iter().zip(&record.input).position(|(now, then)| now != then);
        if self.proto.op_type == "Expand" {
            let old = with_rank(&record.input, output.len());
            let gets_rows = baked.expands_to_rows && self.uniform(&value).is_none();
            let stretched =
                |&axis: &usize| gets_rows && old[axis] == 1 && output[axis] == baked.rows;
            let kept = changed.map(|axis| axis + output.len() - input.len());
            return Ok(kept.or_else(|| (0..output.len()).find(stretched)));
        }

        let Some(changed) = changed else { return Ok(None) };
        let followed = value.id().and_then(|id| self.notes.batch.position(self.tape, id, rows));
        let (from, apart) = followed.unwrap_or((changed, (input[changed] / rows).max(1)));
        let stride = apart * around(input, from)[2];
        let mut axes: Vec<usize> = locate(output, stride, baked.rows).map(|at| at.0).collect();
        // One row fits on either side of a boundary between axes. It is seldom put among the
        // features on the last axis, and most often stays where it is or gets an axis to itself.
        if axes.len() > 1 {
            axes.retain(|&axis| axis + 1 < output.len());
        }
        let same = axes.iter().find(|&&axis| axis == from);
        let alone = axes.iter().find(|&&axis| output[axis] == 1);
        let chosen = same.filter(|&&axis| output[axis] == 1).or(alone).or(axes.last());
        chosen.map(|&axis| Some(axis)).ok_or_else(|| invalid!("the batch axis is split up"))
    }

    /// Fits inputs that have the baked number of rows, all alike, to those with the real number.
    /// `Concat` leaves out the axis that it joins, and unlike the rest does not broadcast.
    pub fn match_batches(&mut self, joined: Option<usize>) -> Result<()> {
        let rows = self.mode.rows;
        let Some(baked) = self.mode.baked.map(|baked| baked.rows) else { return Ok(()) };
        if baked == rows || (baked == 1 && joined.is_none()) {
            return Ok(());
        }
        // Axes count from the end here, as they do in broadcasting.
        let mut with_rows = [false; crate::limits::RANK];
        for value in self.inputs.iter().flatten().filter(|value| self.uniform(value).is_none()) {
            let shape = value.id().map(|id| self.tape.shape(id)).unwrap_or_default();
            shape.iter().rev().zip(&mut with_rows).for_each(|(&len, has)| *has |= len == rows);
        }
        for input in 0..self.inputs.len() {
            let Some(value) = self.inputs[input].clone() else { continue };
            let mut shape = self.shape(input)?;
            let rank = shape.len();
            let is_stale = |&axis: &usize| {
                with_rows[rank - 1 - axis] && shape[axis] == baked && joined != Some(axis)
            };
            let Some(axis) = (0..rank).find(is_stale) else { continue };
            let row = match self.filler(&value) {
                Some(number) => self.tape.scalar(number)?,
                None if baked == 1 || self.uniform(&value).is_some() => {
                    let x = self.any(input)?;
                    self.tape.slice(x, axis, 0, 1)?
                }
                None => continue,
            };
            shape[axis] = rows;
            ensure!(!shape.contains(&0), "input {input} is empty");
            let fitted = self.tape.broadcast(row, &shape)?;
            self.inputs[input] = Some(Value::of_kind(value.is_float(), fitted));
        }
        Ok(())
    }
}
