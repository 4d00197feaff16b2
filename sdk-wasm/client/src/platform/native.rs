//! The platform of a native program, on tokio.

use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, UNIX_EPOCH};

use covey_shared::policy::Shortfall;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Kernels, Mask, Masked};
use covey_shared::statistics::{EncoderError, StatisticsQuery};
use covey_shared::vector::Vector;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Url};

use super::interface::{Boxed, HEADERS, Incoming, Outgoing, Platform, SendError, within};
use super::url::{invalid_server, is_local, parse_server};
use crate::error::Error;

static AUTHORITIES: OnceLock<Vec<Certificate>> = OnceLock::new();

/// The certificates in a PEM file.
pub fn read_authorities(path: &Path) -> Result<Vec<Certificate>, Error> {
    let file = path.display();
    let pem = std::fs::read(path)
        .map_err(|error| Error::InvalidOptions(format!("cannot read {file}: {error}")))?;
    let authorities = Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
    authorities.ok_or_else(|| Error::InvalidOptions(format!("{file} has no certificate in PEM")))
}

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
    http_builder_for(server, None).build()
}

/// Its settings. It trusts any `authorities` in place of the system's.
pub fn http_builder_for(
    server: &Url,
    authorities: Option<&[Certificate]>,
) -> reqwest::ClientBuilder {
    let mut builder = http_builder();
    if let Some(authorities) = authorities {
        builder = builder.tls_certs_only(authorities.to_vec());
    }
    if is_local(server.as_str()) {
        builder = builder.no_proxy();
    }
    if server.scheme() == "http" {
        // Reading the system's certificates is slow, and fails in an image that has none.
        builder = builder.tls_certs_only([]);
    }
    builder
}

pub struct System {
    http: reqwest::Client,
    consent: fn(&Shortfall) -> String,
}

impl System {
    pub fn new(server: &str) -> Result<Self, Error> {
        Self::with(server, None, Shortfall::flags)
    }

    /// For a library, whose user names authorities for each client, and has no flags to give.
    pub fn with(
        server: &str,
        authorities: Option<&[Certificate]>,
        consent: fn(&Shortfall) -> String,
    ) -> Result<Self, Error> {
        let builder = http_builder_for(&parse_server(server)?, authorities);
        let http = builder.redirect(Policy::none()).build();
        Ok(Self { http: http.map_err(|error| invalid_server(server, &error))?, consent })
    }

    async fn attempt(&self, request: Outgoing) -> Result<Incoming, SendError> {
        let Outgoing { url, body, token, timeout, silence } = request;
        let mut request = match body {
            Some(body) => self.http.post(url).body(body),
            None => self.http.get(url),
        };
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let stalled = || SendError::Network("a download stalled".into());
        let mut response =
            within(self, silence, request.timeout(timeout).send()).await.ok_or_else(stalled)??;
        let mut body = Vec::new();
        while let Some(chunk) =
            within(self, silence, response.chunk()).await.ok_or_else(stalled)??
        {
            body.extend_from_slice(&chunk);
        }
        let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.into());
        let (status, headers) = (response.status().as_u16(), HEADERS.map(header));
        Ok(Incoming { status, headers, body: body.into() })
    }
}

impl Platform for System {
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>> {
        Box::pin(self.attempt(request))
    }

    fn consent(&self, shortfall: &Shortfall) -> String {
        (self.consent)(shortfall)
    }

    fn sleep(&self, duration: Duration) -> Boxed<'_, ()> {
        match duration {
            Duration::ZERO => Box::pin(tokio::task::yield_now()),
            _ => Box::pin(tokio::time::sleep(duration)),
        }
    }

    fn apply_masks(&self, masking: Masking) -> Boxed<'_, Result<(Uploaded, Masked), Error>> {
        let masked = tokio::task::spawn_blocking(|| {
            masking
                .finish_by(|input, masks| Kernels::best().apply_masks_on_this_thread(input, masks))
        });
        Box::pin(async { masked.await.map_err(|error| Error::Crypto(error.to_string())) })
    }

    fn apply_mask(&self, vector: Vector, mask: Mask) -> Boxed<'_, Result<Vector, Error>> {
        let masked = tokio::task::spawn_blocking(move || mask.applied_to(vector));
        Box::pin(async { masked.await.map_err(|error| Error::Crypto(error.to_string())) })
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

/// The right to keep one request open, which only browsers ration.
pub(crate) struct PollSlot;

impl PollSlot {
    pub async fn take(_server: &str) -> Option<Self> {
        Some(Self)
    }
}

/// Those fields of a JSON object.
pub(crate) fn json_strings<const N: usize>(json: &[u8], keys: [&str; N]) -> [Option<String>; N] {
    let object: serde_json::Value = serde_json::from_slice(json).unwrap_or_default();
    keys.map(|key| object[key].as_str().map(String::from))
}

/// An HTTP date, in seconds since 1970.
pub(crate) fn read_date(text: &str) -> Option<u64> {
    Some(httpdate::parse_http_date(text).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

pub(crate) fn read_query(json: &str) -> Result<StatisticsQuery, EncoderError> {
    serde_json::from_str(json).map_err(|_| EncoderError::later_release())
}
