//! Follows a graph's random numbers, to learn which masks they make and what each mask is for.
//!
//! A file holds a module's training branch alone. Where a mask drops values as dropout does, the
//! module passes them on after `eval()`. Of any other use, the file does not show what `eval()` does.

use std::collections::HashMap;

use super::findings::label;
use crate::error::{Error, Result};
use crate::limits;
use crate::onnx::tensor::Known;
use crate::onnx::{notes, proto};

/// The square of the value to which `AlphaDropout` sets what it drops.
const ALPHA_SQUARED: f32 = 3.090_913_3;

/// Random numbers that become one bit each.
#[derive(Default)]
pub struct Draw {
    /// The position of the node that draws them.
    pub source: usize,
    /// Whether their shape is a constant, in which a batch size may be baked.
    pub is_fixed: bool,
    /// The position of the node that makes the bits, and its input that holds the numbers.
    pub test: Option<(usize, usize)>,
    /// The chances of 0 and of 1.
    pub chances: [f32; 2],
    /// The bit that keeps a value.
    pub kept: Option<usize>,
    is_alpha: bool,
}

/// Prediction must multiply this input of this node by `factor`, to undo what training scales by.
pub struct Correction {
    pub node: usize,
    pub input: usize,
    pub factor: f32,
}

#[derive(Clone, Copy, Default)]
enum Value {
    #[default]
    Other,
    /// One number throughout.
    Number(f32),
    /// Spread evenly between these ends.
    Uniform { draw: usize, ends: [f32; 2] },
    /// What it is where the bit is 0, and where it is 1.
    Mask { draw: usize, values: [f32; 2], is_whole: bool },
}

#[derive(Clone, Copy, Default)]
struct Tensor {
    value: Value,
    /// Whether it depends on the inputs' values, and whether on them or their shapes.
    has_data: bool,
    has_batch: bool,
    /// The numbers by which the node that gives it, and a node that takes it, multiply.
    scales: [f32; 2],
}

/// A node that drops some values of a tensor.
struct Use {
    node: usize,
    draw: usize,
    /// The node's input that holds the values, and the one that a correction is cheapest on.
    inputs: [usize; 2],
    /// What kept values are multiplied by. `None` where they are chosen, as by `masked_fill`.
    factor: Option<f32>,
}

struct Walk<'a> {
    graph: &'a proto::Graph,
    places: HashMap<&'a str, usize>,
    /// The first stands for every name that is not listed.
    tensors: Vec<Tensor>,
    draws: Vec<Draw>,
    uses: Vec<Use>,
    corrections: Vec<Correction>,
}

pub fn is_random(node: &proto::Node) -> bool {
    node.op_type.starts_with("Random") || matches!(&node.op_type[..], "Bernoulli" | "Multinomial")
}

pub fn find(graph: &proto::Graph) -> Result<(Vec<Draw>, Vec<Correction>)> {
    let mut walk = Walk {
        graph,
        places: HashMap::new(),
        tensors: vec![Tensor::default()],
        draws: Vec::new(),
        uses: Vec::new(),
        corrections: Vec::new(),
    };
    for port in &graph.input {
        walk.define(&port.name, Tensor { has_data: true, has_batch: true, ..Tensor::default() });
    }
    for stored in &graph.initializer {
        walk.define(&stored.name, Tensor { value: filler(stored), ..Tensor::default() });
    }
    for (index, node) in graph.node.iter().enumerate() {
        let tensor = walk.node(index, node).map_err(|draw| walk.refusal(draw))?;
        node.output.iter().for_each(|name| walk.define(name, tensor));
    }
    let outputs = graph.output.iter().find_map(|port| walk.get(&port.name).value.draw());
    if let Some(draw) = outputs.or(walk.draws.iter().position(|draw| draw.kept.is_none())) {
        return Err(walk.refusal(draw));
    }
    for one in std::mem::take(&mut walk.uses) {
        walk.undo_scale(&one)?;
    }
    Ok((walk.draws, walk.corrections))
}

fn filler(tensor: &proto::Tensor) -> Value {
    let is_small = tensor.raw_data.len() / 8 + tensor.float_data.len() <= limits::FOLDED_AT_ONCE;
    let number = is_small.then(|| Known::read(tensor).ok()?.uniform()).flatten();
    number.map_or(Value::Other, Value::Number)
}

fn is_near(a: f32, b: f32) -> bool {
    (a - b).abs() <= 1e-4
}

/// An elementwise operator on two numbers.
fn apply(operator: &str, a: f32, b: f32) -> Option<f32> {
    Some(match operator {
        "Add" => a + b,
        "Sub" => a - b,
        "Mul" => a * b,
        "Div" => a / b,
        "Less" => (a < b).into(),
        "LessOrEqual" => (a <= b).into(),
        "Greater" => (a > b).into(),
        "GreaterOrEqual" => (a >= b).into(),
        "Equal" => (a == b).into(),
        _ => return None,
    })
}

impl Value {
    fn draw(self) -> Option<usize> {
        match self {
            Self::Uniform { draw, .. } | Self::Mask { draw, .. } => Some(draw),
            _ => None,
        }
    }
}

impl<'a> Walk<'a> {
    fn define(&mut self, name: &'a str, tensor: Tensor) {
        self.places.insert(name, self.tensors.len());
        self.tensors.push(tensor);
    }

    #[inline(never)]
    fn get(&self, name: &str) -> Tensor {
        self.tensors[self.places.get(name).copied().unwrap_or(0)]
    }

    fn input(&self, node: &proto::Node, input: usize) -> Tensor {
        node.input.get(input).map_or(self.tensors[0], |name| self.get(name))
    }

    fn refusal(&self, draw: usize) -> Error {
        let node = &self.graph.node[self.draws[draw].source];
        let module = label(node);
        Error::UnsupportedOperator(format!(
            "{} (in \"{module}\", where the file does not show what eval() does; make a mask with \
             F.dropout(torch.ones(shape), p, self.training), or pass noise in as an input)",
            node.op_type
        ))
    }

    /// Gives what the node's outputs are. The error is a draw that it makes an unknown use of.
    fn node(&mut self, index: usize, node: &proto::Node) -> std::result::Result<Tensor, usize> {
        let operator = node.op_type.as_str();
        // These inputs lend only their shape or their type.
        let read = match operator {
            "Shape" | "Size" | "RandomUniformLike" => 0,
            "CastLike" => 1,
            _ => node.input.len(),
        };
        let (mut tensor, mut random) = (Tensor::default(), Vec::new());
        for (at, name) in node.input.iter().enumerate() {
            let input = self.get(name);
            tensor.has_data |= at < read && input.has_data;
            tensor.has_batch |= (at == 0 || at < read) && input.has_batch;
            random.extend(input.value.draw().filter(|_| at < read).map(|draw| (at, draw)));
        }
        tensor.value = match random[..] {
            [] if is_random(node) => self.draw(index, node).ok_or(self.draws.len() - 1)?,
            [] => self.plain(node, &mut tensor),
            [(at, draw)] => self.follow(index, node, at).ok_or(draw)?,
            [(_, draw), ..] => return Err(draw),
        };
        Ok(tensor)
    }

    /// A node with nothing random about it.
    fn plain(&mut self, node: &proto::Node, tensor: &mut Tensor) -> Value {
        let operator = node.op_type.as_str();
        let setting = node.attribute.first();
        match (operator, self.input(node, 0).value, self.input(node, 1).value) {
            ("Constant" | "ConstantOfShape", ..) => match setting {
                Some(proto::Attribute { t: Some(stored), .. }) => filler(stored),
                Some(one) => one.f.or(one.i.map(|i| i as f32)).map_or(Value::Other, Value::Number),
                None => Value::Number(0.0),
            },
            (
                "Cast" | "CastLike" | "Expand" | "Identity" | "Reshape",
                number @ Value::Number(_),
                _,
            ) => number,
            (_, Value::Number(a), Value::Number(b)) => {
                apply(operator, a, b).map_or(Value::Other, Value::Number)
            }
            ("Mul" | "Div", _, Value::Number(number)) | ("Mul", Value::Number(number), _) => {
                tensor.scales[0] = if operator == "Div" { 1.0 / number } else { number };
                for place in node.input.iter().filter_map(|name| self.places.get(name.as_str())) {
                    self.tensors[*place].scales[1] = tensor.scales[0];
                }
                Value::Other
            }
            _ => Value::Other,
        }
    }

    fn draw(&mut self, index: usize, node: &proto::Node) -> Option<Value> {
        let (draw, like) = (self.draws.len(), self.input(node, 0));
        let is_filled = node.input.is_empty() || matches!(like.value, Value::Number(_));
        let is_fixed = is_filled && !like.has_batch;
        self.draws.push(Draw { source: index, is_fixed, ..Draw::default() });
        let end = |name: &str, default: f32| {
            node.attribute.iter().find(|one| one.name == name).map_or(default, |one| one.f())
        };
        match (node.op_type.as_str(), node.input.len(), node.output.len(), like.value) {
            ("RandomUniform", 0, 1, _) | ("RandomUniformLike", 1, 1, _) => {
                Some(Value::Uniform { draw, ends: [end("low", 0.0), end("high", 1.0)] })
            }
            ("Bernoulli", 1, 1, Value::Number(chance)) => self.test(draw, (index, 0), chance),
            _ => None,
        }
    }

    /// A second test of the same numbers would depend on the first.
    fn test(&mut self, draw: usize, test: (usize, usize), chance: f32) -> Option<Value> {
        let chance = chance.clamp(0.0, 1.0);
        self.draws[draw].chances = [1.0 - chance, chance];
        let is_first = self.draws[draw].test.replace(test).is_none();
        let is_sound = is_first && !chance.is_nan() && self.graph.node[test.0].output.len() == 1;
        is_sound.then_some(Value::Mask { draw, values: [0.0, 1.0], is_whole: false })
    }

    /// A node whose input `at` alone is random.
    fn follow(&mut self, index: usize, node: &proto::Node, at: usize) -> Option<Value> {
        let (operator, value) = (node.op_type.as_str(), self.input(node, at).value);
        let number = match self.input(node, usize::from(at == 0)).value {
            Value::Number(number) if node.input.len() == 2 => Some(number),
            _ => None,
        };
        let both = |pair: [f32; 2]| {
            let number = number?;
            let one =
                |x| if at == 0 { apply(operator, x, number) } else { apply(operator, number, x) };
            Some([one(pair[0])?, one(pair[1])?])
        };
        let to = node.attribute.iter().find(|one| one.name == "to").map_or(0, |to| to.i() as i32);
        let to_float = matches!(to, proto::FLOAT | proto::DOUBLE);
        let moves = ["CastLike", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];
        if at == 0 && moves.contains(&operator) {
            return Some(value);
        }
        match value {
            Value::Uniform { draw, ends: ends @ [one, other] } => {
                let (low, high) = (one.min(other), one.max(other));
                let below = |bound: f32| (bound - low) / (high - low);
                match operator {
                    "Cast" if to_float => Some(value),
                    "Add" | "Sub" | "Mul" => Some(Value::Uniform { draw, ends: both(ends)? }),
                    "Floor" if low >= 0.0 && high <= 2.0 => {
                        self.test(draw, (index, 0), 1.0 - below(1.0))
                    }
                    "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" => {
                        let (share, is_less) = (below(number?), operator.starts_with('L'));
                        let chance = if is_less == (at == 0) { share } else { 1.0 - share };
                        self.test(draw, (index, at), chance)
                    }
                    _ => None,
                }
            }
            Value::Mask { draw, values, is_whole } => {
                let mask = |values, is_whole| Some(Value::Mask { draw, values, is_whole });
                match operator {
                    "Cast" if to_float => mask(values, false),
                    "Cast" if to == proto::BOOL => mask(values.map(|x| (x != 0.0).into()), true),
                    "Cast" => mask(values.map(f32::trunc), true),
                    "Not" => mask(values.map(|x| 1.0 - x), true),
                    "Expand" | "Tile" if at == 0 => Some(value),
                    // As in `(rand < p) & (ids != pad)`, which spares some of the tokens.
                    "And" | "Or" => Some(value),
                    _ => match both(values) {
                        Some(values) => mask(values, is_whole),
                        None => self.apply_mask(index, node, at, value),
                    },
                }
            }
            _ => None,
        }
    }

    /// A node that brings a mask, its input `at`, together with other values.
    fn apply_mask(
        &mut self,
        index: usize,
        node: &proto::Node,
        at: usize,
        mask: Value,
    ) -> Option<Value> {
        let Value::Mask { draw, values, is_whole } = mask else { return None };
        let Draw { kept: known, chances, is_alpha, .. } = self.draws[draw];
        let zero = values.iter().position(|&value| value == 0.0);
        let kept = match (node.op_type.as_str(), node.input.len(), at) {
            ("Mul", 2, _) => {
                let kept = 1 - zero?;
                let variance = (ALPHA_SQUARED * chances[1 - kept] + 1.0) * chances[kept];
                let is_alpha = is_near(values[kept] * values[kept] * variance, 1.0);
                if is_alpha && values[kept] != 1.0 {
                    self.draws[draw].is_alpha = true;
                    let factor = 1.0 / values[kept];
                    self.corrections.push(Correction { node: index, input: at, factor });
                } else if !(is_whole && values[kept] == 1.0) {
                    let factor = Some(values[kept]);
                    self.uses.push(Use { node: index, draw, inputs: [1 - at, at], factor });
                }
                kept
            }
            ("Add", 2, _) if is_alpha => {
                self.corrections.push(Correction { node: index, input: at, factor: 0.0 });
                known?
            }
            ("Add", 2, _) => known.filter(|&kept| values[kept] == 0.0).or(zero)?,
            ("Where", 3, 0) => {
                // What takes the place of dropped values is a number, or else a learned tensor.
                let sides = [self.input(node, 2), self.input(node, 1)];
                if let [Value::Number(no), Value::Number(yes)] = sides.map(|side| side.value) {
                    let values = values.map(|is_true| if is_true != 0.0 { yes } else { no });
                    return Some(Value::Mask { draw, values, is_whole: false });
                }
                let [no, yes] = sides.map(|side| match side.value {
                    Value::Number(_) => 0,
                    _ => 1 + u8::from(side.has_data),
                });
                let input = if yes > no { 1 } else { 2 };
                self.uses.push(Use { node: index, draw, inputs: [input; 2], factor: None });
                values.iter().position(|&value| yes != no && (value != 0.0) == (yes > no))?
            }
            _ => return None,
        };
        (*self.draws[draw].kept.get_or_insert(kept) == kept).then_some(Value::Other)
    }

    /// Dropout divides by the share that it keeps: in the mask, before it, or after it.
    fn undo_scale(&mut self, one: &Use) -> Result<()> {
        let (node, draw) = (&self.graph.node[one.node], &self.draws[one.draw]);
        let (share, own) = (draw.chances[draw.kept.unwrap_or(0)], one.factor.unwrap_or(1.0));
        let before = self.input(node, one.inputs[0]).scales[0];
        let after = node.output.first().map_or(0.0, |name| self.get(name).scales[1]);
        let scales = [own, own * before, own * after];
        if let Some(scale) = scales.into_iter().find(|scale| is_near(scale * share, 1.0)) {
            let (input, factor) = (one.inputs[1], 1.0 / scale);
            self.corrections.push(Correction { node: one.node, input, factor });
            return Ok(());
        }
        // Without that, some modules multiply by the share in prediction, and others do not.
        let source = &self.graph.node[draw.source];
        let classes = notes::get(source, "pkg.torch.onnx.class_hierarchy").unwrap_or_default();
        let name = notes::module(source) + classes.rsplit('\'').nth(3).unwrap_or_default();
        let name = name.to_ascii_lowercase().replace('_', "");
        let passes_on = ["droppath", "worddrop"].iter().any(|known| name.contains(known));
        if one.factor.is_none() || (own == 1.0 && passes_on) {
            return Ok(());
        }
        Err(self.refusal(one.draw))
    }
}
