//! This node's place among the others. One machine is a cluster of one.
//!
//! The database is the only authority. Each node reads it into a [`View`] at every tick, and at once
//! when a peer says that something changed. Losing such a message costs a tick and nothing else.

mod blob_check;
mod downloads;
mod lease;
mod liveness;
mod membership;
mod peers;
mod placement;
mod steering;
mod tasks;
mod view;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use covey_helper::Helpers;
use covey_rounds::CohortSpec;
use covey_store::{NodeId, Store, StoreError, StoredTask, in_time};
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::sleep;

pub use self::downloads::Downloads;
pub use self::membership::Membership;
pub use self::peers::{HOPS_HEADER, Peers};
pub use self::steering::Steering;
pub use self::tasks::{Changes, Tasks};
pub use self::view::{COHORT_RETENTION, View};
use crate::lock::lock;
use crate::retry::{Superseded, persist};

pub struct Cluster {
    pub store: Store,
    pub peers: Peers,
    pub helpers: Helpers,
    pub downloads: Downloads,
    pub steering: Steering,
    /// It rises before a failed sum's members hear, so `covey simulate` knows that a retry may succeed.
    pub rescales: Arc<AtomicU32>,
    membership: Membership,
    /// It changes if this node loses its lease.
    me: Mutex<NodeId>,
    is_leaving: AtomicBool,
    /// Whether the last heartbeat reached the database.
    is_beating: AtomicBool,
    lacks_blobs: AtomicBool,
    view: watch::Sender<Arc<View>>,
    /// The last view that brought a change of tasks or of their hosts.
    task_view: watch::Sender<Arc<View>>,
    changes: Mutex<Vec<Changes>>,
    /// When the reading of the current view began. It is held while the next is read.
    read_at: tokio::sync::Mutex<Instant>,
    /// Counts the cohorts that this node has placed.
    turn: AtomicUsize,
}

impl Cluster {
    pub async fn join(store: Store, membership: Membership) -> anyhow::Result<Self> {
        let peers = Peers::new(store.secret("cluster").await?, membership.authorities.clone())?;
        let me = store.add_node(&membership.url, membership.lease).await?;
        let began = Instant::now();
        let view = Arc::new(View::empty(me.clone()).next(&store, me.clone()).await?);
        view.warn_of_addresses(&membership.url);
        Ok(Self {
            helpers: Helpers::new(&store, membership.helpers.clone()),
            store,
            peers,
            downloads: Downloads::default(),
            steering: Steering::default(),
            rescales: Arc::default(),
            membership,
            me: Mutex::new(me),
            is_leaving: AtomicBool::new(false),
            is_beating: AtomicBool::new(true),
            lacks_blobs: AtomicBool::new(false),
            view: watch::Sender::new(view.clone()),
            task_view: watch::Sender::new(view),
            changes: Mutex::default(),
            read_at: tokio::sync::Mutex::new(began),
            turn: AtomicUsize::new(0),
        })
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// A view comes several times a round, so whoever goes through all tasks must use
    /// [`Self::watch_tasks`] or [`Self::changes`].
    pub fn watch(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    /// Only the views in which a task or its host has changed.
    pub fn watch_tasks(&self) -> watch::Receiver<Arc<View>> {
        self.task_view.subscribe()
    }

    /// For a job that lasts as long as the node.
    pub fn changes(&self) -> Changes {
        let changes = Changes::default();
        lock(&self.changes).push(changes.clone());
        changes
    }

    pub fn lease(&self) -> Duration {
        self.membership.lease
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::SeqCst)
    }

    /// Whether this node has given way because the blob store fails for it alone.
    pub fn lacks_blobs(&self) -> bool {
        self.lacks_blobs.load(Ordering::SeqCst)
    }

    pub fn is_ready(&self) -> bool {
        self.is_beating.load(Ordering::Relaxed) && !self.is_leaving() && !self.lacks_blobs()
    }

    /// Makes the view as new as this call. Callers that come together share one reading.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        let asked = Instant::now();
        let mut read_at = self.read_at.lock().await;
        if *read_at <= asked {
            let (began, me) = (Instant::now(), lock(&self.me).clone());
            let view = in_time(self.membership.lease, self.view().next(&self.store, me)).await?;
            let view = Arc::new(view);
            if !view.has_tasks_of(&self.view.send_replace(view.clone())) {
                self.downloads.forget_deleted(&view);
                self.task_view.send_replace(view);
            }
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

    /// To be called by a task's host when it has a new version, before it announces that.
    pub fn note_version(&self, task: &StoredTask) {
        lock(&self.changes).iter().for_each(|changes| changes.note_version(task));
    }

    /// A node that has its lease may still be frozen, or cut off from this one.
    pub async fn probe_peers(&self) -> Infallible {
        loop {
            self.peers.probe(self.view().others()).await;
            sleep(self.tick()).await;
        }
    }

    /// Stores a sealed cohort for the least loaded node that answers.
    pub async fn place(&self, task: &StoredTask, spec: &CohortSpec) -> Result<(), Superseded> {
        persist!(self.store.add_cohort(task, spec, &self.idlest().await).await)?;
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
