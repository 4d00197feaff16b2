//! The native host, on tokio.

use std::sync::OnceLock;

use covey_shared::Digest;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Agreements, Masked, SharedSecret};
use futures_util::future::BoxFuture;
use reqwest::{Certificate, Url};
pub(crate) use tokio::task::yield_now;
pub(crate) use tokio::time::sleep;

use crate::Error;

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
    let mut builder = http_builder();
    if matches!(server.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        builder = builder.no_proxy();
    }
    if server.scheme() == "http" {
        // Reading the system's certificates is slow, and fails in an image that has none.
        builder = builder.tls_certs_only([]);
    }
    builder.build()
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
