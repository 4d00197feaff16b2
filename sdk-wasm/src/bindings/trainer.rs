//! A page's trainer, which needs the engine's code only once a version has been downloaded.

use covey_client::{
    Boxed, Context, Error as ClientError, Progress, Tables, Trainer, Update, Version,
};
use covey_model::data::Counts;
use covey_shared::ModelInfo;
use covey_shared::evaluation::{Scoring, Tally};
use covey_shared::weights::Shape;
use covey_shared::wire::Plan;
use js_sys::Function;
use wasm_split_helpers::wasm_split;

use super::client::WasmClient;
use super::{convert, examples};
use crate::error::Error;
use crate::trainer::{Engine, Wanted};

pub struct LazyTrainer<'a> {
    client: &'a WasmClient,
    feed: Function,
    on_progress: Function,
    inner: Option<Box<dyn Trainer + 'a>>,
}

impl<'a> LazyTrainer<'a> {
    pub async fn new(
        client: &'a WasmClient,
        task: &str,
        feed: Function,
        on_progress: &Function,
    ) -> Result<Self, Error> {
        let mut this = Self { client, feed, on_progress: on_progress.clone(), inner: None };
        // An engine that is there may have the task's graph, which saves a download.
        if client.engine.get().is_some() {
            this.inner(task).await?;
        }
        Ok(this)
    }

    async fn inner(&mut self, task: &str) -> Result<&mut (dyn Trainer + 'a), Error> {
        let (feed, on_progress) = (self.feed.clone(), self.on_progress.clone());
        Ok(match &mut self.inner {
            Some(inner) => &mut **inner,
            empty => &mut **empty.insert(trainer(self.client, task, feed, on_progress).await?),
        })
    }
}

#[wasm_split(training, fallible)]
fn trainer<'a>(
    client: &'a WasmClient,
    task: &str,
    feed: Function,
    on_progress: Function,
) -> Result<Box<dyn Trainer + 'a>, Error> {
    let source = |Wanted { graph, data, options }| async move {
        let (data, Counts { skipped, filled, unlisted }) =
            examples::read(&feed, &graph, &data, Some(&options)).await?;
        let tell = convert::progress_callback(&on_progress);
        if skipped > 0 {
            tell(Progress::Skipped { rows: skipped });
        }
        if filled + unlisted > 0 {
            tell(Progress::Replaced { filled, unlisted });
        }
        Ok(data)
    };
    let engine = client.engine.get_or_init(|| Box::new(Engine::new(client.backend)));
    let engine: &Engine = engine.downcast_ref().expect("only this function fills it");
    Ok(Box::new(engine.trainer(task, source, None)))
}

impl Trainer for LazyTrainer<'_> {
    fn has_graph(&self, info: &ModelInfo) -> bool {
        self.inner.as_ref().is_some_and(|inner| inner.has_graph(info))
    }

    fn load<'a>(
        &'a mut self,
        cx: Context<'a>,
        version: &'a Version,
    ) -> Boxed<'a, Result<Shape, ClientError>> {
        Box::pin(async move { self.inner(cx.task).await?.load(cx, version).await })
    }

    fn train<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Update, ClientError>> {
        self.inner.as_mut().expect("`load` comes first").train(cx, plan, tables)
    }

    fn score<'a>(
        &'a mut self,
        cx: Context<'a>,
        plan: &'a Plan,
        scoring: Scoring,
        tables: Option<&'a mut Tables>,
    ) -> Boxed<'a, Result<Tally, ClientError>> {
        self.inner.as_mut().expect("`load` comes first").score(cx, plan, scoring, tables)
    }
}
