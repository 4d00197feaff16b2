//! Finds the layers that were kept in `eval()` in a model that trains, and dropout that was lost.
//!
//! A file with no sign of training was exported after `model.eval()`, and trains as after
//! `model.train()`. In any other file, and in one from `covey.export`, each layer keeps the mode
//! that it had.

use std::collections::HashSet;

use super::draws::is_random;
use super::findings::{Findings, label};
use super::usage::statistics;
use crate::onnx::EXPORT_LINE;
use crate::onnx::build::Nodes;
use crate::onnx::notes::{self, Call};
use crate::onnx::proto::{self, Node};
use crate::onnx::refusals::When;
use crate::onnx::roles::{Role, Roles};

/// On a node that has a mode, in a file that shows training: "train" or "eval". Like the
/// exporter's own notes, it is dropped once the roles are written.
const MODE: &str = "mode";

/// The share that a call of attention or of a recurrent layer is to drop, if it is above 0.
fn inner_dropout(call: &Call) -> Option<f32> {
    let text = match call.function {
        "scaled_dot_product_attention" => call.arguments().nth(4),
        // Only what passes between two layers is dropped.
        "lstm" | "gru" if call.arguments().nth_back(4)? != "1" => call.arguments().nth_back(3),
        _ => None,
    };
    notes::number(text?).filter(|&ratio| ratio > 0.0)
}

/// Whether the node's layer was training, where the node tells.
fn is_training(node: &Node, stored: &HashSet<&str>, is_pytorch: bool) -> Option<bool> {
    let has_statistics = node.op_type == "BatchNormalization"
        && node.input.get(3).is_some_and(|name| stored.contains(name.as_str()));
    let Some(call) = Call::of(node) else {
        // The default exporter, whose notes may have been stripped, calls every BatchNorm eval.
        if node.name.starts_with("node_") {
            return None;
        }
        let is_on = |mode: &proto::Attribute| mode.name == "training_mode" && mode.i() != 0;
        return match has_statistics {
            true => Some(node.output.len() > 1 || node.attribute.iter().any(is_on)),
            false => (is_pytorch && (node.op_type == "Dropout" || is_random(node))).then_some(true),
        };
    };
    let flag = match call.function {
        _ if has_statistics => call.arguments().nth(5),
        "instance_norm" => {
            return call.arguments().nth(5).filter(|&own| own == "False").map(|_| false);
        }
        "native_dropout" | "dropout" => call.arguments().nth(2),
        "lstm" | "gru" => call.arguments().nth_back(2),
        "bernoulli" | "rand" | "rand_like" => return Some(true),
        _ => return inner_dropout(&call).map(|_| true),
    };
    Some(flag == Some("True"))
}

/// Takes each layer's mode as meant, even if none is in training mode. It comes before [`note`].
pub fn believe(graph: &mut proto::Graph) {
    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    for node in &mut graph.node {
        if is_training(node, &stored, true) == Some(false) {
            notes::set(node, MODE, "eval".into());
        }
    }
    graph.metadata_props.push(proto::Entry { key: MODE.into(), value: String::new() });
}

/// Must see the graph before `tidy`, which takes the modes out.
pub fn note(graph: &mut proto::Graph, is_pytorch: bool) {
    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    let modes: Vec<_> =
        graph.node.iter().map(|node| is_training(node, &stored, is_pytorch)).collect();
    if !modes.contains(&Some(true)) {
        return;
    }
    graph.metadata_props.push(proto::Entry { key: MODE.into(), value: String::new() });
    for (node, mode) in graph.node.iter_mut().zip(modes) {
        if let Some(is_training) = mode {
            notes::set(node, MODE, if is_training { "train" } else { "eval" }.into());
        }
    }
}

pub fn is_kept_in_eval(node: &Node) -> bool {
    notes::get(node, MODE) == Some("eval")
}

/// The running statistics of a BatchNorm in eval mode are plain buffers, which every client uses
/// as they are.
pub fn fix_statistics(
    graph: &proto::Graph,
    roles: &mut Roles,
    is_pytorch: bool,
    findings: &mut Findings,
) {
    let [mut fixed, mut moving] = [HashSet::new(), HashSet::new()];
    let stored: HashSet<&str> = graph.initializer.iter().map(|tensor| &tensor.name[..]).collect();
    let mut averaged = Vec::new();
    for node in &graph.node {
        let is_fixed = is_kept_in_eval(node);
        // PyTorch's `momentum=None` is exported as the weight of the first batch, or in eval mode
        // as no weight at all.
        let is_extreme =
            |one: &proto::Attribute| one.name == "momentum" && matches!(one.f(), 0.0 | 1.0);
        let is_stated = Call::of(node).is_some() && notes::get(node, MODE).is_some();
        for name in statistics(node).take(2).filter(|name| stored.contains(name)) {
            if is_fixed { &mut fixed } else { &mut moving }.insert(name);
            if is_pytorch && !is_fixed && !is_stated && node.attribute.iter().any(is_extreme) {
                averaged.push((name, label(node)));
            }
        }
    }
    let mut both = Vec::new();
    for (name, role) in roles.iter_mut().filter(|(_, role)| *role == Role::Statistic) {
        match fixed.get(name.as_str()) {
            Some(&name) if moving.contains(name) => both.push((name, name.into())),
            Some(_) => *role = Role::Buffer,
            None => {}
        }
    }
    findings.refuse(
        When::Gradient,
        &both,
        "the BatchNorm with {} runs in both training and eval mode; use two layers",
    );
    findings.refuse(
        When::Gradient,
        &averaged,
        "BatchNorm {} seems to have momentum=None, which the file cannot hold; give it a momentum \
         between 0 and 1",
    );
}

/// The exporter's optimizer takes the dropout out of attention, and this puts it back.
pub fn restore_dropout(graph: &mut proto::Graph, findings: &mut Findings) {
    let trains = graph.metadata_props.iter().any(|entry| entry.key == MODE);
    let dropping = graph.node.iter().filter(|node| node.op_type == "Dropout");
    let dropping: HashSet<String> =
        dropping.filter_map(Call::of).map(|call| call.result.into()).collect();
    let (mut nodes, mut absent, mut lost) = (Nodes::new("dropout"), Vec::new(), Vec::new());
    for mut node in std::mem::take(&mut graph.node) {
        let call = Call::of(&node).filter(|call| !dropping.contains(call.result));
        let classes = notes::get(&node, "pkg.torch.onnx.class_hierarchy").unwrap_or_default();
        match (node.op_type.as_str(), call.as_ref().and_then(inner_dropout)) {
            ("Dropout", _) if is_kept_in_eval(&node) && node.output.len() == 1 => {
                node.op_type = "Identity".into();
                node.input.truncate(1);
                node.attribute.clear();
            }
            ("Identity", _) if !trains && classes.contains("modules.dropout.") => {
                absent.push(label(&node));
            }
            ("LSTM" | "GRU", Some(_)) if !trains => absent.push(label(&node)),
            ("LSTM" | "GRU" | "Attention", Some(_)) if !is_kept_in_eval(&node) => {
                lost.push(("", label(&node)));
            }
            ("Softmax", Some(ratio)) => {
                nodes.follow(node, &|nodes, shares| {
                    let ratio = nodes.number(ratio);
                    nodes.add("Dropout", &[shares, &ratio], &[]);
                });
                continue;
            }
            _ => {}
        }
        nodes.all.push(node);
    }
    graph.node = nodes.all;
    findings.warn(
        &absent,
        "The file has no dropout for {}. If there should be some, call model.train() before the \
         export.",
    );
    findings.refuse(
        When::Always,
        &lost,
        &format!(
            "the exporter left out the dropout inside {{}}; upgrade torch and onnxscript, and \
             export with {EXPORT_LINE}"
        ),
    );
}
