//! The calls of `covey table`.

use std::path::Path;

use anyhow::Context;
use covey_server::admin::replies::{Imported, Row, RowList, TableList, TableSummary};
use covey_server::table::{Format, MAX_FILE_BYTES};
use covey_server::task_file::read_limited;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde_json::json;

use super::client::{Admin, segment};
use super::error::Result;
use super::models::{Choice, Saved};
use crate::output::word;

#[derive(clap::Args, Serialize)]
pub struct Import {
    /// [default: found from the file]
    #[arg(long)]
    pub format: Option<Format>,
    /// Hash each line's first word to its key, with 64-bit FNV-1a
    #[arg(long)]
    pub words: bool,
    /// The text's encoding, if it has no byte-order mark [default: utf-8]
    #[arg(long)]
    pub encoding: Option<String>,
    /// Drop the table's other rows, and all of its slots
    #[arg(long)]
    pub replace: bool,
}

impl Admin {
    pub async fn tables(&self, task: &str, choice: &Choice) -> Result<Vec<TableSummary>> {
        let request = self.about(task, Method::GET, &["tables"])?.query(choice);
        let TableList { tables, .. } = self.call(request).await?;
        Ok(tables)
    }

    pub async fn import_rows(
        &self,
        task: &str,
        table: &str,
        file: &Path,
        import: &Import,
    ) -> Result<Imported> {
        let named = || file.display().to_string();
        let rows = read_limited(file, MAX_FILE_BYTES as u64).with_context(named)?;
        let request = self.about_table(task, table, Method::POST, &[])?;
        self.call(request.query(import).body(rows)).await.map_err(|error| error.of(&named()))
    }

    /// With no `format`, the file's ending chooses it.
    pub async fn export_rows(
        &self,
        task: &str,
        table: &str,
        file: &Path,
        format: Option<Format>,
        choice: &Choice,
    ) -> Result<Saved> {
        let format = word(format.unwrap_or_else(|| format_of(file)));
        let request = self.about_table(task, table, Method::GET, &["export", &format])?;
        self.download(request.query(choice)).await?.save(file)
    }

    /// With `words`, each key is a word to hash.
    pub async fn get_rows(
        &self,
        task: &str,
        table: &str,
        keys: &[String],
        words: bool,
        choice: &Choice,
    ) -> Result<Vec<Row>> {
        let request = self.about_table(task, table, Method::POST, &["lookup"])?.query(choice);
        let RowList { rows, .. } =
            self.call(request.json(&json!({ "keys": keys, "words": words }))).await?;
        Ok(rows)
    }

    fn about_table(
        &self,
        task: &str,
        table: &str,
        method: Method,
        path: &[&str],
    ) -> Result<RequestBuilder> {
        self.about(task, method, &[&["tables", segment(table, "table")?], path].concat())
    }
}

fn format_of(path: &Path) -> Format {
    match &path.extension().unwrap_or_default().to_string_lossy().to_lowercase()[..] {
        "safetensors" => Format::Safetensors,
        "vec" | "w2v" => Format::Word2vec,
        _ => Format::Text,
    }
}
