//! A task's test set. It is kept as the operator's files, so that a new `[data]` can read it anew.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use covey_engine::Dataset;
use covey_model::data::{Dialect, MAX_CSV_BYTES};
use covey_store::Blob;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::dataset::{Source, Terms, idx};

/// The names of its files, in the blob and in a request: a CSV file, or two IDX files.
pub(crate) const CSV: &str = "test";
pub(crate) const IMAGES: &str = "test_images";
pub(crate) const LABELS: &str = "test_labels";

/// Unpacked files, as the byte arrays of a safetensors file.
#[derive(Clone)]
pub struct TestSet(pub Blob);

impl TestSet {
    /// Reads a CSV file, or the test set in a folder of IDX files.
    pub fn read(path: &Path) -> Result<Self> {
        let read = |path: &Path| {
            let named = || format!("`test.data` {}", path.display());
            unpack(path, File::open(path).with_context(named)?).with_context(named)
        };
        if !path.is_dir() {
            return Self::new(&[(CSV, read(path)?)]);
        }
        let [images, labels] = idx::find_set(path, idx::Set::Test).context("`test.data`")?;
        Self::new(&[(IMAGES, read(&images)?), (LABELS, read(&labels)?)])
    }

    pub fn new(files: &[(&str, Vec<u8>)]) -> Result<Self> {
        let views = files
            .iter()
            .map(|(name, bytes)| Ok((name, TensorView::new(Dtype::U8, vec![bytes.len()], bytes)?)));
        Ok(Self(Blob::new(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)))
    }

    pub fn files(&self) -> Result<Vec<(String, &[u8])>> {
        let files = SafeTensors::deserialize(&self.0.bytes)?.tensors();
        Ok(files.into_iter().map(|(name, view)| (name, view.data())).collect())
    }

    pub(crate) fn examples(&self, terms: &Terms) -> Result<Dataset> {
        let files = self.files()?;
        let file = |wanted| files.iter().find(|(name, _)| name == wanted).map(|&(_, bytes)| bytes);
        let source = match [CSV, IMAGES, LABELS].map(file) {
            [Some(csv), None, None] => {
                Source::Csv { bytes: csv.into(), encoding: None, dialect: Dialect::default() }
            }
            [None, Some(images), Some(labels)] => {
                let images = idx::parse(images).context("the images")?;
                let labels = idx::parse(labels).context("the labels")?;
                Source::Images(idx::examples(images, labels, idx::Set::Test)?)
            }
            _ => bail!("a test set is either `{CSV}`, or both `{IMAGES}` and `{LABELS}`"),
        };
        let examples = source.read(terms, None)?.0.into_dataset(terms)?;
        examples.validate(&terms.graph, &terms.options)?;
        Ok(examples)
    }
}

/// One file of a test set, which is gzipped if its name says so.
pub(crate) fn unpack(name: &Path, file: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    idx::unpacked(name, file).take(MAX_CSV_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let limit = MAX_CSV_BYTES >> 20;
    ensure!(bytes.len() <= MAX_CSV_BYTES, "the file is over the limit of {limit} MiB, unpacked");
    Ok(bytes)
}
