//! A model on this device. It trains in short slices, so that progress, heartbeats and a stop get
//! their turn, and it moves to the CPU if its GPU fails or computes wrongly.

use covey_engine::{Backend, Dataset, Element, FitOptions, FitReport, Graph, Model, Query, Values};
use covey_shared::training::{Loss, Training};
use web_time::Instant;

use crate::error::Error;
use crate::pace::{Pace, SLICE};

/// From here on, a float may be a rounded integer.
const WHOLE: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

type EngineResult<T> = Result<T, covey_engine::Error>;

/// The engine's form of these settings. `seed` orders the examples and drives dropout.
pub fn fit_options(training: &Training, seed: u64) -> EngineResult<FitOptions> {
    Ok(FitOptions {
        loss: match &training.loss {
            Loss::Named(name) => name.parse()?,
            Loss::Output { output } => covey_engine::Loss::Output(output.clone()),
        },
        output: training.output.clone(),
        ignore_label: Some(training.ignore_label),
        optimizer: training.optimizer.parse()?,
        learning_rate: training.learning_rate as f32,
        momentum: training.momentum as f32,
        weight_decay: training.weight_decay.map(|decay| decay as f32),
        max_grad_norm: training.max_grad_norm.map(|norm| norm as f32),
        proximal: training.proximal as f32,
        epochs: training.epochs,
        batch_size: training.batch_size as usize,
        shuffle: training.shuffle,
        max_steps: training.max_steps.map(u64::from),
        freeze: training.freeze.clone(),
        trainable: training.trainable.clone(),
        seed,
    })
}

pub fn backend_name(backend: Backend) -> &'static str {
    match backend {
        Backend::Auto => "auto",
        Backend::WebGpu => "webgpu",
        Backend::Cpu => "cpu",
    }
}

/// How far a fit has come.
pub struct FitProgress {
    pub step: u64,
    pub steps: u64,
    pub backend: &'static str,
    /// Rows in the steps so far, over all epochs.
    pub examples: u64,
    pub examples_per_second: f64,
}

pub struct LocalModel {
    model: Model,
    /// Whether work that is too large for the GPU may move to the CPU.
    allows_cpu: bool,
    /// A lost device takes its weights along, so work resumes from these. Unused on the CPU.
    checkpoint: Vec<f32>,
    /// Whether the device has trained since the checkpoint.
    ahead: bool,
}

impl LocalModel {
    pub async fn new(graph: Graph, backend: Backend) -> Result<Self, Error> {
        let model = match Model::new(graph.clone(), backend).await {
            Err(error @ covey_engine::Error::DeviceLost(_)) => on_cpu(graph, error).await?,
            model => model?,
        };
        let allows_cpu = matches!(backend, Backend::Auto);
        let mut new = Self { model, allows_cpu, checkpoint: Vec::new(), ahead: false };
        if new.on_gpu() {
            new.checkpoint = new.graph().initial_weights().to_vec();
        }
        Ok(new)
    }

    pub fn graph(&self) -> &Graph {
        self.model.graph()
    }

    pub fn backend(&self) -> Backend {
        self.model.backend()
    }

    pub fn allow_cpu(&mut self) {
        self.allows_cpu = true;
    }

    pub(crate) fn on_gpu(&self) -> bool {
        matches!(self.backend(), Backend::WebGpu)
    }

    /// Moves to the CPU, at the checkpoint, if that gets past the error. Else returns the error.
    async fn recover(&mut self, error: covey_engine::Error) -> Result<(), Error> {
        let curable = match error {
            covey_engine::Error::DeviceLost(_) => true,
            // Such as a tensor that is too large for the adapter.
            covey_engine::Error::BackendUnavailable(_) => self.allows_cpu,
            _ => false,
        };
        if !curable || !self.on_gpu() {
            return Err(error.into());
        }
        self.model = on_cpu(self.graph().clone(), error).await?;
        Ok(self.model.set_weights(&std::mem::take(&mut self.checkpoint))?)
    }

    pub async fn set_weights(&mut self, weights: &[f32]) -> Result<(), Error> {
        while let Err(error) = self.model.set_weights(weights) {
            self.recover(error).await?;
        }
        if self.on_gpu() {
            (self.checkpoint, self.ahead) = (weights.to_vec(), false);
        }
        Ok(())
    }

    async fn save_checkpoint(&mut self) -> EngineResult<()> {
        if self.on_gpu() && self.ahead {
            (self.checkpoint, self.ahead) = (self.model.weights().await?, false);
        }
        Ok(())
    }

    pub async fn weights(&mut self) -> Result<Vec<f32>, Error> {
        if let Err(error) = self.save_checkpoint().await {
            self.recover(error).await?;
        }
        Ok(if self.on_gpu() { self.checkpoint.clone() } else { self.model.weights().await? })
    }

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
        loop {
            match self.compute_once(inputs, query).await {
                Ok(values) => return check_prediction(self.graph(), query.output(), values),
                Err(error) => self.recover(error).await?,
            }
        }
    }

    async fn compute_once(
        &mut self,
        inputs: &[(String, Values)],
        query: Query<'_>,
    ) -> EngineResult<Vec<f32>> {
        if !self.on_gpu() {
            return self.model.compute(inputs, query).await;
        }
        self.save_checkpoint().await?;
        self.model.check_predict(inputs, query).await?;
        let values = self.model.compute(inputs, query).await?;
        // Minus infinity is how a model masks a class.
        if values.iter().all(|&value| value < f32::INFINITY) {
            Ok(values)
        } else {
            Err(not_finite())
        }
    }

    /// Waits for `report` between slices, which is when the caller's other work gets its turn.
    pub async fn fit<F: Future>(
        &mut self,
        data: &Dataset,
        options: &FitOptions,
        report: impl Fn(FitProgress) -> F,
    ) -> Result<FitReport, Error> {
        loop {
            match self.fit_in_slices(data, options, &report).await {
                Ok(result) => return result,
                Err(error) => self.recover(error).await?,
            }
        }
    }

    /// Right for data that the engine accepts.
    fn rows(&self, data: &Dataset) -> u64 {
        let rows = |(name, values): &(String, Values)| {
            let port = self.graph().inputs().iter().find(|port| port.name == *name)?;
            values.count().checked_div(port.row_len())
        };
        data.inputs.first().and_then(rows).unwrap_or(1) as u64
    }

    /// The inner error is that of a fit that ran, and diverged.
    async fn fit_in_slices<F: Future>(
        &mut self,
        data: &Dataset,
        options: &FitOptions,
        report: impl Fn(FitProgress) -> F,
    ) -> EngineResult<Result<FitReport, Error>> {
        self.save_checkpoint().await?;
        let (backend, on_gpu) = (backend_name(self.backend()), self.on_gpu());
        if on_gpu {
            self.model.check_fit(data, options).await?;
        }
        let rows = self.rows(data);
        let mut run = self.model.fit(data, options)?;
        self.ahead = true;
        let (mut step, steps, mut pace) = (0, run.total_steps(), Pace::new(on_gpu));
        let (started, batch) = (Instant::now(), options.batch_size as u64);
        let progress = |step| {
            let per_epoch = rows.div_ceil(batch);
            let examples = step / per_epoch * rows + step % per_epoch * batch;
            let examples_per_second = examples as f64 / started.elapsed().as_secs_f64().max(1e-4);
            FitProgress { step, steps, backend, examples, examples_per_second }
        };
        report(progress(step)).await;
        let mut reported = Instant::now();
        // A fit that has diverged goes on, since under noise its duration must not give that away.
        let mut divergence = None;
        while step < steps {
            let is_first = step == 0;
            let began = Instant::now();
            step = run.advance(pace.steps).await?;
            pace.adjust(began.elapsed());
            if !on_gpu && (is_first || step == steps) && !run.is_finite().await? {
                divergence.get_or_insert(match is_first {
                    true => Error::NotFinite("the very first step of training".into()),
                    false => Error::Diverged,
                });
            }
            if step == steps || reported.elapsed() >= SLICE / 2 {
                report(progress(step)).await;
                reported = Instant::now();
            }
        }
        let result = run.finish().await?;
        if on_gpu {
            let weights = self.model.weights().await?;
            if !(result.loss.is_finite() && weights.iter().all(|weight| weight.is_finite())) {
                return Err(not_finite());
            }
            // This is what a GPU gives that has stopped working since its check.
            if weights == self.checkpoint || result.loss == 0.0 {
                self.model.distrust();
                self.model.check_fit(data, options).await?;
            }
            (self.checkpoint, self.ahead) = (weights, false);
        }
        // A model may start with an infinite weight, as a mask. Only its loss tells then.
        let has_mask = || self.graph().initial_weights().iter().any(|weight| weight.is_infinite());
        let divergence = divergence.filter(|_| !(result.loss.is_finite() && has_mask()));
        Ok(divergence.map_or(Ok(result), Err))
    }
}

/// Keeps a prediction that is not a number, or not the right integer, from reaching the app.
/// Minus infinity passes, since that is how a model masks a class.
fn check_prediction(
    graph: &Graph,
    output: Option<&str>,
    values: Vec<f32>,
) -> Result<Vec<f32>, Error> {
    let port = &graph.outputs()[graph.output(output)?];
    let is_whole = port.element != Element::F32;
    let is_sound =
        |value: &f32| if is_whole { value.abs() < WHOLE } else { *value < f32::INFINITY };
    let Some(at) = values.iter().position(|value| !is_sound(value)) else { return Ok(values) };
    let position = format!("row {} of output \"{}\"", at / port.row_len(), port.name);
    Err(match values[at].is_finite() {
        true => Error::Data(format!(
            "{position} has an integer of 2^24 or more, which a float may round"
        )),
        false => Error::NotFinite(position),
    })
}

/// The GPU's `failure` stands if the CPU has no room for the model.
async fn on_cpu(graph: Graph, failure: covey_engine::Error) -> EngineResult<Model> {
    Model::new(graph, Backend::Cpu).await.map_err(|_| failure)
}

/// A driver may give NaN where none is due, so only the CPU is believed that a model diverges.
fn not_finite() -> covey_engine::Error {
    covey_engine::Error::DeviceLost("its results are not finite".into())
}

/// Gives an unnamed input the name of the graph's only one, and integers the type that it wants.
pub fn bind_inputs(graph: &Graph, inputs: &mut [(String, Values)]) -> Result<(), Error> {
    for (name, values) in inputs {
        if name.is_empty() {
            let [only] = graph.inputs() else {
                let names: Vec<&str> =
                    graph.inputs().iter().map(|port| port.name.as_str()).collect();
                let message =
                    format!("`x` must be an object with the model's inputs: {}", names.join(", "));
                return Err(covey_engine::Error::InvalidData(message).into());
            };
            name.clone_from(&only.name);
        }
        let is_float = graph
            .inputs()
            .iter()
            .any(|port| port.name == *name && matches!(port.element, Element::F32));
        if let (true, Values::I32(integers)) = (is_float, &values) {
            *values = Values::F32(integers.iter().map(|&value| value as f32).collect());
        }
    }
    Ok(())
}
