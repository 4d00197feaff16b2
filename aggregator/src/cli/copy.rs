//! `covey backup` and `covey move`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Output;
use crate::store::{Copied, Location, Store};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// A new folder, which `covey serve --data-dir` and `covey move` can then read
    #[arg(value_name = "FOLDER")]
    target: PathBuf,
    /// The server's data folder
    #[arg(long, value_name = "DIR", default_value = "covey-data")]
    data_dir: PathBuf,
    /// The cluster's PostgreSQL database [default: SQLite, in the data folder]
    #[arg(long, value_name = "URL", requires = "blob_url")]
    database_url: Option<String>,
    /// Where the server keeps its models [default: the data folder]
    #[arg(long, value_name = "URL")]
    blob_url: Option<String>,
}

#[derive(clap::Args)]
pub struct MoveArgs {
    /// The data folder of a server that is stopped, or a backup
    #[arg(long, value_name = "DIR", default_value = "covey-data")]
    data_dir: PathBuf,
    /// The --blob-url that this server had, if any
    #[arg(long, value_name = "URL")]
    from_blob_url: Option<String>,
    /// The cluster's PostgreSQL database, which must have no tasks
    #[arg(long, value_name = "URL")]
    database_url: String,
    /// The cluster's blob store: s3://BUCKET/PREFIX or file:///FOLDER
    #[arg(long, value_name = "URL")]
    blob_url: String,
}

pub async fn backup(args: BackupArgs, output: Output) -> Result<()> {
    let BackupArgs { target, data_dir, database_url, blob_url } = args;
    let source = Store::inspect(&Location { folder: data_dir, database_url, blob_url }).await?;
    copy(source, &Location::folder(&target), output).await
}

pub async fn move_to_cluster(args: MoveArgs, output: Output) -> Result<()> {
    let MoveArgs { data_dir, from_blob_url, database_url, blob_url } = args;
    let source = Location { blob_url: from_blob_url, ..Location::folder(&data_dir) };
    source.require_data()?;
    let target =
        Location { folder: data_dir, database_url: Some(database_url), blob_url: Some(blob_url) };
    copy(Store::open(&source).await?, &target, output).await
}

async fn copy(source: Store, target: &Location, output: Output) -> Result<()> {
    let target = Store::open(target).await?;
    let copied = source.copy_to(&target).await.context("no task was copied");
    tokio::join!(source.close(), target.close());
    let copied @ Copied { tasks, rows, blobs, already } = copied?;
    output.print(&copied, || {
        let done = if already { "already there" } else { "copied and verified" };
        format!("{done}: tasks {tasks}, rows {rows}, blobs {blobs}")
    })
}
