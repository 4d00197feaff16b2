//! Requests to other nodes, which prove themselves with a secret that is kept in the database.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use covey_shared::Digest;
use reqwest::{RequestBuilder, Response};

use crate::record::Crowd;
use crate::store::NodeRow;

const SECRET_HEADER: &str = "covey-node";
/// How many nodes a forwarded request has passed.
pub const HOPS_HEADER: &str = "covey-hops";
/// A node that is slower than this catches up at its next tick.
const PATIENCE: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Peers {
    http: reqwest::Client,
    secret: HeaderValue,
}

impl Peers {
    pub(super) fn new(secret: String) -> anyhow::Result<Self> {
        let mut secret = HeaderValue::try_from(secret)?;
        secret.set_sensitive(true);
        let builder = || {
            covey_sdk::http_builder()
                .no_proxy()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                // Below the time after which a node closes an idle connection.
                .pool_idle_timeout(Duration::from_secs(15))
        };
        // An image may have no certificates, which nodes that speak plain HTTP do not need.
        let http = builder().build().or_else(|_| builder().tls_certs_only([]).build())?;
        Ok(Self { http, secret })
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
    async fn ask(&self, node: &NodeRow, method: Method, what: &str) -> reqwest::Result<Response> {
        let path = format!("/v1/nodes/{}/{what}", node.id.as_str());
        self.request(node, method, &path).timeout(PATIENCE).send().await?.error_for_status()
    }

    pub(super) async fn wake(&self, node: &NodeRow) {
        let _ = self.ask(node, Method::POST, "wake").await;
    }

    pub(super) async fn takes_work(&self, node: &NodeRow) -> bool {
        let answer = self.ask(node, Method::GET, "ready").await;
        // Any other refusal is from a stranger, or from another node at the same address.
        if answer
            .as_ref()
            .is_err_and(|error| error.status() != Some(StatusCode::SERVICE_UNAVAILABLE))
        {
            tracing::warn!(node = node.url, "a node does not answer at its --advertise-url");
        }
        answer.is_ok()
    }

    pub async fn crowd(&self, node: &NodeRow, task_id: &str) -> Option<Crowd> {
        self.ask(node, Method::GET, &format!("crowds/{task_id}")).await.ok()?.json().await.ok()
    }
}
