//! Passes a client's message on, if it belongs to another node.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use covey_shared::wire::VIA_HEADER;
use covey_shared::{Code, Refusal};
use covey_store::NodeRow;

use super::app::{App, Target, no_route};
use super::body::discard;
use super::error::HttpError;
use super::waiting::PREFER;
use crate::cluster::{HOPS_HEADER, Steering};
use crate::metrics::METRICS;
use crate::node::Node;
use crate::routing::Destination;

/// What a URL's `{route}` may be. Anything else stays out of labels, and is passed to no other node.
pub const ROUTES: [&str; 9] =
    ["check-in", "evaluate", "report", "offer", "advertise", "leave", "poll", "share", "unmask"];
/// On a request, from a proxy that hashes `via`. Behind any other, keys would only cost preflights.
const HASHES_VIA: HeaderName = HeaderName::from_static("covey-hashes-via");
pub const VIA: HeaderName = HeaderName::from_static(VIA_HEADER);
/// From the node that a proxy chose to the task's host, and from there to the cohort's node.
const MOST_HOPS: u8 = 2;

/// Where on this node a message belongs.
#[derive(Clone)]
pub struct Here(pub Arc<Destination>);

pub async fn route(
    State(app): State<Arc<App>>,
    target: Target,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let (node, via) = (&app.node, target.query.via);
    let hops = request.headers().get(HOPS_HEADER).filter(|_| app.is_from_peer(&request));
    let hops = hops.and_then(|hops| hops.to_str().ok()?.parse().ok()).unwrap_or(0);
    let is_steered =
        request.headers().contains_key(HASHES_VIA) && node.cluster.view().nodes.len() > 1;
    if is_steered && hops == 0 {
        node.cluster.steering.arrived(via);
    }
    match find(node, &target, hops).await {
        Ok(Destination::Elsewhere(peer)) => {
            Ok(forward(node, &peer, request, hops).await.unwrap_or_else(|refusal| {
                // A client keeps its key through a 503, and would come back here for good.
                let key =
                    is_steered.then(|| [(VIA, HeaderValue::from(Steering::towards(&peer, via)))]);
                (key, HttpError::from(refusal)).into_response()
            }))
        }
        Ok(destination) => {
            request.extensions_mut().insert(Here(Arc::new(destination)));
            let mut response = next.run(request).await;
            if is_steered && let Some(key) = node.cluster.steering.advise(via, hops > 0) {
                response.headers_mut().insert(VIA, key.into());
            }
            Ok(response)
        }
        Err(refusal) => {
            discard(request.into_body().into_data_stream());
            Err(refusal.into())
        }
    }
}

async fn find(node: &Node, target: &Target, hops: u8) -> Result<Destination, Refusal> {
    let route = target.parameter("route");
    if !route.is_empty() && !ROUTES.contains(&route) {
        return Err(no_route());
    }
    node.find(&target.task, target.cohort()?, hops > 0).await
}

fn pick<const N: usize>(headers: &HeaderMap, names: [HeaderName; N]) -> HeaderMap {
    names.into_iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}

/// The body is streamed, so an upload is held in memory by its cohort's node alone. If the client
/// hangs up this future is dropped, which closes the connection to the peer in turn.
async fn forward(
    node: &Node,
    peer: &NodeRow,
    request: Request,
    hops: u8,
) -> Result<Response, Refusal> {
    let (parts, body) = request.into_parts();
    let unreachable = || Code::Unavailable.because("the node that has this work does not answer");
    if hops >= MOST_HOPS {
        tracing::warn!(
            node = peer.url,
            "a request went round in circles; if that goes on, give each node its own --advertise-url"
        );
        discard(body.into_data_stream());
        return Err(unreachable());
    }
    METRICS.forwarded.inc();
    let mut headers = pick(&parts.headers, [AUTHORIZATION, HASHES_VIA, PREFER]);
    headers.extend(body.size_hint().exact().map(|length| (CONTENT_LENGTH, length.into())));
    let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
    let request = (node.cluster.peers.request(peer, parts.method, path))
        .headers(headers)
        .header(HOPS_HEADER, u16::from(hops + 1))
        .body(reqwest::Body::wrap_stream(body.into_data_stream()));
    let exchange = async {
        let reply = request.send().await?;
        let (status, headers) =
            (reply.status(), pick(reply.headers(), [CONTENT_TYPE, RETRY_AFTER, VIA]));
        let body = match reply.content_length() {
            Some(_) => Body::from(reply.bytes().await?),
            // It is being trickled.
            None => Body::from_stream(reply.bytes_stream()),
        };
        reqwest::Result::Ok((status, headers, body))
    };
    let mut views = node.cluster.watch();
    tokio::select! {
        reply = exchange => reply.map(IntoResponse::into_response).map_err(|_| unreachable()),
        // A node that is frozen or cut off would hold the request for good.
        () = node.cluster.peers.until_silent(peer) => Err(unreachable()),
        _ = async { views.wait_for(|view| view.node(&peer.id).is_none()).await.is_ok() } => {
            Err(unreachable())
        }
    }
}
