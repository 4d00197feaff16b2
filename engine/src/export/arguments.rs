//! Arguments of PyTorch's calls that the exporter drops or bakes in, which only its notes show.

use std::collections::{HashMap, HashSet};

use super::findings::{Findings, label};
use crate::error::{Result, ensure};
use crate::onnx::build::{Nodes, int, ints, text};
use crate::onnx::notes::{self, Call};
use crate::onnx::proto::{self, Node};
use crate::onnx::refusals::When;
use crate::onnx::tensor::Known;
use crate::onnx::{self, DYNAMIC_ADVICE, EXPORT_LINE};

/// Names the layer whose export needs an operator that Covey lacks.
pub fn check_embeddings(graph: &proto::Graph) -> Result<()> {
    for node in &graph.node {
        ensure!(
            Call::of(node).is_none_or(|call| call.function != "embedding_renorm"),
            "embedding \"{}\" has a max_norm, and so changes its weights as it runs; leave that out",
            label(node)
        );
    }
    Ok(())
}

/// Refuses the calls for which the exporter writes another function.
pub fn check_formulas(graph: &proto::Graph, findings: &mut Findings) -> Result<()> {
    let mut margins = Vec::new();
    for node in &graph.node {
        let mut arguments = Call::of(node).into_iter().flat_map(|call| call.arguments());
        ensure!(
            node.op_type != "LSTM" || !arguments.any(|name| name.contains("weight_hr_l")),
            "the exporter leaves out the proj_size of LSTM \"{}\"; use a plain LSTM and a Linear",
            label(node)
        );
        // The loss is taken apart, so only its class or its line of source names it.
        let names = [".MultiLabelMarginLoss", "F.multilabel_margin_loss("];
        let mut notes = node.metadata_props.iter();
        if margins.is_empty() && notes.any(|note| names.iter().any(|one| note.value.contains(one)))
        {
            margins.push(("", label(node)));
        }
    }
    findings.refuse(
        When::Always,
        &margins,
        "{} is a multilabel_margin_loss, whose export also counts the labels after a -1; use \
         multilabel_soft_margin_loss",
    );
    Ok(())
}

/// Writes `label_smoothing` and `divisor_override` into the graph.
pub fn restore(graph: &mut proto::Graph, opset: i64) -> Result<()> {
    let mut nodes = Nodes::new("argument");
    for mut node in std::mem::take(&mut graph.node) {
        let call = Call::of(&node);
        match (node.op_type.as_str(), call.as_ref().map(|call| call.function)) {
            ("SoftmaxCrossEntropyLoss", Some("cross_entropy_loss")) if node.input.len() > 1 => {
                let share = call.and_then(|call| notes::number(call.arguments().nth(5)?));
                if let Some(share) = share.filter(|&share| share > 0.0) {
                    let plain = node.clone();
                    nodes.follow(node, &|nodes, loss| smooth(nodes, &plain, loss, share, opset));
                    continue;
                }
            }
            ("AveragePool", Some("avg_pool2d")) => {
                // The divisor comes after two flags, and after lists of any length.
                let mut last = call.iter().flat_map(|call| call.arguments().rev());
                let divisor = last.next().and_then(notes::number);
                if let (Some(divisor), Some("True" | "False"), Some(ceil)) =
                    (divisor, last.next(), last.next())
                {
                    drop(last);
                    ensure!(
                        ceil == "False",
                        "pooling \"{}\" has both divisor_override and ceil_mode, which the file \
                         cannot hold; pad its input in place of ceil_mode",
                        label(&node)
                    );
                    let kernel = node.attribute.iter().filter(|one| one.name == "kernel_shape");
                    let taps: f32 =
                        kernel.flat_map(|one| &one.ints).map(|&len| len as f32).product();
                    node.attribute.retain(|one| one.name != "count_include_pad");
                    node.attribute.push(int("count_include_pad", 1));
                    nodes.follow(node, &|nodes, mean| drop(nodes.scale(mean, taps / divisor)));
                    continue;
                }
            }
            _ => {}
        }
        nodes.all.push(node);
    }
    graph.node = nodes.all;
    Ok(())
}

/// Mixes `loss` with the loss for a label that is spread over all classes. That one is read from
/// a tensor that has it in every class, so that ignored labels count as in the plain loss.
fn smooth(nodes: &mut Nodes, plain: &Node, loss: &str, share: f32, opset: i64) {
    let labels = plain.input[1].as_str();
    let weights = plain.input.get(2).filter(|name| !name.is_empty());
    let mut logs = nodes.add("LogSoftmax", &[&plain.input[0]], &[int("axis", 1)]);
    let shape = nodes.add("Shape", &[&logs], &[]);
    if let Some(weights) = weights {
        logs = nodes.add("Einsum", &[&logs, weights], &[text("equation", "nc...,c->nc...")]);
    }
    let mean = if opset < 18 {
        nodes.add("ReduceMean", &[&logs], &[ints("axes", vec![1])])
    } else {
        let axes = nodes.integers(vec![1]);
        nodes.add("ReduceMean", &[&logs, &axes], &[])
    };
    let spread = nodes.add("Expand", &[&mean, &shape], &[]);

    const PICK: &str = "NegativeLogLikelihoodLoss";
    let mut settings = plain.attribute.clone();
    let is_mean = settings.iter().all(|one| one.name != "reduction" || one.s() == b"mean");
    let even = match weights {
        // This mean divides by the sum of the labels' weights.
        Some(weights) if is_mean => {
            settings.retain(|one| one.name != "reduction");
            settings.push(text("reduction", "sum"));
            let total = nodes.add(PICK, &[&spread, labels], &settings);
            let minus_one = nodes.number(-1.0);
            let minus_ones = nodes.add("Expand", &[&minus_one, &shape], &[]);
            let count = nodes.add(PICK, &[&minus_ones, labels, weights], &settings);
            nodes.add("Div", &[&total, &count], &[])
        }
        _ => nodes.add(PICK, &[&spread, labels], &settings),
    };
    let parts = [nodes.scale(loss, 1.0 - share), nodes.scale(&even, share)];
    nodes.add("Add", &[&parts[0], &parts[1]], &[]);
}

/// Refuses a baked batch size that counts the rows: in the correction of a variance over them, or
/// as the divisor of a sum over them.
pub fn check_counts(graph: &proto::Graph, findings: &mut Findings) {
    let Ok((_, Some(rows))) = onnx::inputs(graph) else { return };
    let is_count = |tensor: &proto::Tensor| {
        tensor.dims.is_empty()
            && Known::read(tensor).is_ok_and(|one| one.uniform() == Some(rows as f32))
    };
    let counts = graph.initializer.iter().filter(|tensor| is_count(tensor));
    let mut counts: HashSet<&str> = counts.map(|tensor| &tensor.name[..]).collect();
    let mut varying: HashSet<&str> = graph.input.iter().map(|port| &port.name[..]).collect();
    let (mut sums, mut variances) = (HashSet::new(), HashMap::<&str, &str>::new());
    let mut places = Vec::new();
    for node in &graph.node {
        let Some(result) = node.output.first().map(String::as_str) else { continue };
        let has = |set: &HashSet<&str>, at: usize| {
            node.input.get(at).is_some_and(|name| set.contains(&name[..]))
        };
        let is_literal = |one: &proto::Attribute| {
            one.i == Some(rows as i64)
                || one.f == Some(rows as f32)
                || one.t.as_deref().is_some_and(is_count)
        };
        let is_copy = matches!(&node.op_type[..], "Cast" | "CastLike") && has(&counts, 0);
        if is_copy || (node.op_type == "Constant" && node.attribute.iter().any(is_literal)) {
            counts.insert(result);
        }
        if !(0..node.input.len()).any(|at| has(&varying, at)) {
            continue;
        }
        for name in &node.output {
            varying.insert(name);
        }
        let Some(call) = Call::of(node) else { continue };
        let mut axes =
            call.arguments().skip(1).filter(|axis| axis.parse::<i32>().is_ok()).peekable();
        let takes_rows = axes.peek().is_none() || axes.any(|axis| axis == "0");
        let is_corrected = || call.arguments().next_back().and_then(notes::number) != Some(0.0);
        match (node.op_type.as_str(), call.function) {
            ("ReduceSum", "sum") if takes_rows => drop(sums.insert(result)),
            ("ReduceSum", "mse_loss") => drop(sums.insert(result)),
            _ if node.attribute.iter().any(|one| one.name == "reduction" && one.s() == b"sum") => {
                sums.insert(result);
            }
            ("Neg", _) if has(&sums, 0) => drop(sums.insert(result)),
            ("Div", "div") if has(&sums, 0) && has(&counts, 1) => places.push(("", label(node))),
            // Unless the optimizer has folded it, a variance counts its values by their shape.
            ("Shape", "var") => drop(variances.insert(call.result, "")),
            ("Mul", "var") if takes_rows && is_corrected() => {
                variances.entry(call.result).or_insert(result);
            }
            _ => {}
        }
    }
    for node in &graph.node {
        let baked = Call::of(node).and_then(|call| variances.get(call.result).copied());
        if baked.is_some() && baked == node.output.first().map(String::as_str) {
            places.push(("", label(node)));
        }
    }
    findings.refuse(
        When::Pooled,
        &places,
        &format!(
            "{{}} seems to count the rows of a batch, and the example's {rows} is baked in; export \
             it with {EXPORT_LINE}, {DYNAMIC_ADVICE}"
        ),
    );
}
