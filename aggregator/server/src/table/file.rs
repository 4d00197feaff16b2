//! The files in which a table's rows come and go.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use covey_model::state_dict::float_values;
use covey_shared::table::Table;
use covey_shared::weights;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::format::{Format, Reading};
use super::text;

const KEYS: &str = "keys";
const VALUES: &str = "values";

/// `name` finds the table in a whole model's file.
pub fn read(
    bytes: &[u8],
    (name, dim): (&str, usize),
    reading: Reading,
) -> Result<BTreeMap<u64, Vec<f32>>> {
    let rows = match (reading.format, SafeTensors::deserialize(bytes)) {
        (None | Some(Format::Safetensors), Ok(file)) => {
            ensure!(!reading.words, "a safetensors file has no words to hash");
            read_tensors(&file, name, dim)?
        }
        (Some(Format::Safetensors), Err(error)) => {
            bail!("it is not a whole safetensors file ({error})")
        }
        _ => text::read(bytes, dim, reading)?,
    };
    ensure!(!rows.is_empty(), "the file has no rows");
    Ok(rows)
}

fn read_tensors(file: &SafeTensors, name: &str, dim: usize) -> Result<BTreeMap<u64, Vec<f32>>> {
    let others = Vec::from_iter(file.names().into_iter().filter(|&each| each != KEYS));
    let only = if let [only] = others[..] { only } else { VALUES };
    let names = [name, &format!("{name}.weight"), only];
    let matrix = names.iter().find_map(|name| file.tensor(name).ok());
    let matrix =
        matrix.with_context(|| format!("the file has no tensor {name:?} or {VALUES:?}"))?;
    let shape = matrix.shape();
    ensure!(
        shape.len() == 2 && shape[1] == dim,
        "the rows have the shape {shape:?}, and the table's have {dim} values"
    );
    let keys: Vec<u64> = match file.tensor(KEYS).map(|keys| (keys.dtype(), keys.data())) {
        Err(_) => (0..shape[0] as u64).collect(),
        Ok((Dtype::I64 | Dtype::U64, bytes)) => {
            bytes.as_chunks().0.iter().map(|&key| u64::from_le_bytes(key)).collect()
        }
        Ok((Dtype::I32, bytes)) => {
            bytes.as_chunks().0.iter().map(|&key| i32::from_le_bytes(key) as u64).collect()
        }
        Ok((other, _)) => bail!("{KEYS:?} has the type {other}, and must be int64"),
    };
    ensure!(keys.len() == shape[0], "the file has {} keys and {} rows", keys.len(), shape[0]);
    let mut rows = BTreeMap::new();
    for (at, (key, row)) in keys.into_iter().zip(float_values(&matrix)?.chunks(dim)).enumerate() {
        ensure!(row.iter().all(|value| value.is_finite()), "row {at} has NaN or infinite values");
        ensure!(rows.insert(key, row.to_vec()).is_none(), "row {at} repeats the key {key}");
    }
    Ok(rows)
}

/// From the blobs of the table's shards. Text has the fewest digits that give each value back.
pub fn write(table: &Table, shards: &[Bytes], format: Format) -> Result<Vec<u8>> {
    let shards =
        shards.iter().map(|blob| blob.split_at(blob.len() / table.row_bytes() * size_of::<u64>()));
    let (rows, dim) = (table.rows() as usize, table.dim);
    let (mut text, separator) = match format {
        Format::Text => (String::new(), ':'),
        Format::Word2vec => (format!("{rows} {dim}\n"), ' '),
        Format::Safetensors => {
            let (keys, values): (Vec<&[u8]>, Vec<&[u8]>) = shards.unzip();
            let (keys, values) = (keys.concat(), values.concat());
            let keys = TensorView::new(Dtype::I64, vec![rows], &keys)?;
            let values = TensorView::new(Dtype::F32, vec![rows, dim], &values)?;
            return Ok(safetensors::serialize([(KEYS, keys), (VALUES, values)], None)?);
        }
    };
    for (keys, values) in shards {
        for (&key, row) in keys.as_chunks().0.iter().zip(weights::from_bytes(values).chunks(dim)) {
            write!(text, "{}", u64::from_le_bytes(key))?;
            for (at, value) in row.iter().enumerate() {
                write!(text, "{}{value:?}", if at == 0 { separator } else { ' ' })?;
            }
            text.push('\n');
        }
    }
    Ok(text.into_bytes())
}
