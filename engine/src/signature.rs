//! What a model takes, gives and trains.

use std::ops::Range;

/// A boolean input is `I32`, and takes 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    I32,
    I64,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub element: Element,
    /// The shape without the batch axis, which a scalar loss does not have.
    pub row_shape: Vec<usize>,
}

impl Port {
    pub fn row_len(&self) -> usize {
        self.row_shape.iter().product()
    }

    pub(crate) fn names(ports: &[Self]) -> String {
        let names: Vec<&str> = ports.iter().map(|port| port.name.as_str()).collect();
        format!("\"{}\"", names.join("\", \""))
    }
}

/// A trained tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    /// Where its values are among the flat weights.
    pub range: Range<usize>,
    /// Whether it is a running mean or variance of a BatchNorm. Training changes those, and a
    /// federation averages them, but no optimizer touches them.
    pub statistic: bool,
    /// Whether it was [set aside](crate::Graph::set_aside). No proximal term pulls on it.
    pub local: bool,
    /// Whether it is one of the [tables](crate::Graph::set_tables).
    pub table: bool,
}
