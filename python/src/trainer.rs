//! The client's trainer on the user's own model and loop.

use std::sync::Arc;

use covey_client::{Boxed, Context, Error, Job, Progress, Tables, Trainer, Update, Version};
use covey_engine::Graph;
use covey_model::fit_options;
use covey_sdk::{local, update};
use covey_shared::ModelInfo;
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::training::Training;
use covey_shared::weights::Shape;
use covey_shared::wire::Plan;
use pyo3::prelude::*;

use crate::caller::Caller;
use crate::evaluation::tally;
use crate::session::{Ending, Session};
use crate::weights::{Binding, model_error, read};

/// `fit` takes a version and its `[train]` as JSON, and gives a `covey.Trained`.
#[pyfunction]
pub fn train(
    py: Python,
    session: &Session,
    binding: Py<PyAny>,
    fit: Py<PyAny>,
) -> PyResult<Ending> {
    session.run(py, |caller| Job::train(PythonTrainer::new(caller, binding, fit), None))
}

/// `score` takes a [`Scorer`](crate::evaluation::Scorer), and adds each batch to it.
#[pyfunction]
pub fn evaluate(
    py: Python,
    session: &Session,
    binding: Py<PyAny>,
    score: Py<PyAny>,
    version: Option<u32>,
) -> PyResult<Ending> {
    session
        .run(py, move |caller| Job::evaluate(PythonTrainer::new(caller, binding, score), version))
}

/// Python has checked the values.
#[derive(FromPyObject)]
struct Trained {
    examples: u64,
    loss: Option<f32>,
    accuracy: Option<f32>,
    steps: Option<u64>,
}

struct PythonTrainer {
    caller: Caller,
    /// What trains or scores the model.
    function: Arc<Py<PyAny>>,
    binding: Binding,
    /// Those of the version that was just loaded, as the model holds them.
    weights: Vec<f32>,
}

impl PythonTrainer {
    fn new(caller: Caller, binding: Py<PyAny>, function: Py<PyAny>) -> Self {
        let binding = Binding::new(caller.clone(), Arc::new(binding));
        Self { caller, function: Arc::new(function), binding, weights: Vec::new() }
    }

    fn graph(&self) -> &Graph {
        self.binding.graph()
    }

    /// Gives the new weights too.
    async fn fit(&self, plan: &Plan) -> Result<(Trained, Vec<f32>), Error> {
        let (fit, binding) = (self.function.clone(), self.binding.object.clone());
        let (graph, plan) = (self.graph().clone(), (plan.model.version, plan.training.to_json()));
        let fit = move |py: Python| {
            let trained = fit.call1(py, plan)?.extract(py)?;
            let mut weights = vec![0.0; graph.parameter_count()];
            read(binding.bind(py), &graph, &mut weights)?;
            Ok((trained, weights))
        };
        self.caller.call(fit).await
    }
}

/// The steps of a loop that follows the plan.
fn planned_steps(training: &Training, examples: u64) -> u64 {
    let steps = examples.div_ceil(training.batch_size.max(1).into()) * u64::from(training.epochs);
    steps.min(training.max_steps.unwrap_or(u32::MAX).into())
}

/// Names what the client would refuse without a name. It does not see the local parameters.
fn check_finite(graph: &Graph, weights: &[f32], loss: Option<f32>) -> Result<(), Error> {
    // Without an early exit, the loop is vectorized.
    let is_finite = |values: &[f32]| values.iter().fold(true, |all, one| all & one.is_finite());
    let tensor = graph.parameters().iter().find(|each| !is_finite(&weights[each.range.clone()]));
    let name = match tensor {
        Some(tensor) => format!("{:?}", tensor.name),
        None if !is_finite(loss.as_slice()) => "the loss".into(),
        None => return Ok(()),
    };
    let message = format!(
        "{name} has NaN or infinity after `fit`; scale the inputs or lower the learning rate"
    );
    Err(Error::Model { code: "diverged".into(), message })
}

impl Trainer for PythonTrainer {
    fn has_graph(&self, info: &ModelInfo) -> bool {
        self.binding.has_graph(info)
    }

    fn load<'a>(
        &'a mut self,
        cx: Context<'a>,
        version: &'a Version,
    ) -> Boxed<'a, Result<Shape, Error>> {
        Box::pin(async move {
            // Settings that this client lacks must fail here, where no zeros would hide it.
            if let Some(training) = version.training.as_ref().filter(|own| own.normalize_steps) {
                fit_options(training, 0).map_err(model_error)?;
            }
            self.weights = self.binding.load(&cx.client.device_state, cx.task, version).await?;
            Ok(update::shape(self.graph()))
        })
    }

    fn train<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        _: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Update, Error>> {
        Box::pin(async move {
            let (step, steps, examples, examples_per_second) = Default::default();
            let backend = "python";
            let progress =
                Progress::Training { step, steps, backend, examples, examples_per_second };
            cx.reporter.report(progress).await;
            let (Trained { examples, loss, accuracy, steps }, new) = self.fit(plan).await?;
            let (old, graph) = (std::mem::take(&mut self.weights), self.graph());
            check_finite(graph, &new, loss)?;
            let steps = steps.unwrap_or_else(|| planned_steps(&plan.training, examples));
            let options = plan.training.normalize_steps.then(|| fit_options(&plan.training, 0));
            let options = options.transpose().map_err(model_error)?;
            let effective_steps = options.map(|options| update::effective_steps(&options, steps));
            Ok(Update {
                values: update::between(graph, &old, &new, effective_steps.unwrap_or(1.0)),
                rows: Vec::new(),
                examples,
                steps,
                effective_steps,
                loss,
                accuracy,
                local: local::record(graph, &new),
            })
        })
    }

    fn score<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        scoring: Scoring,
        _: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Tally, Error>> {
        Box::pin(async move {
            cx.reporter.report(Progress::Evaluating { examples: 0, total: 0 }).await;
            tally(&self.caller, self.function.clone(), self.graph(), &plan.training, scoring).await
        })
    }
}
