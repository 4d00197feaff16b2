//! The routes of `covey helper`, behind its tokens and limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use covey_helper::messages::{self, MAX_JSON_BYTES, MAX_VERIFIED};
use covey_helper::{Aggregator, Service, Turn};
use covey_shared::batch::{HelperKey, Part, SignedTerms};
use covey_shared::{Code, Digest, Refusal};
use ipnet::IpNet;
use serde::Deserialize;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::body::{BodyReader, discard};
use super::capacity::Caller;
use super::clients::bearer;
use super::connections::Connection;
use super::error::{HttpError, JsonReply};
use super::limits::hang_up;
use super::monitoring::observe;
use super::proxies::client_address;
use super::rate::RateLimit;
use crate::access::Aggregators;
use crate::metrics::{self, METRICS};

/// A list has the time of a request, and a second more for each so many of its bytes.
const SLOWEST_BYTES_A_SECOND: usize = 100_000;

pub struct HelperApp {
    pub service: Service,
    pub aggregators: Aggregators,
    /// Those whose word on a caller's address is taken.
    pub proxies: Vec<IpNet>,
    pub request_timeout: Duration,
    /// It is closed once the server stops.
    pub requests: TaskTracker,
    pub has_database: AtomicBool,
}

type App = State<Arc<HelperApp>>;
type Sender = Extension<Arc<Aggregator>>;
type Reply<T> = Result<T, HttpError>;

pub fn helper_router(app: Arc<HelperApp>) -> Router {
    let no_route = async || HttpError::from(Code::NotFound.because("the helper has no such route"));
    let rates = Arc::new([RateLimit::new(), RateLimit::new()]);
    Router::new()
        .route("/v1/check", post(check))
        .route("/v1/batches", post(open))
        .route("/v1/batches/{terms}", delete(remove))
        .route("/v1/batches/{terms}/verify", post(verify))
        .route("/v1/batches/{terms}/release", post(release))
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
        .layer(from_fn_with_state((app.clone(), rates), admit))
        .merge(probes())
        .layer(from_fn(require_tls))
        .layer(from_fn(observe))
        .with_state(app)
}

/// All that --metrics-listen serves. The metrics name every aggregator, so no token opens them.
pub fn helper_monitor(app: Arc<HelperApp>) -> Router {
    probes().route("/metrics", get(scrape)).with_state(app)
}

fn probes() -> Router<Arc<HelperApp>> {
    let ready =
        async |State(app): App| app.readiness().map(|()| "ready\n").map_err(HttpError::from);
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready))
}

async fn scrape(State(app): App) -> impl IntoResponse {
    let held = timeout(Duration::from_secs(2), app.service.store().held()).await;
    let held = held.ok().and_then(Result::ok).unwrap_or_default();
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], METRICS.encode_helper(app.readiness().is_ok(), &held))
}

impl HelperApp {
    fn readiness(&self) -> Result<(), Refusal> {
        match (self.requests.is_closed(), self.has_database.load(Ordering::Relaxed)) {
            (true, _) => Err(stopping()),
            (_, false) => Err(Code::Unavailable.because("the helper cannot use its database")),
            _ => Ok(()),
        }
    }

    async fn read(&self, body: Body, limit: usize) -> Result<Vec<u8>, Refusal> {
        let (mut reader, mut bytes) = (BodyReader::new(body, limit)?, Vec::new());
        let longer = Duration::from_secs((limit / SLOWEST_BYTES_A_SECOND) as u64);
        let filled = timeout(self.request_timeout + longer, reader.fill(&mut bytes, usize::MAX));
        filled
            .await
            .map_err(|_| Code::Timeout.because("the request took too long to arrive"))??;
        Ok(bytes)
    }

    /// The turn comes first, so that the lists that wait take no memory.
    async fn read_list(
        &self,
        aggregator: &Aggregator,
        body: Body,
        most: usize,
    ) -> Result<(Vec<Part>, Turn), Refusal> {
        let Ok(turn) = timeout(self.request_timeout, aggregator.turn()).await else {
            discard(body.into_data_stream());
            let message = "this aggregator has as many lists at the helper as --max-lists allows";
            return Err(Code::RateLimited.because(message));
        };
        let bytes = self.read(body, most.saturating_mul(Part::LEN)).await?;
        Ok((messages::read_parts(&bytes)?, turn))
    }
}

fn stopping() -> Refusal {
    Code::Unavailable.because("the helper is stopping")
}

async fn require_tls(
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    match connection.lacks_tls() {
        true => hang_up(Code::Malformed.because("this port speaks HTTPS")),
        false => next.run(request).await,
    }
}

/// Strangers and aggregators are counted apart, so that no address can use up an aggregator's rate.
async fn admit(
    State((app, rates)): State<(Arc<HelperApp>, Arc<[RateLimit; 2]>)>,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Response {
    let [by_address, by_name] = &*rates;
    let served = bearer(request.headers()).and_then(|token| app.aggregators.find(token));
    let (caller, now) =
        (served.as_ref().map_or(Caller::Public, |_| Caller::Member), Instant::now());
    let too_fast = |who, rate| {
        Code::RateLimited.because(format!("{who} may send the helper {rate} requests a second"))
    };
    let _under_way = app.requests.token();
    if !connection.take_permit(caller) {
        discard(request.into_body().into_data_stream());
        return hang_up(Code::Unavailable.because("the helper has too many open connections"));
    }
    let refusal = match served {
        _ if app.requests.is_closed() => stopping(),
        None => {
            let address = client_address(connection.address, request.headers(), &app.proxies);
            let rate = app.aggregators.public_rate.get();
            match by_address.allows(address, caller, rate, now) {
                true => Code::Unauthorized.because(
                    "the helper does not know this token; give `covey serve` the \
                     COVEY_HELPER_TOKEN that the helper's operator issued",
                ),
                false => too_fast("an address", rate),
            }
        }
        Some(served) if !by_name.allows_key(&served.aggregator.name, served.request_rate, now) => {
            too_fast("this aggregator", served.request_rate)
        }
        Some(served) => {
            request.extensions_mut().insert(served.aggregator);
            return next.run(request).await;
        }
    };
    discard(request.into_body().into_data_stream());
    HttpError::from(refusal).into_response()
}

/// The hash of the terms of the batch that a URL names.
struct Named(Digest);

#[derive(Deserialize)]
struct QueryString {
    /// The key that signed those terms.
    key: Option<HelperKey>,
}

impl FromRequestParts<Arc<HelperApp>> for Named {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<HelperApp>) -> Reply<Self> {
        let Path(digest) = Path::from_request_parts(parts, app)
            .await
            .map_err(|_| Code::Malformed.because("the hash of a batch's terms is 64 hex digits"))?;
        let Query(QueryString { key }) = Query::try_from_uri(&parts.uri)
            .map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
        if let Some(key) = key {
            app.service.require_known(key).await?;
        }
        Ok(Self(digest))
    }
}

async fn check(State(app): App, body: Body) -> Reply<StatusCode> {
    let terms = messages::read_terms(&app.read(body, MAX_JSON_BYTES).await?)?;
    app.service.check(&terms).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn open(State(app): App, Extension(from): Sender, body: Body) -> JsonReply<SignedTerms> {
    let terms = messages::read_terms(&app.read(body, MAX_JSON_BYTES).await?)?;
    Ok(Json(app.service.open(&from, &terms).await?))
}

async fn verify(
    State(app): App,
    Extension(from): Sender,
    Named(digest): Named,
    body: Body,
) -> Reply<Vec<u8>> {
    let (parts, turn) = app.read_list(&from, body, MAX_VERIFIED).await?;
    let opened = app.service.verify(&from, digest, parts, turn).await?;
    Ok(opened.into_iter().map(u8::from).collect())
}

async fn release(
    State(app): App,
    Extension(from): Sender,
    Named(digest): Named,
    body: Body,
) -> Reply<Vec<u8>> {
    let most = match app.service.terms(&from, digest).await {
        Ok(terms) => terms.max_reports as usize,
        Err(refusal) => {
            discard(body.into_data_stream());
            return Err(refusal.into());
        }
    };
    let (parts, turn) = app.read_list(&from, body, most).await?;
    Ok(app.service.release(&from, digest, parts, turn).await?)
}

async fn remove(
    State(app): App,
    Extension(from): Sender,
    Named(digest): Named,
) -> Reply<StatusCode> {
    app.service.discard(&from, digest).await?;
    Ok(StatusCode::NO_CONTENT)
}
