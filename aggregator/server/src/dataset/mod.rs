//! Reads examples from a CSV file or from IDX files, through the client's reader, or as arrays.

pub mod arrays;
pub mod idx;

use anyhow::{Result, bail};
use covey_engine::{Dataset, FitOptions, Graph, Port, Values};
use covey_model::data::{Cell, Counts, Dialect, Image, Reader};
use covey_shared::data::Data;
use covey_shared::task::Task;

/// A task's terms for reading.
#[derive(Clone)]
pub struct Terms {
    pub data: Data,
    pub graph: Graph,
    pub options: FitOptions,
}

impl Terms {
    /// For a graph that is frozen already, as a client has it.
    pub fn of(task: &Task, graph: Graph) -> Result<Self> {
        graph.check_runs()?;
        let stated = covey_model::fit_options(&task.train, 0)?;
        let options = FitOptions { freeze: Vec::new(), trainable: Vec::new(), ..stated };
        Ok(Self { data: task.data.clone(), graph, options })
    }
}

pub enum Source {
    Csv {
        bytes: Vec<u8>,
        encoding: Option<String>,
        dialect: Dialect,
    },
    Images(idx::Examples),
    /// A safetensors file.
    Arrays(Vec<u8>),
}

/// Examples of which any may be taken out. Images stay bytes until then, at a quarter of the size.
pub enum Pool {
    Rows(Dataset),
    Images(idx::Examples),
}

impl Source {
    /// With a `column`, this also gives its text in each row.
    pub fn read(self, terms: &Terms, column: Option<&str>) -> Result<(Pool, Vec<String>)> {
        let (bytes, encoding, dialect) = match (self, column) {
            (Self::Csv { bytes, encoding, dialect }, _) => (bytes, encoding, dialect),
            (Self::Images(examples), None) => return Ok((Pool::Images(examples), Vec::new())),
            (Self::Images(_), Some(_)) => bail!("IDX files have no columns to split by"),
            (Self::Arrays(bytes), _) => {
                let (rows, keys) = arrays::read(&bytes, &terms.graph, &terms.options, column)?;
                return Ok((Pool::Rows(rows), keys));
            }
        };
        let mut reader = Reader::new(&terms.data, &terms.graph, Some(&terms.options))?;
        let text = reader.decode(&bytes, encoding.as_deref())?;
        let keys = match column {
            Some(column) => reader.open_csv(&text, dialect)?.read_keyed(column)?,
            None => reader.csv(&text, dialect).map(|()| Vec::new())?,
        };
        let Counts { skipped, filled, unlisted } = reader.counts();
        if skipped > 0 {
            tracing::warn!("skipped {skipped} rows with a missing cell or an unlisted word");
        }
        if filled > 0 {
            tracing::warn!("filled {filled} missing cells");
        }
        if unlisted > 0 {
            tracing::warn!("took {unlisted} unlisted words for the other category");
        }
        Ok((Pool::Rows(reader.finish()?), keys))
    }
}

impl Pool {
    pub fn len(&self, terms: &Terms) -> usize {
        match self {
            Self::Rows(rows) => rows.inputs[0].1.count() / terms.graph.inputs()[0].row_len(),
            Self::Images(examples) => examples.labels.len(),
        }
    }

    pub fn into_dataset(self, terms: &Terms) -> Result<Dataset> {
        match self {
            Self::Rows(rows) => Ok(rows),
            images => images.take(terms, &(0..images.len(terms)).collect::<Vec<_>>()),
        }
    }

    pub fn take(&self, terms: &Terms, rows: &[usize]) -> Result<Dataset> {
        let all = match self {
            Self::Rows(all) => all,
            Self::Images(examples) => return read_images(examples, terms, rows),
        };
        let len = self.len(terms);
        let take = |values: &Values| match values {
            Values::F32(values) => Values::F32(pick(values, len, rows)),
            Values::I32(values) => Values::I32(pick(values, len, rows)),
            Values::I64(values) => Values::I64(pick(values, len, rows)),
        };
        Ok(Dataset {
            inputs: all.inputs.iter().map(|(name, values)| (name.clone(), take(values))).collect(),
            labels: all.labels.as_ref().map(take),
            weights: all.weights.as_ref().map(|weights| pick(weights, len, rows)),
        })
    }
}

/// These rows, of the `len` that `values` holds.
fn pick<T: Copy>(values: &[T], len: usize, rows: &[usize]) -> Vec<T> {
    let width = values.len() / len;
    rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
}

fn read_images(examples: &idx::Examples, terms: &Terms, rows: &[usize]) -> Result<Dataset> {
    let &idx::Examples { height, width, channels, .. } = examples;
    let len = height * width * channels;
    let mut data = terms.data.clone();
    // The files tell what a flat input does not, such as that 600 values are 20 by 30.
    if matches!(terms.graph.inputs(), [Port { row_shape, .. }] if *row_shape == [len]) {
        data.image_shape.get_or_insert([channels, height, width].map(|axis| axis as u32).into());
    }
    let mut reader = Reader::new(&data, &terms.graph, Some(&terms.options))?;
    for &row in rows {
        let image = Image { width, height, channels, pixels: &examples.pixels[row * len..][..len] };
        reader.image(image, Cell::Number(examples.labels[row].into()))?;
    }
    Ok(reader.finish()?)
}
