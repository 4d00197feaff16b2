//! Adds nodes to a graph that is being rewritten. They are plain ONNX, which any client computes.

use super::notes;
use super::proto::{self, Attribute, Node};

pub fn int(name: &str, value: i64) -> Attribute {
    Attribute { name: name.into(), kind: proto::INT, i: Some(value), ..Attribute::default() }
}

pub fn ints(name: &str, ints: Vec<i64>) -> Attribute {
    Attribute { name: name.into(), kind: proto::INTS, ints, ..Attribute::default() }
}

pub fn float(name: &str, value: f32) -> Attribute {
    Attribute { name: name.into(), kind: proto::ONE_FLOAT, f: Some(value), ..Attribute::default() }
}

pub fn text(name: &str, value: &str) -> Attribute {
    let s = Some(value.into());
    Attribute { name: name.into(), kind: proto::TEXT, s, ..Attribute::default() }
}

/// The nodes that a rewrite has kept or made so far, in order.
pub struct Nodes {
    pub all: Vec<Node>,
    /// Keeps the names of its results apart from those of other rewrites.
    stem: &'static str,
}

impl Nodes {
    pub fn new(stem: &'static str) -> Self {
        Self { all: Vec::new(), stem }
    }

    fn name(&self) -> String {
        format!("covey_{}_{}", self.stem, self.all.len())
    }

    /// Gives the name of the result.
    pub fn add(&mut self, operator: &str, input: &[&str], attribute: &[Attribute]) -> String {
        let name = self.name();
        self.all.push(Node {
            input: input.iter().map(|&name| name.into()).collect(),
            output: vec![name.clone()],
            op_type: operator.into(),
            attribute: attribute.into(),
            ..Node::default()
        });
        name
    }

    pub fn number(&mut self, value: f32) -> String {
        self.add("Constant", &[], &[float("value_float", value)])
    }

    pub fn integers(&mut self, values: Vec<i64>) -> String {
        self.add("Constant", &[], &[ints("value_ints", values)])
    }

    pub fn scale(&mut self, x: &str, factor: f32) -> String {
        let factor = self.number(factor);
        self.add("Mul", &[x, &factor], &[])
    }

    pub fn detach(&mut self, x: &str) -> String {
        let name = self.add("Identity", &[x], &[]);
        self.all.last_mut().into_iter().for_each(|node| notes::set(node, notes::DETACH, "".into()));
        name
    }

    /// Keeps a node, and passes its first result through the nodes that `change` adds. The last of
    /// those takes over the result's name.
    pub fn follow(&mut self, mut node: Node, change: &dyn Fn(&mut Self, &str)) {
        let inner = self.name();
        let Some(first) = node.output.first_mut() else { return self.all.push(node) };
        let name = std::mem::replace(first, inner.clone());
        self.all.push(node);
        change(self, &inner);
        if let Some(last) = self.all.last_mut() {
            last.output[0] = name;
        }
    }
}
