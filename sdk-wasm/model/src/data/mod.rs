//! Turns CSV files, rows and images into a model's tensors, as a task's `[data]` says.
//!
//! `layout` fits `[data]` to the model, which gives a `field` for each column in use. `table` finds
//! those columns in a header and reads the rows, which `csv` gets from a file. Inside the module an
//! error is a sentence, which the [`Reader`] makes into an [`Error`]. `records` reads the same
//! files, or a table in memory, for a task of statistics.

mod cell;
mod csv;
mod csv_cursor;
mod csv_examples;
mod field;
mod image;
mod layout;
mod number;
#[cfg(not(target_arch = "wasm32"))]
mod records;
mod table;
mod tensors;
mod text;
mod words;

use covey_engine::{Dataset, FitOptions, Graph, Labels};
use covey_shared::data::{Data, Input};
use covey_shared::training::Training;

pub use self::cell::Cell;
pub use self::csv::Dialect;
pub use self::csv_examples::CsvFile;
use self::image::Frame;
pub use self::image::Image;
use self::layout::Layout;
use self::number::Decimal;
#[cfg(not(target_arch = "wasm32"))]
pub use self::records::{Entry, RecordTable, add_records};
use self::table::{Columns, RowPosition};
pub use self::tensors::Counts;
use self::tensors::Tensors;
#[cfg(not(target_arch = "wasm32"))]
pub use self::text::decode;
pub use self::text::{BAD_BYTE, check_text};
use crate::error::Error;

pub const MAX_CSV_BYTES: usize = 256 << 20;

const DATA_KEY: &str = "covey.data";
const TRAIN_KEY: &str = "covey.train";
const VERSION_KEY: &str = "covey.version";

/// Refuses a file by its size, before anything is read.
pub fn check_csv_size(bytes: u64) -> Result<(), Error> {
    if bytes <= MAX_CSV_BYTES as u64 {
        return Ok(());
    }
    let (size, limit) = (bytes.div_ceil(1 << 20), MAX_CSV_BYTES >> 20);
    Err(Error::Data(format!("the CSV file has {size} MiB, and the limit is {limit} MiB")))
}

/// Reads a `[data]` that was downloaded, or that came in a model file.
pub fn parse(json: &[u8]) -> Result<Data, Error> {
    Data::from_json(json).map_err(|error| {
        Error::Data(format!("the task's `[data]` needs a newer version of this client: {error}"))
    })
}

/// Checks what `data` states against the model. What it leaves out may never be needed, because
/// clients can bring arrays.
pub fn check(data: &Data, graph: &Graph, options: &FitOptions) -> Result<(), String> {
    #[cfg(not(target_arch = "wasm32"))]
    decode(&[], data.encoding.as_deref())?;
    let layout = Layout::new(data, graph, Some(options))?;
    if !data.inputs.is_empty() || data.only_input() != Input::default() {
        for feed in layout.feeds()? {
            match &feed.keys.features {
                Some(names) => drop(layout.features(&feed, names)?),
                None if Frame::input(&layout).is_ok() => {}
                None => drop(feed.scalings(&[], &feed.port.row_shape)?),
            }
        }
    }
    if data.image_shape.is_some() {
        Frame::input(&layout)?;
    }
    match layout.training.map(|training| training.labels) {
        Some(_) if data.label.is_some() => layout.labels(layout.label_names()).map(drop),
        Some(Labels::Classes(scored)) => layout.check_classes(scored),
        _ => Ok(()),
    }
}

/// An ONNX file that carries the task's `[data]` and `[train]`, as JSON, and the model's version.
pub fn to_onnx(
    graph: &Graph,
    weights: &[f32],
    data_json: &[u8],
    training: Option<&Training>,
    version: Option<u32>,
) -> Result<Vec<u8>, Error> {
    let (data, version) = (String::from_utf8_lossy(data_json), version.map(|n| n.to_string()));
    let train = training.map(Training::to_json);
    let entries = [
        (DATA_KEY, Some(&*data)),
        (TRAIN_KEY, train.as_deref()),
        (VERSION_KEY, version.as_deref()),
    ];
    Ok(graph.to_onnx_with(weights, &entries)?)
}

/// What [`to_onnx`] wrote. Any other file has the default `[data]`, and no version.
pub fn from_onnx(graph: &Graph) -> (&[u8], Option<u32>) {
    let version = graph.metadata(VERSION_KEY).and_then(|version| version.parse().ok());
    (graph.metadata(DATA_KEY).unwrap_or("{}").as_bytes(), version)
}

/// The `[train]` that [`to_onnx`] wrote, if any.
pub fn training_of(graph: &Graph) -> Result<Option<Training>, Error> {
    graph.metadata(TRAIN_KEY).map(Training::from_json).transpose().map_err(|error| {
        covey_engine::Error::InvalidModel(format!("its `{TRAIN_KEY}` cannot be read ({error})"))
            .into()
    })
}

/// Collects examples. After an error, what it holds is of no use.
pub struct Reader {
    layout: Layout,
    tensors: Tensors,
    /// Worked out for the first image.
    frame: Option<Frame>,
    /// The decimal mark, once a row has shown it.
    shown: Option<char>,
}

impl Reader {
    /// Without `training` it reads for prediction: no labels, and no row may be skipped.
    pub fn new(data: &Data, graph: &Graph, training: Option<&FitOptions>) -> Result<Self, Error> {
        let layout = Layout::new(data, graph, training).map_err(Error::Data)?;
        Ok(Self { tensors: Tensors::new(&layout), layout, frame: None, shown: None })
    }

    /// A file's text. `encoding` overrides the task's.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn decode<'a>(
        &self,
        bytes: &'a [u8],
        encoding: Option<&str>,
    ) -> Result<std::borrow::Cow<'a, str>, Error> {
        let encoding = encoding.or(self.layout.data.encoding.as_deref());
        Ok(decode(bytes, encoding).map_err(Error::Data)?.0)
    }

    /// What `dialect` sets overrides the task's keys.
    pub fn csv(&mut self, text: &str, dialect: Dialect) -> Result<(), Error> {
        let mut file = self.open_csv(text, dialect)?;
        while file.advance()? {}
        Ok(())
    }

    /// Like [`Self::csv`], for a caller who has other things to do between slices of the file.
    pub fn open_csv<'a>(
        &'a mut self,
        text: &'a str,
        dialect: Dialect,
    ) -> Result<CsvFile<'a>, Error> {
        check_csv_size(text.len() as u64)?;
        CsvFile::open(text, dialect, &self.layout, &mut self.tensors).map_err(Error::Data)
    }

    /// Refuses objects with a misspelt key, whose cell would pass for a missing one. `has` takes
    /// a row and an index into `names`.
    pub fn check_keys(
        &self,
        names: &[String],
        count: usize,
        has: &dyn Fn(usize, usize) -> bool,
    ) -> Result<(), Error> {
        if count == 0 {
            return Ok(());
        }
        let columns = Columns::find(&self.layout, names).map_err(Error::Data)?;
        columns.check_keys(names, count, has).map_err(Error::Data)
    }

    /// `cell` takes a row and an index into `names`, and is asked only for the columns in use.
    /// Errors count rows on from earlier calls.
    pub fn rows(
        &mut self,
        names: &[String],
        count: usize,
        cell: &dyn Fn(usize, usize) -> Cell<'static>,
    ) -> Result<(), Error> {
        if count == 0 {
            return Ok(());
        }
        let columns = Columns::find(&self.layout, names).map_err(Error::Data)?;
        let shown = || (0..count).find_map(|row| columns.decimal_mark(&|at| cell(row, at)));
        self.shown = self.shown.or_else(shown);
        let decimal = Decimal::choose(self.layout.data.decimal, || self.shown, true);
        for row in 0..count {
            let place = RowPosition::Item("rows", self.tensors.seen());
            let read = columns.read(&|at| cell(row, at), decimal, &mut self.tensors);
            read.map_err(|fault| Error::Data(fault.at(place)))?;
        }
        Ok(())
    }

    /// The label is a class's name or a number. Prediction ignores it.
    pub fn image(&mut self, image: Image, label: Cell) -> Result<(), Error> {
        let frame = match &mut self.frame {
            Some(frame) => frame,
            empty => empty.insert(Frame::new(&self.layout).map_err(Error::Data)?),
        };
        let place = RowPosition::Item("images", self.tensors.seen());
        frame.read(image, &label, &mut self.tensors).map_err(|fault| Error::Data(fault.at(place)))
    }

    pub fn counts(&self) -> Counts {
        self.tensors.counts
    }

    pub fn finish(self) -> Result<Dataset, Error> {
        self.tensors.finish(&self.layout).map_err(Error::Data)
    }
}
