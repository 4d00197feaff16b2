//! Stops a gradient where PyTorch does, and refuses to train where the file shows only that
//! PyTorch's gradient may be another than the graph's.

use std::collections::{HashMap, HashSet};

use super::findings::{Findings, label, shortened};
use crate::limits;
use crate::onnx::build::Nodes;
use crate::onnx::notes::{self, Call};
use crate::onnx::refusals::When;
use crate::onnx::{EXPORT_LINE, proto};

/// Keeps what the calls say about gradients and the nodes do not.
pub fn mark(graph: &mut proto::Graph, findings: &mut Findings) {
    let (mut nodes, mut scaled) = (Nodes::new("detached"), Vec::new());
    for mut node in std::mem::take(&mut graph.node) {
        match (node.op_type.as_str(), Call::of(&node)) {
            ("Gather", Some(call @ Call { function: "embedding", .. })) => {
                if call.arguments().nth(3) == Some("True") {
                    scaled.push(nodes.all.len());
                }
                let row = call.arguments().nth(2).filter(|row| row.parse::<u32>().is_ok());
                if let Some(row) = row.map(String::from) {
                    notes::set(&mut node, notes::PADDING, row);
                }
            }
            ("Identity", Some(Call { function: "detach", .. })) => {
                notes::set(&mut node, notes::DETACH, String::new());
            }
            // `item()` gives a Python number.
            ("Gather", Some(Call { function: "_local_scalar_dense" | "item", .. })) => {
                nodes.follow(node, &|nodes, number| drop(nodes.detach(number)));
                continue;
            }
            _ => {}
        }
        nodes.all.push(node);
    }
    graph.node = nodes.all;
    let scaled = scaled.iter().map(|&at| &graph.node[at]);
    let scaled = scaled.filter_map(|node| Some((node.output.first()?.as_str(), label(node))));
    findings.refuse(
        When::Gradient,
        &scaled.collect::<Vec<_>>(),
        "embedding {} has scale_grad_by_freq=True, which Covey does not support; leave that out",
    );
}

/// A block under `no_grad` is traced as a function of its own, whose source is generated. This
/// gives that function's name, and the node's line of it.
fn block(node: &proto::Node) -> Option<(&str, &str)> {
    let trace = notes::get(node, "pkg.torch.onnx.stack_trace")?;
    let mut lines = trace.strip_prefix("File \"<eval_with_key>")?.split('\n');
    Some((lines.next()?.split('"').next()?, lines.next().unwrap_or_default()))
}

/// A reentrant `checkpoint` and `autocast` leave the same trace as `no_grad`, and pass gradients.
/// So the gradient cannot simply be stopped.
pub fn check_blocks(graph: &proto::Graph, findings: &mut Findings) {
    // Only under `autocast` does the source call a parameter `arg4_1`. A `no_grad` inside it shows
    // as a block that touches another.
    let is_unnamed = |word: &str| {
        let number = word.strip_prefix("arg").and_then(|rest| rest.strip_suffix("_1"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let (mut casts, mut touching, mut last) = (HashSet::new(), HashSet::new(), None);
    let mut outside: HashSet<&str> = graph.output.iter().map(|port| &port.name[..]).collect();
    for node in &graph.node {
        let own = block(node);
        if let Some((name, line)) = own {
            if line.split([' ', ',', '(', ')', ';']).any(is_unnamed) {
                casts.insert(name);
            }
            if let Some(last) = last.filter(|&last| last != name) {
                touching.insert(last);
                touching.insert(name);
            }
            if line.contains("wrap_with_set_grad") {
                touching.insert(name);
            }
        }
        if node.op_type != "Constant" && Call::of(node).is_some() {
            last = own.map(|own| own.0);
        }
    }
    let is_cast = |name| casts.contains(name) && !touching.contains(name);
    let stops = |node| block(node).is_some_and(|(name, _)| !is_cast(name));
    for name in graph.node.iter().filter(|node| !stops(node)).flat_map(|node| &node.input) {
        outside.insert(name);
    }
    let (mut places, mut cast) = (Vec::new(), Vec::new());
    for node in graph.node.iter().filter(|node| block(node).is_some()) {
        let label = label(node);
        if stops(node) {
            let results = node.output.iter().filter(|name| outside.contains(name.as_str()));
            places.extend(results.map(|name| (name.as_str(), label.clone())));
        } else {
            cast.push(label);
        }
    }
    findings.refuse(
        When::Gradient,
        &places,
        "the module computes {} in a block under torch.no_grad(), which the file does not tell \
         from autocast or a reentrant checkpoint; call .detach() on the results of a no_grad \
         block, and export with optimize=False and without the other two",
    );
    findings.warn(
        &cast,
        "The module computes {} under autocast, which hides any torch.no_grad() inside it. If there \
         is one, call .detach() on its results.",
    );
}

/// The optimizer removes `detach`, but the call that read it still names it. It cannot be put
/// back: the optimizer goes on to merge what then looks alike, such as `f(x)` and `f(x.detach())`.
pub fn check_removed(graph: &mut proto::Graph, findings: &mut Findings) {
    let mut known: HashSet<&str> = graph.input.iter().map(|port| port.name.as_str()).collect();
    let mut makers: HashMap<&str, &str> = HashMap::new();
    for (node, call) in graph.node.iter().filter_map(|node| Some((node, Call::of(node)?))) {
        known.insert(call.result);
        for name in &node.output {
            makers.insert(name, call.result);
        }
    }
    let (mut inputs, mut copies) = (Vec::new(), Vec::new());
    for (at, node) in graph.node.iter().enumerate() {
        let Some(call) = Call::of(node) else { continue };
        let arguments: HashSet<&str> = call.arguments().collect();
        let removed = |function| {
            let is_call = |name: &&str| name.split('_').next() == Some(function);
            call.arguments().filter(is_call).find(|name| !known.contains(name))
        };
        // Of `detach().clone()`, only the second name is left.
        copies.extend(removed("clone"));
        let Some(detach) = removed("detach") else { continue };
        let label = notes::module(node) + &shortened(detach);
        let given =
            |name: &&String| !name.is_empty() && makers.get(&name[..]) != Some(&call.result);
        let is_named = |name: &&String| {
            let alias = format!("p_{}", name.replace('.', "_").to_ascii_lowercase());
            arguments.contains(name.as_str()) || arguments.contains(alias.as_str())
        };
        // Where all are named, as in `x - x.detach()`, it is one of those.
        let mut others = node.input.iter().filter(given).filter(|name| !is_named(name));
        let is_unnamed = others.any(|name| !name.starts_with("val_"));
        for (input, name) in node.input.iter().enumerate() {
            // A graph with more such inputs is past the limit on nodes.
            if given(&name) && !(is_unnamed && is_named(&name)) && inputs.len() <= limits::NODES {
                inputs.push((at, input, label.clone()));
            }
        }
    }
    findings.warn(
        &copies.into_iter().map(String::from).collect::<Vec<_>>(),
        &format!(
            "The exporter's optimizer removed {{}}. If the module calls detach() before such a \
             copy, export with {EXPORT_LINE}."
        ),
    );

    // Each such input gets a name of its own, since its other uses are in order.
    let (mut nodes, mut places) = (Nodes::new("removed"), Vec::new());
    let mut inputs = inputs.into_iter().peekable();
    for (at, mut node) in std::mem::take(&mut graph.node).into_iter().enumerate() {
        while let Some((_, input, label)) = inputs.next_if(|next| next.0 == at) {
            node.input[input] = nodes.add("Identity", &[&node.input[input]], &[]);
            places.push((node.input[input].clone(), label));
        }
        nodes.all.push(node);
    }
    graph.node = nodes.all;
    findings.refuse(
        When::Gradient,
        &places.iter().map(|(name, label)| (&name[..], label.clone())).collect::<Vec<_>>(),
        &format!(
            "the exporter's optimizer removed {{}}, so a gradient would pass that detach() stops; \
             export it with {EXPORT_LINE}"
        ),
    );
}
