//! The dashboard's files, and the page at `/` that leads to it.
//! They hold no data: the dashboard asks the admin API, with the operator's token.

use std::sync::LazyLock;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_ENCODING, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH,
    REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use covey_shared::Digest;

/// Trusted Types with no policy make every way of turning a string into markup throw.
/// Plotly tries a `data:` image as it loads.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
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
        "api.js", "chart.js", "curves.js", "digits.js", "dom.js", "evaluations.js", "format.js",
        "histogram.js", "history.js", "main.js", "open-round.js", "overview.js", "pause.js",
        "plot.js", "statistics.js", "tables.js", "task.js";
};

/// From build.rs. Every browser takes gzip, so no other form is kept.
const PLOTLY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plotly.js.gz"));

/// It is large, so a browser that has it is told to use that.
async fn plotly(request: HeaderMap) -> Response {
    static TAG: LazyLock<String> = LazyLock::new(|| format!("\"{}\"", Digest::of(PLOTLY)));
    let tag = [(ETAG, TAG.as_str())];
    let known = request.get(IF_NONE_MATCH).and_then(|tags| tags.to_str().ok());
    if known.is_some_and(|tags| tags.contains(TAG.as_str())) {
        return (StatusCode::NOT_MODIFIED, HEADERS, tag).into_response();
    }
    let form = [(CONTENT_TYPE, "text/javascript; charset=utf-8"), (CONTENT_ENCODING, "gzip")];
    (HEADERS, tag, form, PLOTLY).into_response()
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The address is relative, so that a proxy may serve the aggregator under a prefix.
    let router = Router::new().route("/dashboard", get(async || Redirect::temporary("dashboard/")));
    let router = router.route("/dashboard/plotly.js", get(plotly));
    FILES.iter().fold(router, |router, &(name, media_type, text)| {
        let path = match name {
            "home.html" => "/".into(),
            "index.html" => "/dashboard/".into(),
            _ => format!("/dashboard/{name}"),
        };
        router.route(&path, get(async move || (HEADERS, [(CONTENT_TYPE, media_type)], text)))
    })
}
