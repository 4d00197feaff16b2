//! Lets a client use a task's routes only with a token for that task.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use covey_shared::Code;

use super::app::{App, Clients};
use super::error::HttpError;
use super::proxies::is_proxied;

pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
}

pub async fn authenticate(
    State(app): State<Arc<App>>,
    parameters: Result<Path<HashMap<String, String>>, PathRejection>,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    match &app.access.clients {
        Clients::WithTokens(tokens) => {
            let Path(parameters) =
                parameters.map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
            // In a cohort the ticket is the credential, and a blob's name is its own.
            let is_exempt = parameters.contains_key("cohort") || parameters.contains_key("digest");
            if let Some(task) = parameters.get("task").filter(|_| !is_exempt) {
                let missing = || Code::Unauthorized.because("this task's clients need a token");
                let subject =
                    tokens.verify(bearer(request.headers()).ok_or_else(missing)?, task)?;
                request.extensions_mut().insert(subject);
            }
        }
        Clients::Local if is_proxied(request.headers()) => {
            return Err(Code::Unauthorized
                .because(
                    "a proxy passed this request on, and whoever reaches it could invent clients; \
                     start `covey serve` with --jwt-secret, --jwt-keys or --allow-anonymous",
                )
                .into());
        }
        Clients::Local | Clients::Anyone => {}
    }
    Ok(next.run(request).await)
}
