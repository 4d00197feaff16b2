//! The latest version of a task's model, in the forms that clients download.

use covey_rounds::RoundBase;
use covey_shared::{ModelInfo, weights};
use covey_store::{Blob, Head, Store, StoreError, StoredTask};

use crate::cluster::Cluster;

#[derive(Clone)]
pub struct Version {
    pub head: Head,
    pub weights: Blob,
    /// What clients train on, if the task has `compression.download_bits`.
    pub quantized: Option<Blob>,
    /// The server optimizer's state.
    pub optimizer: Option<Blob>,
}

impl Version {
    /// Makes `head` name the blobs.
    pub fn new(head: Head, weights: Blob, optimizer: Option<Blob>, stored: &StoredTask) -> Self {
        let bits = stored.task.compression.download_bits;
        let quantized = (bits < 32)
            .then(|| Blob::new(stored.shape.quantize(&weights::from_bytes(&weights.bytes), bits)));
        let digest = |blob: &Option<Blob>| blob.as_ref().map(|blob| blob.digest);
        let head = Head {
            weights: weights.digest,
            quantized: digest(&quantized),
            optimizer: digest(&optimizer),
            ..head
        };
        Self { head, weights, quantized, optimizer }
    }

    pub async fn load(store: &Store, stored: &StoredTask) -> Result<Self, StoreError> {
        let head = store.head(stored.name()).await?;
        let weights = store.blob(stored.name(), head.weights).await?;
        if weights.bytes.len() != stored.shape.len() * size_of::<f32>() {
            // The task has been restarted with another model since `stored` was read.
            return Err(StoreError::Superseded);
        }
        let optimizer = match head.optimizer {
            Some(digest) => Some(store.blob(stored.name(), digest).await?),
            None => None,
        };
        let version = Self::new(head, weights, optimizer, stored);
        match version.quantized.clone() {
            Some(blob) if head.quantized == Some(blob.digest) => {
                store.mend(stored, &[blob]).await?
            }
            Some(blob) => store.set_quantized(stored, head.version, blob).await?,
            None => {}
        }
        Ok(version)
    }

    /// Spares this node's clients the blob store, and has the version scored and older ones pruned.
    pub fn offer(&self, cluster: &Cluster, stored: &StoredTask) {
        let blobs = std::iter::once(&self.weights).chain(&self.quantized);
        cluster.downloads.keep(stored, &self.head, blobs);
        cluster.note_version(stored);
    }

    pub fn download(&self) -> &Blob {
        self.quantized.as_ref().unwrap_or(&self.weights)
    }

    pub fn base(&self, stored: &StoredTask) -> RoundBase {
        let model = ModelInfo {
            weights: self.download().digest,
            quantized: self.quantized.is_some(),
            data: stored.data.digest,
            ..self.head.model_info()
        };
        RoundBase { model, round: self.head.round, scale: self.head.scale }
    }
}
