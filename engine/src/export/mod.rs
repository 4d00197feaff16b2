//! Judges a file by who wrote it: finds its parameters, undoes what an exporter did to them where
//! that is certain, and refuses what would still differ. It warns only where the file cannot tell.

mod adapters;
mod arguments;
mod channels;
mod draws;
mod dynamo;
mod findings;
mod foreign;
mod gradients;
mod legacy;
mod masks;
mod modes;
mod precision;
mod record;
mod repair;
mod restore;
mod ties;
mod usage;

pub use record::Recorded;

use self::findings::Findings;
use self::repair::repair;
use self::usage::{by_use, check_statistics};
use crate::error::{Result, ensure};
use crate::onnx::{self, EXPORT_LINE, external, proto, roles};
use crate::{Graph, limits};

impl Graph {
    /// Reads a file that holds its own weights.
    pub fn from_onnx(bytes: &[u8]) -> Result<Self> {
        Self::from_onnx_with(bytes, &mut |_| Err(format!("export one file, with {EXPORT_LINE}")))
    }

    /// Reads a file whose weights may be in other files, which `external` gives by their paths
    /// from the model's folder. It is never asked for a path that is absolute or has a `..`.
    pub fn from_onnx_with(
        bytes: &[u8],
        external: &mut dyn FnMut(&str) -> std::result::Result<Vec<u8>, String>,
    ) -> Result<Self> {
        let mut model = onnx::decode(bytes)?;
        repair(&mut model)?;
        external::inline(&mut model.graph, external)?;
        roles::unmark(&mut model.graph);
        let is_known = roles::are_written(&model.graph);
        let warnings = if is_known { Vec::new() } else { interpret(&mut model)? };
        Self::new(model, &|_| false, true, warnings)
    }
}

/// Writes the roles of the model's tensors into it, and any reasons not to train it.
fn interpret(model: &mut proto::Model) -> Result<Vec<String>> {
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
