//! Refuses a query or a body that a route would not heed, as a `version` in the body of `publish`.

use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use covey_shared::Code;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr};

use super::extract::read_body;
use crate::http::app::App;
use crate::http::error::HttpError;

/// Some HTTP libraries send it for no body.
const NOTHING: &[u8] = b"{}";

fn operation(request: &Request) -> Option<&'static Operation> {
    static DESCRIPTION: LazyLock<OpenApi> = LazyLock::new(super::description);
    let path = DESCRIPTION.paths.paths.get(request.extensions().get::<MatchedPath>()?.as_str())?;
    match *request.method() {
        Method::GET => path.get.as_ref(),
        Method::POST => path.post.as_ref(),
        Method::PATCH => path.patch.as_ref(),
        Method::DELETE => path.delete.as_ref(),
        _ => None,
    }
}

pub async fn refuse_unused_input(
    State(app): State<Arc<App>>,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let Some(operation) = operation(&request) else { return Ok(next.run(request).await) };
    let mut parameters = operation.parameters.iter().flatten();
    if request.uri().query().is_some_and(|query| !query.is_empty())
        && !parameters.any(|parameter| matches!(parameter, RefOr::T(own) if own.parameter_in == ParameterIn::Query))
    {
        return Err(Code::Malformed.because("this route takes no query").into());
    }
    if operation.request_body.is_none() {
        let body =
            read_body(&app, std::mem::replace(request.body_mut(), Body::empty()), NOTHING.len());
        if !body.await.is_ok_and(|body| body.is_empty() || body == NOTHING) {
            let advice = "this route takes no body; any parameters go in the query";
            return Err(Code::Malformed.because(advice).into());
        }
    }
    Ok(next.run(request).await)
}
