//! `covey serve`.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use axum::http::HeaderValue;
use covey_shared::Digest;
use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use reqwest::Url;
use tokio::net::TcpListener;

use super::{Output, TOKEN_VARIABLE};
use crate::http::{Access, Limits};
use crate::kernels::Kernels;
use crate::server::Server;
use crate::store::Store;
use crate::task_file::TaskFile;

#[derive(clap::Args)]
pub struct Args {
    /// Task files. Tasks that are already in the data folder run too
    #[arg(value_name = "TASK.toml")]
    tasks: Vec<PathBuf>,
    /// The address to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8470")]
    listen: String,
    /// The folder for the database and the models
    #[arg(long, value_name = "DIR", default_value = "covey-data")]
    data_dir: PathBuf,
    /// An origin whose pages may call the server, such as https://app.example.com; repeat for more
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin, value_delimiter = ',')]
    allow_origin: Vec<HeaderValue>,
    #[command(flatten)]
    limits: Limits,
}

/// Browsers send an origin in one exact form, so a trailing slash or a capital must not matter.
fn parse_origin(text: &str) -> Result<HeaderValue> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.origin().is_tuple() && url.path() == "/" && !text.contains('*'));
    let url = url
        .context("name one origin with its scheme and no path, such as https://app.example.com")?;
    Ok(url.origin().ascii_serialization().try_into()?)
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let files: Vec<TaskFile> =
        args.tasks.iter().map(|path| TaskFile::read(path)).collect::<Result<_>>()?;
    let mut names = HashSet::new();
    for file @ TaskFile { task, .. } in &files {
        file.warnings().iter().for_each(|warning| tracing::warn!(task = task.name, "{warning}"));
        ensure!(names.insert(&task.name), "two task files have the `name` {:?}", task.name);
    }
    let listener = TcpListener::bind(&args.listen)
        .await
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    let folder = &args.data_dir;
    let store = Store::open(folder)
        .await
        .with_context(|| format!("cannot open the data folder {}", folder.display()))?;
    for file in files {
        store.register(&file).await?;
    }
    let access = Access { admin_token: admin_token(folder)?, origins: args.allow_origin };
    let server = Server::load(&store).await?.limit(args.limits);

    tracing::info!(kernels = Kernels::best().name, "ready");
    let url = format!("http://{}", listener.local_addr()?);
    output.print(&serde_json::json!({ "listening": url }), || format!("listening on {url}"))?;
    server.run(listener, access).await
}

fn admin_token(folder: &Path) -> Result<Digest> {
    let path = folder.join("admin-token");
    let token = match std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.trim().is_empty()) {
        Some(token) => token,
        None => {
            if !path.exists() {
                // A temporary file is private to this user, and takes its name only once it is whole.
                let mut file = tempfile::NamedTempFile::new_in(folder)?;
                writeln!(file, "{}", hex::encode(UnwrapErr(SysRng).random::<[u8; 32]>()))?;
                file.as_file().sync_all()?;
                file.persist(&path)?;
            }
            tracing::info!("the admin token is in {}", path.display());
            std::fs::read_to_string(&path)
                .with_context(|| format!("cannot read {}", path.display()))?
        }
    };
    ensure!(!token.trim().is_empty(), "{} is empty; delete it to get a new token", path.display());
    Ok(Digest::of(token.trim().as_bytes()))
}
