//! The way back to PyTorch: a model's tensors as its `state_dict` has them.

use std::collections::HashMap;

use super::Graph;
use crate::error::{Error, invalid};
use crate::onnx::proto;
use crate::onnx::roles::{self, Role};
use crate::onnx::tensor::{Data, Known};

#[derive(Clone, Debug, PartialEq)]
pub struct StateTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: StateValues,
    /// Its place among [`Graph::parameters`], if it is one of them under any of its names.
    pub parameter: Option<usize>,
}

/// Row-major.
#[derive(Clone, Debug, PartialEq)]
pub enum StateValues {
    F32(Vec<f32>),
    /// Only in a model with no graph, for a tensor that does not train.
    #[cfg(not(target_arch = "wasm32"))]
    F64(Vec<f64>),
    /// Integers of any width. An unsigned one of 64 bits wraps.
    I64(Vec<i64>),
    Bool(Vec<bool>),
}

#[cfg(not(target_arch = "wasm32"))]
impl StateValues {
    /// The values of a safetensors file's tensor, with no rounding.
    pub fn of(name: &str, view: &safetensors::tensor::TensorView) -> Result<Self, Error> {
        use half::{bf16, f16};
        use safetensors::Dtype;

        fn each<T, const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().map(|&bytes| read(bytes)).collect()
        }
        let bytes = view.data();
        Ok(match view.dtype() {
            Dtype::F32 => Self::F32(each(bytes, f32::from_le_bytes)),
            Dtype::F16 => Self::F32(each(bytes, |b| f16::from_le_bytes(b).into())),
            Dtype::BF16 => Self::F32(each(bytes, |b| bf16::from_le_bytes(b).into())),
            Dtype::F64 => Self::F64(each(bytes, f64::from_le_bytes)),
            Dtype::I64 | Dtype::U64 => Self::I64(each(bytes, i64::from_le_bytes)),
            Dtype::I32 => Self::I64(each(bytes, |b| i32::from_le_bytes(b).into())),
            Dtype::U32 => Self::I64(each(bytes, |b| u32::from_le_bytes(b).into())),
            Dtype::I16 => Self::I64(each(bytes, |b| i16::from_le_bytes(b).into())),
            Dtype::U16 => Self::I64(each(bytes, |b| u16::from_le_bytes(b).into())),
            Dtype::I8 => Self::I64(each(bytes, |b| i8::from_le_bytes(b).into())),
            Dtype::U8 => Self::I64(each(bytes, |[byte]| byte.into())),
            Dtype::BOOL => Self::Bool(each(bytes, |[byte]| byte != 0)),
            Dtype::C64 => {
                return Err(invalid!(
                    "{name:?} is complex; hold it as torch.view_as_real gives it"
                ));
            }
            other => {
                return Err(invalid!("{name:?} has the type {other}; save the model in float32"));
            }
        })
    }

    /// `None` for integers and booleans.
    pub fn into_floats(self) -> Option<Vec<f32>> {
        match self {
            Self::F32(values) => Some(values),
            Self::F64(values) => Some(values.into_iter().map(|value| value as f32).collect()),
            Self::I64(_) | Self::Bool(_) => None,
        }
    }
}

impl Graph {
    /// What `load_state_dict` wants, as far as the file tells: these weights, the frozen tensors,
    /// the buffers, and a tied parameter under each of its names. A `num_batches_tracked` is 0
    /// unless the file holds it.
    pub fn state(&self, weights: &[f32]) -> Result<Vec<StateTensor>, Error> {
        self.check_weights(weights)?;
        let graph = &self.0.source.model.graph;
        let trained: HashMap<&str, usize> =
            (self.parameters().iter().map(|one| &one.name[..])).zip(0..).collect();
        let stored: HashMap<&str, usize> =
            (graph.initializer.iter().map(|one| &one.name[..])).zip(0..).collect();
        let (mut state, mut total) = (Vec::new(), 0);
        for (name, role) in roles::read(graph) {
            let own = if let Role::Tied(other) = &role { other } else { name };
            let (shape, values) = match (trained.get(own), stored.get(own)) {
                (Some(&at), _) => {
                    let parameter = &self.parameters()[at];
                    (
                        parameter.shape.clone(),
                        StateValues::F32(weights[parameter.range.clone()].to_vec()),
                    )
                }
                #[cfg(not(target_arch = "wasm32"))]
                (_, Some(&at)) if !self.can_run() => {
                    let view = crate::onnx::dtype::view(&graph.initializer[at])?;
                    (view.shape().into(), StateValues::of(own, &view)?)
                }
                (_, Some(&at)) => values(&graph.initializer[at])?,
                _ if role == Role::Counter => (Vec::new(), StateValues::I64(vec![0])),
                _ => return Err(invalid!("it names \"{own}\" but does not hold it")),
            };
            total += shape.iter().product::<usize>();
            if total > crate::limits::VALUES {
                return Err(invalid!(
                    "its state is past the limit of {} values",
                    crate::limits::VALUES
                ));
            }
            let parameter = trained.get(own).copied();
            state.push(StateTensor { name: name.into(), shape, values, parameter });
        }
        Ok(state)
    }
}

fn values(tensor: &proto::Tensor) -> Result<(Vec<usize>, StateValues), Error> {
    let Known { shape, data } = Known::read(tensor)?;
    let values = match data {
        Data::Floats(values) => StateValues::F32(values.to_vec()),
        Data::Ints(values) if tensor.data_type == proto::BOOL => {
            StateValues::Bool(values.iter().map(|&value| value != 0).collect())
        }
        Data::Ints(values) => StateValues::I64(values.to_vec()),
    };
    Ok((shape, values))
}
