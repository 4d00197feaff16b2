//! `covey table`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use covey_server::admin::replies::{Imported, Row, RowList, TableList, TableSummary};
use covey_server::table::{Format, MAX_FILE_BYTES};
use covey_server::task_file::read_limited;
use indicatif::DecimalBytes;
use reqwest::Method;
use serde_json::json;

use super::model::{Choice, save};
use super::remote::{self, Remote, printable, word};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List a task's embedding tables, with their sizes
    List {
        name: String,
        #[command(flatten)]
        choice: Choice,
    },
    /// Make a file's rows part of the next version. Open cohorts fail, and their clients train again
    Import {
        name: String,
        table: String,
        /// Text with a row on each line, word2vec text, or safetensors
        file: PathBuf,
        /// [default: found from the file]
        #[arg(long)]
        format: Option<Format>,
        /// Hash each line's first word to its key, with 64-bit FNV-1a
        #[arg(long)]
        words: bool,
        /// The text's encoding, if it has no byte-order mark [default: utf-8]
        #[arg(long)]
        encoding: Option<String>,
        /// Drop the table's other rows, and all of its slots
        #[arg(long)]
        replace: bool,
    },
    /// Save a table's stored rows
    Export {
        name: String,
        table: String,
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// [default: safetensors for .safetensors, word2vec for .vec and .w2v, and else text]
        #[arg(long)]
        format: Option<Format>,
        #[command(flatten)]
        choice: Choice,
    },
    /// Print the rows with these keys
    Get {
        name: String,
        table: String,
        #[arg(value_name = "KEY", required = true, allow_negative_numbers = true)]
        keys: Vec<String>,
        /// Hash each word to its key, as `import` does
        #[arg(long)]
        words: bool,
        #[command(flatten)]
        choice: Choice,
    },
}

fn format_of(path: &Path) -> Format {
    match &path.extension().unwrap_or_default().to_string_lossy().to_lowercase()[..] {
        "safetensors" => Format::Safetensors,
        "vec" | "w2v" => Format::Word2vec,
        _ => Format::Text,
    }
}

pub async fn run(Args { remote, command }: Args, output: Output) -> Result<()> {
    let request = |method, name: &str, table: &str, rest: &[&str]| {
        // A URL would drop such a segment.
        ensure!(!["", ".", ".."].contains(&table), "{table:?} is not a table's name");
        remote.request(method, &[&[name, "tables", table], rest].concat())
    };
    match command {
        Command::List { name, choice } => {
            let request = remote.request(Method::GET, &[&name, "tables"])?.query(&choice);
            let TableList { tables, .. } = remote.call(request).await?;
            let row = |TableSummary { name, dim, rows, shards, bytes }: &TableSummary| {
                [
                    ("table", name.clone()),
                    ("dim", dim.to_string()),
                    ("rows", rows.to_string()),
                    ("shards", shards.to_string()),
                    ("size", DecimalBytes(*bytes).to_string()),
                ]
            };
            output.print_each(&tables, || match tables.is_empty() {
                true => "It has no tables.".into(),
                false => remote::table(tables.iter().map(row)),
            })
        }
        Command::Import { name, table, file, format, words, encoding, replace } => {
            let named = || file.display().to_string();
            let bytes = read_limited(&file, MAX_FILE_BYTES as u64).with_context(named)?;
            let request = request(Method::POST, &name, &table, &[])?.query(&[("format", format)]);
            let request = request.query(&[("encoding", encoding)]);
            let request = request.query(&[("words", words), ("replace", replace)]).body(bytes);
            let done: Imported = remote.call(request).await.with_context(named)?;
            let Imported { version, imported, new, rows, warnings } = &done;
            warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
            output.print(&done, || {
                format!(
                    "Imported {imported} rows, {new} of them new. Version {version} has {rows}."
                )
            })
        }
        Command::Export { name, table, output: path, format, choice } => {
            let format = word(format.unwrap_or_else(|| format_of(&path)));
            let request = request(Method::GET, &name, &table, &["export", &format])?;
            save(remote.send(request.query(&choice)).await?, &path, output).await
        }
        Command::Get { name, table, keys, words, choice } => {
            let request = request(Method::POST, &name, &table, &["lookup"])?.query(&choice);
            let RowList { rows, .. } =
                remote.call(request.json(&json!({ "keys": keys, "words": words }))).await?;
            let line = |Row { key, stored, values }: &Row| {
                let values =
                    Vec::from_iter(values.iter().map(|value| format!("{value:?}"))).join(" ");
                format!(
                    "{}:{values}{}",
                    remote::printable(key),
                    if *stored { "" } else { "  (not stored)" }
                )
            };
            output.print_each(&rows, || Vec::from_iter(rows.iter().map(line)).join("\n"))
        }
    }
}
