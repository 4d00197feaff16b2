//! A graph with weights on a back end.

use wasm_split_helpers::wasm_split;

use crate::cache::Key;
use crate::check::Trial;
use crate::data::Table;
use crate::device::Device;
use crate::error::{Error, Pending};
use crate::step::{self, Job, Objective, Recipe};
use crate::{Backend, Dataset, Fit, FitOptions, Graph, Loss, Values, data};

/// Prediction takes as many rows at once as fit in about this many values of memory.
const PREDICTION_MEMORY: u64 = 1 << 22;
const MOST_PREDICTED_ROWS: u64 = 256;

/// What to compute in prediction mode.
#[derive(Clone, Copy)]
pub enum Query<'a> {
    /// The named output, or else the first.
    Output(Option<&'a str>),
    /// The output that this loss scores, with each label's classes side by side. A probability
    /// becomes its log-odds, and that of a class its logarithm.
    Logits(&'a FitOptions),
}

impl<'a> Query<'a> {
    /// The name of the output, unless it is the first.
    pub fn output(self) -> Option<&'a str> {
        match self {
            Self::Output(name) => name,
            Self::Logits(FitOptions { loss: Loss::Output(name), .. }) => Some(name),
            Self::Logits(options) => options.output.as_deref(),
        }
    }

    /// Also gives the position of the output.
    fn job(self, graph: &Graph) -> Result<(Job, usize), Error> {
        let output = graph.output(self.output())?;
        if let Self::Logits(options) = self {
            let objective = Objective::new(graph, options)?;
            if !objective.is_plain() {
                return Ok((Job::Logits(objective), output));
            }
        }
        Ok((Job::Predict { output }, output))
    }
}

pub struct Model {
    graph: Graph,
    device: Device,
    /// The jobs for which the GPU has passed its check, each on so many rows.
    trusted: Vec<Key>,
}

impl Model {
    /// Starts from the graph's initial weights. A back end asked for by name is used, or this fails.
    pub async fn new(graph: Graph, backend: Backend) -> Result<Self, Error> {
        let mut device = Device::new(&graph, backend).await?;
        device.write_weights(&graph, graph.initial_weights())?;
        device.write_frozen(&graph)?;
        Ok(Self { graph, device, trusted: Vec::new() })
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
        self.device.write_weights(&self.graph, weights)
    }

    pub async fn weights(&mut self) -> Result<Vec<f32>, Error> {
        self.device.read(0..self.graph.parameters().len()).await
    }

    /// The named output, or else the first, row-major, for any number of rows. An output that
    /// does not start with the batch axis, such as a scalar loss, is of all the rows as one batch.
    pub async fn predict(
        &mut self,
        inputs: &[(String, Values)],
        output: Option<&str>,
    ) -> Result<Vec<f32>, Error> {
        self.compute(inputs, Query::Output(output)).await
    }

    pub async fn compute(
        &mut self,
        inputs: &[(String, Values)],
        query: Query<'_>,
    ) -> Result<Vec<f32>, Error> {
        let (job, output) = query.job(&self.graph)?;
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
        let most = fitting.clamp(1, MOST_PREDICTED_ROWS) as usize;
        let batch = if self.graph.has_rows(output) { most } else { rows };
        let mut run = self.device.start(&self.graph, job, table.columns, (rows, batch))?;
        let order: Vec<u32> = (0..rows as u32).collect();
        for (index, chunk) in order.chunks(batch).enumerate() {
            run.step(chunk).await?;
            let len = self.graph.output_len(output, chunk.len())?;
            values.extend(if (index + 1) * batch < rows {
                run.result_so_far(chunk.len(), len).await?
            } else {
                run.result(chunk.len(), len).await?
            });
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

    /// Fails with [`Error::DeviceLost`] unless the GPU predicts a few of these rows as the CPU does.
    /// A job that has passed is not checked again, and the model stays as it is.
    pub async fn check_predict(
        &mut self,
        inputs: &[(String, Values)],
        query: Query<'_>,
    ) -> Result<(), Error> {
        let (graph, (job, _)) = (self.graph.clone(), query.job(&self.graph)?);
        let table = data::inputs(inputs, &graph)?;
        if table.rows == 0 {
            return Ok(());
        }
        enter_check(self, &graph, job, (&table, table.rows), None).await?.await
    }

    /// Likewise for a step of training.
    pub async fn check_fit(&mut self, data: &Dataset, options: &FitOptions) -> Result<(), Error> {
        options.validate()?;
        let graph = self.graph.clone();
        let table = data.table(&graph, options)?;
        let job = Job::train(Recipe::new(&graph, options, table.weighted)?);
        enter_check(self, &graph, job, (&table, options.batch_size), Some(options)).await?.await
    }

    /// Makes every job take its check again.
    pub fn distrust(&mut self) {
        self.trusted.clear();
    }

    async fn check(&mut self, trial: Trial<'_>) -> Result<(), Error> {
        let covers = |key: &Key| key.job == trial.key.job && key.rows >= trial.key.rows;
        if !self.trusted.iter().any(covers) {
            let gpu = self.device.beside(&step::shared_lens(&self.graph)).await?;
            trial.check(gpu, self.weights().await?).await?;
            self.trusted.extend(trial.is_telling.then_some(trial.key));
        }
        Ok(())
    }
}

/// Only a GPU is checked, so a page fetches this code with the GPU's.
#[wasm_split(gpu, fallible)]
fn enter_check<'a>(
    model: &'a mut Model,
    graph: &'a Graph,
    job: Job,
    rows: (&Table<'_>, usize),
    options: Option<&FitOptions>,
) -> Result<Pending<'a, ()>, Error> {
    Ok(Box::pin(model.check(Trial::new(graph, job, rows, options)?)))
}
