//! Decides whether a fit runs into one of the refusals that are written in its model.

use std::collections::HashSet;

use super::Graph;
use crate::error::{Error, Result};
use crate::onnx::refusals::{self, Refusal, When};
use crate::onnx::{notes, proto};

/// The inputs to which a node passes a gradient.
fn differentiated(node: &proto::Node) -> &[String] {
    let is_whole = |to: &proto::Attribute| {
        to.name == "to" && ![proto::FLOAT, proto::DOUBLE].contains(&(to.i() as i32))
    };
    let count = match node.op_type.as_str() {
        "Shape" | "Size" | "EyeLike" | "ArgMax" | "ArgMin" | "IsNaN" | "IsInf" | "Equal" => 0,
        "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => 0,
        "Cast" if node.attribute.iter().any(is_whole) => 0,
        "Identity" if notes::get(node, notes::DETACH).is_some() => 0,
        "CastLike" => 1,
        _ => usize::MAX,
    };
    &node.input[..count.min(node.input.len())]
}

/// The tensors that a gradient of those in `from` reaches, without passing any of `stops`.
fn reached<'a>(graph: &'a proto::Graph, from: &[&'a str], stops: &[&'a str]) -> HashSet<&'a str> {
    let set = |names: &[&'a str]| -> HashSet<&str> { names.iter().copied().collect() };
    let (mut found, stops) = (set(from), set(stops));
    found.retain(|name| !stops.contains(name));
    for node in graph.node.iter().rev() {
        if node.output.iter().any(|name| found.contains(name.as_str())) {
            for name in differentiated(node).iter().filter(|name| !stops.contains(name.as_str())) {
                found.insert(name);
            }
        }
    }
    found
}

impl Graph {
    /// For a fit that scores this output and changes the parameters that `moves` marks.
    pub(crate) fn check_refusals(
        &self,
        output: usize,
        moves: &[bool],
        is_chosen: bool,
    ) -> Result<()> {
        let graph = &self.0.source.model.graph;
        let is_chosen =
            is_chosen || graph.metadata_props.iter().any(|entry| entry.key == refusals::CHOSEN);
        for Refusal { when, text, mut places } in refusals::read(graph) {
            let cure = match when {
                When::Pooled if !self.0.ports.combines_rows() => continue,
                When::Always | When::Pooled => String::new(),
                When::Unchosen if is_chosen => continue,
                _ => {
                    let scored = [self.outputs()[output].name.as_str()];
                    let all = reached(graph, &scored, &[]);
                    places.retain(|(tensor, _)| all.contains(tensor));
                    let tensors: Vec<&str> = places.iter().map(|place| place.0).collect();
                    let [behind, apart] =
                        [reached(graph, &tensors, &[]), reached(graph, &scored, &tensors)];
                    let named: HashSet<&str> = tensors.iter().copied().collect();
                    let (mut wrong, mut others) = (Vec::new(), Vec::new());
                    for (one, _) in self.parameters().iter().zip(moves).filter(|pair| *pair.1) {
                        let name = one.name.as_str();
                        // Running statistics move without a gradient.
                        let is_wrong = if one.statistic { &named } else { &behind }.contains(name);
                        if is_wrong { &mut wrong } else { &mut others }.push(name);
                    }
                    if wrong.is_empty() {
                        continue;
                    }
                    let trained: HashSet<&str> = wrong.iter().copied().collect();
                    if places.iter().any(|(tensor, _)| trained.contains(tensor)) {
                        places.retain(|(tensor, _)| trained.contains(tensor));
                    }
                    let is_shared = wrong.iter().any(|name| apart.contains(name));
                    if when == When::Unchosen || is_shared || others.is_empty() {
                        String::new()
                    } else {
                        let list = refusals::quoted(&refusals::patterns(&wrong, &others));
                        format!(". If these are not to train, set freeze = [{list}] instead")
                    }
                }
            };
            let labels: Vec<&str> = places.iter().map(|place| place.1).collect();
            return Err(Error::InvalidModel(refusals::about(text, &labels) + &cure));
        }
        Ok(())
    }
}
