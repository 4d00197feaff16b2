//! A refusal as an HTTP response: a status, and JSON with `code` and `message`.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use covey_shared::{Code, Refusal};

pub type JsonReply<T> = Result<Json<T>, HttpError>;

pub struct HttpError(Refusal);

impl<E: Into<Refusal>> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let Refusal { code, message } = self.0;
        let status = match code {
            Code::Malformed | Code::UnsupportedProtocol => StatusCode::BAD_REQUEST,
            Code::Unauthorized => StatusCode::UNAUTHORIZED,
            Code::UnknownTicket | Code::ForbiddenOrigin => StatusCode::FORBIDDEN,
            Code::UnknownCohort | Code::UnknownTask | Code::UnknownVersion | Code::NotFound => {
                StatusCode::NOT_FOUND
            }
            Code::Conflict
            | Code::Late
            | Code::OutOfOrder
            | Code::SchemaMismatch
            | Code::NoEvaluation
            | Code::NoModel
            | Code::NoStatistics => StatusCode::CONFLICT,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Timeout => StatusCode::REQUEST_TIMEOUT,
            Code::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        let advice = match code {
            Code::RateLimited | Code::Unavailable => Some([(RETRY_AFTER, "1")]),
            Code::Unauthorized => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        let json = Json(serde_json::json!({ "code": code.as_str(), "message": message }));
        (status, advice, json).into_response()
    }
}
