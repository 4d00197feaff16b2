//! How long a client's request may go unanswered. A proxy can tell a frozen node only by its
//! silence, so it sends `Prefer: wait=SECONDS` (RFC 7240), and a live node is never silent much longer.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use covey_shared::wire::Reply;
use covey_shared::{Code, Refusal};
use futures_util::{FutureExt, stream};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::app::is_report;
use super::error::HttpError;

pub const PREFER: HeaderName = HeaderName::from_static("prefer");
/// For the work before and after a request is held, and for forwarding it.
const MARGIN: Duration = Duration::from_secs(2);

pub fn preferred_wait(headers: &HeaderMap) -> Option<Duration> {
    let mut preferences = headers.get(PREFER)?.to_str().ok()?.split(',');
    let seconds: u16 =
        preferences.find_map(|each| each.trim().strip_prefix("wait="))?.parse().ok()?;
    Some(Duration::from_secs(seconds.into()))
}

/// Refuses a request that is stuck, as on storage. An upload takes as long as its client does.
pub async fn answer_in_time(request: Request, next: Next) -> Result<Response, HttpError> {
    let is_upload = request.uri().path().ends_with("/upload") || is_report(&request);
    let Some(wait) = preferred_wait(request.headers()).filter(|_| !is_upload) else {
        return Ok(next.run(request).await);
    };
    let late = |_| Code::Unavailable.because("the aggregator has no answer yet").into();
    timeout(wait + MARGIN, next.run(request)).await.map_err(late)
}

/// Answers an upload with what `work` gives. That notifies `whole` once the upload has arrived, and
/// may then wait long for memory or storage, in a crowd of large uploads.
pub async fn answer_upload(
    headers: &HeaderMap,
    whole: &Notify,
    work: impl Future<Output = Result<Reply, Refusal>> + Send + 'static,
) -> Result<Body, HttpError> {
    let mut work = Box::pin(work);
    let overdue = async {
        let pause = preferred_wait(headers)? / 2;
        whole.notified().await;
        sleep(pause).await;
        Some(pause)
    };
    let pause = tokio::select! {
        reply = &mut work => return Ok(reply?.encode().into()),
        Some(pause) = overdue => pause,
    };
    let accepted = work.map(|reply| match reply? {
        Reply::Accepted => Ok(()),
        _ => Err(Code::Unavailable.because("the upload has another answer than was begun")),
    });
    Ok(trickle(Reply::Accepted.encode().into(), pause, accepted))
}

/// Sends a byte of `reply` at each `pause`, and the rest once `work` is done. If that fails, the
/// reply is cut off, and the client sends its request again.
fn trickle(
    reply: Bytes,
    pause: Duration,
    work: impl Future<Output = Result<(), Refusal>> + Send + Unpin + 'static,
) -> Body {
    Body::from_stream(stream::try_unfold((reply, work), move |(mut rest, mut work)| async move {
        let length = match rest.len() {
            0 => return Ok::<_, Refusal>(None),
            1 => (&mut work).await.map(|()| 1)?,
            all => timeout(pause, &mut work).await.map_or(Ok(1), |done| done.map(|()| all))?,
        };
        Ok(Some((rest.split_to(length), (rest, work))))
    }))
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_trickled_reply_is_whole_only_if_its_work_succeeds() {
        for (result, rest) in [(Ok(()), Some("cde")), (Err(Code::Late.because("it failed")), None)]
        {
            let (finish, finished) = oneshot::channel();
            let work = Box::pin(async { finished.await.unwrap() });
            let mut reply = trickle("abcde".into(), Duration::ZERO, work).into_data_stream();
            for byte in ["a", "b"] {
                assert_eq!(reply.next().await.unwrap().unwrap(), byte);
            }
            finish.send(result).unwrap();
            assert_eq!(reply.next().await.unwrap().ok(), rest.map(Bytes::from));
            assert!(reply.next().await.is_none());
        }
    }
}
