//! Fits a node's shapes and inputs from the [baked](super::batch) batch size to the real one.

use super::batch::{Baked, Record, locate};
use super::{Node, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{around, with_rank};

/// Gives an output shape from an input shape and a target.
type Resolver<'a> = &'a dyn Fn(&[usize], &[i64]) -> Result<Vec<usize>>;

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
