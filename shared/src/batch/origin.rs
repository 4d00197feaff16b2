//! How a batch's terms name the aggregator.

use std::net::Ipv4Addr;

/// Stands for every server on the client's own machine, whatever its name and port.
pub const LOCAL_ORIGIN: &str = "local";

/// Whether a URL's host is this machine. A URL parser has given the host its one spelling.
pub fn is_loopback(host: &str) -> bool {
    matches!(host, "localhost" | "[::1]")
        || host.parse::<Ipv4Addr>().is_ok_and(|address| address.is_loopback())
}

/// The origin that terms give for a server at `scheme://host[:port]`.
pub fn origin(of_url: &str) -> &str {
    let Some((_, authority)) = of_url.split_once("://") else { return of_url };
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => authority,
    };
    if is_loopback(host) { LOCAL_ORIGIN } else { of_url }
}
