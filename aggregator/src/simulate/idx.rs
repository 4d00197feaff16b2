//! Reads a folder of IDX files, gzipped or not, as MNIST and Fashion-MNIST are published.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

const MAX_BYTES: u64 = 4 << 30;
/// Two zero bytes, then the code for unsigned bytes. The number of dimensions follows.
const MAGIC: [u8; 3] = [0, 0, 8];

pub struct Examples {
    pub pixels: Vec<u8>,
    pub row_len: usize,
    pub labels: Vec<u8>,
}

/// The training set and the test set.
pub fn read_folder(folder: &Path) -> Result<(Examples, Examples)> {
    let entries = std::fs::read_dir(folder)
        .with_context(|| format!("--data {} must be a folder of IDX files", folder.display()))?;
    let mut files: Vec<PathBuf> = entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.retain(|path| path.is_file());
    files.sort();
    Ok((read_examples(&files, &["train"])?, read_examples(&files, &["t10k", "test"])?))
}

fn read_examples(files: &[PathBuf], sets: &[&str]) -> Result<Examples> {
    let read = |kind| {
        let path = find(files, sets, kind)?;
        read_file(path).with_context(|| path.display().to_string())
    };
    let ((rows, pixels), (labelled, labels)) = (read("images")?, read("labels")?);
    ensure!(
        rows == labelled && rows == labels.len(),
        "the {} set has {rows} images and {} labels",
        sets[0],
        labels.len()
    );
    Ok(Examples { row_len: pixels.len() / rows, pixels, labels })
}

/// Mirrors spell the names in several ways, and a file often lies beside its own `.gz`.
fn find<'a>(files: &'a [PathBuf], sets: &[&str], kind: &str) -> Result<&'a Path> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let fits = |name: &str| {
        !name.starts_with('.')
            && name.contains(kind)
            && name.contains("idx")
            && sets.iter().any(|set| name.contains(set))
    };
    let mut found = files.iter().filter(|path| fits(&name(path)));
    let first = found
        .next()
        .with_context(|| format!("--data has no file named like {}-{kind}-idx-ubyte", sets[0]))?;
    let stem = |path: &Path| name(path).trim_end_matches(".gz").replace('.', "-");
    if let Some(other) = found.find(|other| stem(other) != stem(first)) {
        bail!("--data has both {} and {}; keep one data set in a folder", name(first), name(other));
    }
    Ok(first)
}

/// The number of rows, and all their values.
fn read_file(path: &Path) -> Result<(usize, Vec<u8>)> {
    let file = File::open(path)?;
    let gzipped = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz"));
    let mut reader: Box<dyn Read> =
        if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut word = || -> Result<[u8; 4]> {
        let mut word = [0; 4];
        reader.read_exact(&mut word).context("cannot read its header")?;
        Ok(word)
    };
    let [magic @ .., rank] = word()?;
    ensure!(magic == MAGIC && rank > 0, "it is not an IDX file of unsigned bytes");
    let shape: Vec<u64> =
        (0..rank).map(|_| Ok(u32::from_be_bytes(word()?).into())).collect::<Result<_>>()?;
    let size = shape.iter().fold(1u64, |size, &dimension| size.saturating_mul(dimension));
    ensure!(
        (1..=MAX_BYTES).contains(&size),
        "its shape {shape:?} is empty, or over the limit of 4 GiB"
    );

    let mut values = Vec::new();
    reader.take(size + 1).read_to_end(&mut values)?;
    ensure!(values.len() as u64 == size, "its length does not match its shape {shape:?}");
    Ok((shape[0] as usize, values))
}
