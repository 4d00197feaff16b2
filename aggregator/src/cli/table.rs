//! `covey table`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use covey_server::admin::replies::{Imported, Row, TableSummary};
use covey_server::table::Format;
use indicatif::DecimalBytes;

use super::cells;
use super::model::print_saved;
use super::remote::Remote;
use crate::admin::{Choice, Import};
use crate::output::{Output, printable};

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
        #[command(flatten)]
        import: Import,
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

pub async fn run(Args { remote, command }: Args, output: Output) -> Result<()> {
    let admin = remote.admin()?;
    match command {
        Command::List { name, choice } => {
            let tables = admin.tables(&name, &choice).await?;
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
                false => cells::table(tables.iter().map(row)),
            })
        }
        Command::Import { name, table, file, import } => {
            let done = admin.import_rows(&name, &table, &file, &import).await?;
            let Imported { version, imported, new, rows, warnings } = &done;
            warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
            output.print(&done, || {
                format!(
                    "Imported {imported} rows, {new} of them new. Version {version} has {rows}."
                )
            })
        }
        Command::Export { name, table, output: path, format, choice } => {
            print_saved(&admin.export_rows(&name, &table, &path, format, &choice).await?, output)
        }
        Command::Get { name, table, keys, words, choice } => {
            let rows = admin.get_rows(&name, &table, &keys, words, &choice).await?;
            let line = |Row { key, stored, values }: &Row| {
                let values =
                    Vec::from_iter(values.iter().map(|value| format!("{value:?}"))).join(" ");
                format!(
                    "{}:{values}{}",
                    printable(key),
                    if *stored { "" } else { "  (not stored)" }
                )
            };
            output.print_each(&rows, || Vec::from_iter(rows.iter().map(line)).join("\n"))
        }
    }
}
