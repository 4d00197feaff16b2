//! An aggregator's address, and those of its routes.

use covey_shared::batch::{is_loopback, origin};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
#[cfg(not(target_arch = "wasm32"))]
pub use reqwest::Url;

#[cfg(target_arch = "wasm32")]
pub use super::web_url::Url;
use crate::error::Error;

/// All but RFC 3986's unreserved characters.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) fn invalid_server(server: &str, cause: &dyn std::fmt::Display) -> Error {
    Error::InvalidOptions(format!("\"{server}\" is not a server's URL: {cause}"))
}

/// The URL may have a path, for a server behind a proxy.
pub fn parse_server(server: &str) -> Result<Url, Error> {
    let url = Url::parse(server).map_err(|error| invalid_server(server, &error))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(invalid_server(server, &"it must begin with http:// or https://"));
    }
    Ok(url)
}

/// Whether the server is on this machine. The URL's parser gives each host one spelling.
pub fn is_local(server: &str) -> bool {
    Url::parse(server).is_ok_and(|url| url.host_str().is_some_and(is_loopback))
}

/// The origin by which a batch's terms name the server.
pub(crate) fn origin_of(server: &Url) -> String {
    origin(&server.origin().ascii_serialization()).into()
}

/// The URL of a route. Each segment is escaped, so a name cannot change the path.
pub fn route(server: &Url, segments: &[&str]) -> Url {
    let base = server.as_str().split(['?', '#']).next().unwrap_or_default();
    let mut text = format!("{}/v1", base.strip_suffix('/').unwrap_or(base));
    // These two keep their meaning in a path even when they are escaped.
    for segment in segments.iter().filter(|&&segment| !matches!(segment, "." | "..")) {
        text.push('/');
        text.extend(utf8_percent_encode(segment, ESCAPED));
    }
    Url::parse(&text).expect("a URL stays one with escaped text after it")
}

/// The URL with one more field in its query.
pub(crate) fn with_query(url: &Url, key: &str, value: &str) -> Url {
    let joint = if url.as_str().contains('?') { '&' } else { '?' };
    let text = format!("{}{joint}{key}={}", url.as_str(), utf8_percent_encode(value, ESCAPED));
    Url::parse(&text).expect("a URL stays one with escaped text after it")
}
