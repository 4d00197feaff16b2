//! What `--data` names, a CSV file, a file of arrays or a folder of IDX files, and how to read it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use covey_model::data::{Dialect, check_csv_size};
use covey_server::dataset::{Source, arrays, idx};

#[derive(clap::Args)]
#[group(id = "source")]
pub struct DataArgs {
    /// A CSV file, a safetensors file of arrays, or a folder of IDX files, gzipped or not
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
        self.open_file(path).with_context(|| path.display().to_string())
    }

    fn open_file(&self, path: &Path) -> Result<Source> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        let size = file.metadata()?.len();
        file.by_ref().take(arrays::START).read_to_end(&mut bytes)?;
        if arrays::is_start(&bytes) || path.extension().is_some_and(|own| own == "safetensors") {
            let limit = arrays::MAX_BYTES >> 30;
            ensure!(size <= arrays::MAX_BYTES, "the arrays are over the limit of {limit} GiB");
            file.read_to_end(&mut bytes)?;
            return Ok(Source::Arrays(bytes));
        }
        check_csv_size(size)?;
        file.read_to_end(&mut bytes)?;
        let dialect = Dialect { delimiter: self.delimiter, decimal: self.decimal };
        Ok(Source::Csv { bytes, encoding: self.encoding.clone(), dialect })
    }
}
