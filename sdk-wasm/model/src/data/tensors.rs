//! The values that have been read so far, a whole row at a time.

use covey_engine::{Dataset, Element, Labels, Values};
use covey_shared::data::{Missing, Unlisted};

use super::cell::Flaw;
use super::field::KEY_PARTS;
use super::layout::Layout;

/// 512 MiB. A small file can pass it, because a word may stand for thousands of values.
const MAX_VALUES: usize = 1 << 27;

/// What the task's `fill`, `missing` and `unlisted` made of the data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Rows that were left out.
    pub skipped: usize,
    /// In the other rows, cells that got the fill, and words that became the other category.
    pub filled: usize,
    pub unlisted: usize,
}

pub(super) struct Tensors {
    /// The model's inputs, then the labels, then the weights.
    pub values: Vec<Vec<f32>>,
    /// How many values a row has in each.
    widths: Vec<usize>,
    pub kept: usize,
    pub counts: Counts,
    /// Why the first row was skipped, in case all of them are.
    first_skip: String,
    skips_missing: bool,
    skips_unlisted: bool,
}

impl Tensors {
    pub fn new(layout: &Layout) -> Self {
        let Layout { data, graph, training } = layout;
        let parts = |input| if graph.takes_keys(input) { KEY_PARTS } else { 1 };
        let ports = graph.inputs().iter().enumerate();
        let mut widths: Vec<usize> = ports.map(|(at, port)| port.row_len() * parts(at)).collect();
        let labelled = training.filter(|training| training.labels != Labels::Unused);
        widths.extend([
            labelled.map_or(0, |training| training.per_row),
            layout.weight().iter().len(),
        ]);
        Self {
            values: vec![Vec::new(); widths.len()],
            widths,
            kept: 0,
            counts: Counts::default(),
            first_skip: String::new(),
            // A prediction's rows must line up with the caller's.
            skips_missing: training.is_some() && data.missing == Missing::Skip,
            skips_unlisted: training.is_some() && data.unlisted == Unlisted::Skip,
        }
    }

    /// The rows so far, kept or not.
    pub fn seen(&self) -> usize {
        self.kept + self.counts.skipped
    }

    /// Makes room for a row.
    pub fn begin(&mut self) -> Result<(), String> {
        if self.widths.iter().sum::<usize>().saturating_mul(self.kept + 1) > MAX_VALUES {
            return Err(format!("the data is past the limit of {MAX_VALUES} values"));
        }
        for (values, &width) in self.values.iter_mut().zip(&self.widths) {
            values.try_reserve(width).map_err(|_| "the data does not fit in memory")?;
        }
        Ok(())
    }

    /// Takes back the row that was begun, if the task lets one with this flaw go by.
    pub fn skip(&mut self, flaw: &Flaw, cause: impl FnOnce() -> String) -> Result<(), String> {
        match flaw {
            Flaw::Missing if self.skips_missing => {}
            Flaw::Unlisted if self.skips_unlisted => {}
            _ => return Err(cause()),
        }
        if self.counts.skipped == 0 {
            self.first_skip = cause();
        }
        self.counts.skipped += 1;
        for (values, width) in self.values.iter_mut().zip(&self.widths) {
            values.truncate(self.kept * width);
        }
        Ok(())
    }

    pub fn finish(mut self, layout: &Layout) -> Result<Dataset, String> {
        if self.kept == 0 && self.counts.skipped > 0 {
            return Err(format!("every row was skipped, the first because {}", self.first_skip));
        }
        if self.kept == 0 && layout.training.is_some() {
            return Err("there are no examples to train on".into());
        }
        self.values.iter_mut().for_each(Vec::shrink_to_fit);
        let mut last = || self.values.pop().filter(|values| !values.is_empty());
        let (weights, labels) = (last(), last().map(Values::F32));
        let ports = layout.graph.inputs().iter().enumerate();
        let inputs = ports.zip(self.values).map(|((at, port), values)| {
            let key =
                |parts: &[f32]| parts.iter().rev().fold(0, |key, &part| key << 16 | part as i64);
            let values = match port.element {
                _ if layout.graph.takes_keys(at) => {
                    Values::I64(values.chunks(KEY_PARTS).map(key).collect())
                }
                Element::F32 => Values::F32(values),
                _ => Values::I32(values.into_iter().map(|value| value as i32).collect()),
            };
            (port.name.clone(), values)
        });
        Ok(Dataset { inputs: inputs.collect(), labels, weights })
    }
}
