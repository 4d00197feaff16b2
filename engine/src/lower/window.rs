//! Convolution and pooling. One dimension is treated as two, with a height of 1.

use super::reduce::{power, root};
use super::{Node, Outputs, Table};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Func, Id, Op, Reduction, SlidingWindow};
use crate::limits;

pub const OPERATORS: Table =
    &[("AveragePool", average_pool), ("Conv", conv), ("LpPool", lp_pool), ("MaxPool", max_pool)];

/// The largest stride, dilation, padding or pooling kernel.
const LARGEST_SETTING: i64 = 1 << 16;

struct Geometry {
    window: SlidingWindow,
    pad_after: [usize; 2],
    /// How many spatial axes the ONNX tensors have.
    axes: usize,
}

/// An attribute with `per_axis` numbers for each spatial axis, none below `least`, which is
/// also the default and what a missing height gets.
fn setting(node: &Node, name: &str, per_axis: usize, least: i64) -> Result<Vec<[usize; 2]>> {
    let axes = node.shape(0)?.len() - 2;
    let default = vec![least; axes * per_axis];
    let values = node.ints(name).unwrap_or(&default);
    ensure!(
        values.len() == default.len()
            && values.iter().all(|value| (least..=LARGEST_SETTING).contains(value)),
        "{name} must be {} numbers from {least} to {LARGEST_SETTING}",
        default.len()
    );
    let pair = |values: &[i64]| [if axes == 2 { values[0] } else { least }, values[axes - 1]];
    Ok(values.chunks(axes).map(|values| pair(values).map(|value| value as usize)).collect())
}

fn plane(shape: &[usize]) -> [usize; 2] {
    [if shape.len() == 4 { shape[2] } else { 1 }, shape[shape.len() - 1]]
}

/// Reads the node's window. A convolution gives the shape of its weights.
fn geometry(node: &Node, weights: Option<&[usize]>) -> Result<Geometry> {
    let shape = node.shape(0)?;
    if !matches!(shape.len(), 3 | 4) {
        return Err(node.unsupported("other than in one or two dimensions"));
    }
    let is_empty = shape.contains(&0) || weights.is_some_and(|weights| weights.contains(&0));
    ensure!(!is_empty, "the input or the weights are empty");
    let kernel = match weights {
        Some(weights) => {
            ensure!(weights.len() == shape.len(), "weights {weights:?} do not fit input {shape:?}");
            plane(weights)
        }
        None => {
            ensure!(node.ints("kernel_shape").is_some(), "kernel_shape is missing");
            setting(node, "kernel_shape", 1, 1)?[0]
        }
    };
    let pads = setting(node, "pads", 2, 0)?;
    let mut window = SlidingWindow {
        channels: shape[1],
        images: shape[0],
        input: plane(&shape),
        output: [0; 2],
        kernel,
        stride: setting(node, "strides", 1, 1)?[0],
        dilation: setting(node, "dilations", 1, 1)?[0],
        pad: pads[0],
    };
    let mut pad_after = pads[1];
    for (axis, after) in pad_after.iter_mut().enumerate() {
        let (len, stride) = (window.input[axis], window.stride[axis]);
        let reach = (kernel[axis] - 1).saturating_mul(window.dilation[axis]).saturating_add(1);
        ensure!(reach <= limits::VALUES, "the window is larger than the padded input");
        let same = ((len.div_ceil(stride) - 1) * stride + reach).saturating_sub(len);
        (window.pad[axis], *after) = match node.text("auto_pad").unwrap_or(b"NOTSET") {
            b"NOTSET" => (window.pad[axis], *after),
            b"VALID" => (0, 0),
            b"SAME_UPPER" => (same / 2, same.div_ceil(2)),
            b"SAME_LOWER" => (same.div_ceil(2), same / 2),
            _ => return Err(invalid!("auto_pad has an unknown value")),
        };
        let slack = (window.pad[axis] + len + *after).checked_sub(reach);
        let slack = slack.ok_or_else(|| invalid!("the window is larger than the padded input"))?;
        // Rounding up adds a last window only if it starts before the end of the input.
        let next = slack.div_ceil(stride);
        let round_up = node.int("ceil_mode", 0) != 0 && next * stride < window.pad[axis] + len;
        window.output[axis] = 1 + if round_up { next } else { slack / stride };
        ensure!(
            weights.is_some() || window.pad[axis].max(*after) < reach,
            "the padding is as large as the window"
        );
    }
    Ok(Geometry { window, pad_after, axes: shape.len() - 2 })
}

impl Geometry {
    /// The node's input, with channels first.
    fn enter(&self, node: &mut Node) -> Result<Id> {
        let SlidingWindow { channels, images, input: [height, width], .. } = self.window;
        let x = node.tensor(0)?;
        let x = node.tape.reshape(x, &[images, channels, height, width])?;
        node.tape.permute(x, &[1, 0, 2, 3])
    }

    /// The reverse of `enter`, for a result with this many channels.
    fn leave(&self, node: &mut Node, y: Id, channels: usize) -> Result<Outputs> {
        let shape =
            [&[channels, self.window.images], &self.window.output[2 - self.axes..]].concat();
        let y = node.tape.reshape(y, &shape)?;
        Ok(node.tape.permute(y, &[1, 0, 2, 3][..shape.len()])?.into())
    }

    fn unfold(&self, node: &mut Node) -> Result<Id> {
        let x = self.enter(node)?;
        node.tape.push(Op::Unfold(self.window), &[x], self.window.unfolded_shape())
    }
}

fn conv(node: &mut Node) -> Result<Outputs> {
    let (weights, shape) = (node.tensor(1)?, node.shape(1)?);
    let geometry = geometry(node, Some(&shape))?;
    let SlidingWindow { channels, images, output, .. } = geometry.window;
    let groups = usize::try_from(node.int("group", 1)).unwrap_or(0);
    let filters = shape[0];
    ensure!(
        shape[1].checked_mul(groups) == Some(channels) && filters.is_multiple_of(groups),
        "weights {shape:?} in {groups} groups do not fit an input of {channels} channels"
    );
    let taps = shape[1..].iter().product();
    let patches = geometry.unfold(node)?;
    let patches = node.tape.reshape(patches, &[groups, taps, images * output[0] * output[1]])?;
    let weights = node.tape.reshape(weights, &[groups, filters / groups, taps])?;
    let mut y = node.tape.matmul(weights, patches)?;
    if node.has(2) {
        let bias = node.tensor(2)?;
        let bias = node.tape.reshape(bias, &[groups, filters / groups, 1])?;
        y = node.tape.binary(Func::Add, y, bias)?;
    }
    geometry.leave(node, y, filters)
}

fn max_pool(node: &mut Node) -> Result<Outputs> {
    if node.gives(1) {
        return Err(node.unsupported("whose indices are used"));
    }
    let geometry = geometry(node, None)?;
    let window = geometry.window;
    let limit = limits::WHOLE;
    ensure!(window.input[0] * window.input[1] <= limit, "a plane has more than {limit} values");
    // Nothing is unfolded, but the kernels count and visit as many taps.
    limits::values(&window.unfolded_shape())?;
    let x = geometry.enter(node)?;
    let y = node.tape.push(Op::MaxPool(window), &[x], window.output_shape())?;
    geometry.leave(node, y, window.channels)
}

fn lp_pool(node: &mut Node) -> Result<Outputs> {
    let (geometry, p) = (geometry(node, None)?, node.int("p", 2));
    let patches = geometry.unfold(node)?;
    let powers = power(node.tape, patches, p)?;
    let sums = node.tape.sum(powers, &[1, 2])?;
    let norms = root(node.tape, sums, p)?;
    geometry.leave(node, norms, geometry.window.channels)
}

fn average_pool(node: &mut Node) -> Result<Outputs> {
    let geometry = geometry(node, None)?;
    let window = geometry.window;
    let patches = geometry.unfold(node)?;
    let sums = node.tape.reduce(Reduction::Sum, patches, &[1, 2])?;

    // The divisor counts the taps inside the input, or inside its padding too, but never those
    // that `ceil_mode` lets hang over the end.
    node.spend(&window.output)?;
    let with_padding = node.int("count_include_pad", 0) != 0;
    let taps = |axis: usize, at: usize| {
        let (pad, len) = (window.pad[axis], window.input[axis]);
        let (from, to) =
            if with_padding { (0, pad + len + geometry.pad_after[axis]) } else { (pad, pad + len) };
        let before = |edge: usize| {
            let distance = edge.saturating_sub(at * window.stride[axis]);
            distance.div_ceil(window.dilation[axis]).min(window.kernel[axis])
        };
        (before(to) - before(from)).max(1) as f32
    };
    let [height, width] = window.output;
    let counts = (0..height * width).map(|at| taps(0, at / width) * taps(1, at % width));
    let counts = node.tape.push(Op::Constant(counts.collect()), &[], window.output.to_vec())?;
    let means = node.tape.binary(Func::Div, sums, counts)?;
    geometry.leave(node, means, window.channels)
}
