//! Carries bytes to and from the aggregator, and retries with backoff. Every request is idempotent.

mod endpoint;

use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use covey_shared::policy::Shortfall;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rand::RngExt;
use serde::Deserialize;
use web_time::Instant;

pub(crate) use self::endpoint::Endpoint;
use crate::error::{CALLBACK, consent};
use crate::platform::{self, Http, Incoming, Outgoing, SendError, TokenSource, Url};
use crate::progress::Reporter;
use crate::{Error, Progress};

/// A server that has never answered is more likely misnamed than down.
pub(crate) const FIRST_PATIENCE: Duration = Duration::from_secs(8);
/// Well above the longest poll.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(45);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const LONGEST_RETRY_AFTER: u64 = 60 * 60;
const MOST_REDIRECTS: u32 = 5;
/// All but RFC 3986's unreserved characters.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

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
    /// Every request so far has failed, the last like this.
    Failing(TransientFailure),
    Made,
}

/// A request's failure that may pass.
#[derive(Clone, Default)]
struct TransientFailure {
    cause: String,
    /// Whether it was the app's token function that failed.
    is_token: bool,
    /// A busy server's `Retry-After`.
    retry_after: Option<Duration>,
}

/// One request, which may take several attempts.
struct PendingRequest {
    request: Outgoing,
    /// In a cohort the ticket is the credential, and a blob's name is its own. A token there would
    /// only reach a CDN's logs, and cost a browser a preflight for each URL.
    needs_token: bool,
}

/// Whether the server is on this machine. The URL's parser gives each host one spelling.
pub fn is_local(server: &str) -> bool {
    let is_loopback = |host: &str| {
        matches!(host, "localhost" | "[::1]")
            || host.parse::<Ipv4Addr>().is_ok_and(|address| address.is_loopback())
    };
    Url::parse(server).is_ok_and(|url| url.host_str().is_some_and(is_loopback))
}

/// The URL with one more field in its query.
fn with_query(url: &Url, key: &str, value: &str) -> Url {
    let joint = if url.as_str().contains('?') { '&' } else { '?' };
    let text = format!("{}{joint}{key}={}", url.as_str(), utf8_percent_encode(value, ESCAPED));
    Url::parse(&text).expect("a URL stays one with escaped text after it")
}

/// The connection to one aggregator.
pub struct Transport {
    server: Url,
    http: Http,
    allows_http: bool,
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
        let http = Http::new(&server).map_err(|error| invalid(&error))?;
        Ok(Self {
            server,
            http,
            allows_http: true,
            token_source,
            token: Mutex::new(None),
            contact: Mutex::new(Contact::Untried),
            via: Mutex::new(None),
        })
    }

    /// Fails if the server's own URL needs what is not allowed.
    pub(crate) fn allowing_http(self, allows_http: bool) -> Result<Self, Error> {
        let this = Self { allows_http, ..self };
        this.check_scheme(&this.server).map(|()| this)
    }

    fn check_scheme(&self, url: &Url) -> Result<(), Error> {
        if self.allows_http || url.scheme() == "https" {
            return Ok(());
        }
        let cure = Shortfall { policy: vec![("allowHttp", "true".into())], ..Shortfall::default() };
        Err(Error::Policy(format!(
            "{} is reached without HTTPS, so whoever is in the middle can pose as the server.\n\
             Either use https://, which `covey serve` speaks with:\n    \
             --tls-cert fullchain.pem --tls-key privkey.pem\n\
             or accept it on a private network, with:\n    {}",
            url.host_str().unwrap_or_default(),
            consent(&cure)
        )))
    }

    /// The URL of a route. Each segment is escaped, so a name cannot change the path.
    pub fn url(&self, segments: &[&str]) -> Url {
        let base = self.server.as_str().split(['?', '#']).next().unwrap_or_default();
        let mut text = format!("{}/v1", base.strip_suffix('/').unwrap_or(base));
        // These two keep their meaning in a path even when they are escaped.
        for segment in segments.iter().filter(|&&segment| !matches!(segment, "." | "..")) {
            text.push('/');
            text.extend(utf8_percent_encode(segment, ESCAPED));
        }
        Url::parse(&text).expect("a URL stays one with escaped text after it")
    }

    /// Retries for up to `patience`, or without end if that is `None`.
    pub async fn get(&self, url: Url, patience: Option<Duration>) -> Result<Bytes, Error> {
        let request =
            Outgoing { url, body: None, token: None, timeout: TRANSFER_TIMEOUT, silence: None };
        self.exchange(Some(PendingRequest { request, needs_token: true }), patience, None).await
    }

    /// Gets a token if there is none, and retries as a request does.
    pub(crate) async fn authenticate(
        &self,
        patience: Option<Duration>,
        reporter: Option<&Reporter<'_>>,
    ) -> Result<(), Error> {
        self.exchange(None, patience, reporter).await.map(drop)
    }

    /// The error to give if the server has failed every request, which points to a misconfiguration.
    pub(crate) fn never_reached(&self) -> Option<Error> {
        let Contact::Failing(failure) = &*lock(&self.contact) else { return None };
        Some(self.given_up(failure.clone()))
    }

    pub(crate) fn unreachable(&self, cause: String) -> Error {
        self.given_up(TransientFailure { cause, ..TransientFailure::default() })
    }

    fn given_up(&self, TransientFailure { cause, is_token, .. }: TransientFailure) -> Error {
        Error::Network { url: self.server.as_str().into(), cause, is_token }
    }

    /// Without a request, it only gets a token.
    async fn exchange(
        &self,
        pending: Option<PendingRequest>,
        patience: Option<Duration>,
        reporter: Option<&Reporter<'_>>,
    ) -> Result<Bytes, Error> {
        let (began, mut backoff) = (Instant::now(), Backoff::new());
        let (mut online_since, mut failed_before, mut reported) = (began, false, None);
        loop {
            let failure = match self.attempt(pending.as_ref()).await? {
                Ok(bytes) => {
                    reported.and(reporter).inspect(|reporter| reporter.resume());
                    return Ok(bytes);
                }
                Err(failure) => failure,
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
            if left.is_some_and(|left| left <= failure.retry_after.unwrap_or_default()) {
                return Err(self.given_up(failure));
            }
            let TransientFailure { cause, retry_after, .. } = failure;

            // One lost request is not worth the app's notice.
            let event = match retry_after {
                Some(_) => Some(Progress::Held { cause: "server".into() }),
                None => failed_before.then_some(Progress::Offline { cause }),
            };
            if let (Some(reporter), Some(event)) = (reporter, event)
                && reported.as_ref() != Some(&event)
            {
                reporter.interrupt(reported.insert(event).clone());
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
        pending: Option<&PendingRequest>,
    ) -> Result<Result<Bytes, TransientFailure>, Error> {
        let needs_token = self.token_source.is_some() && pending.is_none_or(|own| own.needs_token);
        let mut token_renewed = false;
        loop {
            let token = match if needs_token { self.token().await } else { Ok(None) } {
                // The app's function most likely needs the network too.
                Err(error) if error.code() == CALLBACK || platform::is_offline() => {
                    return Ok(Err(self.failed(error.to_string(), true)));
                }
                token => token?,
            };
            let Some(PendingRequest { request, .. }) = pending else { return Ok(Ok(Bytes::new())) };
            let Incoming { status, headers: [retry_after, via, _], body } =
                match self.send(Outgoing { token, ..request.clone() }).await? {
                    Ok(response) => response,
                    Err(cause) => return Ok(Err(self.failed(cause, false))),
                };
            if let Some(via) = via {
                *lock(&self.via) = via.parse().ok();
            }
            if status == 401 && needs_token && !token_renewed {
                *lock(&self.token) = None;
                token_renewed = true;
                continue;
            }
            let seconds = retry_after.and_then(|seconds| seconds.parse().ok());
            let retry_after = seconds.map(|n| Duration::from_secs(LONGEST_RETRY_AFTER.min(n)));
            let may_pass = matches!(status, 408 | 429 | 500..600);
            if may_pass && status != 429 && retry_after.is_none() {
                return Ok(Err(self.failed(refusal(status, &body).to_string(), false)));
            }
            *lock(&self.contact) = Contact::Made;
            return match status {
                200..300 => Ok(Ok(body)),
                _ if may_pass => {
                    let cause = refusal(status, &body).to_string();
                    Ok(Err(TransientFailure { cause, is_token: false, retry_after }))
                }
                _ => Err(refusal(status, &body)),
            };
        }
    }

    /// Notes a failure, which says nothing of the server if the device has no network.
    fn failed(&self, cause: String, is_token: bool) -> TransientFailure {
        *lock(&self.via) = None;
        let offline = platform::is_offline();
        let cause = if offline { "this device is offline".into() } else { cause };
        let failure = TransientFailure { cause, is_token: is_token && !offline, retry_after: None };
        if let contact @ (Contact::Untried | Contact::Failing(_)) = &mut *lock(&self.contact) {
            *contact = if offline { Contact::Untried } else { Contact::Failing(failure.clone()) };
        }
        failure
    }

    /// Only a download follows a redirect, since its hash vouches for it. The policy was chosen for
    /// the server's URL, and a redirect may lead to another host, or off HTTPS.
    async fn send(&self, mut request: Outgoing) -> Result<Result<Incoming, String>, Error> {
        if let (Some(_), Some(via)) = (&request.body, *lock(&self.via)) {
            request.url = with_query(&request.url, "via", &via.to_string());
        }
        for _ in 0..=MOST_REDIRECTS {
            let response = match self.http.send(request.clone()).await {
                Ok(response) => response,
                Err(SendError::Network(cause)) => return Ok(Err(cause)),
                Err(SendError::Token) => {
                    let fault = "the token cannot be sent in an HTTP header";
                    return Err(Error::InvalidOptions(fault.into()));
                }
            };
            let Incoming { status: 0 | 301..=303 | 307 | 308, headers: [.., location], .. } =
                &response
            else {
                return Ok(Ok(response));
            };
            let location = location.as_ref().filter(|_| request.silence.is_some());
            let Some(url) = location.and_then(|next| request.url.join(next).ok()) else { break };
            self.check_scheme(&url)?;
            request.url = url;
        }
        *lock(&self.contact) = Contact::Made;
        Err(Error::Policy(format!(
            "{} redirects, which may lead to another host or off HTTPS. Connect to the aggregator's \
             own address, or have a proxy there pass the requests on",
            self.server.as_str()
        )))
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

fn refusal(status: u16, body: &[u8]) -> Error {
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
