//! Reads request bodies within a limit of size. Each caller sets its own limit of time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::Bytes;
use covey_shared::{Code, Refusal};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

/// How long the rest of a refused body is read.
const DRAIN: Duration = Duration::from_secs(30);

pub struct BodyReader {
    /// `None` once the body has ended.
    stream: Option<BodyDataStream>,
    limit: usize,
    received: usize,
}

impl BodyReader {
    /// Refuses at once a body whose declared length is over the limit.
    pub fn new(body: Body, limit: usize) -> Result<Self, Refusal> {
        let declared = body.size_hint().lower();
        let reader = Self { stream: Some(body.into_data_stream()), limit, received: 0 };
        reader.check_size(declared)?;
        Ok(reader)
    }

    pub fn lower_limit(&mut self, limit: usize) -> Result<(), Refusal> {
        self.limit = limit;
        self.check_size(self.received as u64)
    }

    fn check_size(&self, size: u64) -> Result<(), Refusal> {
        let too_large = || {
            Code::TooLarge.because(format!("this request may have at most {} bytes", self.limit))
        };
        (size <= self.limit as u64).then_some(()).ok_or_else(too_large)
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        let chunk = stream.next().await.transpose();
        let chunk = chunk.map_err(|_| Code::Malformed.because("the request was cut off"))?;
        self.stream.take_if(|_| chunk.is_none());
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        self.check_size(self.received as u64)?;
        Ok(chunk)
    }

    /// Appends to `bytes` until it has at least `length` or the body ends.
    pub async fn fill(&mut self, bytes: &mut Vec<u8>, length: usize) -> Result<(), Refusal> {
        while bytes.len() < length
            && let Some(chunk) = self.next().await?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(())
    }
}

impl Drop for BodyReader {
    fn drop(&mut self) {
        if let Some(rest) = self.stream.take() {
            discard(rest);
        }
    }
}

/// The same body, of which whatever is left when it is dropped goes to [`discard`].
pub fn discard_if_unread(body: Body) -> Body {
    let reader =
        BodyReader { stream: Some(body.into_data_stream()), limit: usize::MAX, received: 0 };
    Body::from_stream(stream::try_unfold(reader, |mut reader| async move {
        Ok::<_, Refusal>(reader.next().await?.map(|chunk| (chunk, reader)))
    }))
}

/// Closing a connection while the client still sends would hide the refusal from it, so the rest of
/// a refused body is read and dropped for a while. The refusal itself does not wait.
pub fn discard(mut rest: BodyDataStream) {
    tokio::spawn(timeout(DRAIN, async move { while let Some(Ok(_)) = rest.next().await {} }));
}
