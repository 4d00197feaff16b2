//! Examples as a caller gives them, and the checks that make them columns for a back end.

use std::borrow::Cow;

use crate::error::{Error, Result};
use crate::step::{Labels, Objective};
use crate::{Element, FitOptions, Graph, Port, limits};

/// Rows laid end to end.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    F32(Vec<f32>),
    I32(Vec<i32>),
    /// For keys, which the caller replaces with [places](Graph::with_rows) before a model sees them.
    I64(Vec<i64>),
}

#[derive(Clone, Debug)]
pub struct Dataset {
    /// One for each of the model's inputs, by its ONNX name, in any order.
    pub inputs: Vec<(String, Values)>,
    /// As many to a row as the [`Loss`](crate::Loss) takes. Class indexes may be whole floats.
    pub labels: Option<Values>,
    /// How much each row counts within its batch. Left out, all count the same.
    pub weights: Option<Vec<f32>>,
}

/// Values that have passed every check, `width` to a row.
pub(crate) struct Column<'a> {
    pub values: Cow<'a, [f32]>,
    pub width: usize,
}

impl Column<'_> {
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }
}

/// The model's inputs in its own order; for training, then any labels, and any weights.
pub(crate) struct Table<'a> {
    pub columns: Vec<Column<'a>>,
    pub rows: usize,
    /// Whether the last column is weights, of which there is one for each label.
    pub weighted: bool,
}

macro_rules! refuse {
    ($($text:tt)*) => { return Err(Error::InvalidData(format!($($text)*))) };
}

impl Values {
    pub fn count(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::I32(values) => values.len(),
            Self::I64(values) => values.len(),
        }
    }

    fn floats(&self) -> Cow<'_, [f32]> {
        match self {
            Self::F32(values) => values.into(),
            Self::I32(values) => values.iter().map(|&value| value as f32).collect(),
            Self::I64(values) => values.iter().map(|&value| value as f32).collect(),
        }
    }
}

impl Dataset {
    /// Gives the number of rows, which is at least 1. Errors count rows from 0.
    pub fn validate(
        &self,
        graph: &Graph,
        options: &FitOptions,
    ) -> std::result::Result<usize, Error> {
        Ok(self.table(graph, options)?.rows)
    }

    pub(crate) fn table(&self, graph: &Graph, options: &FitOptions) -> Result<Table<'_>> {
        let objective = Objective::new(graph, options)?;
        let mut table = inputs(&self.inputs, graph)?;
        let (rows, width) = (table.rows, objective.per_row);
        if rows == 0 {
            refuse!("there are no rows");
        }
        let mut counted = None;
        if objective.labels != Labels::Unused {
            let Some(labels) = &self.labels else { refuse!("the loss needs labels") };
            let mut values = labels.floats();
            if values.len() != rows.saturating_mul(width) {
                let each =
                    if width > 1 { format!(", and a row takes {width}") } else { String::new() };
                let hint = match objective.labels {
                    Labels::Classes(_) if width > 1 => {
                        "; to show which axis has the classes, end the model in \
                         logits.log_softmax(axis)"
                    }
                    _ => "",
                };
                refuse!("there are {rows} rows but {} labels{each}{hint}", values.len());
            }
            counted = prepare_labels(&mut values, &objective, options.ignore_label)?;
            table.columns.push(Column { values, width });
        }
        if let Some(weights) = &self.weights {
            if objective.is_pooled {
                refuse!(
                    "rows cannot have weights where the graph gives one loss for a whole batch"
                );
            }
            let counted = counted.get_or_insert_with(|| vec![1.0; rows * width]);
            for (labels, weight) in counted.chunks_mut(width).zip(scaled_weights(weights, rows)?) {
                labels.iter_mut().for_each(|label| *label *= weight);
            }
        }
        table.weighted = counted.is_some();
        table.columns.extend(counted.map(|weights| Column { values: weights.into(), width }));
        Ok(table)
    }
}

/// Checks the labels, and makes each one that the loss can take. If some are ignored, gives each
/// label's weight: 0 for those, and 1 for the rest.
fn prepare_labels(
    labels: &mut Cow<[f32]>,
    objective: &Objective,
    ignored: Option<i32>,
) -> Result<Option<Vec<f32>>> {
    let kind = objective.labels;
    let ignored = ignored.filter(|_| kind != Labels::Numbers).map(|label| label as f32);
    if let Some(at) = labels.iter().position(|&label| !kind.allow(label) && Some(label) != ignored)
    {
        let (row, label, wanted) = (at / objective.per_row, labels[at], kind.rule());
        refuse!("the label of row {row} is {label}, and must be {wanted}");
    }
    let counts = |label: f32| Some(label) != ignored;
    let weights = (!labels.iter().all(|&label| counts(label)))
        .then(|| labels.iter().map(|&label| f32::from(counts(label))).collect());
    if weights.is_some() || kind == Labels::Signs {
        for label in labels.to_mut() {
            let is_negative = kind == Labels::Signs && *label == 0.0;
            *label = if !counts(*label) {
                0.0
            } else if is_negative {
                -1.0
            } else {
                *label
            };
        }
    }
    Ok(weights)
}

fn check_indexes(column: &Column, bounds: &[usize], name: &str) -> Result<()> {
    for (at, (&value, &bound)) in column.values.iter().zip(bounds.iter().cycle()).enumerate() {
        if bound != usize::MAX && !(0.0..bound as f32).contains(&value) {
            let (row, last) = (at / column.width, bound.saturating_sub(1));
            refuse!("input \"{name}\" has {value} in row {row}, where it takes 0 to {last}");
        }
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
    let mut table = Table { columns: Vec::new(), rows: 0, weighted: false };
    for (index, port) in ports.iter().enumerate() {
        let name = &port.name;
        let Some((_, values)) = given.iter().find(|(given, _)| given == name) else {
            refuse!("input \"{name}\" is missing");
        };
        let column = column(values, port)?;
        check_indexes(&column, graph.bounds(index), name)?;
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
