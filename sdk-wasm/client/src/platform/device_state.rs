//! What a native client must not lose of a task, in memory or in a folder.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use covey_shared::{Code, Digest};

use super::interface::UNSENT;
use super::url::is_local;
use crate::error::Error;
use crate::lock::lock;

/// What one device keeps for one server. Clones share it. By default it lasts for the process.
#[derive(Clone)]
pub struct DeviceState(Backing);

#[derive(Clone)]
enum Backing {
    /// By kind and task.
    Memory(Arc<Mutex<BTreeMap<String, Vec<u8>>>>),
    Folder(Folder),
}

#[derive(Clone)]
struct Folder {
    path: PathBuf,
    server: String,
    /// That of the first token, which may have none.
    subject: Arc<OnceLock<Option<String>>>,
}

impl Folder {
    /// The record's file, and if there is a subject, the file that it has without one.
    fn files(&self, task: &str, kind: &str) -> (PathBuf, Option<PathBuf>) {
        let file = |subject: Option<&[u8]>| {
            let parts = [self.server.as_bytes(), task.as_bytes()].into_iter().chain(subject);
            let digest = Digest::of_parts("covey record", &Vec::from_iter(parts));
            self.path.join(format!("{digest}.{kind}"))
        };
        let subject = self.subject.get().and_then(Option::as_deref).map(str::as_bytes);
        (file(subject), subject.map(|_| file(None)))
    }
}

impl Default for DeviceState {
    fn default() -> Self {
        Self(Backing::Memory(Arc::default()))
    }
}

impl DeviceState {
    /// The folder is made when the first record is written, and may serve several servers.
    pub fn folder(path: PathBuf, server: &str) -> Self {
        let server = server.trim_end_matches('/').into();
        Self(Backing::Folder(Folder { path, server, subject: Arc::default() }))
    }

    /// The platform's state folder, or for a local server, memory. Node uses the same folder.
    pub fn default_for(server: &str) -> Result<Self, Error> {
        if is_local(server) {
            return Ok(Self::default());
        }
        let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let usual =
            if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/state" };
        let base = chosen.filter(|path| path.is_absolute());
        let base = base.or_else(|| Some(std::env::home_dir()?.join(usual))).ok_or_else(|| {
            Error::Storage("this user has no home folder for its state; give --state-dir".into())
        })?;
        Ok(Self::folder(base.join("covey"), server))
    }

    /// The folder and the server, unless it is in memory.
    pub(crate) fn location(&self) -> Option<(&Path, &str)> {
        let Backing::Folder(Folder { path, server, .. }) = &self.0 else { return None };
        Some((path, server))
    }

    /// Keeps a folder's files apart by a token's subject. They go with one subject's data, so
    /// this fails for any other.
    pub fn claim(&self, subject: Option<String>) -> Result<(), Error> {
        match &self.0 {
            Backing::Folder(folder)
                if *folder.subject.get_or_init(|| subject.clone()) != subject =>
            {
                let message = "the token is now of another user, so start again".into();
                Err(Error::Refused { code: Code::Unauthorized.as_str().into(), message })
            }
            _ => Ok(()),
        }
    }

    /// Whether the task has turned out to need a ledger of privacy, and it is only in memory.
    pub fn will_lose_ledger(&self, task: &str) -> bool {
        matches!(&self.0, Backing::Memory(all) if lock(all).contains_key(&format!("ledger {task}")))
    }

    pub async fn read(&self, task: &str, kind: &str) -> Result<Option<Vec<u8>>, Error> {
        match &self.0 {
            Backing::Memory(all) => Ok(lock(all).get(&format!("{kind} {task}")).cloned()),
            Backing::Folder(folder) => {
                let (own, common) = folder.files(task, kind);
                on_file(own, move |own| {
                    // The first subject inherits what was stored under none, so nothing is lost.
                    if let Some(common) = common.filter(|_| !own.exists()) {
                        unless_missing(std::fs::rename(common, own))?;
                    }
                    unless_missing(std::fs::read(own))
                })
                .await
            }
        }
    }

    /// An empty record is as none.
    pub(crate) async fn write(&self, task: &str, kind: &str, bytes: Vec<u8>) -> Result<(), Error> {
        match &self.0 {
            Backing::Memory(all) if bytes.is_empty() => {
                lock(all).remove(&format!("{kind} {task}"));
                Ok(())
            }
            Backing::Memory(all) => {
                lock(all).insert(format!("{kind} {task}"), bytes);
                Ok(())
            }
            Backing::Folder(folder) => {
                on_file(folder.files(task, kind).0, move |file| replace(file, &bytes)).await
            }
        }
    }

    /// The kinds of the notes that hold a report, all of which are under the task "". Storage that
    /// fails has none.
    pub(crate) async fn unsent(&self) -> Vec<String> {
        let kinds: Vec<String> = match &self.0 {
            Backing::Memory(all) => lock(all).keys().map(|key| key.trim_end().into()).collect(),
            Backing::Folder(folder) => {
                on_file(folder.files("", UNSENT).0, kinds_beside).await.unwrap_or_default()
            }
        };
        kinds.into_iter().filter(|kind| kind.starts_with(UNSENT)).collect()
    }

    /// Adds `entry` to one of the task's ledgers of privacy, and gives all of it, with other writers'
    /// entries.
    pub(crate) async fn ledger(
        &self,
        task: &str,
        kind: &str,
        entry: Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        match &self.0 {
            Backing::Memory(all) => {
                let mut all = lock(all);
                let ledger = all.entry(format!("{kind} {task}")).or_default();
                ledger.extend(entry);
                Ok(ledger.clone())
            }
            Backing::Folder(folder) => {
                let (own, common) = folder.files(task, kind);
                on_file(own, move |own| {
                    // What was spent under no subject counts against each, since it may be theirs.
                    let common = common.map(|common| unless_missing(std::fs::read(common)));
                    let common = common.transpose()?.flatten().unwrap_or_default();
                    Ok([common, append(own, &entry)?].concat())
                })
                .await
            }
        }
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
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

/// The kinds of all records that have the same task as this one.
fn kinds_beside(file: &Path) -> io::Result<Vec<String>> {
    let kind = |other: PathBuf| {
        let kind = other.extension().filter(|_| other.file_stem() == file.file_stem())?;
        Some(kind.to_str()?.to_owned())
    };
    let folder = std::fs::read_dir(file.parent().expect("a record is in a folder"))?;
    Ok(folder.filter_map(|entry| kind(entry.ok()?.path())).collect())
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
    if bytes.is_empty() {
        return unless_missing(std::fs::remove_file(file)).map(drop);
    }
    make_folder(file)?;
    // Several clients in one process may share the folder.
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    let number = DRAFTS.fetch_add(1, Ordering::Relaxed);
    let name = file.with_added_extension(format!("{}-{number}", std::process::id()));
    let mut draft = File::create(&name)?;
    draft.write_all(bytes)?;
    draft.sync_all()?;
    std::fs::rename(name, file)
}
