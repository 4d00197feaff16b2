//! Corrects the formulas in which PyTorch's exporters give another result than PyTorch does.
//!
//! The corrections are made of ONNX's own operators, so any runtime that is given a saved model
//! computes the same. They go by a formula's form, so they also reach a graph that was stored
//! without them, and they leave a corrected graph as it is.

use std::collections::HashMap;

use super::build::{Nodes, int};
use super::notes::{self, Call};
use super::proto::{self, Node};

/// The nodes that the old formulas leave unused are for `tidy` to drop.
pub fn correct_formulas(graph: &mut proto::Graph) {
    let old = std::mem::take(&mut graph.node);
    let mut makers = Makers { nodes: &old, places: HashMap::new() };
    for (at, node) in old.iter().enumerate() {
        if let [output] = &node.output[..] {
            makers.places.insert(output, at);
        }
    }
    // By the name of a softmax's result, the `Where` that replaces its NaN.
    let mut guards: HashMap<&str, usize> = HashMap::new();
    for (at, node) in old.iter().enumerate() {
        if let Some([is_nan, _, shares]) = inputs(node, "Where")
            && makers.inputs(is_nan, "IsNaN") == Some([shares])
            && makers.attention(shares).is_some()
        {
            guards.insert(shares, at);
        }
    }

    let mut nodes = Nodes::new("formula");
    for (at, node) in old.iter().enumerate() {
        let (name, mut last) = (node.output.first().map_or("", String::as_str), node.clone());
        if let Some((scores, mask)) = makers.attention(name) {
            attention(&mut nodes, last, scores, mask, guards.contains_key(name));
            continue;
        } else if node.input.get(2).and_then(|shares| guards.get(shares.as_str())) == Some(&at) {
            notes::set(&mut last, notes::MASKED, String::new());
        } else if let Some((x, y, is_zero)) = makers.xlogy(node) {
            xlogy(&mut nodes, &mut last, x, y, is_zero);
        } else if let Some((a, b, is_floored)) = makers.quotient(node) {
            // The optimizer rounds a constant divisor to a float.
            let call =
                makers.node(&node.input[0]).and_then(Call::of).filter(|_| node.op_type == "Cast");
            let given = call.and_then(|call| call.arguments().nth(1)?.parse().ok());
            let exact = given.map(|value| nodes.add("Constant", &[], &[int("value_int", value)]));
            quotient(&mut nodes, &mut last, a, exact.as_deref().unwrap_or(b), is_floored);
        }
        nodes.all.push(last);
    }
    graph.node = nodes.all;
}

/// The inputs of a node, if it is that operator and has so many.
fn inputs<'a, const N: usize>(node: &'a Node, operator: &str) -> Option<[&'a str; N]> {
    (node.op_type == operator && node.input.len() == N)
        .then(|| std::array::from_fn(|at| node.input[at].as_str()))
}

fn is_from(node: &Node, function: &str) -> bool {
    Call::of(node).is_some_and(|call| call.function == function)
}

/// Finds the node that makes a tensor.
struct Makers<'a> {
    nodes: &'a [Node],
    places: HashMap<&'a str, usize>,
}

impl<'a> Makers<'a> {
    #[inline(never)]
    fn node(&self, name: &str) -> Option<&'a Node> {
        Some(&self.nodes[*self.places.get(name)?])
    }

    fn inputs<const N: usize>(&self, name: &str, operator: &str) -> Option<[&'a str; N]> {
        inputs(self.node(name)?, operator)
    }

    /// The scores and the mask of a softmax in `scaled_dot_product_attention`, which is known by its
    /// scaling both the queries and the keys, unless the scale is 1.
    fn attention(&self, shares: &str) -> Option<(&'a str, &'a str)> {
        let softmax = self.node(shares).filter(|node| notes::get(node, notes::MASKED).is_none())?;
        let [masked] = inputs(softmax, "Softmax")?;
        let [scores, mask] = self.inputs(masked, "Add")?;
        let factors: [&str; 2] = self.inputs(scores, "MatMul")?;
        let are_scaled = factors.iter().all(|name| self.inputs::<2>(name, "Mul").is_some());
        (are_scaled || is_from(softmax, "scaled_dot_product_attention")).then_some((scores, mask))
    }

    /// `x`, `y` and `x == 0`, from `where(x == 0, x, where(isnan(y), y, x * log(y)))`.
    fn xlogy(&self, node: &'a Node) -> Option<(&'a str, &'a str, &'a str)> {
        let [is_zero, x, rest] = inputs(node, "Where")?;
        let [is_nan, y, product] = self.inputs(rest, "Where")?;
        let ([tested, _], [factor, log]) =
            (self.inputs(is_zero, "Equal")?, self.inputs(product, "Mul")?);
        let of_y = [self.inputs(is_nan, "IsNaN"), self.inputs(log, "Log")] == [Some([y]); 2];
        (of_y && tested == x && factor == x).then_some((x, y, is_zero))
    }

    /// The integers that `div` with a rounding mode casts to floats and divides, and whether it
    /// rounds down.
    fn quotient(&self, node: &'a Node) -> Option<(&'a str, &'a str, bool)> {
        // Only a value inside one call has such a name. A module that rounds and casts by itself
        // may divide by a fraction.
        let rounded = node.input.first().filter(|name| name.starts_with("val_"))?;
        let floored = self.inputs(rounded, "Floor");
        let [ratio] = floored.or_else(|| {
            let [_, sign] = self.inputs(rounded, "Mul")?;
            self.inputs(sign, "Sign")
        })?;
        let [a, b] = self.inputs(ratio, "Div")?;
        let [a] = self.inputs(a, "Cast")?;
        let b = self.inputs(b, "Cast").map_or(b, |[b]| b);
        // The optimizer replaces the `CastLike` with a `Cast` that has no notes.
        let is_replaced = node.op_type == "Cast" && Call::of(node).is_none();
        let is_div = inputs(node, "CastLike") == Some([rounded, a])
            || (is_replaced && is_from(self.node(rounded)?, "div"));
        is_div.then_some((a, b, floored.is_some()))
    }
}

/// A query that may see no key gets zeros in PyTorch. After a float mask the exporters give it NaN.
/// After a boolean one they replace NaN, but the default exporter masks with the least float, so
/// the query sees every key.
fn attention(nodes: &mut Nodes, mut softmax: Node, scores: &str, mask: &str, is_boolean: bool) {
    notes::set(&mut softmax, notes::MASKED, String::new());
    if is_boolean {
        let (least, infinite) = (nodes.number(f32::MIN), nodes.number(f32::NEG_INFINITY));
        let is_hidden = nodes.add("Equal", &[mask, &least], &[]);
        let mask = nodes.add("Where", &[&is_hidden, &infinite, mask], &[]);
        softmax.input[0] = nodes.add("Add", &[scores, &mask], &[]);
        return nodes.all.push(softmax);
    }
    nodes.follow(softmax, &|nodes, shares| {
        let (is_nan, zero) = (nodes.add("IsNaN", &[shares], &[]), nodes.number(0.0));
        nodes.add("Where", &[&is_nan, &zero, shares], &[]);
        let guard = nodes.all.last_mut().expect("it was just added");
        notes::set(guard, notes::MASKED, String::new());
    });
}

/// Where `x` is 0, the exporter's formula has a slope of 1 or NaN, and PyTorch has `log(y)` or 0.
fn xlogy(nodes: &mut Nodes, last: &mut Node, x: &str, y: &str, is_zero: &str) {
    let (zero, one) = (nodes.number(0.0), nodes.number(1.0));
    let has_no_log = nodes.add("LessOrEqual", &[y, &zero], &[]);
    let is_left_out = nodes.add("And", &[is_zero, &has_no_log], &[]);
    let y = nodes.add("Where", &[&is_left_out, &one, y], &[]);
    replace(last, "Mul", &[x, &nodes.add("Log", &[&y], &[])]);
}

fn quotient(nodes: &mut Nodes, last: &mut Node, a: &str, b: &str, is_floored: bool) {
    let (mut whole, b) = (a.to_owned(), nodes.add("CastLike", &[b, a], &[]));
    if is_floored {
        let left = nodes.add("Mod", &[a, &b], &[]);
        whole = nodes.add("Sub", &[a, &left], &[]);
    }
    replace(last, "Div", &[&whole, &b]);
}

#[inline(never)]
fn replace(node: &mut Node, operator: &str, input: &[&str]) {
    node.op_type = operator.into();
    node.input = input.iter().map(|&name| name.into()).collect();
    node.attribute.clear();
}
