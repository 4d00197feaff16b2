//! Accepts connections, and bounds their number, their memory and their idle time.
//!
//! A connection needs a permit. One that finds the public ones all taken waits in the pending queue
//! until its request shows whose it is: members and the operator have permits of their own, and
//! others get a 503.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::{InspectReader, InspectWriter};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::capacity::{Caller, Capacity, Permit};
use crate::access::tls::Certificate;
use crate::lock::lock;
use crate::metrics::METRICS;

/// The size to which a connection's buffer may grow, and so the limit on a request's headers.
const BUFFER_BYTES: usize = 16 * 1024;
const PENDING_TIME: Duration = Duration::from_secs(2);
/// For requests that are under way when the server stops. Clients send again what is cut off.
const DRAIN_TIME: Duration = Duration::from_secs(2);
/// The first byte of a TLS connection, with which no HTTP request begins.
const TLS_HANDSHAKE: u8 = 22;

pub struct Connection {
    pub address: IpAddr,
    capacity: Arc<Capacity>,
    /// `None` in the pending queue.
    permit: Mutex<Option<Permit>>,
    lacks_tls: AtomicBool,
}

impl Connection {
    /// Whether the connection has, or can get, a permit that this caller may use.
    pub fn take_permit(&self, caller: Caller) -> bool {
        let mut permit = lock(&self.permit);
        if permit.as_ref().is_some_and(|permit| [Caller::Public, caller].contains(&permit.kind)) {
            return true;
        }
        let free = |kind| self.capacity.take_permit(kind);
        let Some(found) = free(caller).or_else(|| free(Caller::Public)) else { return false };
        *permit = Some(found);
        true
    }

    /// Whether it speaks plain HTTP to a server that has a certificate.
    pub fn lacks_tls(&self) -> bool {
        self.lacks_tls.load(Ordering::Relaxed)
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

pub struct Acceptor {
    pub router: Router,
    pub capacity: Arc<Capacity>,
    pub certificate: Option<Certificate>,
    /// How long a connection may make no progress.
    pub patience: Duration,
    pub closing: CancellationToken,
}

impl Acceptor {
    /// Returns once `closing` is cancelled and the connections have drained, or if it cannot begin.
    pub async fn serve(self, mut listener: TcpListener) -> io::Result<()> {
        // A whole round connects at once, and a connection that overflows the backlog loses a second.
        socket2::SockRef::from(&listener).listen(i32::MAX)?;
        let (acceptor, open, mut pending_queue) =
            (Arc::new(self), TaskTracker::new(), VecDeque::new());
        while let Some((socket, peer)) =
            acceptor.closing.run_until_cancelled(Listener::accept(&mut listener)).await
        {
            let connection = Arc::new(Connection {
                address: peer.ip(),
                capacity: acceptor.capacity.clone(),
                permit: None.into(),
                lacks_tls: false.into(),
            });
            let pending = (!connection.take_permit(Caller::Public)).then(|| {
                // The oldest makes way, so connections that say nothing cannot keep the others out.
                let (keeper, pending) = oneshot::channel::<()>();
                pending_queue.push_front(keeper);
                pending_queue.truncate(acceptor.capacity.pending_queue() as usize);
                pending
            });
            let acceptor = acceptor.clone();
            open.spawn(async move {
                METRICS.connections.inc();
                acceptor.attend(socket, &connection, pending).await;
                METRICS.connections.dec();
            });
        }
        drop(listener);
        open.close();
        let _ = timeout(DRAIN_TIME, open.wait()).await;
        Ok(())
    }

    async fn attend(
        &self,
        socket: TcpStream,
        connection: &Arc<Connection>,
        pending: Option<oneshot::Receiver<()>>,
    ) {
        let mut conversation = pin!(self.converse(socket, connection));
        if let Some(pending) = pending {
            tokio::select! {
                biased;
                () = &mut conversation => return,
                _ = timeout(PENDING_TIME, pending) => {}
            }
        }
        if lock(&connection.permit).is_some() {
            conversation.await;
        }
    }

    /// Answers a connection's requests until it closes, breaks or times out.
    async fn converse(&self, socket: TcpStream, connection: &Arc<Connection>) {
        // Boxed, so that a handshake's state does not stay with the connection.
        let opening = Box::pin(timeout(self.patience, self.open(socket, connection)));
        let Ok(Ok(stream)) = opening.await else { return };
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|mut request: hyper::Request<_>| {
            request.extensions_mut().insert(connection.clone());
            router.call(request)
        });
        // The time for the headers runs from the last reply, so it limits idleness too.
        let mut requests = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(self.patience)
                .max_buf_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(stream), service)
        );
        // A token of its own, so that connections do not share a lock each time they are polled.
        if self.closing.child_token().run_until_cancelled(&mut requests).await.is_none() {
            requests.as_mut().graceful_shutdown();
            let _ = requests.await;
        }
    }

    async fn open(
        &self,
        socket: TcpStream,
        connection: &Connection,
    ) -> io::Result<Box<dyn Stream>> {
        // Replies are small and each one is awaited, so they must not wait to fill a packet.
        let _ = socket.set_nodelay(true);
        let mut first = [0];
        if self.certificate.is_some() {
            socket.peek(&mut first).await?;
        }
        let socket = InspectReader::new(socket, |bytes| {
            _ = METRICS.received_bytes.inc_by(bytes.len() as u64)
        });
        let socket =
            InspectWriter::new(socket, |bytes| _ = METRICS.sent_bytes.inc_by(bytes.len() as u64));
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(self.patience));
        let socket = Box::pin(socket);
        Ok(match &self.certificate {
            Some(certificate) if first == [TLS_HANDSHAKE] => {
                Box::new(TlsAcceptor::from(certificate.get()).accept(socket).await?)
            }
            certificate => {
                connection.lacks_tls.store(certificate.is_some(), Ordering::Relaxed);
                Box::new(socket)
            }
        })
    }
}
