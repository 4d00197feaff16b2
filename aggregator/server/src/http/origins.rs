//! Lets in pages of the named origins, and no others.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use covey_shared::Code;
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::app::App;
use super::error::HttpError;
use super::forward::VIA;

pub fn cors(origins: &[HeaderValue]) -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::list(origins.iter().cloned()))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers([header::AUTHORIZATION, header::CONTENT_TYPE])
        .expose_headers([header::RETRY_AFTER, header::DATE, VIA])
        .max_age(Duration::from_secs(2 * 60 * 60))
}

/// Clients' requests need no preflight, so CORS alone would only hide the reply from a stranger.
pub async fn guard(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let headers = request.headers();
    let behind_the_pages_proxy =
        headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin");
    match headers.get(header::ORIGIN) {
        Some(origin) if !behind_the_pages_proxy && !app.access.origins.contains(origin) => {
            Err(Code::ForbiddenOrigin
                .because(format!("--allow-origin does not name {origin:?}"))
                .into())
        }
        _ => Ok(next.run(request).await),
    }
}
