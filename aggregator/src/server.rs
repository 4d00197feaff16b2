//! Starts the aggregator: every stored task, behind one listener.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::coordinator::Coordinator;
use crate::http::{Access, router};
use crate::store::Store;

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
