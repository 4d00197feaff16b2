//! Files that PyTorch did not write, such as Keras's. They keep constants and parameters in one
//! list, so a tensor is judged by its use, and by the names that TensorFlow gives.

use std::collections::{HashMap, HashSet};

use super::findings::{Findings, label};
use super::usage::is_uniform;
use crate::onnx::build::{Nodes, int};
use crate::onnx::refusals::{self, When};
use crate::onnx::roles::{Role, Roles};
use crate::onnx::{proto, tensor};

/// Ends the name of a variable that no optimization has touched.
const VARIABLE: &str = "ReadVariableOp";
/// In the names of nodes and tensors into which a BatchNorm or another constant was folded.
const FOLDED: [&str; 5] =
    ["/batchnorm/", "BatchNorm", "_fused_bn", "/merged_input", "/scaled_weights"];

/// Whether a node or a tensor belongs to one of Keras's layers that prepare the data, by that
/// layer's default name.
fn prepares(name: &str) -> bool {
    let is_such = |layer: &str| {
        matches!(
            layer.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()),
            "rescaling" | "normalization"
        )
    };
    name.rsplit('/').skip(1).any(is_such)
}

fn has_sign(name: &str) -> bool {
    FOLDED.iter().any(|sign| name.contains(sign))
}

fn is_move(node: &proto::Node) -> bool {
    matches!(&node.op_type[..], "Squeeze" | "Reshape" | "Transpose" | "Identity" | "Cast")
}

/// The weights and the name of each layer that has no bias, and no BatchNorm after it. tf2onnx
/// leaves out a bias of zeros, so a new layer looks the same as one with `use_bias=False`.
fn unbiased<'a>(graph: &'a proto::Graph, stored: &HashMap<&str, usize>) -> Vec<(&'a str, String)> {
    let is_array = |name: &&String| {
        stored.get(&name[..]).is_some_and(|&at| !graph.initializer[at].dims.is_empty())
    };
    let (mut biased, mut found) = (HashSet::<&str>::new(), Vec::new());
    for node in graph.node.iter().rev() {
        let (operator, name) = (node.op_type.as_str(), node.name.as_str());
        let has = |input: usize| node.input.get(input).is_some_and(|name| !name.is_empty());
        let array = node.input.iter().find(is_array);
        let is_biased = node.output.first().is_some_and(|name| biased.contains(name.as_str()));
        let is_norm = name.contains("layer_normalization") || name.contains("group_normalization");
        let lacks_bias = match operator {
            // The first half of a separable convolution, and a cell's recurrent half, never have one.
            "Conv" => !has(2) && !name.ends_with("separable_conv2d/depthwise"),
            "MatMul" => !(name.contains("_cell") && name.ends_with("MatMul_1")),
            "Gemm" => !has(2),
            "LSTM" | "GRU" | "RNN" => !has(3),
            "Einsum" => true,
            _ => operator == "Mul" && is_norm,
        };
        let is_folded = has_sign(name) || operator == "BatchNormalization";
        if let Some(weights) =
            array.filter(|one| lacks_bias && !is_biased && !is_folded && !has_sign(one))
        {
            found.push((weights.as_str(), label(node)));
        }
        let passes = is_move(node) || operator == "Add" || (is_norm && operator == "Mul");
        if is_folded || (operator == "Add" && array.is_some()) || (passes && is_biased) {
            for input in &node.input {
                biased.insert(input);
            }
        }
    }
    found.reverse();
    found
}

/// Makes buffers of the parameters that are plainly constants, and asks for `trainable` if others
/// may be, or if a bias may be missing.
pub fn judge(model: &proto::Model, roles: &mut Roles, findings: &mut Findings) {
    let graph = &model.graph;
    let is_tensorflow = |name: &str| model.producer_name == "tf2onnx" || name.ends_with(":0");
    let stored: HashMap<&str, usize> =
        graph.initializer.iter().map(|one| &one.name[..]).zip(0..).collect();
    let [mut products, mut read, mut reread, mut constant, mut unsure] =
        [(); 5].map(|()| HashSet::<&str>::new());
    for node in &graph.node {
        let operator = node.op_type.as_str();
        let follows_product = node.input.iter().any(|name| products.contains(name.as_str()));
        if matches!(operator, "MatMul" | "Gemm" | "Conv" | "Einsum")
            || (is_move(node) && follows_product)
        {
            products.insert(node.output.first().map_or("", String::as_str));
        }
        let is_arithmetic =
            matches!(operator, "Mul" | "Div" | "Sub" | "Pow" | "Max" | "Min" | "Where")
                || (matches!(operator, "Add" | "Sum")
                    && !follows_product
                    && !node.name.ends_with("BiasAdd"));
        let is_folding = has_sign(&node.name);
        let is_preparing = (is_arithmetic || operator == "Add") && prepares(&node.name);
        for name in node.input.iter().map(String::as_str) {
            let Some(tensor) = stored.get(name).map(|&at| &graph.initializer[at]) else { continue };
            let is_variable = name.contains(VARIABLE);
            let is_scalar = tensor.dims.is_empty() && is_tensorflow(name);
            let is_folded = operator != "BatchNormalization" && (is_folding || has_sign(name));
            // tf2onnx merges tensors that are equal, as those of fresh layers are.
            let is_merged = !read.insert(name)
                && is_tensorflow(name)
                && reread.insert(name)
                && is_uniform(tensor);
            if (is_scalar && !is_variable) || is_preparing {
                constant.insert(name);
            } else if is_folded || is_merged || (is_arithmetic && !is_variable) {
                unsure.insert(name);
            }
        }
    }
    for (_, role) in roles.iter_mut().filter(|(name, _)| constant.contains(name.as_str())) {
        *role = Role::Buffer;
    }

    let lost = graph.input.iter().filter(|port| is_tensorflow(&port.name) && prepares(&port.name));
    findings.refuse(
        When::Always,
        &lost.map(|port| ("", port.name.clone())).collect::<Vec<_>>(),
        "the exporter made an input of the constant {}, and left out its values; use Rescaling, \
         with a scale and an offset for each feature",
    );

    let trained = roles.iter().filter(|(_, role)| *role != Role::Buffer).map(|pair| &pair.0[..]);
    let (uncertain, mut sure): (Vec<&str>, Vec<&str>) =
        trained.partition(|name| unsure.contains(name));
    if !uncertain.iter().any(|name| name.contains(VARIABLE)) {
        sure.iter_mut()
            .filter(|name| name.contains(VARIABLE))
            .for_each(|name| *name = "*ReadVariableOp*");
    }
    let line = match &refusals::distinct(&sure)[..] {
        [] => String::new(),
        sure => format!(". Without them, that is trainable = [{}]", refusals::quoted(sure)),
    };
    let mut text = format!(
        "the file does not say whether {{}} are parameters, or constants such as those of a \
         folded BatchNorm; list what should train in `trainable`, or \"*\" for all{line}"
    );
    // `trainable` lifts both uncertainties, so one refusal tells of both.
    let mut places =
        if model.producer_name == "tf2onnx" { unbiased(graph, &stored) } else { Vec::new() };
    if !places.is_empty() {
        const NO_BIAS: &str = "the file has no bias for {}, and TensorFlow's export leaves out biases of zeros; \
            give each new layer bias_initializer=\"random_normal\" (a normalization, \
            beta_initializer), or if it has use_bias=False, say what trains in `trainable`, or \
            \"*\" for all";
        let layers: Vec<&str> = places.iter().map(|place| &place.1[..]).collect();
        text = match uncertain.is_empty() {
            true => NO_BIAS.into(),
            false => {
                refusals::about(NO_BIAS, &layers) + ". Also, " + &refusals::about(&text, &uncertain)
            }
        };
    }
    places.extend(uncertain.iter().map(|&name| (name, name.into())));
    findings.refuse(When::Unchosen, &places, &text);
    if model.producer_name == "tf2onnx" {
        let lost = "TensorFlow's export leaves out dropout and regularizers, so Covey has none.";
        findings.warnings.push(lost.into());
    }
}

/// ONNX's recurrent layers have two biases where most of Keras's have one. tf2onnx fills the second
/// with zeros, and training both would move their sum twice as fast.
pub fn fix_second_biases(model: &mut proto::Model) {
    if model.producer_name != "tf2onnx" {
        return;
    }
    let graph = &mut model.graph;
    let halves = |bias: &proto::Tensor| {
        let &[1 | 2, len @ 2..=i64::MAX] = &bias.dims[..] else { return None };
        let (values, half) = (tensor::floats(bias).ok()?, len as usize / 2);
        let mut second = values.chunks(half).skip(1).step_by(2).flatten();
        second.all(|&value| value == 0.0).then_some(half)
    };
    let padded = graph.initializer.iter().filter_map(|one| Some((&one.name[..], halves(one)?)));
    let padded: HashMap<&str, usize> = padded.collect();
    let mut nodes = Nodes::new("bias");
    for mut node in std::mem::take(&mut graph.node) {
        let has_two =
            node.attribute.iter().any(|one| one.name == "linear_before_reset" && one.i() != 0);
        let is_recurrent = matches!(&node.op_type[..], "LSTM" | "GRU" | "RNN") && !has_two;
        if let Some(bias) = node.input.get_mut(3).filter(|_| is_recurrent)
            && let Some(&half) = padded.get(bias.as_str())
        {
            let [first, second] = [0, half as i64].map(|start| {
                let [from, to, axis] =
                    [start, start + half as i64, 1].map(|at| nodes.integers(vec![at]));
                nodes.add("Slice", &[bias, &from, &to, &axis], &[])
            });
            let second = nodes.detach(&second);
            *bias = nodes.add("Concat", &[&first, &second], &[int("axis", 1)]);
        }
        nodes.all.push(node);
    }
    graph.node = nodes.all;
}
