//! The files of a data folder, which are private and have one process at a time.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, bail};

/// For a folder that others may read. SQLite gives its log the file's permissions.
pub fn create_private(path: &Path) -> std::io::Result<()> {
    // Opening a file that exists would drop this process's SQLite locks on it.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

pub fn lock(folder: &Path) -> Result<File> {
    // The database holds secrets.
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let file = File::options().create(true).append(true).open(folder.join("lock"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another `covey` is using it"),
        locked => Ok(locked.map(|()| file)?),
    }
}
