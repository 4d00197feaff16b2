//! Finds the task's columns among a table's names, and reads rows through them.

use super::cell::{Cell, Flaw, list, quote};
use super::field::{Field, Origin};
use super::layout::Layout;
use super::number::{Decimal, shown_mark};
use super::tensors::Tensors;
use super::words::{Found, Words};

/// Where a row is, in the terms of the person who has the data.
#[derive(Clone, Copy)]
pub(super) enum RowPosition {
    /// The line of a file, from 1.
    Line(usize),
    /// An array's name and an index into it.
    Item(&'static str, usize),
}

/// What is wrong with a row. Its place is worked out only then, because counting lines takes time.
pub(super) struct Fault {
    pub column: Option<String>,
    pub problem: String,
}

impl From<String> for Fault {
    fn from(problem: String) -> Self {
        Self { column: None, problem }
    }
}

impl Fault {
    pub fn at(self, place: RowPosition) -> String {
        let row = match place {
            RowPosition::Line(line) => format!("row {line}"),
            RowPosition::Item(array, index) => format!("{array}[{index}]"),
        };
        let column = self.column.map(|name| format!(", column {}", quote(&name)));
        format!("{row}{}: {}", column.unwrap_or_default(), self.problem)
    }
}

pub(super) struct Columns {
    /// Each field, with the index of its column.
    fields: Vec<(Field, usize)>,
    /// How many of them, at the front, are features.
    features: usize,
    is_training: bool,
}

impl Columns {
    /// The names that a header must have. It is empty for a prediction with no `features`.
    pub fn wanted(layout: &Layout) -> Result<Vec<String>, String> {
        let feeds = layout.feeds()?.into_iter();
        let features = feeds.flat_map(|feed| feed.keys.features).flatten();
        let others = layout.labels(layout.label_names())?.into_iter().chain(layout.weight());
        Ok(features.chain(others.map(|field| field.name)).collect())
    }

    pub fn find(layout: &Layout, names: &[String]) -> Result<Self, String> {
        let header = Words::new(names);
        let mut absent = Self::wanted(layout)?;
        absent.retain(|name| header.find(name) == Found::Nowhere);
        if !absent.is_empty() {
            let is_unnamed = layout.data.label.is_none() && absent == layout.label_names();
            let hint = if is_unnamed { "; the task's `data.label` can name another" } else { "" };
            return Err(format!(
                "there is no column {} among {}{hint}",
                list(&absent),
                list(names)
            ));
        }

        let mut fields = Vec::new();
        for feed in layout.feeds()? {
            let features = feed.keys.features.clone().unwrap_or_else(|| rest(layout, &header));
            fields.extend(layout.features(&feed, &features)?);
        }
        let features = fields.len();
        fields.extend(layout.labels(layout.label_names())?);
        fields.extend(layout.weight());
        let mut users = vec![None; names.len()];
        let mut placed = Vec::new();
        for field in fields {
            let at = position(&header, &field.name)?;
            if let Some(other) =
                users[at].replace(field.name.clone()).filter(|other| *other != field.name)
            {
                let (column, either) = (quote(&names[at]), list(&[other, field.name]));
                return Err(format!("column {column} could be either of the task's {either}"));
            }
            placed.push((field, at));
        }
        Ok(Self { fields: placed, features, is_training: layout.training.is_some() })
    }

    /// The indexes of the columns in use.
    pub fn used(&self) -> impl Iterator<Item = usize> {
        self.fields.iter().map(|&(_, at)| at)
    }

    /// An object may leave a key out. But a key of no use that never appears beside one in use
    /// stands in its place.
    pub fn check_keys(
        &self,
        names: &[String],
        count: usize,
        has: &dyn Fn(usize, usize) -> bool,
    ) -> Result<(), String> {
        let mut is_used = vec![false; names.len()];
        self.used().for_each(|at| is_used[at] = true);
        for unused in (0..names.len()).filter(|&at| !is_used[at]) {
            let mut rows = (0..count).filter(|&row| has(row, unused)).peekable();
            let Some(&first) = rows.peek() else { continue };
            let mut unmet: Vec<usize> = self.used().collect();
            while let (false, Some(row)) = (unmet.is_empty(), rows.next()) {
                unmet.retain(|&at| !has(row, at));
            }
            if let Some(&at) = unmet.first() {
                let (lacked, other) = (quote(&names[at]), quote(&names[unused]));
                let problem = format!(
                    "it has the key {other} and lacks {lacked}; mend the spelling, or set {lacked} to null if it is missing"
                );
                return Err(Fault::from(problem).at(RowPosition::Item("rows", first)));
            }
        }
        Ok(())
    }

    pub fn has_words_in(&self, column: usize) -> bool {
        self.fields.iter().any(|(field, at)| *at == column && !field.is_number())
    }

    /// The indexes of the columns of numbers.
    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        self.fields.iter().filter(|(field, _)| field.is_number()).map(|&(_, at)| at)
    }

    /// The decimal mark, if a number in this row shows it.
    pub fn decimal_mark<'a>(&self, cell: &dyn Fn(usize) -> Cell<'a>) -> Option<char> {
        self.numbers().find_map(|at| match cell(at) {
            Cell::Text(text) => shown_mark(&text),
            _ => None,
        })
    }

    /// Adds the row to the tensors, or skips it.
    pub fn read<'a>(
        &self,
        cell: &dyn Fn(usize) -> Cell<'a>,
        decimal: Decimal,
        tensors: &mut Tensors,
    ) -> Result<(), Fault> {
        tensors.begin()?;
        // A row that is skipped adds nothing to the counts of cells.
        let mut counts = tensors.counts;
        for (index, (field, at)) in self.fields.iter().enumerate() {
            let cell = cell(*at);
            match field.read(&cell, decimal, &mut tensors.values[field.tensor]) {
                Ok(Origin::Cell) => {}
                Ok(Origin::Fill) => counts.filled += 1,
                Ok(Origin::Other) => counts.unlisted += 1,
                Err(flaw) => {
                    let skipped = tensors.skip(&flaw, || field.explain(&cell, &flaw));
                    return skipped.map_err(|cause| Fault {
                        column: Some(field.name.clone()),
                        problem: cause + self.cure(index, &flaw),
                    });
                }
            }
        }
        (tensors.kept, tensors.counts) = (tensors.kept + 1, counts);
        Ok(())
    }

    /// Only features are filled, and only training skips rows.
    fn cure(&self, field: usize, flaw: &Flaw) -> &'static str {
        match (flaw, field < self.features, self.is_training) {
            (Flaw::Missing, true, true) => {
                "; the task needs a `fill` for this column, or `missing = \"skip\"`"
            }
            (Flaw::Missing, true, false) => "; the task needs a `fill` for this column",
            (Flaw::Missing, false, _) => "; remove the row, or set the task's `missing = \"skip\"`",
            _ => "",
        }
    }
}

pub(super) fn position(header: &Words, name: &str) -> Result<usize, String> {
    match header.find(name) {
        Found::At(at) => Ok(at),
        Found::Twice => Err(format!("several columns are named {}", quote(name))),
        Found::Nowhere => {
            Err(format!("there is no column {} among {}", quote(name), list(&header.listed)))
        }
    }
}

/// The features of a task that lists none: every named column that has no other use.
fn rest(layout: &Layout, header: &Words) -> Vec<String> {
    let mut names = header.listed.clone();
    for used in layout.label_names().iter().chain(&layout.data.weight) {
        if let Found::At(at) = header.find(used) {
            names[at].clear();
        }
    }
    names.retain(|name| !name.trim().is_empty());
    names
}
