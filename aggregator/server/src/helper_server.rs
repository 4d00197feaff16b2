//! Starts a helper that has a process of its own, behind one listener.

use std::convert::Infallible;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use covey_helper::Service;
use ipnet::IpNet;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Aggregators;
use crate::access::tls::Certificate;
use crate::http::{
    Acceptor, Capacity, HelperApp, Limits, helper_monitor, helper_router, parse_timeout,
};

/// How often expired batches are deleted, which also shows whether the database works.
const EXPIRY_PERIOD: Duration = Duration::from_secs(2);
/// Twice this many connections are kept for aggregators, whatever strangers hold open.
const RESERVED: u32 = 256;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct HelperLimits {
    /// The most open connections, besides 512 that are kept for aggregators
    #[arg(long, value_name = "N", default_value = "1000")]
    max_connections: NonZeroU32,
    /// How long a connection may be idle, a request may take to arrive, or a list may wait its turn
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_timeout)]
    request_timeout: Duration,
    /// The most lists of reports that are worked on at once, of all aggregators
    #[arg(long, value_name = "N", default_value = "8")]
    pub max_work: NonZeroU16,
}

pub struct HelperServer {
    app: Arc<HelperApp>,
    limits: Limits,
}

impl HelperServer {
    pub fn new(
        service: Service,
        aggregators: Aggregators,
        proxies: Vec<IpNet>,
        limits: HelperLimits,
    ) -> Self {
        let HelperLimits { max_connections, request_timeout, .. } = limits;
        let limits = Limits::fixed(max_connections, aggregators.public_rate, request_timeout);
        let (requests, has_database) = (TaskTracker::new(), true.into());
        let app =
            HelperApp { service, aggregators, proxies, request_timeout, requests, has_database };
        Self { app: Arc::new(app), limits }
    }

    /// Serves only the metrics and the probes, in the background.
    pub fn monitor(&self, listener: TcpListener) {
        tokio::spawn(axum::serve(listener, helper_monitor(self.app.clone())).into_future());
    }

    /// After `stop`, it refuses new requests, and answers those under way before it returns.
    pub async fn run_until(
        self,
        stop: &CancellationToken,
        listener: TcpListener,
        certificate: Option<Certificate>,
    ) -> Result<()> {
        let Self { app, limits } = self;
        let (capacity, closing) = (Capacity::claim(limits)?, CancellationToken::new());
        capacity.resize(RESERVED);
        let acceptor = Acceptor {
            router: helper_router(app.clone()),
            capacity,
            certificate,
            patience: limits.request_timeout,
            closing: closing.clone(),
        };
        let wind_down = async {
            stop.cancelled().await;
            app.requests.close();
            app.requests.wait().await;
            closing.cancel();
            std::future::pending().await
        };
        tokio::select! {
            served = acceptor.serve(listener) => Ok(served?),
            never = keep_expiring(&app) => match never {},
            never = wind_down => never,
        }
    }
}

async fn keep_expiring(app: &HelperApp) -> Infallible {
    loop {
        app.has_database.store(app.service.expire().await, Ordering::Relaxed);
        tokio::time::sleep(EXPIRY_PERIOD).await;
    }
}
