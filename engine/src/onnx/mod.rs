//! Reads ONNX files, within the limits, and finds their inputs.

pub mod build;
#[cfg(not(target_arch = "wasm32"))]
pub mod dtype;
pub mod external;
pub mod formulas;
pub mod notes;
pub mod proto;
pub mod refusals;
pub mod roles;
pub mod tensor;
pub mod tidy;
pub mod weights;

use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use crate::error::{Result, ensure, invalid};
use crate::{Element, Port, limits};

/// The export that keeps every parameter as it is in PyTorch and bakes in no batch size, for
/// error messages.
pub const EXPORT_LINE: &str = concat!(
    r#"torch.onnx.export(model, (x,), "model.onnx", optimize=False, external_data=False, "#,
    r#"dynamic_shapes=({0: "N"},))"#
);
/// Follows [`EXPORT_LINE`] where the batch size is the trouble.
pub const DYNAMIC_ADVICE: &str =
    "from an example of two rows and with one entry in dynamic_shapes for each input";

pub const NO_GRAPH: &str = "the task has no graph, so only Python clients can run its model";

/// The `producer_name` of a stored model with no graph.
#[cfg(not(target_arch = "wasm32"))]
pub const TENSORS_PRODUCER: &str = "covey.tensors";

/// Whether a stored model has no graph. Such a model has no `ir_version`, which is field 1, and so
/// begins with field 2, its `producer_name`.
pub fn is_tensors(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x12\x0dcovey.tensors")
}

pub fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// Any model, with a graph or without.
pub fn parse(bytes: &[u8]) -> Result<proto::Model> {
    let mut fields = 0;
    // Whatever stops the count early stops the decoder at the same place, with a better message.
    count_fields(bytes, Part::Model, &mut fields);
    ensure!(fields <= limits::FIELDS, "the file has more than {} fields", limits::FIELDS);
    proto::Model::decode(bytes)
        .map_err(|cause| invalid!("it is not an ONNX file, or is cut short ({cause})"))
}

pub fn decode(bytes: &[u8]) -> Result<proto::Model> {
    let limit = limits::FILE_BYTES;
    ensure!(bytes.len() <= limit, "the file is past the limit of {limit} bytes");
    ensure!(!is_tensors(bytes), "{NO_GRAPH}");
    let mut model = parse(bytes)?;
    let graph = &model.graph;
    ensure!(!graph.output.is_empty(), "it is not an ONNX file, or its graph has no output");
    ensure!(graph.node.len() <= limits::NODES, "it has more than {} nodes", limits::NODES);
    model.opset_import.retain(|opset| is_standard(&opset.domain));
    let version = model.opset_import.first().map_or(0, |opset| opset.version);
    ensure!((13..=23).contains(&version), "its opset is {version}, and Covey reads 13 to 23");
    Ok(model)
}

/// The messages of [`proto`], as far as they differ in which fields hold other messages.
#[derive(Clone, Copy)]
enum Part {
    Model,
    Graph,
    Node,
    Attribute,
    ValueInfo,
    Type,
    TensorType,
    Leaf,
}

fn count_fields(mut bytes: &[u8], part: Part, count: &mut usize) -> Option<()> {
    while !bytes.is_empty() && *count <= limits::FIELDS {
        *count += 1;
        let (tag, wire) = encoding::decode_key(&mut bytes).ok()?;
        let inner = match (part, tag) {
            (Part::Model, 7) => Some(Part::Graph),
            (Part::Graph, 1) => Some(Part::Node),
            (Part::Graph, 11 | 12) => Some(Part::ValueInfo),
            (Part::Node, 5) => Some(Part::Attribute),
            (Part::ValueInfo, 2) => Some(Part::Type),
            (Part::Type, 1) => Some(Part::TensorType),
            (Part::Graph | Part::Attribute, 5) | (Part::Graph, 13) | (Part::TensorType, 2) => {
                Some(Part::Leaf)
            }
            _ => None,
        };
        match inner {
            Some(inner) if wire == WireType::LengthDelimited => {
                let len = prost::decode_length_delimiter(&mut bytes).ok()?;
                // The decoder reads on into a message that is cut short, so the count does too.
                let (message, rest) = bytes.split_at(len.min(bytes.len()));
                count_fields(message, inner, count)?;
                bytes = rest;
            }
            _ => encoding::skip_field(wire, tag, &mut bytes, DecodeContext::default()).ok()?,
        }
    }
    Some(())
}

/// The graph's inputs, and the batch size if the exporter baked one into them.
pub fn inputs(graph: &proto::Graph) -> Result<(Vec<Port>, Option<usize>)> {
    let mut ports = Vec::new();
    let mut baked = None;
    for input in &graph.input {
        let name = &input.name;
        let tensor = input.kind.as_ref().and_then(|kind| kind.tensor_type.as_ref());
        let tensor = tensor.ok_or_else(|| invalid!("input \"{name}\" is not a tensor"))?;
        let element = match tensor.elem_type {
            proto::FLOAT => Element::F32,
            proto::INT32 | proto::BOOL => Element::I32,
            proto::INT64 => Element::I64,
            _ => return Err(invalid!("input \"{name}\" is not float32, int32, int64 or bool")),
        };
        let dims = tensor.shape.as_ref().and_then(|shape| shape.dim.split_first());
        let (batch, row) = dims.ok_or_else(|| invalid!("input \"{name}\" has no batch axis"))?;
        let row: Option<Vec<i64>> =
            row.iter().map(|dim| dim.dim_value.filter(|&len| len > 0)).collect();
        let row = row.ok_or_else(|| {
            invalid!("input \"{name}\" needs a fixed length on every axis but the first")
        })?;
        if let Some(rows) = batch.dim_value.filter(|&rows| rows > 0) {
            let rows = limits::shape(&[rows])?[0];
            ensure!(*baked.get_or_insert(rows) == rows, "its inputs differ in their batch size");
        }
        ports.push(Port { name: name.clone(), element, row_shape: limits::shape(&row)? });
    }
    ensure!(!ports.is_empty(), "it has no input");
    Ok((ports, baked))
}

/// The ONNX element type of a tensor, or 0.
pub fn element(port: &proto::ValueInfo) -> i32 {
    let tensor = port.kind.as_ref().and_then(|kind| kind.tensor_type.as_ref());
    tensor.map_or(0, |tensor| tensor.elem_type)
}
