//! Holds a safetensors file's tensor in an ONNX tensor, bit for bit.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::proto;
use crate::error::{Result, invalid};

/// With ONNX's number for each.
const DTYPES: [(Dtype, i32); 13] = [
    (Dtype::F32, proto::FLOAT),
    (Dtype::U8, proto::UINT8),
    (Dtype::I8, proto::INT8),
    (Dtype::U16, 4),
    (Dtype::I16, proto::INT16),
    (Dtype::I32, proto::INT32),
    (Dtype::I64, proto::INT64),
    (Dtype::BOOL, proto::BOOL),
    (Dtype::F16, 10),
    (Dtype::F64, proto::DOUBLE),
    (Dtype::U32, 12),
    (Dtype::U64, 13),
    (Dtype::BF16, 16),
];

/// `None` for a type that Covey cannot compute with, such as a complex one.
pub fn to_onnx(dtype: Dtype) -> Option<i32> {
    DTYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
}

/// The tensor's shape, of any rank, and its number of values.
pub fn shape(tensor: &proto::Tensor) -> Result<(Vec<usize>, usize)> {
    let read = || {
        let shape: Vec<usize> =
            tensor.dims.iter().map(|&len| len.try_into().ok()).collect::<Option<_>>()?;
        let len = shape.iter().try_fold(1usize, |all, &len| all.checked_mul(len))?;
        Some((shape, len))
    };
    read().ok_or_else(|| invalid!("{:?} has the impossible shape {:?}", tensor.name, tensor.dims))
}

pub fn view(tensor: &proto::Tensor) -> Result<TensorView<'_>> {
    let (shape, len) = shape(tensor)?;
    let bytes = &tensor.raw_data;
    let dtype = DTYPES.iter().find(|pair| pair.1 == tensor.data_type).map(|pair| pair.0);
    dtype
        .filter(|dtype| len.checked_mul(dtype.bitsize() / 8) == Some(bytes.len()))
        .and_then(|dtype| TensorView::new(dtype, shape, bytes).ok())
        .ok_or_else(|| invalid!("the values of {:?} do not fit its type and shape", tensor.name))
}
