//! Starts the aggregator: a node, behind one listener.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use covey_helper::Credentials;
use covey_rounds::Unmasked;
use covey_shared::task::{Mode, Task};
use covey_store::Store;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::access::tls::Certificate;
use crate::cluster::Membership;
use crate::collector::Collector;
use crate::http::{Acceptor, Access, Capacity, Limits, monitor, router};
use crate::node::Node;

/// Raises the limit on open files, which is often 256 or 1,024, and checks that it is enough for
/// this many connections. At the limit, clients would wait with no word of why.
pub fn reserve_connections(connections: u64) -> Result<()> {
    let needed = connections + 100;
    let limit = rlimit::increase_nofile_limit(u64::MAX)?;
    ensure!(
        limit >= needed,
        "`round.clients` needs {needed} open files, and this process may have {limit}; raise `ulimit -Hn`"
    );
    Ok(())
}

pub struct Server {
    node: Arc<Node>,
    limits: Limits,
}

impl Server {
    pub async fn join(store: &Store, membership: Membership) -> Result<Self> {
        Ok(Self { node: Node::join(store.clone(), membership).await?, limits: Limits::default() })
    }

    /// For a store that no other node has.
    pub async fn alone(store: &Store) -> Result<Self> {
        Self::alone_with(store, Credentials::default()).await
    }

    /// The same, for a task with a remote helper.
    pub async fn alone_with(store: &Store, helpers: Credentials) -> Result<Self> {
        let (url, lease) = (String::new(), Duration::from_secs(60));
        Self::join(store, Membership { url, lease, authorities: None, helpers }).await
    }

    pub fn limit(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Has `watcher` see each sum that this node unmasks, with the time that it took.
    pub fn watch(&self, watcher: impl Fn(Unmasked<'_>, Duration) + Send + Sync + 'static) {
        self.node.runner.unmasker.watcher.get_or_init(|| Box::new(watcher));
    }

    /// Counts the sums that failed here and gave their task another range, other bounds or more rows.
    pub fn rescales(&self) -> Arc<AtomicU32> {
        self.node.cluster.rescales.clone()
    }

    /// Serves only the metrics and the probes, in the background.
    pub fn monitor(&self, listener: TcpListener) {
        tokio::spawn(axum::serve(listener, monitor(self.node.clone())).into_future());
    }

    pub async fn start_collector(&self, grace: Duration) -> Collector {
        Collector::start(self.node.cluster.clone(), grace).await
    }

    /// Serves a command's own clients, and returns only on a failure.
    pub async fn run(self, listener: TcpListener) -> Result<()> {
        self.run_until(&CancellationToken::new(), listener, Access::private(), None).await
    }

    /// After `stop`, it sees the node's cohorts to their ends, and only then stops listening. On a
    /// failure too, whatever was committed is in the store.
    pub async fn run_until(
        self,
        stop: &CancellationToken,
        listener: TcpListener,
        access: Access,
        certificate: Option<Certificate>,
    ) -> Result<()> {
        let Self { node, limits } = self;
        let (capacity, closing) = (Capacity::claim(limits)?, CancellationToken::new());
        let acceptor = Acceptor {
            router: router(node.clone(), access, limits, capacity.clone()),
            capacity: capacity.clone(),
            certificate,
            patience: limits.request_timeout,
            closing: closing.clone(),
        };
        let wind_down = async {
            stop.cancelled().await;
            node.stop().await;
            closing.cancel();
            std::future::pending().await
        };
        tokio::select! {
            // The capacity must fit the tasks before the first connection.
            biased;
            never = follow_tasks(&node, &capacity) => match never {},
            failed = AbortOnDropHandle::new(tokio::spawn(node.clone().run())) => match failed?? {},
            served = acceptor.serve(listener) => Ok(served?),
            never = wind_down => never,
        }
    }
}

async fn follow_tasks(node: &Node, capacity: &Capacity) -> Infallible {
    let mut views = node.cluster.watch_tasks();
    loop {
        let view = views.borrow_and_update().clone();
        // The clients of a task with a helper do not wait for each other.
        let with_cohorts = view.tasks.values().filter(|stored| stored.task.helper.is_none());
        let sizes = with_cohorts.map(|stored| {
            let Task { round, evaluate, .. } = &*stored.task;
            let evaluators = evaluate.as_ref().map_or(0, |evaluate| *evaluate.sizes(round).end());
            evaluators + if round.mode == Mode::Async { round.places() } else { round.clients }
        });
        capacity.resize(sizes.fold(0, u32::saturating_add));
        views.changed().await.expect("the cluster outlives its server");
    }
}
