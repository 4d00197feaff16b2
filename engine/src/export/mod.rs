//! Judges a file by who wrote it: finds its parameters, undoes what an exporter did to them where
//! that is certain, and refuses what would still differ. It warns only where the file cannot tell.

mod adapters;
mod arguments;
mod build;
mod channels;
mod draws;
mod dynamo;
mod foreign;
mod formulas;
mod gradients;
mod legacy;
mod masks;
mod modes;
mod precision;
mod restore;
mod ties;

use std::collections::{HashMap, HashSet};

pub use formulas::correct_formulas;
pub use masks::restore_masks;
pub use ties::mark_ties;

use crate::error::{Error, Result, ensure, invalid};
use crate::limits;
use crate::onnx::notes::{self, Call};
use crate::onnx::refusals::{self, Refusal, When};
use crate::onnx::roles::{self, Role, Roles};
use crate::onnx::tensor::{self, Known};
use crate::onnx::{EXPORT_LINE, proto};

/// What the person who exported the model is to hear.
#[derive(Default)]
struct Findings {
    warnings: Vec<String>,
    refusals: Vec<proto::Entry>,
}

impl Findings {
    /// One warning about all of `names`, if there are any.
    fn warn(&mut self, names: &[String], text: &str) {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        self.warnings.extend((!names.is_empty()).then(|| refusals::about(text, &names)));
    }

    /// One refusal to train for all of `places`, if there are any.
    fn refuse(&mut self, when: When, places: &[(&str, String)], text: &str) {
        if !places.is_empty() {
            let places = places.iter().map(|(tensor, label)| (*tensor, &label[..])).collect();
            self.refusals.push(Refusal { when, text, places }.entry(self.refusals.len()));
        }
    }
}

/// Reads what is gone once the graph has been tidied and its operators checked.
pub fn prepare(model: &mut proto::Model) -> Result<()> {
    if roles::are_written(&model.graph) {
        model.graph.value_info.clear();
        return Ok(());
    }
    modes::note(&mut model.graph, model.producer_name == "pytorch");
    precision::check(&model.graph)?;
    arguments::check_embeddings(&model.graph)
}

/// Writes the roles of the model's tensors into it, and any reasons not to train it.
pub fn interpret(model: &mut proto::Model) -> Result<Vec<String>> {
    let mut findings = Findings::default();
    let mut roles = if let Some(signature) = dynamo::signature(&model.graph) {
        let graph = &mut model.graph;
        let roles = dynamo::roles(graph, &signature, &mut findings)?;
        gradients::check_blocks(graph, &mut findings);
        arguments::check_counts(graph, &mut findings);
        gradients::check_removed(graph, &mut findings);
        gradients::mark(graph, &mut findings);
        modes::restore_dropout(graph, &mut findings);
        arguments::restore(graph, model.opset_import.first().map_or(0, |opset| opset.version))?;
        roles
    } else if model.producer_name == "pytorch" {
        legacy::roles(&mut model.graph, &mut findings)?
    } else {
        let mut roles = by_use(&model.graph);
        foreign::judge(model, &mut roles, &mut findings);
        foreign::fix_second_biases(model);
        roles
    };
    let graph = &mut model.graph;
    // A client reads the rewritten graph within the same limit.
    ensure!(graph.node.len() <= limits::NODES, "it has more than {} nodes", limits::NODES);
    check_statistics(graph, &roles)?;
    modes::fix_statistics(graph, &mut roles, model.producer_name == "pytorch", &mut findings);
    adapters::check(&roles, &mut findings);
    roles::write(graph, roles);
    graph.metadata_props.extend(findings.refusals);
    Ok(findings.warnings)
}

/// What a message calls a node: its module, or in the model's own `forward` its call.
fn label(node: &proto::Node) -> String {
    let mut module = notes::module(node);
    match module.pop() {
        Some(_) => module,
        None => shortened(Call::of(node).map_or(&node.name[..], |call| call.result)),
    }
}

/// A label is copied for each of a node's tensors.
fn shortened(name: &str) -> String {
    name.chars().take(128).collect()
}

fn changed(change: &str, name: &str) -> Error {
    invalid!(
        "the exporter {change} \"{name}\", so the file may not train as the module does in \
         PyTorch; export it with {EXPORT_LINE}"
    )
}

/// The running mean and variance that a node reads, if it is a BatchNorm.
fn statistics(node: &proto::Node) -> impl Iterator<Item = &str> {
    let first = if node.op_type == "BatchNormalization" { 3 } else { usize::MAX };
    node.input.iter().skip(first).map(String::as_str)
}

fn check_statistics(graph: &proto::Graph, roles: &Roles) -> Result<()> {
    let roles: HashMap<&str, &Role> = roles.iter().map(|(name, role)| (&name[..], role)).collect();
    for name in graph.node.iter().flat_map(statistics) {
        ensure!(
            roles.get(name) != Some(&&Role::Parameter),
            "\"{name}\" is both a parameter and a running statistic; export it with {EXPORT_LINE}"
        );
    }
    Ok(())
}

/// Whether all of a tensor's values are the same, as they are in a fresh normalization layer.
fn is_uniform(tensor: &proto::Tensor) -> bool {
    let is_small = tensor.raw_data.len() / 4 + tensor.float_data.len() <= limits::FOLDED_AT_ONCE;
    tensor.data_type == proto::FLOAT
        && is_small
        && Known::read(tensor).is_ok_and(|known| known.uniform().is_some())
}

/// Where a file does not say, every float tensor is a parameter, unless it is a running
/// statistic, an operator's setting, or a mask with infinities.
fn by_use(graph: &proto::Graph) -> Roles {
    let statistics: HashSet<&str> = graph.node.iter().flat_map(statistics).collect();
    let settings = graph.node.iter().flat_map(|node| {
        let first = match node.op_type.as_str() {
            "Range" => 0,
            "Clip" | "Dropout" | "Pad" => 1,
            _ => usize::MAX,
        };
        node.input.iter().skip(first).map(String::as_str)
    });
    let settings: HashSet<&str> = settings.collect();
    let role = |tensor: &proto::Tensor| {
        let name = tensor.name.as_str();
        let is_mask = tensor::floats(tensor).is_ok_and(|all| all.iter().any(|x| x.is_infinite()));
        let is_float = matches!(tensor.data_type, proto::FLOAT | proto::DOUBLE);
        let role = match statistics.contains(name) {
            true => Role::Statistic,
            false if is_float && !is_mask && !settings.contains(name) => Role::Parameter,
            false => Role::Buffer,
        };
        (tensor.name.clone(), role)
    };
    graph.initializer.iter().map(role).collect()
}
