//! Turns random masks into `Dropout` nodes, which every runtime turns off in prediction.
//!
//! A mask keeps its shape and the nodes that apply it. Only its bits now come from a `Dropout`, so
//! in prediction they all say to keep, and there a factor undoes what training scales by.

use super::channels::restore_channel_dropout;
use super::draws::{self, Correction, Draw};
use crate::error::{Result, ensure};
use crate::onnx::build::{Nodes, int};
use crate::onnx::proto::{self, Node};
use crate::onnx::{self, EXPORT_LINE, roles, tidy::tidy};

/// Takes a graph that is tidy, and leaves it so.
pub fn restore_masks(graph: &mut proto::Graph) -> Result<()> {
    // The exporter's optimizer draws from `Bernoulli` once, and stores the mask under the call's name.
    for proto::Tensor { name, .. } in &graph.initializer {
        let call = name.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit());
        ensure!(
            call != "bernoulli" || roles::are_written(graph),
            "the exporter made random mask \"{name}\" a constant; export it with {EXPORT_LINE}"
        );
    }
    if !graph.node.iter().any(draws::is_random) {
        return Ok(());
    }
    restore_channel_dropout(graph);
    tidy(graph);
    let (draws, corrections) = draws::find(graph)?;
    let (inputs, baked) = onnx::inputs(graph)?;

    let (old, mut nodes) = (std::mem::take(&mut graph.node), Nodes::new("mask"));
    let mut changes: Vec<Change> = old.iter().map(|_| Change::default()).collect();
    for draw in &draws {
        changes[draw.source].source = Some(draw);
        draw.test.iter().for_each(|&(node, input)| changes[node].test = Some((draw, input)));
    }
    corrections.iter().for_each(|one| changes[one.node].correction = Some(one));
    for (mut node, Change { source, test, correction }) in old.into_iter().zip(changes) {
        if let Some(draw) = source {
            let batch = baked.filter(|_| draw.is_fixed).map(|rows| (&inputs[0].name[..], rows));
            let ones = write_ones(&mut nodes, &node, batch);
            (node.op_type, node.input) = ("Identity".into(), vec![ones]);
            // `Bernoulli` may give another type than floats.
            node.attribute.retain(|one| one.name == "dtype" && test.is_some());
        }
        if let Some((draw, input)) = test {
            write_bits(&mut nodes, &mut node, draw, input);
        }
        if let Some(&Correction { input, factor, .. }) = correction {
            node.input[input] = write_correction(&mut nodes, &node.input[input], factor);
        }
        nodes.all.push(node);
    }
    graph.node = nodes.all;
    tidy(graph);
    Ok(())
}

#[derive(Default)]
struct Change<'a> {
    source: Option<&'a Draw>,
    test: Option<(&'a Draw, usize)>,
    correction: Option<&'a Correction>,
}

/// Ones in the shape of the node's numbers. With `batch`, which is an input and the size baked into
/// it, the first axis of that length follows the input's.
fn write_ones(nodes: &mut Nodes, node: &Node, batch: Option<(&str, usize)>) -> String {
    let listed = node.attribute.iter().find(|one| one.name == "shape");
    let mut shape = match node.input.first() {
        Some(like) => nodes.add("Shape", &[like], &[]),
        None => nodes.integers(listed.map(|one| one.ints.clone()).unwrap_or_default()),
    };
    if let Some((input, rows)) = batch {
        let [zero, one, baked] = [0, 1, rows as i64].map(|value| nodes.integers(vec![value]));
        let sizes = nodes.add("Shape", &[input], &[]);
        let rows = nodes.add("Gather", &[&sizes, &zero], &[]);
        let fits = nodes.add("Equal", &[&shape, &baked], &[]);
        let hits = nodes.add("Cast", &[&fits], &[int("to", proto::INT64.into())]);
        let counts = nodes.add("CumSum", &[&hits, &zero], &[]);
        let is_first = nodes.add("Equal", &[&counts, &one], &[]);
        let is_batch = nodes.add("And", &[&fits, &is_first], &[]);
        shape = nodes.add("Where", &[&is_batch, &rows, &shape], &[]);
    }
    let one = nodes.number(1.0);
    nodes.add("Expand", &[&one, &shape], &[])
}

/// Makes the node give its bits from a `Dropout` of the shape of its `input`.
fn write_bits(nodes: &mut Nodes, node: &mut Node, draw: &Draw, input: usize) {
    let kept = draw.kept.unwrap_or(1);
    let ratio = nodes.number(draw.chances[1 - kept]);
    let mut bits = nodes.add("Dropout", &[&node.input[input], &ratio], &[]) + "_kept";
    nodes.all.last_mut().into_iter().for_each(|dropout| dropout.output.push(bits.clone()));
    if kept == 0 {
        bits = nodes.add("Not", &[&bits], &[]);
    }
    if matches!(&node.op_type[..], "Identity" | "Floor") {
        let to = node.attribute.first().map_or(proto::FLOAT.into(), |dtype| dtype.i());
        bits = nodes.add("Cast", &[&bits], &[int("to", to)]);
    }
    (node.op_type, node.input, node.attribute) = ("Identity".into(), vec![bits], Vec::new());
}

/// Gives `values` times `factor` in prediction, and as they are in training.
fn write_correction(nodes: &mut Nodes, values: &str, factor: f32) -> String {
    let [one, half, factor] = [1.0, 0.5, factor].map(|value| nodes.number(value));
    // It is 0 or 2 in training.
    let probe = nodes.add("Dropout", &[&one, &half], &[]);
    let predicts = nodes.add("Equal", &[&probe, &one], &[]);
    let factor = nodes.add("Where", &[&predicts, &factor, &one], &[]);
    nodes.add("Mul", &[values, &factor], &[])
}
