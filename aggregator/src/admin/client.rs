//! Sends requests to the admin API, and reads their replies and refusals.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use covey_client::platform::{http_builder_for, parse_server, read_authorities, route};
use covey_server::admin::replies::Refused;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use reqwest::{Certificate, Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use super::error::{Error, Result};
use crate::output::printable;

/// Enough to send the largest model over a slow line.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
const NOT_COVEY: &str = "the server does not answer as a Covey aggregator does";

/// It keeps no connection, so each call may run on another runtime, or after a fork.
pub struct Admin {
    /// As the user wrote it.
    server: String,
    url: Url,
    token: String,
    authorities: Option<Vec<Certificate>>,
}

impl Admin {
    /// `ca_cert` is a PEM file of the authorities to trust, in place of those of the process.
    pub fn new(server: &str, token: &str, ca_cert: Option<&Path>) -> Result<Self> {
        let authorities = ca_cert.map(read_authorities).transpose().map_err(anyhow::Error::new)?;
        let url = parse_server(server).map_err(anyhow::Error::new)?;
        Ok(Self { server: server.into(), url, token: token.trim().into(), authorities })
    }

    pub async fn nodes(&self) -> Result<Value> {
        self.call(self.request(Method::GET, &["nodes"])?).await
    }

    pub async fn openapi(&self) -> Result<Value> {
        self.call(self.request(Method::GET, &["openapi.json"])?).await
    }

    /// A request to a path under /v1/admin.
    pub(super) fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let url = route(&self.url, &[&["admin"], path].concat());
        let client = http_builder_for(&url, self.authorities.as_deref()).build();
        let client = client.map_err(anyhow::Error::new)?;
        Ok(client.request(method, url).bearer_auth(&self.token))
    }

    /// A request to a path under a task's own.
    pub(super) fn about(
        &self,
        task: &str,
        method: Method,
        path: &[&str],
    ) -> Result<RequestBuilder> {
        self.request(method, &[&["tasks", segment(task, "task")?], path].concat())
    }

    /// Nothing is sent twice, since a push or a restart would then happen twice.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let unreachable = |cause: anyhow::Error| {
            Error::Network(anyhow!("no answer from {}: {}", self.server, cause.root_cause()))
        };
        let (client, request) = request.build_split();
        // Names are escaped, so nothing else can spoil a request.
        let request =
            request.map_err(|_| anyhow!("the admin token has a character that HTTP forbids"))?;
        let response = timeout(PATIENCE, client.execute(request)).await;
        let response = response.map_err(|late| unreachable(late.into()))?;
        let response = response.map_err(|error| unreachable(error.into()))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let Ok(Refused { code, message }) = response.json().await else {
            let error = anyhow!("{} answered with HTTP status {status}", self.server);
            // A proxy answers so while the server behind it is away.
            let is_away = (StatusCode::BAD_GATEWAY..=StatusCode::GATEWAY_TIMEOUT).contains(&status);
            return Err(if is_away { Error::Network(error) } else { Error::Protocol(error) });
        };
        let message = Vec::from_iter(message.lines().map(printable)).join("\n");
        Err(Error::Refused { code: printable(&code), message })
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let reply = self.send(request).await?.bytes().await.map_err(cut_off("the reply was"))?;
        serde_json::from_slice(&reply)
            .map_err(|error| Error::Protocol(anyhow!("{NOT_COVEY}: {error}")))
    }

    /// The entries of every page of a list, from those `after` a place in it.
    pub(super) fn pages<List: DeserializeOwned, Entry>(
        &self,
        request: RequestBuilder,
        after: Option<u32>,
        entries: fn(List) -> Vec<Entry>,
        place: fn(&Entry) -> u32,
    ) -> impl Stream<Item = Result<Entry>> {
        let pages = stream::try_unfold((request, after), move |(request, after)| async move {
            // Only a request that cannot be sent has no copy, and sending it gives the reason.
            let next = request.try_clone();
            let request = request.query(&[("after", after.map_or(-1, i64::from))]);
            let page = entries(self.call(request).await?);
            let Some((next, last)) = next.zip(page.last().map(place)) else { return Ok(None) };
            if Some(last) <= after {
                return Err(Error::Protocol(anyhow!("{NOT_COVEY}: it repeats a page")));
            }
            Ok(Some((stream::iter(page).map(Ok), (next, Some(last)))))
        });
        pages.try_flatten()
    }
}

/// A URL would drop some segments, and the rest would name another task or route.
pub(super) fn segment<'a>(name: &'a str, of: &str) -> Result<&'a str> {
    match name {
        "" | "." | ".." => Err(Error::Input(anyhow!("{name:?} is not a {of}'s name"))),
        _ => Ok(name),
    }
}

pub(super) fn cut_off(subject: &'static str) -> impl Fn(reqwest::Error) -> Error {
    move |error| Error::Network(anyhow::Error::new(error).context(format!("{subject} cut off")))
}
