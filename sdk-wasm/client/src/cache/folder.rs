//! A native client's cache: a folder with an index, and a file for each blob. Whoever reads them
//! checks them, so a write that was cut short does no harm.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use covey_shared::Digest;
use tokio::task::spawn_blocking;

use super::index::{Change, Entry};
use crate::platform::DeviceState;

const INDEX: &str = "index.json";
/// With another process that is saving, and may have been suspended.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct CacheStore(PathBuf);

impl CacheStore {
    /// `None` if the state is in memory. Each server has a folder of its own: a shared one would
    /// tell a server, by what a client does not download, which models it has from others.
    pub fn beside(device_state: &DeviceState) -> Option<Self> {
        let (path, server) = device_state.location()?;
        Some(Self(path.join("cache").join(Digest::of(server.as_bytes()).to_string())))
    }

    pub(super) async fn blob(&self, digest: Digest) -> Option<Bytes> {
        let file = self.0.join(digest.to_string());
        Some(spawn_blocking(|| fs::read(file)).await.ok()?.ok()?.into())
    }

    pub(super) async fn entries(&self) -> Vec<Entry> {
        let folder = self.0.clone();
        spawn_blocking(move || entries(&folder)).await.unwrap_or_default()
    }

    pub(super) async fn save(&self, change: Change, downloads: Vec<(Digest, Bytes)>) {
        let folder = self.0.clone();
        let _ = spawn_blocking(move || {
            if save(&folder, change, &downloads).is_err() {
                // The disk may be full, and the device's state needs it more.
                let _ = fs::remove_dir_all(folder);
            }
        })
        .await;
    }
}

fn entries(folder: &Path) -> Vec<Entry> {
    serde_json::from_slice(&fs::read(folder.join(INDEX)).unwrap_or_default()).unwrap_or_default()
}

fn save(folder: &Path, mut change: Change, downloads: &[(Digest, Bytes)]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let (lock, began) = (File::open(folder)?, Instant::now());
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        if began.elapsed() > PATIENCE {
            return Ok(());
        }
        std::thread::sleep(PATIENCE / 100);
    }
    // The files outlast an index that was lost.
    for (digest, size) in change.blobs.iter_mut().chain(&mut change.shards) {
        *size = size.or_else(|| Some(folder.join(digest).metadata().ok()?.len() as usize));
    }
    change.entry.used = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64;
    let Some(kept) = change.apply(entries(folder)) else { return Ok(()) };
    let sizes = kept.iter().flat_map(|entry| entry.blobs.iter().chain(&entry.shards));
    let needed: HashSet<&OsStr> = sizes.map(|(digest, _)| digest.as_ref()).collect();
    for file in fs::read_dir(folder)? {
        let name = file?.file_name();
        if name != INDEX && !needed.contains(&*name) {
            fs::remove_file(folder.join(name))?;
        }
    }
    for (digest, bytes) in downloads {
        let name = digest.to_string();
        if needed.contains(OsStr::new(&name)) {
            fs::write(folder.join(name), bytes)?;
        }
    }
    fs::write(folder.join(INDEX), serde_json::to_vec(&kept)?)
}
