//! The native host, on tokio.

use std::sync::OnceLock;

use covey_shared::Digest;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Agreements, Masked, SharedSecret};
use futures_util::future::BoxFuture;
use reqwest::Certificate;
pub use reqwest::Url;
use reqwest::redirect::Policy;
pub(crate) use tokio::task::yield_now;
pub(crate) use tokio::time::sleep;

use super::{HEADERS, Incoming, Outgoing, SendError, within};
use crate::{Error, is_local};

/// Gives a bearer token: before the first request, and again when the server rejects the last.
pub type TokenSource = Box<dyn Fn() -> BoxFuture<'static, Result<String, Error>> + Send + Sync>;

static AUTHORITIES: OnceLock<Vec<Certificate>> = OnceLock::new();

/// Makes this process's later clients trust these authorities in place of the system's. Only the
/// first call counts.
pub fn trust_only(authorities: Vec<Certificate>) {
    AUTHORITIES.get_or_init(|| authorities);
}

/// An HTTP client's settings for TLS.
pub fn http_builder() -> reqwest::ClientBuilder {
    // An error only means that the program has chosen a provider already.
    #[allow(
        deprecated,
        reason = "ring builds in seconds and needs no CMake; it lacks only post-quantum TLS"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match AUTHORITIES.get() {
        Some(authorities) => reqwest::Client::builder().tls_certs_only(authorities.clone()),
        None => reqwest::Client::builder(),
    }
}

/// The HTTP client to use for this server.
pub fn http_client(server: &Url) -> reqwest::Result<reqwest::Client> {
    builder_for(server).build()
}

fn builder_for(server: &Url) -> reqwest::ClientBuilder {
    let mut builder = http_builder();
    if is_local(server.as_str()) {
        builder = builder.no_proxy();
    }
    if server.scheme() == "http" {
        // Reading the system's certificates is slow, and fails in an image that has none.
        builder = builder.tls_certs_only([]);
    }
    builder
}

pub(crate) struct Http(reqwest::Client);

impl Http {
    pub fn new(server: &Url) -> Result<Self, String> {
        let client = builder_for(server).redirect(Policy::none()).build();
        client.map(Self).map_err(|error| error.to_string())
    }

    pub async fn send(&self, request: Outgoing) -> Result<Incoming, SendError> {
        let Outgoing { url, body, token, timeout, silence } = request;
        let mut request = match body {
            Some(body) => self.0.post(url).body(body),
            None => self.0.get(url),
        };
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let stalled = || SendError::Network("a download stalled".into());
        let mut response =
            within(silence, request.timeout(timeout).send()).await.ok_or_else(stalled)??;
        let mut body = Vec::new();
        while let Some(chunk) = within(silence, response.chunk()).await.ok_or_else(stalled)?? {
            body.extend_from_slice(&chunk);
        }
        let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.into());
        let (status, headers) = (response.status().as_u16(), HEADERS.map(header));
        Ok(Incoming { status, headers, body: body.into() })
    }
}

impl From<reqwest::Error> for SendError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            return Self::Token;
        }
        let error: &dyn std::error::Error = &error;
        let innermost = std::iter::successors(Some(error), |error| error.source()).last();
        Self::Network(innermost.unwrap_or(error).to_string())
    }
}

pub(crate) async fn hash(bytes: &[u8]) -> Digest {
    Digest::of(bytes)
}

/// Nothing here is faster than the protocol's own.
pub(crate) async fn agree(_: Agreements) -> Vec<SharedSecret> {
    Vec::new()
}

pub(crate) async fn apply_masks(masking: Masking) -> Result<(Uploaded, Masked), Error> {
    tokio::task::spawn_blocking(|| masking.finish())
        .await
        .map_err(|error| Error::Crypto(error.to_string()))
}

/// The right to keep one request open, which only browsers ration.
pub(crate) struct PollSlot;

impl PollSlot {
    pub async fn take(_server: &str) -> Option<Self> {
        Some(Self)
    }
}
