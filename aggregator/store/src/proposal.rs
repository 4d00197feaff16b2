//! What an operator gives a task: its settings and first model, and the files that they come from.

use covey_shared::Digest;
use covey_shared::encoding::{Capacity, Scale};
use covey_shared::table::{Manifest, Table};
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use serde::{Deserialize, Serialize};

use super::{Blob, Head, NewBlob};

/// Settings and a first model that have passed every check.
pub struct Proposal {
    pub task: Task,
    pub graph: Blob,
    pub shape: Shape,
    pub weights: Blob,
    pub scale: Scale,
    pub test: Option<Blob>,
    /// The manifest of its embedding tables, which have no rows yet.
    pub tables: Option<Blob>,
    pub provenance: Provenance,
    pub warnings: Vec<String>,
}

/// The task file that a proposal comes from.
pub enum Provenance {
    /// An argument of `covey serve`.
    Served(Fingerprint),
    /// Through the API.
    Sent(Fingerprint),
    Other,
}

impl Proposal {
    /// Given the number of values in a row of each of the task's tables.
    pub fn with_tables(self, dims: impl Iterator<Item = usize>) -> Self {
        let (tables, capacity) = empty_tables(&self.task, dims).unzip();
        Self { tables, scale: self.scale.with_capacity(capacity), ..self }
    }

    pub fn manifest(&self) -> Option<Digest> {
        self.tables.as_ref().map(|blob| blob.digest)
    }

    /// Weights with no model around them, for work on aggregation alone.
    pub fn bare(task: &Task, shape: Shape, weights: Blob, scale: Scale) -> Self {
        let (task, graph, provenance) = (task.clone(), Blob::new("graph"), Provenance::Other);
        Self {
            task,
            graph,
            shape,
            weights,
            scale,
            test: None,
            tables: None,
            provenance,
            warnings: Vec::new(),
        }
    }

    /// All that a task stores of it.
    pub fn blobs(&self) -> Vec<Blob> {
        self.start().1.into_iter().map(|new| new.blob).collect()
    }

    /// The first version of a run, and the blobs that the run needs.
    pub(super) fn start(&self) -> (Head, Vec<NewBlob>) {
        let data = Blob::new(self.task.data.to_json());
        let head = Head {
            version: 0,
            run: 1,
            round: 0,
            graph: self.graph.digest,
            data: data.digest,
            weights: self.weights.digest,
            quantized: None,
            optimizer: None,
            tables: self.manifest(),
            slots: None,
            scale: self.scale,
        };
        let blobs =
            [&self.graph, &data, &self.weights].into_iter().chain(&self.test).chain(&self.tables);
        (head, blobs.cloned().map(NewBlob::from).collect())
    }
}

/// Tells whether a task file, or one that it names, has changed. It holds the settings and not
/// their hash, so that it still matches when a later release adds a key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub task: Box<Task>,
    pub model: Digest,
    pub weights: Digest,
    pub test: Option<Digest>,
}

impl Fingerprint {
    /// Whether this is the file that was `stored`. Format 1 could not tell a field's
    /// `min_clients = 1` from none, so its migration wrote 0, which stands for either.
    pub fn is(&self, stored: Option<&Self>) -> bool {
        let Some(mut stored) = stored.cloned() else { return false };
        let own = self.task.statistics.iter().flat_map(|own| own.fields.values());
        let fields = stored.task.statistics.iter_mut().flat_map(|old| old.fields.values_mut());
        for (old, own) in fields.zip(own).filter(|(old, _)| old.min_clients == Some(0)) {
            old.min_clients = own.min_clients.filter(|&count| count == 1);
        }
        stored == *self
    }

    pub fn without_model(written: Task) -> Self {
        let nothing = Digest::of(&[]);
        Self { task: Box::new(written.as_written()), model: nothing, weights: nothing, test: None }
    }
}

/// What a run's tables start as: no rows, and a guess at the capacity that a cohort needs.
pub fn empty_tables(task: &Task, dims: impl Iterator<Item = usize>) -> Option<(Blob, Capacity)> {
    let tables: Vec<_> = task.tables.iter().zip(dims).collect();
    let manifest = Manifest(Vec::from_iter(tables.iter().map(|&((name, settings), dim)| Table {
        dim,
        initializer: settings.initializer(name, dim),
        shards: Vec::new(),
    })));
    let guesses = tables.iter().map(|&((_, settings), dim)| (dim, settings.rows_per_client));
    let capacity = Capacity::guess(guesses, task.round.largest_cohort());
    (!tables.is_empty()).then(|| (Blob::new(manifest.to_bytes()), capacity))
}
