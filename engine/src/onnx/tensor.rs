//! Tensors whose values are known before the model runs, and how to read them from a file.

use std::sync::Arc;

use super::proto;
use crate::error::{Result, ensure, invalid};
use crate::limits;

#[derive(Clone)]
pub struct Known {
    pub shape: Vec<usize>,
    pub data: Data,
}

#[derive(Clone)]
pub enum Data {
    Floats(Arc<[f32]>),
    /// Integers of any width, and booleans as 0 and 1.
    Ints(Arc<[i64]>),
}

impl Known {
    pub fn floats(shape: Vec<usize>, values: Vec<f32>) -> Self {
        Self { shape, data: Data::Floats(values.into()) }
    }

    pub fn ints(shape: Vec<usize>, values: Vec<i64>) -> Self {
        Self { shape, data: Data::Ints(values.into()) }
    }

    pub fn read(tensor: &proto::Tensor) -> Result<Self> {
        let name = &tensor.name;
        let shape = limits::shape(&tensor.dims)?;
        let (raw, listed) = (&tensor.raw_data, &tensor.int32_data);
        let small = |values: Vec<i32>| {
            Self::ints(shape.clone(), values.into_iter().map(i64::from).collect())
        };
        let known = match tensor.data_type {
            proto::FLOAT => {
                Self::floats(shape, either(raw, f32::from_le_bytes, &tensor.float_data))
            }
            proto::DOUBLE => {
                let values = either(raw, f64::from_le_bytes, &tensor.double_data);
                Self::floats(shape, values.into_iter().map(|value| value as f32).collect())
            }
            proto::INT64 => Self::ints(shape, either(raw, i64::from_le_bytes, &tensor.int64_data)),
            proto::INT32 => small(either(raw, i32::from_le_bytes, listed)),
            proto::INT16 => small(either(raw, |bytes| i16::from_le_bytes(bytes).into(), listed)),
            proto::INT8 => small(either(raw, |bytes| i8::from_le_bytes(bytes).into(), listed)),
            proto::UINT8 | proto::BOOL => small(either(raw, |[byte]| byte.into(), listed)),
            other => {
                return Err(invalid!(
                    "tensor \"{name}\" has ONNX element type {other}; export the model in float32"
                ));
            }
        };
        let found = match &known.data {
            Data::Floats(values) => values.len(),
            Data::Ints(values) => values.len(),
        };
        let shape = &known.shape;
        ensure!(found == known.len(), "tensor \"{name}\" of shape {shape:?} has {found} values");
        Ok(known)
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number that fills it, unless it is too large to look through.
    pub fn uniform(&self) -> Option<f32> {
        match &self.data {
            _ if !(1..=limits::FOLDED_AT_ONCE).contains(&self.len()) => None,
            Data::Floats(all) => {
                all.iter().all(|x| x.to_bits() == all[0].to_bits()).then(|| all[0])
            }
            Data::Ints(all) => all.iter().all(|&x| x == all[0]).then(|| all[0] as f32),
        }
    }

    /// A tensor of `shape` whose value at each position is this one's at `source(position)`.
    pub fn pick(&self, shape: Vec<usize>, source: &dyn Fn(usize) -> usize) -> Self {
        let positions = (0..shape.iter().product()).map(source);
        let data = match &self.data {
            Data::Floats(values) => Data::Floats(positions.map(|at| values[at]).collect()),
            Data::Ints(values) => Data::Ints(positions.map(|at| values[at]).collect()),
        };
        Self { shape, data }
    }

    /// Repeats the values over `shape`, to which this tensor's own shape must broadcast.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        self.pick(shape.to_vec(), &|mut position| {
            let (mut source, mut stride) = (0, 1);
            for (&own, &len) in self.shape.iter().rev().zip(shape.iter().rev()) {
                source += position % len % own * stride;
                position /= len;
                stride *= own;
            }
            source
        })
    }
}

/// The values of a float tensor.
pub fn floats(tensor: &proto::Tensor) -> Result<Arc<[f32]>> {
    match Known::read(tensor)?.data {
        Data::Floats(values) => Ok(values),
        Data::Ints(_) => Err(invalid!("tensor \"{}\" is not float32", tensor.name)),
    }
}

pub fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// ONNX keeps values either as little-endian bytes or in a typed list.
fn either<T: Copy, const N: usize>(raw: &[u8], parse: fn([u8; N]) -> T, listed: &[T]) -> Vec<T> {
    if raw.is_empty() {
        return listed.to_vec();
    }
    raw.as_chunks().0.iter().map(|&bytes| parse(bytes)).collect()
}
