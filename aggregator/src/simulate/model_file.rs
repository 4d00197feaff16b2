//! A version as the file that `covey model pull` would write.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use covey_model::state_dict::Format;
use covey_shared::task::Task;
use covey_store::Store;
use tempfile::NamedTempFile;

pub async fn bytes(store: &Store, task: &Task, version: u32, format: Format) -> Result<Vec<u8>> {
    let head = store.version(&task.name, version).await?.context("the store lost a version")?;
    let blob = async |digest| store.blob(&task.name, digest).await.map(|blob| blob.bytes);
    let (graph, weights) = tokio::try_join!(blob(head.graph), blob(head.weights))?;
    format.write(&graph, &weights, &task.data, Some(&task.train), version)
}

/// A path that has been found writable, since a run may take hours.
pub struct ModelFile {
    pub path: PathBuf,
    pub format: Format,
}

impl ModelFile {
    pub fn new(path: PathBuf) -> Result<Self> {
        let format = Format::of_file(&path)?;
        let names_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!names_folder, "cannot write {}: it is a folder", path.display());
        let this = Self { path, format };
        this.draft().with_context(|| this.failure())?;
        Ok(this)
    }

    /// An earlier file stays whole until this one is.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = || {
            let mut draft = self.draft()?;
            draft.write_all(bytes)?;
            anyhow::Ok(draft.persist(&self.path)?)
        };
        write().map(drop).with_context(|| self.failure())
    }

    fn draft(&self) -> std::io::Result<NamedTempFile> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        // The umask then decides, as for any other file.
        let draft =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        // The draft's own name would only confuse.
        draft.map_err(|error| error.kind().into())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
