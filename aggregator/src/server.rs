//! Starts the aggregator: every stored task, behind one listener.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::coordinator::Coordinator;
use crate::http::{Access, router};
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
        // One connection for each client with a place, and as many for those that wait for one.
        let clients: u64 = tasks.values().map(|task| u64::from(task.task.round.clients)).sum();
        if let Err(error) = reserve_connections(3 * clients) {
            tracing::warn!("{error}");
        }
        Ok(Self { tasks })
    }

    /// Returns only on a failure. Whatever was committed is in the store by then.
    pub async fn run(self, listener: TcpListener, access: Access) -> Result<()> {
        let mut drivers: JoinSet<()> = self.tasks.values().map(|task| task.clone().run()).collect();
        // Replies are small and each one is awaited, so they must not wait to fill a packet.
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        tokio::select! {
            served = axum::serve(listener, router(self.tasks, access)) => Ok(served?),
            Some(Err(error)) = drivers.join_next() => bail!("a task stopped: {error}"),
        }
    }
}
