//! A value that is read from files, and follows them, so that keys can change without a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
pub struct File {
    pub path: PathBuf,
    pub text: String,
}

pub struct Watched<T>(watch::Receiver<Arc<T>>);

impl<T: Send + Sync + 'static> Watched<T> {
    /// Files that are bad now are an error. If they turn bad later, the last good value stays.
    pub async fn new(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: impl Fn(&[File]) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let files = read(&paths).await?;
        let (sender, receiver) = watch::channel(Arc::new(parse(&files)?));
        let mut seen = Some(files);
        tokio::spawn(async move {
            while !sender.is_closed() {
                tokio::time::sleep(INTERVAL).await;
                let files = read(&paths).await;
                if files.as_ref().ok() == seen.as_ref() {
                    continue;
                }
                seen = None;
                match files.and_then(|files| parse(seen.insert(files))) {
                    Ok(value) => {
                        sender.send_replace(Arc::new(value));
                        tracing::info!("reloaded {what}");
                    }
                    Err(error) => tracing::warn!("cannot reload {what}: {error:#}"),
                }
            }
        });
        Ok(Self(receiver))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }
}

async fn read(paths: &[PathBuf]) -> Result<Vec<File>> {
    let mut files = Vec::new();
    for path in paths {
        let own = path.clone();
        let text = tokio::task::spawn_blocking(move || super::read_text(&own)).await?;
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        files.push(File { path: path.clone(), text });
    }
    Ok(files)
}
