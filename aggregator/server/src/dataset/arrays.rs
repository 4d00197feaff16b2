//! Reads examples that are ready for the model from a safetensors file. `[data]` does not apply.

use std::convert::identity;

use anyhow::{Context, Result, bail, ensure};
use covey_engine::{Dataset, FitOptions, Graph, Labels, Port, Values};
use covey_model::state_dict::float_values;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub const MAX_BYTES: u64 = 4 << 30;
/// How many of a file's bytes [`is_start`] needs.
pub const START: u64 = 9;

/// Stands for the name of a model's only input.
const ONLY_INPUT: &str = "x";
const LABELS: [&str; 2] = ["labels", "y"];
const WEIGHTS: &str = "weights";

/// Whether a file begins as safetensors does, with a length and then JSON. No text does.
pub fn is_start(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

/// With a `column`, this also gives that array's number for each row, as text.
pub fn read(
    bytes: &[u8],
    graph: &Graph,
    options: &FitOptions,
    column: Option<&str>,
) -> Result<(Dataset, Vec<String>)> {
    let file = SafeTensors::deserialize(bytes).context("it is not a whole safetensors file")?;
    let mut arrays = file.tensors();
    arrays.sort_by(|a, b| a.0.cmp(&b.0));
    let listed = Vec::from_iter(arrays.iter().map(|(name, _)| format!("{name:?}"))).join(", ");
    let owners = column.map(|name| {
        let view = file.tensor(name).ok().map(|view| Array { name: name.into(), view });
        view.with_context(|| format!("there is no array {name:?} to split by among {listed}"))
    });
    let mut take = |names: &[&str]| {
        let at = names.iter().find_map(|name| arrays.iter().position(|(own, _)| own == name))?;
        let (name, view) = arrays.remove(at);
        Some(Array { name, view })
    };

    let (ports, mut given) = (graph.inputs(), Vec::new());
    for Port { name, .. } in ports {
        let found = if ports.len() == 1 { take(&[name, ONLY_INPUT]) } else { take(&[name]) };
        given.push(found.with_context(|| {
            let all =
                Vec::from_iter(ports.iter().map(|port| format!("{:?}", port.name))).join(", ");
            format!(
                "there is no array for the input {name:?} among {listed}; the model takes {all}"
            )
        })?);
    }
    let first = given.first().context("the model has no input")?;
    let rows = first.view.shape().first().copied().unwrap_or(1);
    let fitted = |array: Array<'_>, row_shape: &[usize]| {
        array.check_shape(rows, row_shape)?;
        array.floats()
    };

    let mut inputs = Vec::new();
    for (at, (port, array)) in ports.iter().zip(&given).enumerate() {
        array.check_shape(rows, &port.row_shape)?;
        let values = match graph.takes_keys(at) {
            true => Values::I64(array.integers(identity)?),
            false => Values::F32(array.floats()?),
        };
        inputs.push((port.name.clone(), values));
    }
    let labels = match (graph.labels(options)?, take(&LABELS)) {
        ((Labels::Unused, _), _) => None,
        ((_, per_row), Some(labels)) => Some(Values::F32(fitted(labels, &[per_row])?)),
        (_, None) => {
            bail!("the loss needs labels, and there is no \"y\" or \"labels\" among {listed}")
        }
    };
    let weights = take(&[WEIGHTS]).map(|weights| fitted(weights, &[])).transpose()?;
    let keys = owners.transpose()?.map(|owners| {
        owners.check_shape(rows, &[])?;
        owners.integers(|owner| owner.to_string())
    });
    for (name, _) in arrays.iter().filter(|(name, _)| Some(name.as_str()) != column) {
        tracing::warn!("the array {name:?} is not used");
    }
    let dataset = Dataset { inputs, labels, weights };
    validate(&dataset, graph, options)?;
    Ok((dataset, keys.transpose()?.unwrap_or_default()))
}

/// Any integer is a key, so the engine sees zeros in their place.
fn validate(dataset: &Dataset, graph: &Graph, options: &FitOptions) -> Result<()> {
    if graph.tables().is_empty() {
        return Ok(dataset.validate(graph, options).map(drop)?);
    }
    let mut copy = dataset.clone();
    for (_, values) in &mut copy.inputs {
        if let Values::I64(keys) = values {
            keys.fill(0);
        }
    }
    Ok(copy.validate(&graph.with_rows(2)?, options).map(drop)?)
}

struct Array<'a> {
    name: String,
    view: TensorView<'a>,
}

impl Array<'_> {
    /// A row may be flat on either side, and axes of 1 do not count. Any other shape of the same
    /// size, as with the channels last, would be read in the wrong order.
    fn check_shape(&self, rows: usize, row_shape: &[usize]) -> Result<()> {
        let (name, shape) = (&self.name, self.view.shape());
        let long = |axes: &[usize]| Vec::from_iter(axes.iter().copied().filter(|&axis| axis != 1));
        let size = |axes: &[usize]| axes.iter().copied().fold(1, usize::saturating_mul);
        let fits = shape.split_first().is_some_and(|(&count, own)| {
            let (own, wanted) = (long(own), long(row_shape));
            let is_flat = own.len().min(wanted.len()) <= 1;
            count == rows && (own == wanted || is_flat && size(&own) == size(&wanted))
        });
        let wanted = [&[rows][..], if row_shape == [1] { &[] } else { row_shape }].concat();
        ensure!(fits, "{name:?} has the shape {shape:?}, and the model needs {wanted:?}");
        Ok(())
    }

    fn floats(&self) -> Result<Vec<f32>> {
        match self.view.dtype() {
            Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 => float_values(&self.view),
            _ => self.integers(|value| value as f32),
        }
    }

    fn integers<T>(&self, to: impl Fn(i64) -> T) -> Result<Vec<T>> {
        let dtype = self.view.dtype();
        let is_signed = match dtype {
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => true,
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => false,
            _ => bail!("{:?} holds {dtype}, and must hold integers", self.name),
        };
        let read = |bytes: &[u8]| {
            let is_negative = is_signed && bytes.last().is_some_and(|&high| high >= 0x80);
            bytes
                .iter()
                .rev()
                .fold(-i64::from(is_negative), |all, &byte| all << 8 | i64::from(byte))
        };
        Ok(self.view.data().chunks(dtype.bitsize() / 8).map(read).map(to).collect())
    }
}
