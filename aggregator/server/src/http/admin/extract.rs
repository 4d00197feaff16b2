//! What the admin routes take from a request, with faults as refusals.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use covey_rounds::statistics::need_model;
use covey_shared::{Code, Refusal};
use covey_store::{Head, Page, Setup, Store};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use utoipa::IntoParams;

use crate::admin::refusal;
use crate::admin::replies::PAGE;
use crate::http::app::App;
use crate::http::body::BodyReader;
use crate::http::error::HttpError;
use crate::node::unknown_task;
use crate::task_file::MAX_TASK_BYTES;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Name {
    /// The task's name
    task: String,
}

/// The task that a route names. It is looked up only once the rest of the request has been read.
pub struct Named {
    pub app: Arc<App>,
    name: String,
}

impl Named {
    pub fn store(&self) -> &Store {
        self.app.node.store()
    }

    /// From the database, since this node's view may be a moment old.
    pub async fn setup(&self) -> Result<Setup, Refusal> {
        // PostgreSQL takes no NUL in text, and no task's name has one.
        let setup = match self.name.contains('\0') {
            true => None,
            false => self.store().setup(&self.name).await.map_err(refusal)?,
        };
        setup.ok_or_else(|| unknown_task(&self.name))
    }

    /// The same, for a route that needs a model.
    pub async fn with_model(&self) -> Result<Setup, Refusal> {
        let setup = self.setup().await?;
        need_model(&setup.settings).map(|()| setup)
    }

    /// The same, with the chosen version, which must still have its weights.
    pub async fn with_version(&self, choice: &Choice) -> Result<(Setup, Head), Refusal> {
        let (store, setup) = (self.store(), self.with_model().await?);
        let head = store.retained(setup.name(), choice.find(store, &setup).await?).await?;
        Ok((setup, head))
    }
}

impl FromRequestParts<Arc<App>> for Named {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, HttpError> {
        let path = Path::<Name>::from_request_parts(parts, app).await;
        let path = path.map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
        Ok(Self { app: app.clone(), name: path.0.task })
    }
}

/// A query string. Each refuses unknown keys, so that a misspelt one cannot go unheeded.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Arc<App>> for Params<T> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<App>) -> Result<Self, HttpError> {
        let query = Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|rejection| Code::Malformed.because(rejection.body_text()))?.0))
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// Only this run
    pub run: Option<u32>,
    /// Gives the first after this version, where -1 is before all. Left out: the latest
    pub after: Option<i64>,
    /// At most 1,000, which is the default
    pub limit: Option<u32>,
}

impl From<Paging> for Page {
    fn from(Paging { run, after, limit }: Paging) -> Self {
        Self { run, after, limit: limit.unwrap_or(PAGE).min(PAGE) }
    }
}

/// One of a task's versions. With none of these it is the latest.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Choice {
    /// This version. With neither this nor `round`: the latest
    version: Option<u32>,
    /// The version that this round made; 0 is the one that the run began with
    round: Option<u32>,
    /// The run of that round. Left out: the current one
    run: Option<u32>,
}

impl Choice {
    pub async fn find(&self, store: &Store, setup: &Setup) -> Result<Head, Refusal> {
        let name = setup.name();
        let (found, wanted) = match (self.version, self.round, self.run) {
            (None, None, None) => return store.head(name).await.map_err(refusal),
            (Some(version), None, None) => {
                (store.version(name, version).await?, format!("version {version}"))
            }
            (None, Some(round), run) => {
                let run = run.unwrap_or(setup.first.run);
                (store.made_by(name, run, round).await?, format!("round {round} in run {run}"))
            }
            _ => {
                return Err(Code::Malformed
                    .because("give either `version`, or `round` and perhaps its `run`"));
            }
        };
        found.ok_or_else(|| Code::UnknownVersion.because(format!("task {name:?} has no {wanted}")))
    }
}

/// JSON, whatever its `Content-Type` says, as with `curl -d`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<App>> for JsonBody<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, HttpError> {
        let bytes = read_body(app, request.into_body(), MAX_TASK_BYTES as usize).await?;
        Ok(Self(parse_json("the body", &bytes)?))
    }
}

pub fn parse_json<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(bytes)
        .map_err(|error| Code::Malformed.because(format!("{what} is not the right JSON: {error}")))
}

/// A model may take long to send, so the time limit is on a pause and not on the whole.
pub async fn read_body(app: &App, body: Body, limit: usize) -> Result<Vec<u8>, Refusal> {
    let (mut reader, mut bytes) = (BodyReader::new(body, limit)?, Vec::new());
    let stalled = |_| Code::Timeout.because("the request stalled");
    while let Some(chunk) = timeout(app.request_timeout, reader.next()).await.map_err(stalled)?? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
