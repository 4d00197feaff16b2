//! Carries bytes to and from the aggregator, and retries with backoff. Every request is idempotent.

use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use covey_shared::wire::{Reply, Request};
use covey_shared::{CohortId, Digest, Ticket};
use rand::RngExt;
use reqwest::{StatusCode, Url};
use web_time::Instant;

use crate::Error;
use crate::platform::{self, PollSlot, TokenSource};

/// A server that has never answered is more likely misnamed than down.
pub(crate) const FIRST_PATIENCE: Duration = Duration::from_secs(8);
/// Well above the longest poll.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(45);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Between polls that the server may not hold.
const BRIEF_PAUSE: Duration = Duration::from_millis(150);

/// Doubling pauses with jitter, so that clients do not return to a restarted server all at once.
pub(crate) struct Backoff(Duration);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(5);

    pub fn new() -> Self {
        Self(Duration::from_millis(50))
    }

    pub async fn pause(&mut self) -> Result<(), Error> {
        let pause = self.0.mul_f32(platform::fast_rng()?.random_range(0.5..1.0));
        self.0 = (self.0 * 2).min(Self::LONGEST);
        platform::sleep(pause).await;
        Ok(())
    }
}

enum Contact {
    Untried,
    /// Every request so far has failed, the last with this cause.
    Failing(String),
    Made,
}

/// The connection to one aggregator.
pub struct Transport {
    server: Url,
    http: reqwest::Client,
    token_source: Option<TokenSource>,
    token: Mutex<Option<String>>,
    contact: Mutex<Contact>,
}

impl Transport {
    /// Makes no request. The URL may have a path, for a server behind a proxy.
    pub fn new(server: &str, token_source: Option<TokenSource>) -> Result<Self, Error> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::InvalidOptions(format!("{server:?} is not a server's URL: {cause}"))
        };
        let server = Url::parse(server).map_err(|error| invalid(&error))?;
        if !matches!(server.scheme(), "http" | "https") {
            return Err(invalid(&"it must begin with http:// or https://"));
        }
        let http = platform::http_client(&server).map_err(|error| invalid(&error))?;
        Ok(Self {
            server,
            http,
            token_source,
            token: Mutex::new(None),
            contact: Mutex::new(Contact::Untried),
        })
    }

    /// The URL of a route. Each segment is escaped, so a name cannot change the path.
    pub fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.server.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .push("v1")
            .extend(segments);
        url
    }

    /// Retries for up to `patience`, or without end if that is `None`.
    pub async fn get(&self, url: Url, patience: Option<Duration>) -> Result<Bytes, Error> {
        self.exchange(url, None, TRANSFER_TIMEOUT, patience).await
    }

    /// The error to give if the server has failed every request, which points to a misconfiguration.
    pub(crate) fn never_reached(&self) -> Option<Error> {
        let Contact::Failing(cause) = &*lock(&self.contact) else { return None };
        Some(Error::Network { url: self.server.to_string(), cause: cause.clone() })
    }

    async fn exchange(
        &self,
        url: Url,
        body: Option<Bytes>,
        timeout: Duration,
        patience: Option<Duration>,
    ) -> Result<Bytes, Error> {
        let (began, mut backoff) = (Instant::now(), Backoff::new());
        let mut token_renewed = false;
        loop {
            let token = self.token().await?;
            let cause = match self.send(&url, body.clone(), timeout, token).await {
                Err(error) if error.is_builder() => {
                    return Err(Error::InvalidOptions(
                        "the token cannot be sent in an HTTP header".into(),
                    ));
                }
                Err(error) => innermost(&error),
                Ok((status, bytes)) if is_passing(status) => refusal(status, &bytes).to_string(),
                Ok((StatusCode::UNAUTHORIZED, _))
                    if self.token_source.is_some() && !token_renewed =>
                {
                    *lock(&self.token) = None;
                    token_renewed = true;
                    continue;
                }
                Ok((status, bytes)) => {
                    *lock(&self.contact) = Contact::Made;
                    return if status.is_success() {
                        Ok(bytes)
                    } else {
                        Err(refusal(status, &bytes))
                    };
                }
            };
            if let contact @ (Contact::Untried | Contact::Failing(_)) = &mut *lock(&self.contact) {
                *contact = Contact::Failing(cause.clone());
            }
            let waited = began.elapsed();
            if patience.is_some_and(|limit| waited >= limit)
                || (waited >= FIRST_PATIENCE && self.never_reached().is_some())
            {
                return Err(Error::Network { url: self.server.to_string(), cause });
            }
            backoff.pause().await?;
        }
    }

    async fn send(
        &self,
        url: &Url,
        body: Option<Bytes>,
        timeout: Duration,
        token: Option<String>,
    ) -> reqwest::Result<(StatusCode, Bytes)> {
        // No content type is set, which spares a browser the preflight of a cross-origin request.
        let mut request = match body {
            Some(body) => self.http.post(url.clone()).body(body),
            None => self.http.get(url.clone()),
        };
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let response = request.timeout(timeout).send().await?;
        Ok((response.status(), response.bytes().await?))
    }

    async fn token(&self) -> Result<Option<String>, Error> {
        let cached = lock(&self.token).clone();
        let (None, Some(source)) = (&cached, &self.token_source) else { return Ok(cached) };
        let token = source().await?;
        Ok(Some(lock(&self.token).insert(token).clone()))
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds a lock")
}

fn is_passing(status: StatusCode) -> bool {
    status.is_server_error()
        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
}

fn refusal(status: StatusCode, body: &[u8]) -> Error {
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    match (json["code"].as_str(), json["message"].as_str()) {
        (Some(code), Some(message)) => {
            Error::Refused { code: code.into(), message: message.into() }
        }
        _ => Error::Protocol(format!("it answered with HTTP status {status}")),
    }
}

fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    if cfg!(target_arch = "wasm32") {
        // fetch hides the cause from scripts.
        return "it is down, the network is, or its --allow-origin does not name this page".into();
    }
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// A transport, bound to one task and one degree of patience.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    pub transport: &'a Transport,
    pub task: &'a str,
    pub patience: Option<Duration>,
}

impl Endpoint<'_> {
    pub async fn post(
        self,
        cohort: Option<CohortId>,
        ticket: &Ticket,
        request: &Request<'_>,
    ) -> Result<Reply, Error> {
        let mut url = match cohort {
            Some(id) => self.transport.url(&[
                "tasks",
                self.task,
                "cohorts",
                &id.to_string(),
                request.route(),
            ]),
            None => self.transport.url(&["tasks", self.task, request.route()]),
        };
        let timeout =
            if matches!(request, Request::Upload(_)) { TRANSFER_TIMEOUT } else { MESSAGE_TIMEOUT };
        let body = Some(request.encode(ticket).into());
        let may_be_held = matches!(request, Request::CheckIn { .. } | Request::Poll(_));
        let slot =
            if may_be_held { PollSlot::take(self.transport.server.as_str()).await } else { None };
        let brief = may_be_held && slot.is_none();
        url.set_query(brief.then_some("brief=true"));
        let reply = decode(&self.transport.exchange(url, body, timeout, self.patience).await?)?;
        if brief && matches!(reply, Reply::Pending { .. } | Reply::ComeBack(_)) {
            platform::sleep(BRIEF_PAUSE).await;
        }
        Ok(reply)
    }

    pub async fn model(self, version: Option<u32>) -> Result<Reply, Error> {
        let mut url = self.transport.url(&["tasks", self.task, "model"]);
        url.set_query(version.map(|version| format!("version={version}")).as_deref());
        decode(&self.transport.get(url, self.patience).await?)
    }

    /// Checks the hash, so that the keys of a cohort bind the model that was really trained.
    pub async fn blob(self, digest: Digest) -> Result<Bytes, Error> {
        let url = self.transport.url(&["tasks", self.task, "blobs", &digest.to_string()]);
        let bytes = self.transport.get(url, self.patience).await?;
        let intact = Digest::of(&bytes) == digest;
        intact
            .then_some(bytes)
            .ok_or_else(|| Error::Protocol("a download does not match its hash".into()))
    }
}

fn decode(bytes: &[u8]) -> Result<Reply, Error> {
    Reply::decode(bytes).map_err(|refusal| Error::Protocol(refusal.message))
}
