//! Answers the questions that a check-in puts to the store.

use std::collections::HashMap;
use std::sync::Arc;

use covey_engine::Graph;
use covey_rounds::{Facts, Query, TokenSubject};
use covey_shared::evaluation::Scoring;
use covey_shared::{Code, Digest, ModelInfo, Refusal};
use covey_store::StoredTask;

use crate::cluster::Cluster;

pub struct Queries {
    cluster: Arc<Cluster>,
    stored: Arc<StoredTask>,
    /// By the digest of a graph. It is held while a graph is read, so that only one call reads it.
    last_scoring: tokio::sync::Mutex<Option<(Digest, Scoring)>>,
    /// Likewise. A task has at most one graph for each run.
    released_faults: tokio::sync::Mutex<HashMap<Digest, Option<&'static str>>>,
}

impl Queries {
    pub fn new(cluster: Arc<Cluster>, stored: Arc<StoredTask>) -> Self {
        let (last_scoring, released_faults) = Default::default();
        Self { cluster, stored, last_scoring, released_faults }
    }

    pub async fn answer(
        &self,
        query: Query,
        sender: Option<&TokenSubject>,
        facts: &mut Facts,
    ) -> Result<(), Refusal> {
        let (Cluster { store, downloads, .. }, task) = (&*self.cluster, self.stored.name());
        let schema = self.stored.task.data.schema.as_deref();
        match query {
            Query::Published => {
                facts.published = Some(store.runs(task).await?.published_for(schema))
            }
            Query::Subject(subject) => facts.subject = Some(store.subject(task, subject).await?),
            Query::Participation { who, version } => {
                facts.participation = Some(store.participation(task, who, version).await?);
            }
            Query::WindowClosed { run, window } => {
                if *facts.window_closed.insert(store.is_window_closed(task, run, window).await?) {
                    tracing::warn!(
                        task,
                        window,
                        "refused a report: the clock is back in a closed window"
                    );
                }
            }
            Query::Model { version, bins } => {
                let head = downloads.served(store, &self.stored, Some(version), schema).await?;
                let model = head.model_info();
                facts.model = Some((model, self.scoring(&model, bins).await?));
            }
            Query::Declined { batch, dedup_tag } => {
                let verdict = store.may_report(&self.stored, batch, sender, dedup_tag).await?;
                facts.declined = Some(verdict.err());
            }
            Query::ReleasedFault { graph } => {
                facts.released_fault = Some(self.released_fault(graph).await?);
            }
        }
        Ok(())
    }

    async fn released_fault(&self, graph: Digest) -> Result<Option<&'static str>, Refusal> {
        let mut known = self.released_faults.lock().await;
        if let Some(&fault) = known.get(&graph) {
            return Ok(fault);
        }
        let graph_blob = self.cluster.store.blob(self.stored.name(), graph).await?;
        let task = self.stored.task.clone();
        let work = tokio::task::spawn_blocking(move || {
            let options = covey_model::fit_options(&task.train, 0)?;
            Graph::from_bytes(&graph_blob.bytes)?.released_fault(&options)
        });
        let fault = work.await.expect("reading a graph does not panic");
        // An upgraded client names the cause.
        let fault = fault.unwrap_or(Some("trains a model that this release refuses"));
        Ok(*known.entry(graph).or_insert(fault))
    }

    /// Versions mostly share a graph, so the last answer is kept.
    async fn scoring(&self, model: &ModelInfo, bins: u32) -> Result<Scoring, Refusal> {
        let mut last = self.last_scoring.lock().await;
        if let Some((_, scoring)) = last.filter(|(graph, _)| *graph == model.graph) {
            return Ok(scoring);
        }
        let graph_blob = self.cluster.store.blob(self.stored.name(), model.graph).await?;
        let task = self.stored.task.clone();
        let work = tokio::task::spawn_blocking(move || {
            let options = covey_model::fit_options(&task.train, 0)?;
            let graph = Graph::from_bytes(&graph_blob.bytes)?;
            let stated = Scoring::new(task.stated_classes(), bins).filter(|_| !graph.can_run());
            stated.map_or_else(|| covey_model::scoring(&graph, &options, bins), Ok)
        });
        let scoring = work.await.expect("reading a graph does not panic").map_err(|error| {
            let version = model.version;
            Code::NoEvaluation
                .because(format!("the task's loss does not fit version {version}: {error}"))
        })?;
        Ok(last.insert((model.graph, scoring)).1)
    }
}
