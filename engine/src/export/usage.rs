//! What a tensor's use and its values say of its role.

use std::collections::{HashMap, HashSet};

use crate::error::{Result, ensure};
use crate::limits;
use crate::onnx::roles::{Role, Roles};
use crate::onnx::tensor::{self, Known};
use crate::onnx::{EXPORT_LINE, proto};

/// The running mean and variance that a node reads, if it is a BatchNorm.
pub fn statistics(node: &proto::Node) -> impl Iterator<Item = &str> {
    let first = if node.op_type == "BatchNormalization" { 3 } else { usize::MAX };
    node.input.iter().skip(first).map(String::as_str)
}

pub fn check_statistics(graph: &proto::Graph, roles: &Roles) -> Result<()> {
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
pub fn is_uniform(tensor: &proto::Tensor) -> bool {
    let is_small = tensor.raw_data.len() / 4 + tensor.float_data.len() <= limits::FOLDED_AT_ONCE;
    tensor.data_type == proto::FLOAT
        && is_small
        && Known::read(tensor).is_ok_and(|known| known.uniform().is_some())
}

/// Where a file does not say, every float tensor is a parameter, unless it is a running
/// statistic, an operator's setting, or a mask with infinities.
pub fn by_use(graph: &proto::Graph) -> Roles {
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
