//! Judges a file by who wrote it: finds its parameters, undoes what an exporter did to them where
//! that is certain, and refuses or warns about the rest.

mod channels;
mod dynamo;
mod formulas;
mod legacy;
mod restore;
mod ties;

use std::collections::{HashMap, HashSet};

pub use channels::restore_channel_dropout;
pub use formulas::correct_formulas;
pub use ties::mark_ties;

use crate::error::{Error, Result, ensure, invalid};
use crate::limits;
use crate::onnx::roles::{self, Role, Roles};
use crate::onnx::tensor::{self, Known};
use crate::onnx::{EXPORT_LINE, proto};

/// Sentences for the person who exported the model.
#[derive(Default)]
pub struct Warnings(pub Vec<String>);

impl Warnings {
    /// One warning about all of `names`, if there are any.
    fn about(&mut self, names: &[impl AsRef<str>], text: &str) {
        const MOST_NAMED: usize = 8;
        let named: Vec<&str> = names.iter().take(MOST_NAMED).map(AsRef::as_ref).collect();
        let mut list = format!("\"{}\"", named.join("\", \""));
        if names.len() > MOST_NAMED {
            list += &format!(" and {} more", names.len() - MOST_NAMED);
        }
        self.0.extend((!names.is_empty()).then(|| text.replace("{}", &list)));
    }
}

/// Writes the roles of the model's tensors into it.
pub fn interpret(model: &mut proto::Model) -> Result<Vec<String>> {
    let mut warnings = Warnings::default();
    let graph = &mut model.graph;
    let roles = if let Some(signature) = dynamo::signature(graph) {
        dynamo::roles(graph, &signature, &mut warnings)?
    } else if model.producer_name == "pytorch" {
        legacy::roles(graph, &mut warnings)?
    } else {
        by_use(graph)
    };
    check_statistics(graph, &roles)?;
    roles::write(graph, roles);
    Ok(warnings.0)
}

fn changed(change: &str, name: &str) -> Error {
    invalid!(
        "the exporter {change} \"{name}\", so the file may not train as the module does in \
         PyTorch; export it with {EXPORT_LINE}"
    )
}

/// The running means and variances that the graph's nodes read.
fn statistics(graph: &proto::Graph) -> impl Iterator<Item = &str> {
    let layers = graph.node.iter().filter(|node| node.op_type == "BatchNormalization");
    layers.flat_map(|node| node.input.iter().skip(3).map(String::as_str))
}

fn check_statistics(graph: &proto::Graph, roles: &Roles) -> Result<()> {
    let roles: HashMap<&str, &Role> = roles.iter().map(|(name, role)| (&name[..], role)).collect();
    for name in statistics(graph) {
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
    let statistics: HashSet<&str> = statistics(graph).collect();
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
