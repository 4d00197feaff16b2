//! Says where a client's message belongs, and delivers those that belong on this node. Nothing else
//! knows where a cohort lives: at its task's host until it is placed, then on the node that runs it,
//! and at last only in the store.

use std::sync::Arc;
use std::time::Duration;

use covey_rounds::{Call, not_sealed, unknown_cohort};
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Refusal};
use covey_store::{NodeRow, StoredTask};
use reqwest::Method;
use tokio::time::timeout;

use crate::coordinator::Coordinator;
use crate::node::{Node, unknown_task};
use crate::runner::Running;

/// How long a request waits for its task to have a host.
const HOST_PATIENCE: Duration = Duration::from_secs(3);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Destination {
    Host(Arc<Coordinator>),
    Cohort(Arc<Running>),
    /// No node has the cohort in memory, so only the database can say what became of it.
    Store,
    Elsewhere(NodeRow),
}

impl Destination {
    /// The sealed cohort to which an upload goes.
    pub fn running(&self) -> Result<&Arc<Running>, Refusal> {
        match self {
            Self::Cohort(running) => Ok(running),
            Self::Host(_) => Err(not_sealed()),
            Self::Store | Self::Elsewhere(_) => Err(unknown_cohort()),
        }
    }
}

impl Node {
    /// Where a message for the task, or for one of its cohorts, belongs.
    pub async fn find(
        &self,
        task: &StoredTask,
        cohort: Option<CohortId>,
        is_forwarded: bool,
    ) -> Result<Destination, Refusal> {
        let Some(id) = cohort else {
            let destination = self.find_host(task.name()).await?;
            if !is_forwarded || !matches!(destination, Destination::Elsewhere(_)) {
                return Ok(destination);
            }
            // The sender takes this node for the host, so one of the two has an old view.
            self.cluster.refresh().await?;
            return self.find_host(task.name()).await;
        };
        if let Some(destination) = self.locate(task, id).await? {
            return Ok(destination);
        }
        // Most likely it is the open cohort, which only the host knows.
        if let Some(host) = self.other_host(task).filter(|_| !is_forwarded) {
            return Ok(Destination::Elsewhere(host));
        }
        if let Some(destination) = self.look_up(task, id).await? {
            return Ok(destination);
        }
        // It may be open at a new host, whose members must not be told that it is gone.
        let latest = self.task(task.name());
        let latest = latest.as_deref().unwrap_or(task);
        match self.other_host(latest) {
            Some(host) => Ok(Destination::Elsewhere(host)),
            None => Ok(self.locate(latest, id).await?.unwrap_or(Destination::Store)),
        }
    }

    /// It waits a little for a host that is on its way.
    async fn find_host(&self, name: &str) -> Result<Destination, Refusal> {
        let (mut views, mut hosted) = (self.cluster.watch(), self.hosted.subscribe());
        let wait = async {
            loop {
                let task = self.task(name).ok_or_else(|| unknown_task(name))?;
                let here = || self.coordinator(&task).map(Destination::Host);
                if let Some(found) =
                    self.other_host(&task).map(Destination::Elsewhere).or_else(here)
                {
                    return Ok(found);
                }
                tokio::select! {
                    _ = views.changed() => {}
                    _ = hosted.changed() => {}
                }
            }
        };
        let unhosted = |_| Code::Unavailable.because("no node is ready to run the task just now");
        timeout(HOST_PATIENCE, wait).await.map_err(unhosted)?
    }

    /// The task's coordinator, if it is here and has seen the task's latest change.
    fn coordinator(&self, task: &StoredTask) -> Option<Arc<Coordinator>> {
        self.hosted.borrow().get(&task.id).filter(|found| found.is_at(task)).cloned()
    }

    /// Where a cohort's messages belong, if this node knows without asking.
    pub async fn locate(
        &self,
        task: &StoredTask,
        id: CohortId,
    ) -> Result<Option<Destination>, Refusal> {
        if let Some(coordinator) = self.coordinator(task)
            && coordinator.has_cohort(id)
            && self.cluster.view().runner(id).is_none()
        {
            return Ok(Some(Destination::Host(coordinator)));
        }
        let view = self.cluster.view();
        if let Some(running) = self.start(&view, task, id).await? {
            return Ok(Some(Destination::Cohort(running)));
        }
        Ok(view.runner(id).map(|node| match view.node(node).filter(|node| node.id != view.me) {
            Some(node) => Destination::Elsewhere(node.clone()),
            None => Destination::Store,
        }))
    }

    /// The same, from the database if need be. `None` for a cohort that may be open at the host.
    pub async fn look_up(
        &self,
        task: &StoredTask,
        id: CohortId,
    ) -> Result<Option<Destination>, Refusal> {
        if let Some(destination) = self.locate(task, id).await? {
            return Ok(Some(destination));
        }
        self.cluster.refresh().await?;
        self.locate(task, id).await
    }

    /// Answers a call that [`Self::find`] did not send elsewhere. It follows a cohort that leaves its
    /// host meanwhile.
    pub async fn deliver(
        &self,
        task: &StoredTask,
        destination: &Destination,
        mut call: Call<'_>,
    ) -> Result<Reply, Refusal> {
        if let Destination::Host(coordinator) = destination
            && let Some(reply) = coordinator.handle(&mut call).await?
        {
            return Ok(reply);
        }
        let id = call.cohort.ok_or_else(unknown_cohort)?;
        let destination = match (destination, &call.request) {
            (Destination::Host(_), Request::Leave { .. }) => {
                return self.leave(task, id, call).await;
            }
            (Destination::Host(_), _) => {
                &self.look_up(task, id).await?.ok_or_else(unknown_cohort)?
            }
            (destination, _) => destination,
        };
        match (destination, &call.request) {
            (Destination::Cohort(running), _) => running.handle(call).await,
            (Destination::Store, &Request::Poll(step)) => {
                self.runner.stored_outcome(task, id, &call.ticket, step, call.until()).await
            }
            // The client asks again, and is then sent straight to the cohort's node.
            (_, Request::Poll(_)) => Ok(self.runner.pending(id)),
            _ => Err(unknown_cohort()),
        }
    }

    /// Tells a cohort not to wait for a member. If that fails, it waits until its time-out.
    async fn leave(
        &self,
        task: &StoredTask,
        id: CohortId,
        call: Call<'_>,
    ) -> Result<Reply, Refusal> {
        match self.locate(task, id).await? {
            Some(Destination::Cohort(running)) => return running.handle(call).await,
            Some(Destination::Elsewhere(peer)) => {
                let path = format!("/v1/tasks/{}/cohorts/{id}/leave", task.name());
                let request = self.cluster.peers.request(&peer, Method::POST, &path);
                let body = Request::Leave { diverged: false }.encode(&call.ticket);
                let _ = request.body(body).timeout(LEAVE_TIMEOUT).send().await;
            }
            _ => {}
        }
        Ok(Reply::Accepted)
    }
}
