//! How many connections and requests the server takes, which follows its tasks as they change.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::ensure;

use crate::metrics::METRICS;

const DEFAULT_TIMEOUT: &str = "30s";
const DEFAULT_UPLOAD_MIB: u32 = 96;
const PENDING_QUEUE_LENGTH: u64 = 256;
const OPERATOR_PERMITS: u64 = 16;
/// For the database, blobs and the runtime.
const OTHER_FILES: u64 = 100;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// The most open connections, besides those kept for cohorts and the operator [default: 10000,
    /// or 3 for each of `round.clients` if that is more]
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroU32>,
    /// The most requests a second from one address [default: 5000, or 10 for each of
    /// `round.clients` if that is more]
    #[arg(long, value_name = "N")]
    max_request_rate: Option<NonZeroU32>,
    /// How long a connection may be idle, or take to send a request that is not an upload
    #[arg(long, value_name = "TIME", default_value = DEFAULT_TIMEOUT, value_parser = parse_timeout)]
    pub request_timeout: Duration,
    /// The memory that uploads may fill while they are being read
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT_UPLOAD_MIB, value_parser = clap::value_parser!(u32).range(1..4096))]
    pub max_upload_memory: u32,
}

pub fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(
        !time.is_zero() && time <= Duration::from_hours(24),
        "it must be above 0 and within 24h"
    );
    Ok(time)
}

impl Default for Limits {
    fn default() -> Self {
        let request_timeout = parse_timeout(DEFAULT_TIMEOUT).expect("the default is valid");
        Self {
            max_connections: None,
            max_request_rate: None,
            request_timeout,
            max_upload_memory: DEFAULT_UPLOAD_MIB,
        }
    }
}

impl Limits {
    /// For a server that has no tasks to follow.
    pub(crate) fn fixed(
        connections: NonZeroU32,
        rate: NonZeroU32,
        request_timeout: Duration,
    ) -> Self {
        let (max_connections, max_request_rate) = (Some(connections), Some(rate));
        Self { max_connections, max_request_rate, request_timeout, ..Self::default() }
    }

    fn chosen_connections(&self) -> Option<u64> {
        self.max_connections.map(|count| count.get().into())
    }

    /// All of a round's clients may be behind one proxy.
    fn request_rate(&self, clients: u32) -> u32 {
        self.max_request_rate.map_or(clients.saturating_mul(10).max(5_000), NonZeroU32::get)
    }
}

/// Each kind has its own connections and its own rate, so that the public cannot starve the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Caller {
    Public,
    /// It names a cohort that the server is running, whose id only those that joined were told.
    Member,
    Operator,
}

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
        // One connection for each admitted client, and as many for those that are queued.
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
