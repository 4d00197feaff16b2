//! `covey helper key`, which opens the helper's database itself.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use covey_helper::keys;
use covey_server::access::read_text;
use covey_shared::batch::HelperKey;
use covey_store::{HelperStore, KeyRow};
use serde_json::json;

use super::cells::{cell, table};
use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the public keys, oldest first
    List,
    /// Draw another key, which signs beside the others
    Add,
    /// Erase a key. The batches that it has signed can still be released
    Retire {
        /// The public key
        #[arg(allow_hyphen_values = true)]
        key: HelperKey,
    },
    /// Write the private keys that are not retired to a new file, without any batch
    Export { file: PathBuf },
    /// Add the keys that `export` wrote
    Import { file: PathBuf },
}

pub async fn run(
    command: Command,
    folder: &Path,
    database_url: Option<&str>,
    output: Output,
) -> Result<()> {
    // A backup is restored before the first start, which would draw a key of its own.
    if database_url.is_none() && !matches!(command, Command::Import { .. }) {
        HelperStore::require_data(folder)?;
    }
    let store = HelperStore::open_shared(folder, database_url).await?;
    let result = perform(command, &store, output).await;
    store.close().await;
    result
}

async fn perform(command: Command, store: &HelperStore, output: Output) -> Result<()> {
    let (done, keys) = match command {
        Command::List => {
            let rows = store.keys().await?;
            let cells = |KeyRow { key, added, retired }: &KeyRow| {
                [
                    ("key", key.clone()),
                    ("added", added.clone()),
                    ("retired", cell(retired.as_ref())),
                ]
            };
            return output.print_each(&rows, || table(rows.iter().map(cells)));
        }
        Command::Add => ("key", vec![keys::add(store).await?]),
        Command::Retire { key } => ("retired", keys::retire(store, key).await.map(|()| vec![key])?),
        Command::Export { file } => {
            let (keys, text) = keys::export(store).await?;
            let context = || format!("cannot write {}", file.display());
            write_private(&file, &text).with_context(context)?;
            ("exported", keys)
        }
        Command::Import { file } => {
            let context = || format!("cannot import {}", file.display());
            let text = read_text(&file).with_context(context)?;
            ("imported", keys::import(store, text.into()).await.with_context(context)?)
        }
    };
    keys.iter().try_for_each(|key| output.print(&json!({ done: key }), || format!("{done} {key}")))
}

/// A file that exists may be readable by others, or the only copy of other keys.
fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
