//! `covey backup`, `covey move` and `covey reclaim`, which open the storage themselves.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use covey_store::{Copied, Location, Store};

use crate::output::Output;

/// The most lost blobs that an error names. `--json` has them all.
const MOST_NAMED: usize = 20;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// A new folder, which `covey serve --data-dir` and `covey move` can then read
    #[arg(value_name = "FOLDER")]
    target: PathBuf,
    #[command(flatten)]
    source: Storage,
}

#[derive(clap::Args)]
pub struct Storage {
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

impl Storage {
    async fn inspect(self) -> Result<Store> {
        let Self { data_dir, database_url, blob_url } = self;
        Store::inspect(&Location { folder: data_dir, database_url, blob_url }).await
    }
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
    report(&copy(args.source.inspect().await?, &Location::folder(&args.target)).await?, output)
}

pub async fn move_to_cluster(args: MoveArgs, output: Output) -> Result<()> {
    let MoveArgs { data_dir, from_blob_url, database_url, blob_url } = args;
    let source = Location { blob_url: from_blob_url, ..Location::folder(&data_dir) };
    source.require_data()?;
    let target =
        Location { folder: data_dir, database_url: Some(database_url), blob_url: Some(blob_url) };
    let store = Store::open(&source).await?;
    // A backup is there to be restored, and perhaps more than once.
    let is_backup = store.is_backup().await?;
    let copied = copy(store, &target).await?;
    if !is_backup {
        source.mark_moved()?;
    }
    report(&copied, output)
}

async fn copy(source: Store, target: &Location) -> Result<Copied> {
    let target = Store::open(target).await?;
    let copied = source.copy_to(&target).await.context("no task was copied");
    tokio::join!(source.close(), target.close());
    copied
}

fn report(copied: &Copied, output: Output) -> Result<()> {
    let Copied { tasks, rows, blobs, already, lost } = copied;
    output.print(copied, || {
        let done = if *already { "already there" } else { "copied and verified" };
        format!("{done}: tasks {tasks}, rows {rows}, blobs {blobs}")
    })?;
    ensure!(
        lost.is_empty(),
        "the copy has every task and all that is whole, but lacks {} of the source's blobs:\n{}",
        lost.len(),
        lost[..lost.len().min(MOST_NAMED)].join("\n")
    );
    Ok(())
}

pub async fn reclaim(storage: Storage, output: Output) -> Result<()> {
    let store = storage.inspect().await?;
    let swept = store.reclaim(SystemTime::now()).await?;
    let (differed, deleted) = (swept.is_some(), swept.unwrap_or(0));
    store.close().await;
    output.print(
        &serde_json::json!({ "differed": differed, "deleted": deleted }),
        || match differed {
            true => format!("the blob store is this database's alone; deleted {deleted} objects"),
            false => "the database and the blob store belong together; nothing was done".into(),
        },
    )
}
