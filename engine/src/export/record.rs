//! Files from `covey.export`, which has the module at hand and says what the exporter loses.
//!
//! Nothing is guessed here, and nothing is refused for what the file merely fails to show: the
//! caller compares the result's training with the module's.

use std::collections::{HashMap, HashSet};

use super::findings::Findings;
use super::repair::repair;
use super::usage::{check_statistics, statistics};
use super::{arguments, dynamo, gradients, modes};
use crate::Graph;
use crate::error::{Result, invalid};
use crate::onnx::roles::{self, Role, Roles};
use crate::onnx::{self, proto};

/// What a name in the module's `state_dict` stands for.
pub enum Recorded {
    Trained,
    Frozen,
    Buffer,
    /// The tensor that the file holds under this other name.
    Tied(String),
}

impl Graph {
    /// Reads an unoptimized file of PyTorch's default exporter, which must hold every tensor of
    /// `state` that is not tied. [`Graph::state`] keeps that order, and each layer its mode.
    pub fn from_recorded(bytes: &[u8], state: &[(String, Recorded)]) -> Result<Self> {
        let mut model = onnx::decode(bytes)?;
        modes::believe(&mut model.graph);
        repair(&mut model)?;
        let opset = model.opset_import.first().map_or(0, |opset| opset.version);
        let (graph, mut findings) = (&mut model.graph, Findings::default());
        let signature = dynamo::signature(graph).ok_or_else(|| invalid!("it has no signature"))?;
        dynamo::check(graph, &signature, &mut findings)?;
        gradients::mark(graph, &mut findings);
        modes::restore_dropout(graph, &mut findings);
        arguments::restore(graph, opset)?;

        let (mut roles, frozen) = roles_of(graph, state)?;
        check_statistics(graph, &roles)?;
        modes::fix_statistics(graph, &mut roles, true, &mut findings);
        roles::write(graph, roles);
        frozen.into_iter().for_each(|name| roles::mark_frozen(graph, name));
        graph.metadata_props.extend(findings.refusals);
        Self::new(model, &|_| false, true, Vec::new())
    }
}

/// Also gives the frozen parameters. One that no node reads is among them, since clients would
/// upload it for nothing, and noise would move it.
fn roles_of<'a>(
    graph: &proto::Graph,
    state: &'a [(String, Recorded)],
) -> Result<(Roles, Vec<&'a str>)> {
    let stored: HashMap<&str, &proto::Tensor> =
        graph.initializer.iter().map(|tensor| (&tensor.name[..], tensor)).collect();
    let read: HashSet<&String> = graph.node.iter().flat_map(|node| &node.input).collect();
    let statistics: HashSet<&str> = graph.node.iter().flat_map(statistics).collect();
    let (mut roles, mut frozen) = (Roles::new(), Vec::new());
    for (name, recorded) in state {
        let own = if let Recorded::Tied(other) = recorded { other } else { name };
        let tensor = stored.get(&own[..]).ok_or_else(|| invalid!("it does not hold \"{own}\""))?;
        let can_train = tensor.data_type == proto::FLOAT && !tensor.dims.contains(&0);
        let role = match recorded {
            Recorded::Tied(other) => Role::Tied(other.clone()),
            Recorded::Trained | Recorded::Frozen if can_train => {
                let trains = matches!(recorded, Recorded::Trained) && read.contains(name);
                frozen.extend((!trains).then_some(&name[..]));
                Role::Parameter
            }
            _ if statistics.contains(&name[..]) => Role::Statistic,
            _ => Role::Buffer,
        };
        roles.push((name.clone(), role));
    }
    Ok((roles, frozen))
}
