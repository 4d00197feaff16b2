//! Decides which of a file's tensors are trained, and refuses exports that changed them.

use std::collections::HashSet;

use super::tensor::{Data, Known};
use super::{EXPORT_LINE, proto};
use crate::error::{Result, ensure, invalid};
use crate::{Parameter, limits};

/// Where PyTorch's default exporter lists the module's parameters, apart from its buffers.
const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";

/// The trained parameters, in the order of the graph's initializers.
pub fn find(model: &proto::Model) -> Result<Vec<Parameter>> {
    let graph = &model.graph;
    let mut stored = HashSet::new();
    for tensor in &graph.initializer {
        ensure!(stored.insert(tensor.name.as_str()), "two tensors are named \"{}\"", tensor.name);
    }
    let signature = graph.metadata_props.iter().find(|entry| entry.key == SIGNATURE);
    let declared: Option<HashSet<&str>> = signature.map(|signature| {
        let parameters = listed(&signature.value).filter(|line| line.is_parameter);
        parameters.map(|line| line.name).collect()
    });
    match signature {
        Some(signature) => check_listed(graph, &signature.value, &stored)?,
        None if model.producer_name == "pytorch" => check_legacy(graph)?,
        None => {}
    }

    let mut parameters = Vec::new();
    let mut end = 0;
    for tensor in &graph.initializer {
        let name = &tensor.name;
        let trained = match &declared {
            Some(names) => names.contains(name.as_str()),
            None => matches!(tensor.data_type, proto::FLOAT | proto::DOUBLE),
        };
        if !trained {
            continue;
        }
        ensure!(tensor.data_type == proto::FLOAT, "parameter \"{name}\" is not float32");
        let shape = limits::shape(&tensor.dims)?;
        let range = end..end + limits::values(&shape)?;
        ensure!(!range.is_empty(), "parameter \"{name}\" is empty");
        end = range.end;
        ensure!(end <= limits::PARAMETERS, "it has more than {} parameters", limits::PARAMETERS);
        parameters.push(Parameter { name: name.clone(), shape, range });
    }
    Ok(parameters)
}

/// A line of the signature, such as `p_fc_weight: PARAMETER target='fc.weight'`.
struct Line<'a> {
    text: &'a str,
    /// What the nodes' notes call the tensor.
    alias: &'a str,
    name: &'a str,
    is_parameter: bool,
}

fn listed(signature: &str) -> impl Iterator<Item = Line<'_>> {
    signature.lines().filter_map(|text| {
        let (alias, rest) = text.split_once(": ")?;
        let (kind, target) = rest.split_once(" target='")?;
        Some(Line {
            text,
            alias,
            name: target.split_once('\'')?.0,
            is_parameter: kind == "PARAMETER",
        })
    })
}

/// Every export leaves out a parameter that is unused or tied to another. One that is missing is
/// taken for such only if the nodes' notes show that none used it and that none was rewritten.
fn check_listed(graph: &proto::Graph, signature: &str, stored: &HashSet<&str>) -> Result<()> {
    let notes = graph.node.iter().flat_map(|node| &node.metadata_props);
    let calls = notes.clone().filter(|note| note.key == "pkg.torch.onnx.fx_node");
    let words = calls.flat_map(|call| call.value.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let mentioned: HashSet<&str> = words.collect();
    let names: HashSet<&str> = listed(signature).map(|line| line.name).collect();
    let is_as_traced = !mentioned.is_empty()
        && stored.iter().all(|name| names.contains(name))
        && notes.clone().all(|note| !note.key.starts_with("pkg.onnxscript."));

    let mut missing =
        listed(signature).filter(|line| line.is_parameter && !stored.contains(line.name));
    let lost = missing.find(|line| !is_as_traced || mentioned.contains(line.alias));
    refuse_change(lost.map(|line| line.name), "folded, merged or renamed")
}

/// Drops the exporter's notes, which hold stack traces with the author's paths. Only the lines
/// from which [`find`] finds the same parameters again are kept.
pub fn drop_notes(graph: &mut proto::Graph, parameters: &[Parameter]) {
    graph.node.iter_mut().for_each(|node| node.metadata_props = Vec::new());
    graph.metadata_props.retain(|entry| entry.key == SIGNATURE);
    graph.metadata_props.truncate(1);
    let trained: HashSet<&str> = parameters.iter().map(|parameter| &parameter.name[..]).collect();
    if let Some(signature) = graph.metadata_props.first_mut() {
        let kept = listed(&signature.value).filter(|line| trained.contains(line.name));
        signature.value = kept.flat_map(|line| [line.text, "\n"]).collect();
    }
}

/// The TorchScript exporter lists nothing, but leaves marks. What it folds is named `onnx::…`,
/// and only the transposed weight of a MatMul still trains the same. A parameter that it merged
/// with an equal one becomes an Identity. Only its name tells a parameter from a buffer.
fn check_legacy(graph: &proto::Graph) -> Result<()> {
    let floats = graph.initializer.iter().filter(|tensor| tensor.data_type == proto::FLOAT);
    let names = floats.map(|tensor| tensor.name.as_str());
    let mut folded = names.clone().filter(|name| name.starts_with("onnx::"));
    refuse_change(folded.find(|name| !name.starts_with("onnx::MatMul_")), "computed")?;

    let is_parameter = |name: &str| {
        let own = name.rsplit('.').next().unwrap_or(name);
        own.contains("weight") || own.contains("bias") || name.starts_with("onnx::")
    };
    if let Some(name) = names.clone().find(|name| !is_parameter(name)) {
        return Err(invalid!(
            "the file does not say whether \"{name}\" is a parameter or a buffer; export it with \
             {EXPORT_LINE}"
        ));
    }

    let names: HashSet<&str> = names.collect();
    let copies = graph.node.iter().filter(|node| node.op_type == "Identity");
    let mut sources = copies.filter_map(|node| node.input.first()).map(String::as_str);
    refuse_change(sources.find(|name| names.contains(name)), "merged another parameter into")
}

fn refuse_change(name: Option<&str>, change: &str) -> Result<()> {
    name.map_or(Ok(()), |name| {
        Err(invalid!(
            "the exporter {change} parameter \"{name}\", so the file may not train as the module \
             does in PyTorch; export it with {EXPORT_LINE}"
        ))
    })
}

/// Pairs each parameter with its tensor.
fn tensors<'a>(
    graph: &'a mut proto::Graph,
    parameters: &'a [Parameter],
) -> impl Iterator<Item = (&'a mut proto::Tensor, &'a Parameter)> {
    let mut parameters = parameters.iter().peekable();
    graph.initializer.iter_mut().filter_map(move |tensor| {
        let parameter = parameters.next_if(|parameter| parameter.name == tensor.name)?;
        Some((tensor, parameter))
    })
}

/// Moves the parameters' values out of the graph, which leaves its skeleton.
pub fn take(graph: &mut proto::Graph, parameters: &[Parameter]) -> Result<Vec<f32>> {
    let mut weights = Vec::new();
    for (tensor, _) in tensors(graph, parameters) {
        if let Data::Floats(values) = Known::read(tensor)?.data {
            weights.extend_from_slice(&values);
        }
        tensor.raw_data = Vec::new();
        tensor.float_data = Vec::new();
    }
    weights.shrink_to_fit();
    Ok(weights)
}

/// The reverse of [`take`].
pub fn put(graph: &mut proto::Graph, parameters: &[Parameter], weights: &[f32]) {
    for (tensor, parameter) in tensors(graph, parameters) {
        let values = &weights[parameter.range.clone()];
        tensor.raw_data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        tensor.float_data = Vec::new();
    }
}
