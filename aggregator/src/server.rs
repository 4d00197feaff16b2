//! Starts the aggregator: every stored task, behind one listener.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::coordinator::Coordinator;
use crate::http::{Access, Capacity, Limits, round_clients, router, serve};
use crate::store::Store;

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
    tasks: HashMap<String, Arc<Coordinator>>,
    limits: Limits,
}

impl Server {
    pub async fn load(store: &Store) -> Result<Self> {
        let mut tasks = HashMap::new();
        for stored in store.tasks().await? {
            tasks.insert(
                stored.task.name.clone(),
                Arc::new(Coordinator::load(store.clone(), stored).await?),
            );
        }
        Ok(Self { tasks, limits: Limits::default() })
    }

    pub fn task(&self, name: &str) -> Option<&Arc<Coordinator>> {
        self.tasks.get(name)
    }

    pub fn limit(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Returns only on a failure. Whatever was committed is in the store by then.
    pub async fn run(self, listener: TcpListener, access: Access) -> Result<()> {
        let Self { tasks, limits } = self;
        let capacity = Capacity::claim(&limits, round_clients(&tasks))?;
        let mut drivers: JoinSet<()> = tasks.values().map(|task| task.clone().run()).collect();
        let router = router(tasks, access, limits);
        tokio::select! {
            served = serve(listener, router, capacity, limits.request_timeout) => Ok(served?),
            Some(Err(error)) = drivers.join_next() => bail!("a task stopped: {error}"),
        }
    }
}
