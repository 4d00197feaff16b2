//! What every route shares: the node, who may call it, and the task that a URL names.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, MatchedPath, Path, Query, Request};
use axum::http::HeaderValue;
use axum::http::request::Parts;
use covey_shared::{Code, CohortId, Digest, Refusal};
use covey_store::StoredTask;
use ipnet::IpNet;
use serde::Deserialize;

use super::capacity::Capacity;
use super::error::HttpError;
use super::rate::RateLimit;
use crate::access::ClientTokens;
use crate::node::{Node, unknown_task};

/// Who may take part in tasks.
pub enum Clients {
    WithTokens(Box<ClientTokens>),
    Anyone,
    /// Anyone on this machine, which a request through a proxy may not be from.
    Local,
}

/// Who may call the server.
pub struct Access {
    /// Only the hash is kept, which also makes comparing tokens leak nothing through timing.
    pub admin_token: Digest,
    pub clients: Clients,
    pub origins: Vec<HeaderValue>,
    /// Those whose word on a client's address is taken.
    pub proxies: Vec<IpNet>,
}

impl Access {
    /// For a server that one command runs for its own clients.
    pub fn private() -> Self {
        // Nobody knows a token with this hash, so the admin routes are shut.
        let admin_token = Digest([0; 32]);
        Self { admin_token, clients: Clients::Anyone, origins: Vec::new(), proxies: Vec::new() }
    }
}

pub struct App {
    pub node: Arc<Node>,
    pub access: Access,
    pub capacity: Arc<Capacity>,
    pub rate: RateLimit,
    pub request_timeout: Duration,
}

impl App {
    pub fn is_from_peer(&self, request: &Request) -> bool {
        self.node.cluster.peers.sent(request.headers())
    }
}

pub const REPORTS_ROUTE: &str = "/v1/tasks/{task}/batches/{batch}/reports";

pub fn is_report(request: &Request) -> bool {
    request.extensions().get().map(MatchedPath::as_str) == Some(REPORTS_ROUTE)
}

pub fn no_route() -> Refusal {
    Code::NotFound.because("the aggregator has no such route")
}

#[derive(Deserialize)]
pub struct QueryString {
    pub version: Option<u32>,
    /// The `data.schema` of the page that asks for a model.
    pub schema: Option<String>,
    /// Asks for a poll to be answered at once, by a client that cannot spare a connection.
    #[serde(default)]
    pub brief: bool,
    /// What the proxy chose this node by.
    pub via: Option<u16>,
}

/// The task that a URL names, with its other parameters.
pub struct Target {
    pub task: Arc<StoredTask>,
    pub parameters: HashMap<String, String>,
    pub query: QueryString,
}

impl Target {
    /// The cohort that the URL names, if it names one.
    pub fn cohort(&self) -> Result<Option<CohortId>, Refusal> {
        let malformed = |_| Code::Malformed.because("a cohort's id is 32 hex digits");
        let id = Some(self.parameter("cohort")).filter(|id| !id.is_empty());
        id.map(|id| id.parse().map_err(malformed)).transpose()
    }

    pub fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }
}

impl FromRequestParts<Arc<App>> for Target {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, HttpError> {
        let Path(parameters) = Path::<HashMap<String, String>>::from_request_parts(parts, app)
            .await
            .map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
        let Query(query) = Query::try_from_uri(&parts.uri)
            .map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
        let name = parameters.get("task").map_or("", String::as_str);
        let task = app.node.task(name).ok_or_else(|| unknown_task(name))?;
        Ok(Self { task, parameters, query })
    }
}
