//! The dashboard's files, and the page at `/` that leads to it.
//! They hold no data: the dashboard asks the admin API, with the operator's token.

use axum::Router;
use axum::http::HeaderName;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::Redirect;
use axum::routing::get;

/// Trusted Types with no policy make every way of turning a string into markup throw.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 4] = [
    (CONTENT_SECURITY_POLICY, POLICY),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "no-referrer"),
    // Otherwise a browser could mix the files of two releases.
    (CACHE_CONTROL, "no-cache"),
];

macro_rules! files {
    ($($media_type:literal: $($name:literal),+;)+) => {
        &[$($(($name, $media_type, include_str!(concat!("../../dashboard/", $name)))),+),+]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/html; charset=utf-8": "home.html", "index.html";
    "text/css; charset=utf-8": "page.css", "cards.css";
    "image/svg+xml": "icon.svg";
    "text/javascript; charset=utf-8":
        "api.js", "chart.js", "curves.js", "digits.js", "dom.js", "format.js", "history.js",
        "main.js", "overview.js", "pause.js", "statistics.js", "tables.js", "task.js";
};

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The address is relative, so that a proxy may serve the aggregator under a prefix.
    let router = Router::new().route("/dashboard", get(async || Redirect::temporary("dashboard/")));
    FILES.iter().fold(router, |router, &(name, media_type, text)| {
        let path = match name {
            "home.html" => "/".into(),
            "index.html" => "/dashboard/".into(),
            _ => format!("/dashboard/{name}"),
        };
        router.route(&path, get(async move || (HEADERS, [(CONTENT_TYPE, media_type)], text)))
    })
}
