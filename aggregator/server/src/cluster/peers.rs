//! Requests to other nodes, which prove themselves with a secret that is kept in the database.

use std::collections::HashSet;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use covey_rounds::record::ClientCounts;
use covey_shared::Digest;
use covey_store::{NodeId, NodeRow};
use futures_util::future::join_all;
use reqwest::{Certificate, RequestBuilder, Response};
use tokio::sync::watch;

const SECRET_HEADER: &str = "covey-node";
/// How many nodes a forwarded request has passed.
pub const HOPS_HEADER: &str = "covey-hops";
/// A node that is slower than this catches up at its next tick.
const PATIENCE: Duration = Duration::from_millis(500);
/// A node that leaves a probe unanswered for this long gets no requests until it answers one. Twice
/// this and a tick is less than a proxy waits, so the proxy does not blame the node that forwards.
const SILENCE: Duration = Duration::from_millis(2500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Peers {
    http: reqwest::Client,
    secret: HeaderValue,
    silent: watch::Sender<HashSet<NodeId>>,
}

impl Peers {
    pub(super) fn new(
        secret: String,
        authorities: Option<Vec<Certificate>>,
    ) -> anyhow::Result<Self> {
        let mut secret = HeaderValue::try_from(secret)?;
        secret.set_sensitive(true);
        let builder = || {
            reqwest::Client::builder()
                .no_proxy()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                // Below the time after which a node closes an idle connection.
                .pool_idle_timeout(Duration::from_secs(15))
        };
        let http = match authorities {
            Some(authorities) => builder().tls_certs_only(authorities).build(),
            None => builder().build(),
        };
        // An image may have no certificates, which nodes that speak plain HTTP do not need.
        let http = http.or_else(|_| builder().tls_certs_only([]).build())?;
        Ok(Self { http, secret, silent: watch::Sender::default() })
    }

    /// Whether another node sent the request. Hashes are compared, so timing tells nothing.
    pub fn sent(&self, headers: &HeaderMap) -> bool {
        let hash = |value: &HeaderValue| Digest::of(value.as_bytes());
        headers.get(SECRET_HEADER).is_some_and(|value| hash(value) == hash(&self.secret))
    }

    /// `path` begins with a slash.
    pub fn request(&self, node: &NodeRow, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}{path}", node.url.trim_end_matches('/'));
        self.http.request(method, url).header(SECRET_HEADER, self.secret.clone())
    }

    /// The URL names the node, since another process may have its address by now.
    fn call(&self, node: &NodeRow, method: Method, what: &str) -> RequestBuilder {
        self.request(node, method, &format!("/v1/nodes/{}/{what}", node.id.as_str()))
    }

    /// Sends a request, unless the node is known to be silent. `None` without an answer.
    async fn ask(&self, node: &NodeRow, request: RequestBuilder) -> Option<Response> {
        if self.silent.borrow().contains(&node.id) {
            return None;
        }
        request.send().await.ok()
    }

    /// Finds out which of the nodes are silent. A refusal is an answer too.
    pub(super) async fn probe(&self, nodes: impl Iterator<Item = &NodeRow>) {
        let nodes = Vec::from_iter(nodes);
        self.silent.send_if_modified(|silent| {
            silent.retain(|id| nodes.iter().any(|node| node.id == *id));
            false
        });
        join_all(nodes.into_iter().map(|node| self.probe_one(node))).await;
    }

    async fn probe_one(&self, node: &NodeRow) {
        if self.call(node, Method::GET, "ready").timeout(SILENCE).send().await.is_ok() {
            self.silent.send_if_modified(|silent| silent.remove(&node.id));
        } else if self.silent.send_if_modified(|silent| silent.insert(node.id.clone())) {
            warn_of_address(node);
        }
    }

    pub async fn until_silent(&self, node: &NodeRow) {
        let _ = self.silent.subscribe().wait_for(|silent| silent.contains(&node.id)).await;
    }

    pub async fn wake(&self, node: &NodeRow) {
        self.ask(node, self.call(node, Method::POST, "wake").timeout(PATIENCE)).await;
    }

    pub(super) async fn takes_work(&self, node: &NodeRow) -> bool {
        let request = self.call(node, Method::GET, "ready").timeout(PATIENCE);
        let Some(answer) = self.ask(node, request).await else { return false };
        // Any other refusal is from a stranger, or from another node at the same address.
        if ![StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE].contains(&answer.status()) {
            warn_of_address(node);
        }
        answer.status().is_success()
    }

    pub(super) async fn writes_blobs(&self, node: &NodeRow, within: Duration) -> bool {
        let request = self.call(node, Method::POST, "try-blobs").timeout(within);
        self.ask(node, request).await.is_some_and(|answer| answer.status().is_success())
    }

    pub async fn client_counts(&self, node: &NodeRow, task_id: &str) -> Option<ClientCounts> {
        let request = self.call(node, Method::GET, &format!("crowds/{task_id}")).timeout(PATIENCE);
        self.ask(node, request).await?.error_for_status().ok()?.json().await.ok()
    }
}

fn warn_of_address(node: &NodeRow) {
    tracing::warn!(node = node.url, "a node does not answer at its --advertise-url");
}
