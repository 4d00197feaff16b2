//! Carries bytes to and from the aggregator, and retries with backoff. Every request is idempotent.

use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use covey_shared::wire::{ModelInfo, Reply, Request, VIA_HEADER};
use covey_shared::{CohortId, Digest, Ticket};
use rand::RngExt;
use reqwest::header::RETRY_AFTER;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use web_time::Instant;

use crate::platform::{self, PollSlot, TokenSource};
use crate::progress::Reporter;
use crate::{Error, Progress};

/// A server that has never answered is more likely misnamed than down.
pub(crate) const FIRST_PATIENCE: Duration = Duration::from_secs(8);
/// Well above the longest poll.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(45);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const LONGEST_RETRY_AFTER: u64 = 60 * 60;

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

/// A request's failure that may pass.
struct Setback {
    cause: String,
    /// A busy server's `Retry-After`.
    retry_after: Option<Duration>,
}

/// The connection to one aggregator.
pub struct Transport {
    server: Url,
    http: reqwest::Client,
    token_source: Option<TokenSource>,
    token: Mutex<Option<String>>,
    contact: Mutex<Contact>,
    /// What leads messages through a proxy to the node of a cluster that has this client's work.
    via: Mutex<Option<u16>>,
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
            via: Mutex::new(None),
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
        self.exchange(url, None, TRANSFER_TIMEOUT, patience, None).await
    }

    /// The error to give if the server has failed every request, which points to a misconfiguration.
    pub(crate) fn never_reached(&self) -> Option<Error> {
        let Contact::Failing(cause) = &*lock(&self.contact) else { return None };
        Some(self.unreachable(cause.clone()))
    }

    pub(crate) fn unreachable(&self, cause: String) -> Error {
        Error::Network { url: self.server.to_string(), cause }
    }

    async fn exchange(
        &self,
        url: Url,
        body: Option<Bytes>,
        timeout: Duration,
        patience: Option<Duration>,
        reporter: Option<&Reporter<'_>>,
    ) -> Result<Bytes, Error> {
        let (began, mut backoff) = (Instant::now(), Backoff::new());
        let (mut online_since, mut failed_before, mut reported) = (began, false, None);
        loop {
            let Setback { cause, retry_after } = match self.attempt(&url, &body, timeout).await? {
                Ok(bytes) => {
                    reported.and(reporter).inspect(|reporter| reporter.resume());
                    return Ok(bytes);
                }
                Err(setback) => setback,
            };
            if platform::is_offline() {
                online_since = Instant::now();
            }
            let left = match patience {
                Some(limit) => Some(limit.saturating_sub(began.elapsed())),
                None => self
                    .never_reached()
                    .map(|_| FIRST_PATIENCE.saturating_sub(online_since.elapsed())),
            };
            if left.is_some_and(|left| left <= retry_after.unwrap_or_default()) {
                return Err(self.unreachable(cause));
            }

            // One lost request is not worth the app's notice.
            let news = match retry_after {
                Some(_) => Some(Progress::Held { cause: "server".into() }),
                None => failed_before.then_some(Progress::Offline { cause }),
            };
            if let (Some(reporter), Some(news)) = (reporter, news)
                && reported.as_ref() != Some(&news)
            {
                reporter.interrupt(reported.insert(news).clone());
            }
            failed_before = true;
            if let Some(pause) = retry_after {
                platform::sleep(pause).await;
            }
            backoff.pause().await?;
        }
    }

    /// The outer error is one that another attempt would meet again.
    async fn attempt(
        &self,
        url: &Url,
        body: &Option<Bytes>,
        timeout: Duration,
    ) -> Result<Result<Bytes, Setback>, Error> {
        let mut token_renewed = false;
        loop {
            let token = match self.token().await {
                // The app's function most likely needs the network too.
                Err(error) if platform::is_offline() => {
                    return Ok(Err(self.failed(error.to_string())));
                }
                token => token?,
            };
            let (status, retry_after, bytes) =
                match self.send(url, body.clone(), timeout, token).await {
                    Ok(response) => response,
                    Err(error) if error.is_builder() => {
                        return Err(Error::InvalidOptions(
                            "the token cannot be sent in an HTTP header".into(),
                        ));
                    }
                    Err(error) => return Ok(Err(self.failed(innermost(&error)))),
                };
            if status == StatusCode::UNAUTHORIZED && self.token_source.is_some() && !token_renewed {
                *lock(&self.token) = None;
                token_renewed = true;
                continue;
            }
            let busy = status == StatusCode::TOO_MANY_REQUESTS || retry_after.is_some();
            if is_passing(status) && !busy {
                return Ok(Err(self.failed(refusal(status, &bytes).to_string())));
            }
            *lock(&self.contact) = Contact::Made;
            return match status {
                _ if status.is_success() => Ok(Ok(bytes)),
                _ if is_passing(status) => {
                    Ok(Err(Setback { cause: refusal(status, &bytes).to_string(), retry_after }))
                }
                _ => Err(refusal(status, &bytes)),
            };
        }
    }

    /// Notes a failure, which says nothing of the server if the device has no network.
    fn failed(&self, cause: String) -> Setback {
        *lock(&self.via) = None;
        let offline = platform::is_offline();
        if let contact @ (Contact::Untried | Contact::Failing(_)) = &mut *lock(&self.contact) {
            *contact = if offline { Contact::Untried } else { Contact::Failing(cause.clone()) };
        }
        let cause = if offline { "this device is offline".into() } else { cause };
        Setback { cause, retry_after: None }
    }

    async fn send(
        &self,
        url: &Url,
        body: Option<Bytes>,
        timeout: Duration,
        token: Option<String>,
    ) -> reqwest::Result<(StatusCode, Option<Duration>, Bytes)> {
        // No content type is set, which spares a browser the preflight of a cross-origin request.
        let mut request = match body {
            Some(body) => self.http.post(self.steer(url.clone())).body(body),
            None => self.http.get(url.clone()),
        };
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let response = request.timeout(timeout).send().await?;
        let number = |name| response.headers().get(name)?.to_str().ok()?.parse::<u64>().ok();
        let retry_after = number(RETRY_AFTER.as_str())
            .map(|seconds| Duration::from_secs(LONGEST_RETRY_AFTER.min(seconds)));
        if let Some(via) = number(VIA_HEADER) {
            *lock(&self.via) = via.try_into().ok();
        }
        Ok((response.status(), retry_after, response.bytes().await?))
    }

    fn steer(&self, mut url: Url) -> Url {
        if let Some(via) = *lock(&self.via) {
            let query = url.query().map_or(String::new(), |query| format!("{query}&"));
            url.set_query(Some(&format!("{query}via={via}")));
        }
        url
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
    #[derive(Deserialize)]
    struct Body {
        code: String,
        message: String,
    }
    match serde_json::from_slice(body) {
        Ok(Body { code, message }) => Error::Refused { code, message },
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
    /// Hears when requests fail, and when they get through again.
    pub reporter: Option<&'a Reporter<'a>>,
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
        let may_be_held = matches!(
            request,
            Request::CheckIn { .. } | Request::Evaluate { .. } | Request::Poll(_)
        );
        let slot =
            if may_be_held { PollSlot::take(self.transport.server.as_str()).await } else { None };
        let brief = may_be_held && slot.is_none();
        url.set_query(brief.then_some("brief=true"));
        let reply = decode(&self.exchange(url, body, timeout).await?)?;
        if brief && matches!(reply, Reply::Pending { .. } | Reply::ComeBack(_)) {
            platform::sleep(BRIEF_PAUSE).await;
        }
        Ok(reply)
    }

    pub async fn model(self, version: Option<u32>) -> Result<ModelInfo, Error> {
        let mut url = self.transport.url(&["tasks", self.task, "model"]);
        url.set_query(version.map(|version| format!("version={version}")).as_deref());
        match decode(&self.exchange(url, None, MESSAGE_TIMEOUT).await?)? {
            Reply::Model(info) => Ok(info),
            _ => Err(Error::unexpected_reply("a request for a model")),
        }
    }

    /// Checks the hash, so that the keys of a cohort bind the model that was really trained.
    pub async fn blob(self, digest: Digest) -> Result<Bytes, Error> {
        let url = self.transport.url(&["tasks", self.task, "blobs", &digest.to_string()]);
        let bytes = self.exchange(url, None, TRANSFER_TIMEOUT).await?;
        let intact = platform::hash(&bytes).await == digest;
        intact
            .then_some(bytes)
            .ok_or_else(|| Error::Protocol("a download does not match its hash".into()))
    }

    async fn exchange(
        self,
        url: Url,
        body: Option<Bytes>,
        timeout: Duration,
    ) -> Result<Bytes, Error> {
        self.transport.exchange(url, body, timeout, self.patience, self.reporter).await
    }
}

fn decode(bytes: &[u8]) -> Result<Reply, Error> {
    Reply::decode(bytes).map_err(|refusal| Error::Protocol(refusal.message))
}
