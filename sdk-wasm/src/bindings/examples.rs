//! Reads what `js/examples.ts` feeds into tensors.

use std::time::Duration;

use covey_client::platform::js::field;
use covey_client::platform::{Platform, System};
use covey_engine::{Dataset, FitOptions, Graph, Values};
use covey_model::data::{self, Cell, Counts, Dialect, Image, Reader};
use js_sys::{Array, BigInt64Array, Float32Array, Function, Int32Array, Uint8Array};
use wasm_bindgen::prelude::*;
use web_time::Instant;

use super::convert::{call, call_with};
use crate::error::Error;

const SLICE: Duration = Duration::from_millis(30);
const ROWS_AT_ONCE: u32 = 4096;

/// `table` is the task's `[data]`, which arrays do not need. Prediction has no `training`.
pub async fn read(
    feed: &Function,
    graph: &Graph,
    table: &[u8],
    training: Option<&FitOptions>,
) -> Result<(Dataset, Counts), Error> {
    let heading = call(feed).await?;
    let kind = field(&heading, "kind");
    if kind == "tensors" {
        return Ok((tensors(&heading), Counts::default()));
    }
    let table = data::parse(table)?;
    let mut reader = Reader::new(&table, graph, training)?;
    let mut pace = Pace::new();
    if kind == "csv" {
        csv(feed, &heading, table.encoding.as_deref(), &mut reader, &mut pace).await?;
    } else if kind == "rows" {
        rows(&call(feed).await?, &mut reader, &mut pace).await?;
    } else {
        images(feed, &mut reader, &mut pace).await?;
    }
    let counts = reader.counts();
    Ok((reader.finish()?, counts))
}

/// Gives heartbeats and a stop their turn during a long read.
pub struct Pace(Instant);

impl Pace {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub async fn breathe(&mut self) {
        if self.0.elapsed() >= SLICE {
            System.sleep(Duration::ZERO).await;
            self.0 = Instant::now();
        }
    }
}

fn count(object: &JsValue, name: &str) -> usize {
    field(object, name).as_f64().unwrap_or(0.0) as usize
}

/// Tells the feed the task's `encoding`, and gets the file as UTF-8.
async fn csv(
    feed: &Function,
    heading: &JsValue,
    encoding: Option<&str>,
    reader: &mut Reader,
    pace: &mut Pace,
) -> Result<(), Error> {
    let mut bytes = Vec::with_capacity(count(heading, "size"));
    while let Ok(piece) = call_with(feed, encoding.into()).await?.dyn_into::<Uint8Array>() {
        // The size of text is known only once it is encoded.
        data::check_csv_size(bytes.len() as u64 + u64::from(piece.length()))?;
        bytes.extend(piece.to_vec());
        pace.breathe().await;
    }
    let character = |name| field(heading, name).as_string()?.chars().next();
    let dialect = Dialect { delimiter: character("delimiter"), decimal: character("decimal") };
    let text = str::from_utf8(&bytes).expect("a TextEncoder wrote it");
    let mut file = reader.open_csv(text, dialect)?;
    while file.advance()? {
        pace.breathe().await;
    }
    Ok(())
}

fn cell(value: JsValue) -> Cell<'static> {
    let text = || value.as_string().map_or(Cell::Missing, |text| Cell::Text(text.into()));
    value.as_f64().map_or_else(text, Cell::Number)
}

async fn rows(table: &JsValue, reader: &mut Reader, pace: &mut Pace) -> Result<(), Error> {
    let list = |name| field(table, name).unchecked_into::<Array>();
    let names: Vec<String> = list("names").iter().filter_map(|name| name.as_string()).collect();
    let rows = list("rows");
    // A key that an object lacks is a hole in its row.
    let has = |row: usize, column: usize| JsValue::from(column as u32).js_in(&rows.get(row as u32));
    reader.check_keys(&names, rows.length() as usize, &has)?;
    for start in (0..rows.length()).step_by(ROWS_AT_ONCE as usize) {
        let at = |row: usize, column: usize| {
            cell(rows.get(start + row as u32).unchecked_into::<Array>().get(column as u32))
        };
        reader.rows(&names, ROWS_AT_ONCE.min(rows.length() - start) as usize, &at)?;
        pace.breathe().await;
    }
    Ok(())
}

async fn images(feed: &Function, reader: &mut Reader, pace: &mut Pace) -> Result<(), Error> {
    loop {
        let image = call(feed).await?;
        let Some(pixels) = field(&image, "data").dyn_ref().map(Uint8Array::to_vec) else {
            return Ok(());
        };
        let (width, height) = (count(&image, "width"), count(&image, "height"));
        let channels = pixels.len().checked_div(width.saturating_mul(height)).unwrap_or(0);
        let label = cell(field(&image, "label"));
        reader.image(Image { width, height, channels, pixels: &pixels }, label)?;
        pace.breathe().await;
    }
}

fn tensors(heading: &JsValue) -> Dataset {
    let input = |each| {
        (field(&each, "name").as_string().unwrap_or_default(), values(field(&each, "values")))
    };
    let optional = |name| Some(field(heading, name)).filter(JsValue::is_object);
    Dataset {
        inputs: Array::from(&field(heading, "inputs")).into_iter().map(input).collect(),
        labels: optional("labels").map(values),
        weights: optional("weights").map(|weights| Float32Array::new(&weights).to_vec()),
    }
}

fn values(array: JsValue) -> Values {
    if let Some(wide) = array.dyn_ref::<BigInt64Array>() {
        return Values::I64(wide.to_vec());
    }
    match array.dyn_into::<Int32Array>() {
        Ok(integers) => Values::I32(integers.to_vec()),
        Err(floats) => Values::F32(floats.unchecked_into::<Float32Array>().to_vec()),
    }
}
