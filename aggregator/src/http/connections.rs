//! Accepts connections, and bounds their number, their memory and their idle time.
//!
//! A connection needs a seat. One that finds the crowd's all taken waits in the doorway until its
//! request shows whose it is: members and the operator have seats of their own, and others get a 503.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

use super::limits::{Caller, Limits};

/// The size to which a connection's buffer may grow, and so the limit on a request's headers.
const BUFFER_BYTES: usize = 16 * 1024;
const DOORWAY_PLACES: u64 = 256;
const DOORWAY_TIME: Duration = Duration::from_secs(2);
const OPERATOR_SEATS: u64 = 16;
/// For the database, blobs and the runtime.
const OTHER_FILES: u64 = 100;

/// How many connections of each kind may be open.
pub struct Capacity {
    crowd: u64,
    members: u64,
    doorway: u64,
}

impl Capacity {
    /// Raises the limit on open files, which is often 256 or 1,024, and stays within it: at that
    /// limit nothing can be accepted, not even to be refused.
    pub fn claim(limits: &Limits, clients: u32) -> io::Result<Self> {
        let files = rlimit::increase_nofile_limit(u64::MAX)?;
        let (chosen, clients) = (limits.chosen_connections(), u64::from(clients));
        // One connection for each client with a place, and as many for those that wait for one.
        let wanted = chosen.unwrap_or((3 * clients).max(10_000));
        let spare = files.saturating_sub(OTHER_FILES + OPERATOR_SEATS);
        let (members, doorway) = ((2 * clients).min(spare / 4), DOORWAY_PLACES.min(spare / 4));
        let crowd = wanted.min(spare - members - doorway);
        if crowd < chosen.unwrap_or(clients * 3 / 2) {
            tracing::warn!(
                "{files} open files leave room for {crowd} connections; raise `ulimit -Hn`"
            );
        }
        Ok(Self { crowd, members, doorway })
    }
}

/// The free seats of each kind of [`Caller`].
type Seats = [Arc<Semaphore>; 3];

pub struct Connection {
    pub address: IpAddr,
    seats: Seats,
    /// `None` in the doorway.
    seat: Mutex<Option<(Caller, OwnedSemaphorePermit)>>,
}

impl Connection {
    /// Whether the connection has, or can get, a seat that this caller may use.
    pub fn take_seat(&self, caller: Caller) -> bool {
        let mut seat = self.seat();
        if seat.as_ref().is_some_and(|(kind, _)| [Caller::Crowd, caller].contains(kind)) {
            return true;
        }
        let free = |kind: Caller| {
            Some((kind, self.seats[kind as usize].clone().try_acquire_owned().ok()?))
        };
        let Some(found) = free(caller).or_else(|| free(Caller::Crowd)) else { return false };
        *seat = Some(found);
        true
    }

    fn seat(&self) -> MutexGuard<'_, Option<(Caller, OwnedSemaphorePermit)>> {
        self.seat.lock().expect("nothing panics while it holds a seat")
    }
}

/// Returns only if it cannot begin.
pub async fn serve(
    mut listener: TcpListener,
    router: Router,
    capacity: Capacity,
    patience: Duration,
) -> io::Result<()> {
    // A whole round connects at once, and a connection that overflows the backlog loses a second.
    socket2::SockRef::from(&listener).listen(i32::MAX)?;
    let seats = [capacity.crowd, capacity.members, OPERATOR_SEATS]
        .map(|count| Arc::new(Semaphore::new(count as usize)));
    let mut doorway = VecDeque::new();
    loop {
        let (socket, peer) = Listener::accept(&mut listener).await;
        let connection =
            Arc::new(Connection { address: peer.ip(), seats: seats.clone(), seat: None.into() });
        let place = (!connection.take_seat(Caller::Crowd)).then(|| {
            // The oldest makes way, so connections that say nothing cannot block the door.
            let (keeper, place) = oneshot::channel::<()>();
            doorway.push_front(keeper);
            doorway.truncate(capacity.doorway as usize);
            place
        });
        let router = router.clone();
        tokio::spawn(async move {
            let mut conversation = pin!(converse(socket, &connection, router, patience));
            if let Some(place) = place {
                tokio::select! {
                    biased;
                    () = &mut conversation => return,
                    _ = timeout(DOORWAY_TIME, place) => {}
                }
            }
            if connection.seat().is_some() {
                conversation.await;
            }
        });
    }
}

/// Answers a connection's requests until it closes, breaks or times out.
async fn converse(
    socket: TcpStream,
    connection: &Arc<Connection>,
    router: Router,
    patience: Duration,
) {
    // Replies are small and each one is awaited, so they must not wait to fill a packet.
    let _ = socket.set_nodelay(true);
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(patience));
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    // The time for the headers runs from the last reply, so it limits idleness too.
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(Box::pin(socket)), service)
        .await;
}
