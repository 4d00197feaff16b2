//! Turns what the default exporter makes of `Dropout1d` and `Dropout2d` back into a `Dropout`.
//!
//! It writes `x * (x.new_empty([N, C, 1…]).bernoulli(keep) / keep)`. The mask becomes a `Dropout` of
//! ones. Unlike any other mask's, its shape is known to be the start of `x`'s, so it follows a
//! batch that is baked in even where N counts more than rows.

use std::collections::HashMap;

use crate::limits;
use crate::onnx::build::{float, int, ints};
use crate::onnx::notes::{self, Call};
use crate::onnx::proto::{self, Attribute, Node};

/// The nodes of the old masks are left for `tidy` to drop.
pub fn restore_channel_dropout(graph: &mut proto::Graph) {
    // A module's own `/ keep`, whose mask may have any shape, is `div.Tensor`.
    let is_own = |node: &&Node| {
        notes::get(node, "pkg.torch.onnx.fx_node").is_some_and(|call| call.contains("div.Tensor"))
    };
    let calls = graph.node.iter().filter(|node| !is_own(node)).filter_map(Call::of);
    let calls: HashMap<&str, Call> = calls.map(|call| (call.result, call)).collect();
    let masks: Vec<_> = graph.node.iter().map(|node| mask(node, &calls)).collect();
    for (mut node, mask) in std::mem::take(&mut graph.node).into_iter().zip(masks) {
        if let Some((ratio, spread)) = mask {
            node.input[1] = write_mask(graph, &node, ratio, spread);
        }
        graph.node.push(node);
    }
}

/// If the node applies such a mask: the share that is dropped, and the axes after the channels.
fn mask(node: &Node, calls: &HashMap<&str, Call>) -> Option<(f32, usize)> {
    let is_product = node.op_type == "Mul" && node.input.len() == 2 && node.output.len() == 1;
    let product = Call::of(node).filter(|call| is_product && call.function == "mul")?;
    let arguments = |name: Option<&str>, function: &str| {
        let call = calls.get(name?).filter(|call| call.function == function)?;
        Some(call.arguments().take(limits::RANK + 2).collect::<Vec<_>>())
    };
    let [drawn, keep] = arguments(product.arguments().nth(1), "div")?[..] else { return None };
    let [empty, chance] = arguments(Some(drawn), "bernoulli")?[..] else { return None };
    let [x, _, _, ref spread @ ..] = arguments(Some(empty), "new_empty")?[..] else { return None };
    let fits = chance == keep
        && product.arguments().next() == Some(x)
        && !spread.is_empty()
        && spread.iter().all(|&len| len == "1");
    fits.then_some((1.0 - notes::number(keep)?, spread.len()))
}

/// Gives the name of the new mask. Stored graphs have these names, and not those that `Nodes` gives.
fn write_mask(graph: &mut proto::Graph, product: &Node, ratio: f32, spread: usize) -> String {
    let mut add = |operator: &str, role: &str, input: &[&str], attribute: &[Attribute]| {
        let name = format!("{}.{role}", product.output[0]);
        graph.node.push(Node {
            input: input.iter().map(|&name| name.into()).collect(),
            output: vec![name.clone()],
            name: name.clone(),
            op_type: operator.into(),
            attribute: attribute.into(),
            ..Node::default()
        });
        name
    };
    let channels = add("Shape", "channels", &[&product.input[0]], &[int("end", 2)]);
    let spread = add("Constant", "spread", &[], &[ints("value_ints", vec![1; spread])]);
    let shape = add("Concat", "shape", &[&channels, &spread], &[int("axis", 0)]);
    let one = add("Constant", "one", &[], &[float("value_float", 1.0)]);
    let ones = add("Expand", "ones", &[&one, &shape], &[]);
    let ratio = add("Constant", "ratio", &[], &[float("value_float", ratio)]);
    add("Dropout", "mask", &[&ones, &ratio], &[])
}
