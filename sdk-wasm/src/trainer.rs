//! The client's trainer on the engine.

use std::collections::BTreeMap;
use std::sync::Mutex;

use bytes::Bytes;
use covey_client::platform::{MaybeSend, fast_rng};
use covey_client::{
    Boxed, Context, Error as ClientError, Progress, Reporter, Tables, Trainer, Update, Version,
    lock,
};
use covey_engine::{Backend, Dataset, FitOptions, FitReport, Graph};
use covey_model::{FitProgress, LocalModel, bind_inputs, fit_options};
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::weights::Shape;
use covey_shared::wire::Plan;
use covey_shared::{Digest, ModelInfo};
use rand::RngExt;

use crate::error::Error;
use crate::shared_model::{new_model, set_version};
use crate::tables::{RowModel, Spread, changed_rows};
use crate::{local, update};

/// What a reader of files must know of a task.
pub struct Wanted {
    pub graph: Graph,
    /// Its `[data]`, as JSON.
    pub data: Bytes,
    pub options: FitOptions,
}

/// Makes trainers, and keeps each task's model from one session to the next.
pub struct Engine {
    pub backend: Backend,
    models: Mutex<BTreeMap<String, Loaded>>,
}

/// What stays the same from one version to the next.
struct Loaded {
    model: LocalModel,
    data: Bytes,
    rows: RowModel,
    /// Of the graph and of `[data]`.
    digests: [Digest; 2],
}

impl Engine {
    pub fn new(backend: Backend) -> Self {
        Self { backend, models: Mutex::default() }
    }

    /// `source` gives the client's examples, and is called once the client is admitted.
    /// `shuffle_seed` fixes their order, and nothing secret.
    pub fn trainer<'a, S, R>(
        &'a self,
        task: &str,
        source: S,
        shuffle_seed: Option<u64>,
    ) -> impl Trainer + use<'a, S, R>
    where
        S: FnOnce(Wanted) -> R + MaybeSend,
        R: Future<Output = Result<Dataset, ClientError>> + MaybeSend + 'a,
    {
        EngineTrainer {
            engine: self,
            task: task.into(),
            shuffle_seed,
            loaded: lock(&self.models).remove(task),
            weights: Vec::new(),
            source: Some(source),
            reading: None,
            data: None,
            indexed: None,
        }
    }
}

struct EngineTrainer<'a, S> {
    engine: &'a Engine,
    task: String,
    shuffle_seed: Option<u64>,
    loaded: Option<Loaded>,
    /// Those of the version that was just loaded.
    weights: Vec<f32>,
    source: Option<S>,
    /// Kept here, so that it goes on if the plan changes meanwhile.
    reading: Option<Boxed<'a, Result<Dataset, ClientError>>>,
    data: Option<Dataset>,
    /// The data with indices for its keys, in a task with tables.
    indexed: Option<Dataset>,
}

impl<S> Drop for EngineTrainer<'_, S> {
    fn drop(&mut self) {
        lock(&self.engine.models).extend(self.loaded.take().map(|own| (self.task.clone(), own)));
    }
}

impl<'a, S, R> EngineTrainer<'a, S>
where
    S: FnOnce(Wanted) -> R,
    R: Future<Output = Result<Dataset, ClientError>> + MaybeSend + 'a,
{
    /// Gives the model that takes the data, which this reads the first time.
    async fn ready(
        &mut self,
        cx: Context<'_>,
        options: &FitOptions,
        tables: Option<&mut Tables>,
    ) -> Result<(Spread<'_>, &Dataset), Error> {
        let Loaded { model, data, rows, .. } = self.loaded.as_mut().expect("`load` comes first");
        if let Some(source) = self.source.take() {
            let (graph, data) = (model.graph().clone(), data.clone());
            self.reading = Some(Box::pin(source(Wanted { graph, data, options: options.clone() })));
        }
        if let Some(reading) = &mut self.reading {
            let read = reading.await;
            self.reading = None;
            self.data = Some(read?);
        }
        let unread = || ClientError::Data("the data could not be read".into());
        let data = self.data.as_mut().ok_or_else(unread)?;
        bind_inputs(model.graph(), &mut data.inputs)?;
        let weights = std::mem::take(&mut self.weights);
        let Some(tables) = tables else {
            return Ok((Spread { model, weights, keys: Vec::new() }, data));
        };
        let (indexed, dense) = (self.indexed.insert(data.clone()), (model.graph(), &weights[..]));
        Ok((rows.spread(tables, cx.downloader(), dense, &mut indexed.inputs).await?, indexed))
    }
}

/// Boxes a step of the trainer, with its error as the client's.
fn boxed<'a, T>(
    step: impl Future<Output = Result<T, Error>> + MaybeSend + 'a,
) -> Boxed<'a, Result<T, ClientError>> {
    Box::pin(async { Ok(step.await?) })
}

impl<'t, S, R> Trainer for EngineTrainer<'t, S>
where
    S: FnOnce(Wanted) -> R + MaybeSend,
    R: Future<Output = Result<Dataset, ClientError>> + MaybeSend + 't,
{
    fn has_graph(&self, info: &ModelInfo) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.digests == [info.graph, info.data])
    }

    fn load<'a>(
        &'a mut self,
        cx: Context<'a>,
        version: &'a Version,
    ) -> Boxed<'a, Result<Shape, ClientError>> {
        boxed(async move {
            // Settings that this engine lacks must fail here, where no zeros would hide it.
            version.training.as_ref().map(|training| fit_options(training, 0)).transpose()?;
            let (backend, digests) = (self.engine.backend, [version.info.graph, version.info.data]);
            self.loaded.take_if(|loaded| loaded.digests != digests);
            let Loaded { model, .. } = match &mut self.loaded {
                Some(loaded) => loaded,
                empty => empty.insert(Loaded {
                    model: new_model(version.graph.as_deref().unwrap_or_default(), backend).await?,
                    data: version.data.clone(),
                    rows: RowModel::new(backend),
                    digests,
                }),
            };
            self.weights = set_version(model, version, &cx.client.device_state, cx.task).await?;
            Ok(update::shape(model.graph()))
        })
    }

    fn train<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Update, ClientError>> {
        boxed(async move {
            let seed = self.shuffle_seed.unwrap_or(fast_rng(cx.platform)?.random());
            let options = fit_options(&plan.training, seed)?;
            let (Spread { model, weights: old, keys }, data) =
                self.ready(cx, &options, tables).await?;
            if plan.privacy.is_some() {
                // An error would be hidden behind zeros.
                model.allow_cpu();
            }
            let FitReport { steps, examples, loss, accuracy, .. } =
                fit(model, data, &options, cx.reporter).await?;
            let (new, graph) = (model.weights().await?, model.graph());
            // The client checks only what is shared.
            if !new.iter().all(|weight| weight.is_finite()) {
                return Err(covey_model::Error::Diverged.into());
            }
            let effective_steps =
                plan.training.normalize_steps.then(|| update::effective_steps(&options, steps));
            let divisor = effective_steps.unwrap_or(1.0);
            Ok(Update {
                values: update::between(graph, &old, &new, divisor),
                rows: changed_rows(graph, &keys, &old, &new, divisor),
                examples,
                steps,
                effective_steps,
                loss: Some(loss),
                accuracy: Some(accuracy.unwrap_or(0.0)),
                local: local::record(graph, &new),
            })
        })
    }

    fn score<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        scoring: Scoring,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Tally, ClientError>> {
        boxed(async move {
            let options = fit_options(&plan.training, 0)?;
            // Before the data is read, or this error would show the server that the data is valid.
            let graph = self.loaded.as_ref().expect("`load` comes first").model.graph();
            if scoring.classes() != covey_model::scoring(graph, &options, 0)?.classes() {
                return Err(ClientError::wrong_evaluation().into());
            }
            let (Spread { model, .. }, data) = self.ready(cx, &options, tables).await?;
            if plan.privacy.is_some() {
                model.allow_cpu();
            }
            let report =
                |examples, total| cx.reporter.report(Progress::Evaluating { examples, total });
            Ok(model.tally(data, &options, scoring, report).await?)
        })
    }
}

/// Trains, and tells the app how far it has come.
pub(crate) async fn fit(
    model: &mut LocalModel,
    data: &Dataset,
    options: &FitOptions,
    reporter: &Reporter<'_>,
) -> Result<FitReport, Error> {
    let report = |FitProgress { step, steps, backend, examples, examples_per_second }| {
        reporter.report(Progress::Training { step, steps, backend, examples, examples_per_second })
    };
    Ok(model.fit(data, options, report).await?)
}
