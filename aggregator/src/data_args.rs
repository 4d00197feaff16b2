//! What `--data` names, a CSV file or a folder of IDX files, and how to read it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use covey_model::data::{Dialect, check_csv_size};
use covey_server::dataset::{Source, idx};

#[derive(clap::Args)]
#[group(id = "source")]
pub struct DataArgs {
    /// A CSV file, or a folder of IDX files, gzipped or not
    #[arg(long, value_name = "PATH")]
    pub data: PathBuf,
    /// What separates the CSV file's cells [default: the task's, or found from the header]
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    delimiter: Option<char>,
    /// The CSV file's decimal mark [default: the task's, or found from the numbers]
    #[arg(long, value_name = "CHAR")]
    decimal: Option<char>,
    /// The CSV file's encoding, if it has no byte-order mark [default: the task's, or utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
}

fn parse_delimiter(text: &str) -> Result<char> {
    Ok(if matches!(text, "tab" | "\\t") { '\t' } else { text.parse()? })
}

impl DataArgs {
    /// Of a folder, this reads the given set.
    pub fn open(&self, path: &Path, set: idx::Set) -> Result<Source> {
        if path.is_dir() {
            return idx::read_set(path, set).map(Source::Images);
        }
        let named = || path.display().to_string();
        check_csv_size(path.metadata().with_context(named)?.len()).with_context(named)?;
        let dialect = Dialect { delimiter: self.delimiter, decimal: self.decimal };
        let bytes = std::fs::read(path).with_context(named)?;
        Ok(Source::Csv { bytes, encoding: self.encoding.clone(), dialect })
    }
}
