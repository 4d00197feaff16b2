//! The routes that say how tasks and nodes stand.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use covey_store::{NodeRow, Page, Store, StoreError};
use futures_util::stream;
use serde::Deserialize;
use utoipa::IntoParams;

use super::extract::{Name, Named, Paging, Params};
use crate::admin::refusal;
use crate::admin::replies::{
    FailedRound, NodeList, NodeStatus, PAGE, RecordLine, StorageFaults, TaskList, TaskStatus,
};
use crate::http::app::App;
use crate::http::error::{HttpError, JsonReply};

const SHOWN_FAILURES: usize = 100;

/// List tasks
#[utoipa::path(
    get, path = "/v1/admin/tasks",
    operation_id = "list_tasks",
    responses((status = 200, description = "Every task, by name", body = TaskList))
)]
pub async fn list(State(app): State<Arc<App>>) -> JsonReply<TaskList> {
    let (store, mut tasks) = (app.node.store(), Vec::new());
    for (name, ..) in store.epochs().await? {
        match store.summary(&name).await {
            // It was deleted just now, or the log has said that it cannot be read.
            Err(StoreError::Superseded | StoreError::Damaged(_)) => {}
            found => tasks.push(found?.0),
        }
    }
    tasks.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(TaskList { tasks }))
}

/// Show a task
///
/// The query chooses the page of `history`, whose run is the current one unless it names another.
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}", params(Name, Paging),
    operation_id = "show_task",
    responses((status = 200, description = "The task", body = TaskStatus))
)]
pub async fn show(named: Named, Params(paging): Params<Paging>) -> JsonReply<TaskStatus> {
    let (store, setup) = (named.store(), named.setup().await?);
    let (summary, task, next_task) = store.summary(setup.name()).await.map_err(refusal)?;
    let run = paging.run.unwrap_or(summary.run);
    let mut history = store.rounds(setup.name(), Page { run: Some(run), ..paging.into() }).await?;
    // A round that has committed since would contradict `round`.
    history.retain(|round| round.record.version <= summary.version);
    let mut failures = store.failures(setup.name(), run).await?;
    failures.drain(..failures.len().saturating_sub(SHOWN_FAILURES));
    let client_counts = named.app.node.client_counts(&setup.stored).await;
    let privacy = store.spent(&setup.stored).await?;
    let evaluations = store.evaluations(setup.name(), Page::latest_results(None)).await?;
    let statistics = match task.statistics {
        Some(_) => Some(store.windows(setup.name(), Page::latest_results(Some(run))).await?),
        None => None,
    };
    Ok(Json(TaskStatus {
        summary,
        client_counts,
        history,
        failures,
        evaluations,
        statistics,
        privacy,
        task,
        next_task,
        storage: storage_faults(store, setup.name()).await?,
    }))
}

async fn storage_faults(store: &Store, task: &str) -> Result<StorageFaults, StoreError> {
    Ok(StorageFaults { damage: store.damage(task).await?, mismatch: store.mismatch() })
}

/// Verify a task's blobs
///
/// It reads those of the latest version and of the versions that pages get, but for their tables'
/// shards, and those that were damaged.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/verify", params(Name),
    operation_id = "verify_task",
    responses((status = 200, description = "What is wrong", body = StorageFaults))
)]
pub async fn verify(named: Named) -> JsonReply<StorageFaults> {
    let (store, setup) = (named.store(), named.setup().await?);
    store.verify(setup.name()).await.map_err(refusal)?;
    Ok(Json(storage_faults(store, setup.name()).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Span {
    /// Only this run
    run: Option<u32>,
    /// Only the rounds, and the failures of rounds, that came after this version's
    after: Option<u32>,
}

/// Stream the records of rounds, committed and failed
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/records", params(Name, Span),
    operation_id = "stream_records",
    responses((
        status = 200, description = "JSON Lines, oldest first", body = RecordLine,
        content_type = "application/jsonl"
    ))
)]
pub async fn records(
    named: Named,
    Params(Span { run, after }): Params<Span>,
) -> Result<impl IntoResponse, HttpError> {
    let store = named.store().clone();
    let setup = named.setup().await?;
    let seen = store.newest_up_to(setup.name(), after.unwrap_or(0)).await?;
    let seen = seen.map_or((0, 0), |head| (head.run, head.round));
    // The store keeps a bounded number of these.
    let mut failures = VecDeque::new();
    for run in run.map_or(seen.0..=setup.first.run, |run| run..=run) {
        let all = store.failures(setup.name(), run).await?.into_iter();
        let unseen =
            all.filter(|failure| failure.kind != "evaluate" && (run, failure.round) > seen);
        failures.extend(unseen.map(|failure| FailedRound { run, failure }));
    }
    let page = Page { run, after: Some(after.unwrap_or(0).into()), limit: PAGE };
    let lines = Lines { store, task: setup.name().into(), page, failures };
    let body = Body::from_stream(stream::try_unfold(lines, Lines::next));
    Ok(([(CONTENT_TYPE, "application/jsonl")], body))
}

/// The records that are still to be sent.
struct Lines {
    store: Store,
    task: String,
    page: Page,
    failures: VecDeque<FailedRound>,
}

impl Lines {
    async fn next(mut self) -> Result<Option<(String, Self)>, StoreError> {
        let mut lines = Vec::new();
        for round in self.store.rounds(&self.task, self.page).await? {
            let place = (round.run, round.record.round);
            let is_earlier = |failed: &mut FailedRound| (failed.run, failed.failure.round) <= place;
            while let Some(failed) = self.failures.pop_front_if(is_earlier) {
                lines.push(RecordLine::Failed(failed));
            }
            self.page.after = Some(round.record.version.into());
            lines.push(RecordLine::Committed(round));
        }
        if lines.is_empty() {
            lines.extend(self.failures.drain(..).map(RecordLine::Failed));
        }
        let write = |line| serde_json::to_string(line).expect("a record is plain data") + "\n";
        Ok((!lines.is_empty()).then(|| (lines.iter().map(write).collect(), self)))
    }
}

/// List the cluster's nodes
#[utoipa::path(
    get, path = "/v1/admin/nodes",
    operation_id = "list_nodes",
    responses((status = 200, description = "The nodes that have a lease", body = NodeList))
)]
pub async fn nodes(State(app): State<Arc<App>>) -> JsonReply<NodeList> {
    app.node.cluster.refresh().await?;
    let view = app.node.cluster.view();
    let status = |node: &NodeRow| {
        let hosted = view.tasks.values().filter(|task| task.host.as_ref() == Some(&node.id));
        let mut tasks: Vec<String> = hosted.map(|task| task.name().into()).collect();
        tasks.sort();
        let cohorts = view.open.values().filter(|each| each.is_running && each.node == node.id);
        NodeStatus {
            id: node.id.as_str().into(),
            url: node.url.clone(),
            state: if node.leaving { "leaving" } else { "up" },
            started: node.started.clone(),
            release: node.release.clone(),
            tasks,
            cohorts: cohorts.count(),
            clients: view.load(&node.id),
        }
    };
    Ok(Json(NodeList { nodes: view.nodes.iter().map(status).collect() }))
}
