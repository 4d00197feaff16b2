//! Carries bytes to and from the aggregator, and retries with backoff. Every request is idempotent.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use covey_shared::policy::Shortfall;
use rand::RngExt;

use crate::error::{CALLBACK, Error};
use crate::lock::lock;
use crate::platform::{
    Boxed, Incoming, Outgoing, Platform, SendError, TokenSource, Url, fast_rng, json_strings,
    parse_server, read_date, with_query,
};
use crate::progress::{Progress, Reporter};

/// A server that has never answered is more likely misnamed than down.
const FIRST_PATIENCE: Duration = Duration::from_secs(8);
const LONGEST_RETRY_AFTER: u64 = 60 * 60;
const MOST_REDIRECTS: u32 = 5;

/// Doubling pauses with jitter, so that clients do not return to a restarted server all at once.
pub(crate) struct Backoff(Duration);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(5);

    pub fn new() -> Self {
        Self(Duration::from_millis(50))
    }

    pub async fn pause(&mut self, platform: &dyn Platform) -> Result<(), Error> {
        let pause = self.0.mul_f32(fast_rng(platform)?.random_range(0.5..1.0));
        self.0 = (self.0 * 2).min(Self::LONGEST);
        platform.sleep(pause).await;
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
pub(crate) struct PendingRequest {
    pub request: Outgoing,
    /// In a cohort the ticket is the credential, and a blob's name is its own. A token there would
    /// only reach a CDN's logs, and cost a browser a preflight for each URL.
    pub needs_token: bool,
}

/// The connection to one aggregator.
pub(crate) struct Transport {
    pub server: Url,
    pub platform: Arc<dyn Platform>,
    allows_http: bool,
    token_source: Option<TokenSource>,
    token: Mutex<Option<String>>,
    contact: Mutex<Contact>,
    /// What leads messages through a proxy to the node of a cluster that has this client's work.
    via: Mutex<Option<u16>>,
    /// The `Date` of the last response.
    date: Mutex<Option<String>>,
}

impl Transport {
    /// Makes no request. Fails if the server's own URL needs what is not allowed.
    pub fn new(
        platform: Arc<dyn Platform>,
        server: &str,
        token_source: Option<TokenSource>,
        allows_http: bool,
    ) -> Result<Self, Error> {
        let this = Self {
            server: parse_server(server)?,
            platform,
            allows_http,
            token_source,
            token: Mutex::new(None),
            contact: Mutex::new(Contact::Untried),
            via: Mutex::new(None),
            date: Mutex::new(None),
        };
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
            self.platform.consent(&cure)
        )))
    }

    /// That of a call outside a session, for which the app is waiting.
    pub fn call_patience(&self) -> Option<Duration> {
        Some(if self.platform.is_offline() { Duration::ZERO } else { FIRST_PATIENCE })
    }

    /// The error to give if the server has failed every request, which points to a misconfiguration.
    pub fn never_reached(&self) -> Option<Error> {
        let Contact::Failing(failure) = &*lock(&self.contact) else { return None };
        Some(self.given_up(failure.clone()))
    }

    /// When the server last answered, by its own clock, in seconds since 1970.
    pub fn server_time(&self) -> Option<u64> {
        read_date(lock(&self.date).as_deref()?)
    }

    pub fn unreachable(&self, cause: String) -> Error {
        self.given_up(TransientFailure { cause, ..TransientFailure::default() })
    }

    fn given_up(&self, TransientFailure { cause, is_token, .. }: TransientFailure) -> Error {
        Error::Network { url: self.server.as_str().into(), cause, is_token }
    }

    /// Retries for up to `patience`, or without end if that is `None`. Without a request, it only
    /// gets a token.
    /// It is boxed, or each crate that awaits it would add a copy to what a page downloads.
    pub fn exchange<'a>(
        &'a self,
        pending: Option<PendingRequest>,
        patience: Option<Duration>,
        reporter: Option<&'a Reporter<'_>>,
    ) -> Boxed<'a, Result<Bytes, Error>> {
        Box::pin(self.retry(pending, patience, reporter))
    }

    async fn retry(
        &self,
        pending: Option<PendingRequest>,
        patience: Option<Duration>,
        reporter: Option<&Reporter<'_>>,
    ) -> Result<Bytes, Error> {
        let platform = &*self.platform;
        let (began, mut backoff) = (platform.now(), Backoff::new());
        let (mut online_since, mut failed_before, mut reported) = (began, false, None);
        loop {
            let failure = match self.attempt(pending.as_ref()).await? {
                Ok(bytes) => {
                    reported.and(reporter).inspect(|reporter| reporter.resume());
                    return Ok(bytes);
                }
                Err(failure) => failure,
            };
            if self.platform.is_offline() {
                online_since = platform.now();
            }
            let left = match patience {
                Some(limit) => Some(limit.saturating_sub(platform.now() - began)),
                None => self
                    .never_reached()
                    .map(|_| FIRST_PATIENCE.saturating_sub(platform.now() - online_since)),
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
                platform.sleep(pause).await;
            }
            backoff.pause(platform).await?;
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
                Err(error) if error.code() == CALLBACK || self.platform.is_offline() => {
                    return Ok(Err(self.failed(error.to_string(), true)));
                }
                token => token?,
            };
            let Some(PendingRequest { request, .. }) = pending else { return Ok(Ok(Bytes::new())) };
            let Incoming { status, headers: [retry_after, via, date, _], body } =
                match self.send(Outgoing { token, ..request.clone() }).await? {
                    Ok(response) => response,
                    Err(cause) => return Ok(Err(self.failed(cause, false))),
                };
            *lock(&self.date) = date;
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
        let offline = self.platform.is_offline();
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
            let response = match self.platform.send(request.clone()).await {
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

fn refusal(status: u16, body: &[u8]) -> Error {
    match json_strings(body, ["code", "message"]) {
        [Some(code), Some(message)] => Error::Refused { code, message },
        _ => Error::Protocol(format!("it answered with HTTP status {status}")),
    }
}
