//! This node's place among the others. One machine is a cluster of one.
//!
//! The database is the only authority. Each node reads it into a [`View`] at every tick, and at once
//! when a peer says that something changed. Losing such a message costs a tick and nothing else.

mod downloads;
mod liveness;
mod membership;
mod peers;
mod placement;
mod view;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::watch;

pub use self::downloads::Downloads;
pub use self::membership::Membership;
pub use self::peers::{HOPS_HEADER, Peers};
pub use self::view::View;
use crate::hold::lock;
use crate::retry::{Superseded, in_time, persist};
use crate::rounds::Charter;
use crate::store::{NodeId, Store, StoreError, StoredTask};

pub struct Cluster {
    pub store: Store,
    pub peers: Peers,
    pub downloads: Downloads,
    membership: Membership,
    /// It changes if this node loses its lease.
    me: Mutex<NodeId>,
    is_leaving: AtomicBool,
    /// Whether the last heartbeat reached the database.
    is_beating: AtomicBool,
    view: watch::Sender<Arc<View>>,
    /// When the reading of the current view began. It is held while the next is read.
    read_at: tokio::sync::Mutex<Instant>,
    /// Counts the cohorts that this node has placed.
    turn: AtomicUsize,
}

impl Cluster {
    pub async fn join(store: Store, membership: Membership) -> anyhow::Result<Self> {
        let peers = Peers::new(store.secret("cluster").await?)?;
        let me = store.add_node(&membership.url, membership.lease).await?;
        let began = Instant::now();
        let view = View::empty(me.clone()).next(&store, me.clone()).await?;
        view.warn_of_addresses(&membership.url);
        Ok(Self {
            store,
            peers,
            downloads: Downloads::default(),
            membership,
            me: Mutex::new(me),
            is_leaving: AtomicBool::new(false),
            is_beating: AtomicBool::new(true),
            view: watch::Sender::new(Arc::new(view)),
            read_at: tokio::sync::Mutex::new(began),
            turn: AtomicUsize::new(0),
        })
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    pub fn lease(&self) -> Duration {
        self.membership.lease
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::SeqCst)
    }

    pub fn is_ready(&self) -> bool {
        self.is_beating.load(Ordering::Relaxed) && !self.is_leaving()
    }

    /// Makes the view as new as this call. Callers that come together share one reading.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        let asked = Instant::now();
        let mut read_at = self.read_at.lock().await;
        if *read_at <= asked {
            let (began, me) = (Instant::now(), lock(&self.me).clone());
            let view = in_time(self.membership.lease, self.view().next(&self.store, me)).await?;
            self.downloads.forget_deleted(&view);
            self.view.send_replace(Arc::new(view));
            *read_at = began;
        }
        Ok(())
    }

    /// Has every node that answers in time read what this one has just written.
    pub async fn announce(&self) {
        if let Err(error) = self.refresh().await {
            tracing::error!("{error}");
        }
        let view = self.view();
        join_all(view.others().map(|node| self.peers.wake(node))).await;
    }

    /// Stores a sealed cohort for the least loaded node that answers.
    pub async fn place(&self, task: &StoredTask, charter: &Charter) -> Result<(), Superseded> {
        persist!(self.store.add_cohort(task, charter, &self.idlest().await).await)?;
        self.announce().await;
        Ok(())
    }

    async fn idlest(&self) -> NodeId {
        let view = self.view();
        let others = view.others().filter(|node| !node.leaving).map(|node| &node.id).collect();
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        for id in placement::ranked(&view.me, others, turn, |node| view.load(node)) {
            let Some(node) = view.node(id).filter(|node| !node.leaving) else { continue };
            if node.id == view.me || self.peers.takes_work(node).await {
                return node.id.clone();
            }
        }
        view.me.clone()
    }

    /// Hands a task of this node's to the one that should host it, if that is another.
    pub async fn rebalance(&self, task: &StoredTask) {
        let view = self.view();
        let Some(node) = view.preferred_host(task).filter(|node| node.id != view.me) else {
            return;
        };
        if self.peers.takes_work(node).await {
            match in_time(self.membership.lease, self.store.hand_over(task, &node.id)).await {
                Ok(()) => self.announce().await,
                Err(error) => tracing::error!("{error}"),
            }
        }
    }

    /// How often the database is read when nobody announces anything.
    fn tick(&self) -> Duration {
        (self.membership.lease / 5).min(Duration::from_secs(1))
    }
}
