//! What the database said of nodes, tasks, open cohorts and new reports at one reading.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use covey_shared::{CohortId, Digest};
use covey_store::{NodeId, NodeRow, Placement, Store, StoreError, StoredTask};
use reqwest::Url;

use super::Tasks;

/// How long a concluded cohort's node answers retries. After that its outcome is in the database.
pub const COHORT_RETENTION: Duration = Duration::from_secs(60);

pub struct View {
    pub me: NodeId,
    pub nodes: Vec<NodeRow>,
    pub tasks: Tasks,
    pub open: HashMap<CohortId, Placement>,
    /// The names of the tasks that have reports to verify.
    pub unverified: HashSet<String>,
    /// Cohorts that were open a while ago, whose nodes may still answer for them.
    closed: HashMap<CohortId, (NodeId, Instant)>,
    /// The tasks whose host, if any, has no lease.
    pub(super) unhosted: Arc<[Arc<StoredTask>]>,
}

impl View {
    pub(super) fn empty(me: NodeId) -> Self {
        let (nodes, tasks, open, unverified, closed, unhosted) = Default::default();
        Self { me, nodes, tasks, open, unverified, closed, unhosted }
    }

    pub(super) async fn next(&self, store: &Store, me: NodeId) -> Result<Self, StoreError> {
        // In this order, whatever a row names is either in the view or gone.
        let open: HashMap<_, _> = store.open_cohorts().await?.into_iter().collect();
        let unverified = store.unverified_tasks().await?;
        let tasks = self.tasks.next(store).await?;
        let nodes = store.nodes().await?;

        let mut closed = self.closed.clone();
        closed.retain(|_, (_, since)| since.elapsed() < COHORT_RETENTION);
        for (id, cohort) in self.open.iter().filter(|(id, _)| !open.contains_key(id)) {
            closed.insert(*id, (cohort.node.clone(), Instant::now()));
        }
        let mut next =
            Self { me, nodes, tasks, open, unverified, closed, unhosted: self.unhosted.clone() };
        if !next.has_tasks_of(self) {
            let unhosted = next.tasks.values().filter(|task| next.host(task).is_none());
            next.unhosted = unhosted.cloned().collect();
        }
        Ok(next)
    }

    /// Whether the two have the same tasks, with the same hosts.
    pub(super) fn has_tasks_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|view| view.nodes.iter().map(|node| &node.id));
        self.tasks.is_copy_of(&other.tasks) && self.me == other.me && own.eq(others)
    }

    /// For a node that joins under `url`.
    pub(super) fn warn_of_addresses(&self, url: &str) {
        if let Some(other) = self.others().find(|node| is_loopback(&node.url) != is_loopback(url)) {
            tracing::warn!(
                "this node is at {url} and another at {}, but no other machine can reach a loopback \
                 address; set --listen or --advertise-url",
                other.url
            );
        }
    }

    /// `None` if it has no lease.
    pub fn node(&self, id: &NodeId) -> Option<&NodeRow> {
        self.nodes.iter().find(|node| node.id == *id)
    }

    pub fn others(&self) -> impl Iterator<Item = &NodeRow> {
        self.nodes.iter().filter(|node| node.id != self.me)
    }

    pub fn host(&self, task: &StoredTask) -> Option<&NodeRow> {
        self.node(task.host.as_ref()?)
    }

    pub fn hosts(&self, task: &StoredTask) -> bool {
        self.host(task).is_some_and(|node| node.id == self.me)
    }

    /// By rendezvous hashing, which spreads tasks and moves few of them when nodes come and go.
    pub(super) fn preferred_host(&self, task: &StoredTask) -> Option<&NodeRow> {
        self.nodes.iter().filter(|node| !node.leaving).max_by_key(|node| {
            Digest::of_parts("covey host", &[task.id.as_bytes(), node.id.as_str().as_bytes()]).0
        })
    }

    pub fn is_running(&self, id: CohortId) -> bool {
        self.open.get(&id).is_some_and(|cohort| cohort.is_running)
    }

    /// The node that was given the cohort, whether or not it still has a lease.
    pub fn runner(&self, id: CohortId) -> Option<&NodeId> {
        let open = self.open.get(&id).map(|cohort| &cohort.node);
        open.or_else(|| Some(&self.closed.get(&id)?.0))
    }

    /// The clients in a node's running cohorts.
    pub fn load(&self, node: &NodeId) -> u32 {
        let running = self.open.values().filter(|cohort| cohort.is_running);
        running.filter(|cohort| cohort.node == *node).map(|cohort| cohort.clients).sum()
    }
}

fn is_loopback(url: &str) -> bool {
    let url = Url::parse(url).ok();
    let host = url.as_ref().and_then(Url::host_str).unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}
