//! How many connections and requests the server takes, which follows its tasks as they change.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::limits::{Caller, Limits};
use crate::metrics::METRICS;

const PENDING_QUEUE_LENGTH: u64 = 256;
const OPERATOR_PERMITS: u64 = 16;
/// For the database, blobs and the runtime.
const OTHER_FILES: u64 = 100;

pub struct Capacity {
    limits: Limits,
    /// The limit on open files, at which nothing can be accepted, not even to be refused.
    files: u64,
    /// How many clients the tasks' rounds take together.
    clients: AtomicU32,
    /// For each kind of [`Caller`].
    taken: [AtomicU64; 3],
}

/// A connection's claim to be open, which ends when it is dropped.
pub struct Permit {
    capacity: Arc<Capacity>,
    pub kind: Caller,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.capacity.taken[self.kind as usize].fetch_sub(1, Relaxed);
    }
}

impl Capacity {
    /// Raises the limit on open files, which is often 256 or 1,024.
    pub fn claim(limits: Limits) -> io::Result<Arc<Self>> {
        let files = rlimit::increase_nofile_limit(u64::MAX)?;
        Ok(Arc::new(Self { limits, files, clients: 0.into(), taken: Default::default() }))
    }

    /// Connections that are past a lowered limit stay until they close.
    pub fn resize(&self, clients: u32) {
        let is_new = self.clients.swap(clients, Relaxed) != clients;
        let public = self.permits(Caller::Public);
        if is_new && public < self.limits.chosen_connections().unwrap_or(u64::from(clients) * 3 / 2)
        {
            let files = self.files;
            tracing::warn!(
                "{files} open files leave room for {public} connections; raise `ulimit -Hn`"
            );
        }
        METRICS.connection_limit.set(public as i64);
        METRICS.rate_limit.set(self.request_rate().into());
    }

    pub fn request_rate(&self) -> u32 {
        self.limits.request_rate(self.clients.load(Relaxed))
    }

    pub fn pending_queue(&self) -> u64 {
        PENDING_QUEUE_LENGTH.min(self.spare_files() / 4)
    }

    fn spare_files(&self) -> u64 {
        self.files.saturating_sub(OTHER_FILES + OPERATOR_PERMITS)
    }

    fn permits(&self, kind: Caller) -> u64 {
        let clients = u64::from(self.clients.load(Relaxed));
        let members = (2 * clients).min(self.spare_files() / 4);
        // One connection for each client with a place, and as many for those that wait for one.
        let wanted = self.limits.chosen_connections().unwrap_or((3 * clients).max(10_000));
        match kind {
            Caller::Public => wanted.min(self.spare_files() - members - self.pending_queue()),
            Caller::Member => members,
            Caller::Operator => OPERATOR_PERMITS,
        }
    }

    pub fn take_permit(self: &Arc<Self>, kind: Caller) -> Option<Permit> {
        let permits = self.permits(kind);
        let one_more = |taken| (taken < permits).then_some(taken + 1);
        self.taken[kind as usize].fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(Permit { capacity: self.clone(), kind })
    }
}
