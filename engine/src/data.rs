//! Examples as a caller gives them, and the checks that make them columns for a back end.

use std::borrow::Cow;

use crate::error::{Error, Result};
use crate::{Element, Graph, Loss, Port, limits};

/// Rows laid end to end.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    F32(Vec<f32>),
    I32(Vec<i32>),
}

#[derive(Clone, Debug)]
pub struct Dataset {
    /// One for each of the model's inputs, by its ONNX name, in any order.
    pub inputs: Vec<(String, Values)>,
    /// Class indexes. Floats are accepted if they are whole.
    pub labels: Values,
    /// How much each row counts within its batch. Left out, all count the same.
    pub weights: Option<Vec<f32>>,
}

/// Values that have passed every check, `width` to a row.
pub(crate) struct Column<'a> {
    pub values: Cow<'a, [f32]>,
    pub width: usize,
}

/// The model's inputs in its own order; for training, then the labels, and any weights.
pub(crate) struct Table<'a> {
    pub columns: Vec<Column<'a>>,
    pub rows: usize,
}

macro_rules! refuse {
    ($($text:tt)*) => { return Err(Error::InvalidData(format!($($text)*))) };
}

impl Values {
    fn floats(&self) -> Cow<'_, [f32]> {
        match self {
            Self::F32(values) => values.into(),
            Self::I32(values) => values.iter().map(|&value| value as f32).collect(),
        }
    }
}

impl Dataset {
    /// Gives the number of rows, which is at least 1. Errors count rows from 0.
    pub fn validate(&self, graph: &Graph, loss: Loss) -> std::result::Result<usize, Error> {
        Ok(self.table(graph, loss)?.rows)
    }

    pub(crate) fn table(&self, graph: &Graph, loss: Loss) -> Result<Table<'_>> {
        let mut table = inputs(&self.inputs, graph)?;
        let rows = table.rows;
        if rows == 0 {
            refuse!("there are no rows");
        }
        let labels = self.labels.floats();
        if labels.len() != rows {
            refuse!("there are {rows} rows but {} labels", labels.len());
        }
        match loss {
            Loss::CrossEntropy => check_classes(&labels, graph.classes()?)?,
        }
        table.columns.push(Column { values: labels, width: 1 });
        if let Some(weights) = &self.weights {
            table.columns.push(Column { values: scaled_weights(weights, rows)?.into(), width: 1 });
        }
        Ok(table)
    }
}

fn check_classes(labels: &[f32], classes: usize) -> Result<()> {
    let is_class = |label: &f32| label.fract() == 0.0 && (0.0..classes as f32).contains(label);
    if let Some(row) = labels.iter().position(|label| !is_class(label)) {
        let (label, last) = (labels[row], classes - 1);
        refuse!("the label of row {row} is {label}, and must be a whole number from 0 to {last}");
    }
    Ok(())
}

/// Only the weights' ratios matter. With the largest made 1, their sums cannot overflow.
fn scaled_weights(weights: &[f32], rows: usize) -> Result<Vec<f32>> {
    if weights.len() != rows {
        refuse!("there are {rows} rows but {} weights", weights.len());
    }
    if let Some(row) = weights.iter().position(|weight| !weight.is_finite() || *weight < 0.0) {
        refuse!("the weight of row {row} is {}, and must be finite and not negative", weights[row]);
    }
    let largest = weights.iter().copied().fold(0.0, f32::max);
    if largest == 0.0 {
        refuse!("every weight is 0");
    }
    Ok(weights.iter().map(|weight| weight / largest).collect())
}

pub(crate) fn inputs<'a>(given: &'a [(String, Values)], graph: &Graph) -> Result<Table<'a>> {
    let ports = graph.inputs();
    for (index, (name, _)) in given.iter().enumerate() {
        if !ports.iter().any(|port| port.name == *name) {
            refuse!("the model has no input \"{name}\"; it has {}", Port::names(ports));
        }
        if given[..index].iter().any(|(earlier, _)| earlier == name) {
            refuse!("input \"{name}\" is given twice");
        }
    }
    let mut table = Table { columns: Vec::new(), rows: 0 };
    for port in ports {
        let name = &port.name;
        let Some((_, values)) = given.iter().find(|(given, _)| given == name) else {
            refuse!("input \"{name}\" is missing");
        };
        let column = column(values, port)?;
        let rows = column.values.len() / column.width;
        if !table.columns.is_empty() && rows != table.rows {
            refuse!(
                "input \"{name}\" has {rows} rows, but \"{}\" has {}",
                ports[0].name,
                table.rows
            );
        }
        if u32::try_from(rows).is_err() {
            refuse!("input \"{name}\" has {rows} rows, and the limit is {}", u32::MAX);
        }
        table.rows = rows;
        table.columns.push(column);
    }
    Ok(table)
}

fn column<'a>(values: &'a Values, port: &Port) -> Result<Column<'a>> {
    let (values, width, name) = (values.floats(), port.row_len(), &port.name);
    if !values.len().is_multiple_of(width) {
        let len = values.len();
        refuse!(
            "input \"{name}\" has {len} values, which is not a whole number of rows of {width}"
        );
    }
    for (row, values) in values.chunks(width).enumerate() {
        // A fold has no early exit, so it is vectorized.
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            refuse!("input \"{name}\" has NaN or infinity in row {row}");
        }
        let limit = limits::WHOLE;
        let is_exact = |value: &f32| value.fract() == 0.0 && value.abs() < limit as f32;
        if port.element != Element::F32 && !values.iter().all(is_exact) {
            refuse!("input \"{name}\" takes whole numbers below {limit} in size, unlike row {row}");
        }
    }
    Ok(Column { values, width })
}
