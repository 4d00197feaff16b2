//! A graph with weights on a back end.

use crate::device::Device;
use crate::error::Error;
use crate::step::Job;
use crate::{Backend, Dataset, Fit, FitOptions, Graph, Values, data};

/// Prediction takes as many rows at once as fit in about this many values of memory.
const PREDICTION_MEMORY: u64 = 1 << 22;
const MOST_PREDICTED_ROWS: u64 = 256;

pub struct Model {
    graph: Graph,
    device: Device,
}

impl Model {
    /// Starts from the graph's initial weights. A back end asked for by name is used, or this fails.
    pub async fn new(graph: Graph, backend: Backend) -> Result<Self, Error> {
        let device = Device::new(&graph, backend).await?;
        let mut model = Self { graph: graph.clone(), device };
        model.set_weights(graph.initial_weights())?;
        for (index, values) in (graph.parameters().len()..).zip(graph.frozen_values()) {
            model.device.write(index, &values?)?;
        }
        Ok(model)
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.device.backend()
    }

    /// Takes them laid out as [`Graph::initial_weights`].
    pub fn set_weights(&mut self, weights: &[f32]) -> Result<(), Error> {
        self.graph.check_weights(weights)?;
        for (index, parameter) in self.graph.parameters().iter().enumerate() {
            self.device.write(index, &weights[parameter.range.clone()])?;
        }
        Ok(())
    }

    pub async fn weights(&mut self) -> Result<Vec<f32>, Error> {
        self.device.read(self.graph.parameters().len()).await
    }

    /// The named output, or else the first, row-major, for any number of rows. An output that
    /// does not start with the batch axis, such as a scalar loss, is of all the rows as one batch.
    pub async fn predict(
        &mut self,
        inputs: &[(String, Values)],
        output: Option<&str>,
    ) -> Result<Vec<f32>, Error> {
        let output = self.graph.output(output)?;
        let table = data::inputs(inputs, &self.graph)?;
        let (rows, width) = (table.rows, self.graph.outputs()[output].row_len());
        let mut values = Vec::new();
        if rows == 0 {
            return Ok(values);
        }
        values.try_reserve_exact(rows.saturating_mul(width)).map_err(|_| {
            Error::BackendUnavailable(format!("the output for {rows} rows does not fit in memory"))
        })?;

        let fitting = PREDICTION_MEMORY / self.graph.row_cost().memory.max(1);
        let (batch, whole) = if self.graph.has_rows(output) {
            (fitting.clamp(1, MOST_PREDICTED_ROWS) as usize, None)
        } else {
            let forward = self.graph.forward(rows, None)?;
            (rows, Some(forward.tape.len(forward.outputs[output].0)))
        };
        let job = Job::Predict { output };
        let mut run = self.device.start(&self.graph, job, table.columns, (rows, batch))?;
        let order: Vec<u32> = (0..rows as u32).collect();
        for chunk in order.chunks(batch) {
            run.step(chunk).await?;
            values.extend(run.result(chunk.len(), whole.unwrap_or(chunk.len() * width)).await?);
        }
        Ok(values)
    }

    /// Checks the data and the options, and gets ready to train. [`Fit`] takes the steps.
    pub fn fit<'a>(
        &'a mut self,
        data: &'a Dataset,
        options: &FitOptions,
    ) -> Result<Fit<'a>, Error> {
        Fit::new(&self.graph, &mut self.device, data, options)
    }
}
