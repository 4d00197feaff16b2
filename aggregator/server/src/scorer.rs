//! Scores each version of the tasks that this node hosts on their test sets.
//!
//! The work to do is whichever versions have no score in the database, so no round waits for it,
//! and whoever hosts the task next carries on.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use covey_engine::{Backend, Dataset, Graph};
use covey_model::LocalModel;
use covey_shared::task::Task;
use covey_shared::{Digest, weights};
use covey_store::{Head, Store, StoreError, StoredTask, TestScore, in_time};
use tokio::runtime::Handle;

use crate::admin::compute;
use crate::cluster::Cluster;
use crate::dataset::Terms;
use crate::retry::BACKGROUND_LIMIT;
use crate::task_file::test_set::TestSet;

/// A test set as tensors, which serves for as long as what it was made from stays the same.
struct PreparedTest {
    made_from: (Digest, Digest, Task),
    terms: Terms,
    examples: Dataset,
}

pub async fn run(cluster: &Cluster) -> Infallible {
    let (mut views, mut changes) = (cluster.watch(), cluster.changes());
    // Both are by the task's name.
    let (mut due, mut prepared_tests) =
        (HashSet::new(), HashMap::<String, Option<Arc<PreparedTest>>>::new());
    loop {
        let view = views.borrow_and_update().clone();
        let is_mine = |task: &&Arc<StoredTask>| view.hosts(task) && task.task.test.data.is_some();
        let mut is_busy = false;
        due.extend(changes.take(&view.tasks));
        // One version of each task in turn, so that none waits for another's backlog.
        for name in std::mem::take(&mut due) {
            let Some(task) = view.tasks.get(&name).filter(is_mine) else {
                prepared_tests.remove(&name);
                continue;
            };
            match score_next(&cluster.store, task, prepared_tests.entry(name.clone()).or_default())
                .await
            {
                Ok(false) => continue,
                Ok(true) => is_busy = true,
                Err(error) => tracing::warn!(task = name, "cannot score yet: {error}"),
            }
            due.insert(name);
        }
        if !is_busy {
            views.changed().await.expect("the cluster outlives its scorer");
        }
    }
}

/// Returns whether there was a version to score.
async fn score_next(
    store: &Store,
    task: &StoredTask,
    prepared: &mut Option<Arc<PreparedTest>>,
) -> Result<bool, StoreError> {
    let name = task.name();
    let next = async {
        let Some(version) = store.next_unscored(name).await? else { return Ok(None) };
        let found = store.setup(name).await?.zip(store.version(name, version).await?);
        Ok(found.zip(Some(store.is_retained(name, version).await?)))
    };
    let Some(((setup, head), is_retained)) = in_time(BACKGROUND_LIMIT, next).await? else {
        return Ok(false);
    };
    let Some(test) = setup.test.filter(|_| setup.first.run == head.run) else { return Ok(false) };
    let score = match is_retained {
        true => score(store, &head, (head.graph, test, setup.settings), prepared).await?,
        false => TestScore::default(),
    };
    in_time(BACKGROUND_LIMIT, store.set_score(task, head.version, &score)).await?;
    Ok(true)
}

/// The score is empty if the engine cannot give one, since another attempt would fare no better.
async fn score(
    store: &Store,
    head: &Head,
    made_from: (Digest, Digest, Task),
    prepared: &mut Option<Arc<PreparedTest>>,
) -> Result<TestScore, StoreError> {
    let (name, version) = (made_from.2.name.clone(), head.version);
    let blob = |digest| in_time(BACKGROUND_LIMIT, store.blob(&name, digest));
    let give_up = |cause| {
        tracing::error!(task = name, version, "cannot score: {cause}");
        Ok(TestScore::default())
    };
    let prepared = match prepared.take().filter(|prepared| prepared.made_from == made_from) {
        Some(fitting) => prepared.insert(fitting).clone(),
        None => {
            let graph_blob = blob(made_from.0).await?;
            let test = TestSet(blob(made_from.1).await?);
            let read = compute(move || {
                let terms = Terms::of(&made_from.2, Graph::from_bytes(&graph_blob.bytes)?)?;
                Ok(PreparedTest { examples: test.examples(&terms)?, terms, made_from })
            });
            match read.await {
                Ok(read) => prepared.insert(Arc::new(read)).clone(),
                Err(cause) => return give_up(cause),
            }
        }
    };
    let weights = match blob(head.weights).await {
        // The later versions must not wait for these.
        Err(lost @ StoreError::Lost(_)) => return give_up(lost.into()),
        weights => weights?,
    };
    let runtime = Handle::current();
    compute(move || runtime.block_on(prepared.score(&weights.bytes))).await.or_else(give_up)
}

impl PreparedTest {
    async fn score(&self, weights: &[u8]) -> Result<TestScore> {
        let mut model = LocalModel::new(self.terms.graph.clone(), Backend::Cpu).await?;
        model.set_weights(&weights::from_bytes(weights)).await?;
        let score = model.score(&self.examples, &self.terms.options).await?;
        let test_loss = Some(score.loss).filter(|loss| loss.is_finite());
        Ok(TestScore { test_loss, test_accuracy: score.accuracy })
    }
}
