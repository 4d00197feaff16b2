//! One process's share of the work: it hosts the tasks and runs the cohorts that the view gives it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use covey_rounds::record::ClientCounts;
use covey_shared::{Code, CohortId, Refusal};
use covey_store::{NodeRow, Store, StoreError, StoredTask};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use crate::cluster::{Cluster, Membership, View};
use crate::coordinator::Coordinator;
use crate::runner::{Runner, Running};

/// For the members of the last cohorts to hear their outcomes.
const LINGER: Duration = Duration::from_millis(500);

pub struct Node {
    pub cluster: Arc<Cluster>,
    pub runner: Arc<Runner>,
    /// By the task's id.
    pub(crate) hosted: watch::Sender<HashMap<String, Arc<Coordinator>>>,
}

impl Node {
    pub async fn join(store: Store, membership: Membership) -> anyhow::Result<Arc<Self>> {
        let cluster = Arc::new(Cluster::join(store, membership).await?);
        let runner = Arc::new(Runner::new(cluster.clone()));
        Ok(Arc::new(Self { cluster, runner, hosted: watch::Sender::default() }))
    }

    pub fn store(&self) -> &Store {
        &self.cluster.store
    }

    pub fn task(&self, name: &str) -> Option<Arc<StoredTask>> {
        self.cluster.view().tasks.get(name).cloned()
    }

    /// To be called after a task is changed in the store.
    pub async fn announce(&self) {
        self.cluster.announce().await;
    }

    /// Returns only on a failure.
    pub async fn run(self: Arc<Self>) -> anyhow::Result<Infallible> {
        tokio::select! {
            error = self.cluster.keep_lease() => Err(error),
            never = self.cluster.keep_view() => Ok(never),
            never = self.cluster.probe_peers() => Ok(never),
            never = self.cluster.check_blob_store() => Ok(never),
            never = self.cluster.helpers.keep_expiring() => Ok(never),
            never = self.start_work() => Ok(never),
            never = crate::scorer::run(&self.cluster) => Ok(never),
            result = self.clone().host_tasks() => result,
        }
    }

    /// A cohort must run, if only to time out, even if none of its members comes. And a report may
    /// have been stored by another node.
    async fn start_work(&self) -> Infallible {
        let mut views = self.cluster.watch();
        loop {
            let view = views.borrow_and_update().clone();
            for task in view.unverified.iter().filter_map(|name| view.tasks.get(name)) {
                self.note_reports(task);
            }
            for (&id, cohort) in &view.open {
                if let Some(task) = view.tasks.get(&cohort.task)
                    && let Err(refusal) = self.start(&view, task, id).await
                {
                    tracing::debug!("{refusal}");
                }
            }
            views.changed().await.expect("the cluster outlives its node");
        }
    }

    /// The cohort, if this node has it or is due to run it.
    pub(crate) async fn start(
        &self,
        view: &View,
        task: &StoredTask,
        id: CohortId,
    ) -> Result<Option<Arc<Running>>, Refusal> {
        let open = view.open.get(&id).filter(|cohort| cohort.task == task.name());
        if !open.is_some_and(|cohort| cohort.is_running && cohort.node == view.me) {
            return Ok(self.runner.get(task, id));
        }
        match self.runner.start(task, id).await {
            Err(StoreError::Superseded) => Ok(None),
            started => Ok(Some(started?)),
        }
    }

    /// Keeps one coordinator for each task that this node hosts, at the task's current epoch.
    async fn host_tasks(self: Arc<Self>) -> anyhow::Result<Infallible> {
        let mut views = self.cluster.watch_tasks();
        let mut drivers = JoinSet::new();
        let mut driven: HashMap<String, (i64, AbortHandle)> = HashMap::new();
        loop {
            let view = views.borrow_and_update().clone();
            let mine = view.tasks.values().filter(|task| view.hosts(task));
            let mine: HashMap<_, _> = mine.map(|task| (&task.id, task)).collect();
            let is_stale = |id: &String, (epoch, driver): &mut (i64, AbortHandle)| {
                driver.is_finished() || mine.get(id).is_none_or(|task| task.epoch != *epoch)
            };
            for (id, (_, driver)) in driven.extract_if(is_stale) {
                driver.abort();
                self.hosted.send_modify(|hosted| _ = hosted.remove(&id).map(|old| old.retire()));
            }
            for (id, task) in mine {
                driven.entry(id.clone()).or_insert_with(|| {
                    let (node, stored) = (self.clone(), task.clone());
                    let publish = move |coordinator| node.publish(&stored, coordinator);
                    let (cluster, unmasker) = (self.cluster.clone(), self.runner.unmasker.clone());
                    let driver = Coordinator::run(cluster, task.clone(), unmasker, publish);
                    (task.epoch, drivers.spawn(driver))
                });
            }
            tokio::select! {
                _ = views.changed() => {}
                Some(ended) = drivers.join_next() => match ended {
                    Err(error) if error.is_panic() => bail!("a task stopped: {error}"),
                    Err(_) => {}
                    // The next view says whose the task is now, if that is not known already.
                    Ok(_) if views.has_changed()? => {}
                    Ok(_) => _ = self.cluster.watch().changed().await,
                },
            }
        }
    }

    fn publish(&self, task: &StoredTask, coordinator: Arc<Coordinator>) {
        self.hosted.send_modify(|hosted| {
            hosted.insert(task.id.clone(), coordinator).inspect(|old| old.retire());
        });
    }

    /// Tells the task's coordinator, if that is here, that a batch has new reports.
    pub(crate) fn note_reports(&self, task: &StoredTask) {
        self.hosted.borrow().get(&task.id).inspect(|coordinator| coordinator.reports_arrived());
    }

    /// The task's host, if that is another node.
    pub(crate) fn other_host(&self, task: &StoredTask) -> Option<NodeRow> {
        let view = self.cluster.view();
        view.host(task).filter(|node| node.id != view.me).cloned()
    }

    /// The clients that the task's host has now. It is empty if the host does not answer.
    pub async fn client_counts(&self, task: &StoredTask) -> ClientCounts {
        match self.other_host(task) {
            Some(node) => self.cluster.peers.client_counts(&node, &task.id).await,
            None => self.own_client_counts(&task.id),
        }
        .unwrap_or_default()
    }

    pub fn own_client_counts(&self, task_id: &str) -> Option<ClientCounts> {
        let coordinator = self.hosted.borrow().get(task_id).cloned()?;
        Some(coordinator.client_counts())
    }

    /// Hands the tasks on, sees this node's cohorts to their outcomes, and gives up the lease.
    /// [`Self::run`] and the listener must go on meanwhile. It has no time limit of its own.
    pub async fn stop(&self) {
        self.cluster.begin_leaving().await;
        let mut was_busy = false;
        while !self.wind_down() {
            was_busy = true;
            sleep(Duration::from_millis(20)).await;
        }
        if was_busy {
            sleep(LINGER).await;
        }
        self.cluster.leave().await;
    }

    /// Halts the tasks that no other node took. Returns whether all work here is done.
    fn wind_down(&self) -> bool {
        let hosted: Vec<_> = self.hosted.borrow().values().cloned().collect();
        let busy = hosted.iter().filter(|coordinator| !coordinator.stop());
        let view = self.cluster.view();
        busy.count() == 0 && view.load(&view.me) == 0 && self.runner.is_idle(&view)
    }
}

pub fn unknown_task(name: &str) -> Refusal {
    Code::UnknownTask.because(format!("the aggregator has no task named {name:?}"))
}
