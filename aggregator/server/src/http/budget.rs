//! Reads large bodies within a budget of memory. One that is slow makes way for others, and waits
//! in a file until it is whole.

use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use covey_shared::{Code, Refusal, Ticket};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::body::BodyReader;
use super::spool::Spool;
use crate::runner::Running;

/// After this long, an upload makes way for those that wait, and goes on into a file.
const SLOW: Duration = Duration::from_millis(500);
/// One that gets no memory for this long goes into a file too: a proxy takes a node that does not
/// read for frozen.
const LONGEST_UNREAD: Duration = Duration::from_secs(2);
const SPOOL_CHUNK: usize = 32 * 1024;
/// The most that the files of slow reports hold together. Anyone may send those.
const SPOOLED_REPORTS_KIB: usize = 4 << 20;

pub struct Budget {
    /// A permit for each byte.
    memory: Arc<Semaphore>,
    size: u32,
    /// A permit for each KiB.
    disk: Semaphore,
}

impl Budget {
    pub fn new(size: u32) -> Self {
        let memory = Semaphore::new(size as usize).into();
        Self { memory, size, disk: Semaphore::new(SPOOLED_REPORTS_KIB) }
    }
}

pub fn too_slow<E>(_: E) -> Refusal {
    Code::Timeout.because("the upload stalled, or took longer than it may")
}

/// Whoever sends an upload, and what is allowed it.
pub struct Sender<'a> {
    /// The most that its request may hold.
    pub size: usize,
    /// The longest pause in the upload.
    pub silence: Duration,
    pub time_limit: Duration,
    /// Its cohort and its ticket. Without them it sends a report.
    pub member: Option<(&'a Running, Ticket)>,
}

enum Staging {
    Memory(OwnedSemaphorePermit),
    Disk(Spool),
}

impl Sender<'_> {
    /// Tells a cohort that its member is not silent.
    fn heard(&self) -> Result<(), Refusal> {
        self.member.map_or(Ok(()), |(running, ticket)| running.expect_upload(&ticket))
    }

    fn interval(&self) -> Duration {
        self.silence / 8
    }

    /// Time for which the sender is held back is not its silence.
    async fn reserve(&self, budget: &Budget) -> Result<OwnedSemaphorePermit, Refusal> {
        self.heard()?;
        // An upload that is larger than the whole budget waits until it is alone.
        let bytes = self.size.min(budget.size as usize) as u32;
        let mut reservation = pin!(budget.memory.clone().acquire_many_owned(bytes));
        loop {
            match timeout(self.interval(), &mut reservation).await {
                Ok(reserved) => return Ok(reserved.expect("the semaphore is never closed")),
                Err(_) => self.heard()?,
            };
        }
    }

    /// Takes the bytes that are to go into a file, and adds the room for a report's to `room`.
    fn for_disk<'b>(
        &self,
        budget: &'b Budget,
        room: &mut Option<SemaphorePermit<'b>>,
        bytes: &mut Vec<u8>,
    ) -> Result<Vec<u8>, Refusal> {
        if self.member.is_none() {
            let full = |_| Code::Unavailable.because("too many slow reports are under way");
            let kib = bytes.len().div_ceil(1024) as u32;
            let more = budget.disk.try_acquire_many(kib).map_err(full)?;
            match room {
                Some(room) => room.merge(more),
                None => *room = Some(more),
            }
        }
        Ok(take(bytes))
    }

    /// Appends the rest of the body to `bytes`, which the permit then covers. It notifies `whole`
    /// once all has arrived.
    pub async fn read(
        &self,
        budget: &Budget,
        mut reader: BodyReader,
        bytes: &mut Vec<u8>,
        whole: &Notify,
    ) -> Result<OwnedSemaphorePermit, Refusal> {
        let mut room = None;
        let mut for_disk = |bytes: &mut Vec<u8>| self.for_disk(budget, &mut room, bytes);
        let mut place = match timeout(LONGEST_UNREAD, self.reserve(budget)).await {
            Ok(reserved) => {
                bytes.reserve_exact(self.size - bytes.len());
                Staging::Memory(reserved?)
            }
            Err(_) => Staging::Disk(Spool::new(for_disk(bytes)?).await?),
        };
        let began = Instant::now();
        let (mut heard, mut arrived) = (began, began);
        loop {
            match timeout(SLOW.min(self.interval()), reader.next()).await {
                Ok(chunk) => {
                    let Some(chunk) = chunk? else { break };
                    bytes.extend_from_slice(&chunk);
                    arrived = Instant::now();
                    if arrived - heard >= self.interval() {
                        self.heard()?;
                        heard = arrived;
                    }
                }
                Err(pause) if arrived.elapsed() >= self.silence => return Err(too_slow(pause)),
                Err(_) => {}
            }
            if began.elapsed() >= self.time_limit {
                return Err(too_slow(()));
            }
            // The semaphore gives all that is free to the first in its queue.
            let is_in_the_way = began.elapsed() >= SLOW && budget.memory.available_permits() == 0;
            place = match place {
                Staging::Memory(_reserved) if is_in_the_way => {
                    Staging::Disk(Spool::new(for_disk(bytes)?).await?)
                }
                Staging::Disk(spool) if bytes.len() >= SPOOL_CHUNK => {
                    Staging::Disk(spool.append(for_disk(bytes)?).await?)
                }
                place => place,
            };
        }
        whole.notify_one();
        match place {
            Staging::Memory(reserved) => Ok(reserved),
            Staging::Disk(spool) => {
                let spool = spool.append(for_disk(bytes)?).await?;
                let reserved = self.reserve(budget).await?;
                *bytes = spool.read().await?;
                Ok(reserved)
            }
        }
    }
}
