//! The latest version of a task's model, in the forms that clients download.

use bytes::Bytes;
use covey_shared::Digest;
use covey_shared::task::Task;
use covey_shared::weights::{self, Shape};
use covey_shared::wire::ModelInfo;

use crate::rounds::Basis;
use crate::store::{Head, Store, StoreError};

#[derive(Clone)]
pub struct Blob {
    pub digest: Digest,
    pub bytes: Bytes,
}

impl Blob {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { digest: Digest::of(&bytes), bytes: bytes.into() }
    }
}

#[derive(Clone)]
pub struct Version {
    pub head: Head,
    pub weights: Bytes,
    /// What clients train on, if the task has `compression.download_bits`.
    pub quantized: Option<Blob>,
}

impl Version {
    pub fn new(head: Head, weights: Bytes, task: &Task, shape: &Shape) -> Self {
        let bits = task.compression.download_bits;
        let quantize = || Blob::new(shape.quantize(&weights::from_bytes(&weights), bits));
        Self { head, quantized: (bits < 32).then(quantize), weights }
    }

    pub async fn load(store: &Store, task: &Task, shape: &Shape) -> Result<Self, StoreError> {
        let head = store.head(&task.name).await?;
        let version = Self::new(head, store.blob(&task.name, head.weights).await?, task, shape);
        version.store_quantized(store, &task.name).await?;
        Ok(version)
    }

    /// A client may ask for it after the next version has taken its place in memory.
    pub async fn store_quantized(&self, store: &Store, task: &str) -> Result<(), StoreError> {
        let Some(Blob { digest, bytes }) = self.quantized.clone() else { return Ok(()) };
        store.put_blob(task, digest, bytes).await
    }

    pub fn basis(&self, graph: &Blob, data: &Blob) -> Basis {
        let exact = self.head.model_info(graph.digest, data.digest);
        let model = (self.quantized.as_ref()).map_or(exact, |blob| ModelInfo {
            weights: blob.digest,
            quantized: true,
            ..exact
        });
        Basis { model, scale: self.head.scale }
    }
}
