//! An unnamed temporary file, in which a slow upload waits until it is whole.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use covey_shared::{Code, Refusal};

pub struct Spool(File);

impl Spool {
    pub async fn new(bytes: Vec<u8>) -> Result<Self, Refusal> {
        Self(on_disk(tempfile::tempfile).await?).append(bytes).await
    }

    pub async fn append(mut self, bytes: Vec<u8>) -> Result<Self, Refusal> {
        on_disk(move || self.0.write_all(&bytes).map(|()| self)).await
    }

    pub async fn read(mut self) -> Result<Vec<u8>, Refusal> {
        on_disk(move || {
            let mut bytes = Vec::new();
            self.0.rewind()?;
            self.0.read_to_end(&mut bytes)?;
            Ok(bytes)
        })
        .await
    }
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work).await.expect("file operations do not panic").map_err(
        |error| {
            tracing::error!("cannot keep a slow upload in a temporary file: {error}");
            Code::Unavailable.because("the aggregator has no room for this upload now")
        },
    )
}
