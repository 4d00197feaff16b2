//! Lowers a model at a few batch sizes, to learn its outputs and that it has no favourite size.

use super::meaning::{Meaning, meanings};
use crate::error::{Error, Result, ensure, invalid};
use crate::lower::{self, Baked, Forward, Mode, Source};
use crate::onnx::{DYNAMIC_ADVICE, EXPORT_LINE};
use crate::{Port, plan};

/// Roughly what one row adds to a forward pass.
#[derive(Clone, Copy)]
pub struct Cost {
    /// In values.
    pub memory: u64,
    /// In multiply-adds.
    pub work: u64,
}

#[derive(Clone)]
pub struct Ports {
    pub outputs: Vec<Port>,
    /// For each output, whether it starts with the batch axis. A loss may be a scalar instead.
    pub has_rows: Vec<bool>,
    pub meanings: Vec<Meaning>,
    /// What [`lower::bounds`] gives.
    pub bounds: Vec<Vec<usize>>,
    pub row_cost: Cost,
    pub baked: Option<Baked>,
    /// Whether some value depends on several rows, even in prediction.
    pub joins_rows: bool,
}

impl Ports {
    pub fn new(source: &Source, baked_rows: Option<usize>) -> Result<Self> {
        let Some(rows) = baked_rows else { return Self::probe(source, None) };
        let first = lower::forward(source, Mode { rows, baked: None, training: None })?;
        let attempt =
            |expands| Self::probe(source, Some(Baked::new(rows, &first.notes.batch, expands)));
        attempt(false).or_else(|error| attempt(true).map_err(|_| error)).map_err(
            |error| match error {
                Error::InvalidModel(cause) => invalid!(
                    "it works only for batches of {rows} ({cause}); export it with {EXPORT_LINE}, \
                     {DYNAMIC_ADVICE}"
                ),
                error => error,
            },
        )
    }

    fn probe(source: &Source, mut baked: Option<Baked>) -> Result<Self> {
        let (rows, other) = match baked.as_ref().map(|baked| baked.rows) {
            Some(3) => (2, 5),
            Some(2) => (3, 5),
            _ => (3, 2),
        };
        let mut first =
            lower::forward(source, Mode { rows, baked: baked.as_ref(), training: None })?;
        baked.iter_mut().for_each(|baked| baked.settle(&first.notes.batch));
        let second =
            lower::forward(source, Mode { rows: other, baked: baked.as_ref(), training: None })?;

        let (mut outputs, mut has_rows) = (Vec::new(), Vec::new());
        let pairs = first.outputs.iter().zip(&second.outputs);
        for (output, (&(id, element), &(again, _))) in source.model.graph.output.iter().zip(pairs) {
            let (name, shape, later) =
                (&output.name, first.tape.shape(id), second.tape.shape(again));
            let position = first.notes.batch.position(&first.tape, id, rows);
            // `logits.view(-1, classes)` has several entries of its first axis for each row.
            let each = shape.first().map_or(0, |len| len / rows);
            let leads = each > 0
                && (shape[0], later.first()) == (each * rows, Some(&(each * other)))
                && shape[1..] == later[1..]
                && position.is_none_or(|position| position == (0, each));
            let row_shape = if leads {
                (each > 1).then_some(each).into_iter().chain(shape[1..].to_vec()).collect()
            } else {
                let is_stuck = baked.is_some()
                    && shape == later
                    && first.tape.len(id) > 1
                    && outputs.is_empty();
                ensure!(!is_stuck, "output \"{name}\" has shape {shape:?} for any batch");
                shape
                    .iter()
                    .zip(&later)
                    .filter(|(now, then)| now == then)
                    .map(|(&len, _)| len)
                    .collect()
            };
            outputs.push(Port { name: name.clone(), element, row_shape });
            has_rows.push(leads);
        }
        let seen = &first.notes.batch;
        ensure!(baked.is_none() || !seen.mixes_rows, "it mixes the rows of a batch");
        ensure!(
            !seen.crosses_rows || baked.as_ref().is_none_or(|baked| baked.rows > 1),
            "it indexes the rows of a batch, or multiplies them with each other"
        );

        let results: Vec<_> = first.outputs.iter().map(|&(id, _)| id).collect();
        let plan = plan::compile(&first.tape, &results, &[], &[])?;
        let row_cost =
            Cost { memory: plan.memory() / rows as u64, work: plan.work() / rows as u64 };
        Ok(Self {
            outputs,
            has_rows,
            meanings: meanings(&first.tape, &results),
            bounds: lower::bounds(&first, &source.inputs),
            row_cost,
            baked,
            joins_rows: seen.crosses_rows || seen.pools_rows,
        })
    }

    pub fn combines_rows(&self) -> bool {
        self.joins_rows || self.has_rows.contains(&false)
    }

    /// Makes sure that a lowering for `rows` has outputs like the probes'.
    pub fn check(&self, forward: &Forward, rows: usize) -> Result<()> {
        for ((&(id, _), port), &has_rows) in
            forward.outputs.iter().zip(&self.outputs).zip(&self.has_rows)
        {
            ensure!(
                !has_rows || forward.tape.len(id) == rows.saturating_mul(port.row_len()),
                "the rows of output \"{}\" change shape with the batch size",
                port.name
            );
        }
        Ok(())
    }
}
