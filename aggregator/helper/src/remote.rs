//! Calls a helper over HTTP, and believes no more of its replies than it can check.

use std::error::Error;
use std::time::Duration;

use covey_shared::batch::{Part, SignedTerms, Terms, is_loopback};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Method, Response, Url};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::error::HelperError;
use crate::messages::{MAX_JSON_BYTES, write_json, write_parts};

/// It has no flag, which would show the token in the list of processes.
pub const TOKEN_VARIABLE: &str = "COVEY_HELPER_TOKEN";

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const SHORT_LIMIT: Duration = Duration::from_secs(20);
const VERIFY_LIMIT: Duration = Duration::from_mins(2);
/// A longer release goes on at the helper, and the next attempt gets its answer.
const RELEASE_LIMIT: Duration = Duration::from_mins(10);
/// Below the time after which a helper closes an idle connection.
const IDLE_LIMIT: Duration = Duration::from_secs(15);

/// What an aggregator shows to remote helpers, and whose word it takes for who they are.
#[derive(Clone, Default)]
pub struct Credentials {
    /// One token, or `URL=TOKEN` for each helper with spaces between.
    pub tokens: Option<Zeroizing<String>>,
    /// In place of the system's.
    pub authorities: Option<Vec<Certificate>>,
}

impl Credentials {
    /// The `Authorization` header for the helper at `url`.
    pub fn header(&self, url: &str) -> Result<HeaderValue, HelperError> {
        let missing = || {
            let cure = format!("set {TOKEN_VARIABLE} to the token that its operator issued");
            HelperError::Away(format!("this server has no token for {url}; {cure}"))
        };
        let tokens = self.tokens.as_ref().ok_or_else(missing)?.as_str();
        let is_list = ["http://", "https://"].iter().any(|scheme| tokens.starts_with(scheme));
        let mut pairs = tokens.split_whitespace().filter_map(|pair| pair.split_once('='));
        let token = match is_list {
            true => pairs.find(|(of, _)| base(of) == base(url)).ok_or_else(missing)?.1,
            false => tokens,
        };
        let mut header = HeaderValue::try_from(format!("Bearer {token}"))
            .map_err(|_| HelperError::Away(format!("{TOKEN_VARIABLE} must be printable ASCII")))?;
        header.set_sensitive(true);
        Ok(header)
    }
}

fn base(url: &str) -> &str {
    url.trim_end_matches('/')
}

#[derive(Deserialize)]
struct Refused {
    code: String,
    message: String,
}

pub struct Remote {
    http: reqwest::Client,
    url: String,
    token: HeaderValue,
}

impl Remote {
    pub fn new(url: &str, credentials: &Credentials) -> Result<Self, HelperError> {
        let token = credentials.header(url)?;
        let parsed = Url::parse(url).map_err(|error| away(url, &error))?;
        // A redirect would take the reports, and perhaps the token, to another server.
        let mut builder = reqwest::Client::builder()
            .redirect(Policy::none())
            .connect_timeout(CONNECT_LIMIT)
            .pool_idle_timeout(IDLE_LIMIT);
        if parsed.scheme() == "http" {
            // A proxy would see the token. And an image may have no certificates.
            builder = builder.no_proxy().tls_certs_only([]);
        } else if let Some(authorities) = &credentials.authorities {
            builder = builder.tls_certs_only(authorities.clone());
        }
        if parsed.host_str().is_some_and(is_loopback) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| away(url, &error))?;
        Ok(Self { http, url: base(url).into(), token })
    }

    pub async fn check(&self, terms: &Terms) -> Result<(), HelperError> {
        self.call(Method::POST, "check", write_json(terms), SHORT_LIMIT, 0).await.map(drop)
    }

    pub async fn open(&self, terms: &Terms) -> Result<SignedTerms, HelperError> {
        let body = write_json(terms);
        let reply = self.call(Method::POST, "batches", body, SHORT_LIMIT, MAX_JSON_BYTES).await?;
        let signed: SignedTerms = serde_json::from_slice(&reply).map_err(|_| self.stranger())?;
        if signed.terms != *terms || !signed.verify() {
            let problem = "did not sign the terms with the task's `helper.key`";
            return Err(HelperError::Away(format!("{} {problem}", self.url)));
        }
        Ok(signed)
    }

    pub async fn verify(&self, terms: &Terms, parts: &[Part]) -> Result<Vec<bool>, HelperError> {
        let (path, count) = (path_of(terms, "verify"), parts.len());
        let reply = self.call(Method::POST, &path, write_parts(parts), VERIFY_LIMIT, count).await?;
        if reply.len() != count || reply.iter().any(|&byte| byte > 1) {
            return Err(self.stranger());
        }
        Ok(reply.into_iter().map(|byte| byte == 1).collect())
    }

    pub async fn release(&self, terms: &Terms, parts: &[Part]) -> Result<Vec<u8>, HelperError> {
        let (path, size) = (path_of(terms, "release"), terms.layout.upload_bytes());
        self.call(Method::POST, &path, write_parts(parts), RELEASE_LIMIT, size).await
    }

    pub async fn discard(&self, terms: &Terms) -> Result<(), HelperError> {
        let path = format!("batches/{}", terms.digest());
        self.call(Method::DELETE, &path, Vec::new(), SHORT_LIMIT, 0).await.map(drop)
    }

    /// The reply may have `most` bytes.
    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        limit: Duration,
        most: usize,
    ) -> Result<Vec<u8>, HelperError> {
        let request = self.http.request(method, format!("{}/v1/{path}", self.url));
        let request = request.header(AUTHORIZATION, self.token.clone()).timeout(limit).body(body);
        let response = request.send().await.map_err(|error| away(&self.url, &error))?;
        let status = response.status();
        if status.is_success() {
            return self.read(response, most).await;
        }
        let reply = self.read(response, MAX_JSON_BYTES).await.unwrap_or_default();
        Err(match serde_json::from_slice(&reply) {
            Ok(Refused { code, message }) if !status.is_redirection() => {
                // Another party wrote it, and it goes into logs and terminals.
                HelperError::new(
                    &code,
                    covey_shared::abridged(message.replace(char::is_control, " ")),
                )
            }
            _ => HelperError::Away(format!(
                "{} answered with HTTP status {status}; `helper.url` must be its final address",
                self.url
            )),
        })
    }

    async fn read(&self, mut response: Response, most: usize) -> Result<Vec<u8>, HelperError> {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| away(&self.url, &error))? {
            if bytes.len() + chunk.len() > most {
                return Err(self.stranger());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    fn stranger(&self) -> HelperError {
        HelperError::Away(format!("{} does not answer as a Covey helper does", self.url))
    }
}

fn path_of(terms: &Terms, step: &str) -> String {
    format!("batches/{}/{step}?key={}", terms.digest(), terms.helper)
}

fn away(url: &str, mut error: &(dyn Error + 'static)) -> HelperError {
    while let Some(cause) = error.source() {
        error = cause;
    }
    let cause = error.to_string();
    let cure = if cause.contains("certificate") {
        "; give a private authority with --ca-cert"
    } else {
        ""
    };
    HelperError::Away(format!("no answer from {url}: {cause}{cure}"))
}
