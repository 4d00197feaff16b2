//! What a native client must not lose of a task, in memory or in a folder.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use covey_shared::Digest;

use crate::Error;
use crate::transport::lock;

/// One device's records for one server. Clones share them. By default they last for the process.
#[derive(Clone)]
pub struct Records(Place);

#[derive(Clone)]
enum Place {
    /// By kind and task.
    Memory(Arc<Mutex<BTreeMap<String, Vec<u8>>>>),
    Folder {
        path: PathBuf,
        server: String,
    },
}

impl Default for Records {
    fn default() -> Self {
        Self(Place::Memory(Arc::default()))
    }
}

impl Records {
    /// The folder is made when the first record is written, and may serve several servers.
    pub fn folder(path: PathBuf, server: &str) -> Self {
        Self(Place::Folder { path, server: server.trim_end_matches('/').into() })
    }

    /// Whether the task has turned out to need a ledger of privacy, and it is only in memory.
    pub fn will_lose_ledger(&self, task: &str) -> bool {
        matches!(&self.0, Place::Memory(all) if lock(all).contains_key(&format!("ledger {task}")))
    }

    pub(crate) async fn read(&self, task: &str, kind: &str) -> Result<Option<Vec<u8>>, Error> {
        match &self.0 {
            Place::Memory(all) => Ok(lock(all).get(&format!("{kind} {task}")).cloned()),
            Place::Folder { path, server } => {
                on_file(path.join(file_name(server, task, kind)), |file| {
                    match std::fs::read(file) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                        read => read.map(Some),
                    }
                })
                .await
            }
        }
    }

    pub(crate) async fn write(&self, task: &str, kind: &str, bytes: Vec<u8>) -> Result<(), Error> {
        match &self.0 {
            Place::Memory(all) => {
                lock(all).insert(format!("{kind} {task}"), bytes);
                Ok(())
            }
            Place::Folder { path, server } => {
                on_file(path.join(file_name(server, task, kind)), move |file| replace(file, &bytes))
                    .await
            }
        }
    }

    /// Adds `entry` to the task's ledger of privacy, and gives all of it, with other writers' entries.
    pub(crate) async fn ledger(&self, task: &str, entry: Vec<u8>) -> Result<Vec<u8>, Error> {
        match &self.0 {
            Place::Memory(all) => {
                let mut all = lock(all);
                let ledger = all.entry(format!("ledger {task}")).or_default();
                ledger.extend(entry);
                Ok(ledger.clone())
            }
            Place::Folder { path, server } => {
                on_file(path.join(file_name(server, task, "ledger")), move |file| {
                    append(file, &entry)
                })
                .await
            }
        }
    }
}

fn file_name(server: &str, task: &str, kind: &str) -> String {
    format!("{}.{kind}", Digest::of_parts("covey record", &[server.as_bytes(), task.as_bytes()]))
}

async fn on_file<T: Send + 'static>(
    file: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let named = move || {
        work(&file)
            .map_err(|error| Error::Storage(format!("cannot use {}: {error}", file.display())))
    };
    tokio::task::spawn_blocking(named).await.map_err(|error| Error::Storage(error.to_string()))?
}

/// Only its owner may look into a new folder.
fn make_folder(file: &Path) -> io::Result<()> {
    let folder = file.parent().expect("a record is in a folder");
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn append(file: &Path, bytes: &[u8]) -> io::Result<Vec<u8>> {
    make_folder(file)?;
    let mut end = File::options().append(true).create(true).open(file)?;
    end.write_all(bytes)?;
    end.sync_all()?;
    std::fs::read(file)
}

/// A crash leaves the old record or the new one.
fn replace(file: &Path, bytes: &[u8]) -> io::Result<()> {
    make_folder(file)?;
    let name = file.with_added_extension(std::process::id().to_string());
    let mut draft = File::create(&name)?;
    draft.write_all(bytes)?;
    draft.sync_all()?;
    std::fs::rename(name, file)
}
