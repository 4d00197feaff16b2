//! Finds the task's columns among a table's names, and reads rows through them.

use super::cell::{Cell, list, quote};
use super::field::Field;
use super::layout::Layout;
use super::number::{Decimal, shown_mark};
use super::tensors::Tensors;
use super::words::{Found, Words};

/// Where a row is, in the terms of the person who has the data.
#[derive(Clone, Copy)]
pub(super) enum Place {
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
    pub fn at(self, place: Place) -> String {
        let row = match place {
            Place::Line(line) => format!("row {line}"),
            Place::Item(array, index) => format!("{array}[{index}]"),
        };
        let column = self.column.map(|name| format!(", column {}", quote(&name)));
        format!("{row}{}: {}", column.unwrap_or_default(), self.problem)
    }
}

/// Each field, with the index of its column.
pub(super) struct Columns(Vec<(Field, usize)>);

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
        Ok(Self(placed))
    }

    pub fn has_words_in(&self, column: usize) -> bool {
        self.0.iter().any(|(field, at)| *at == column && !field.is_number())
    }

    /// The first column in use that a row with this many cells does not reach.
    pub fn first_from(&self, count: usize) -> Option<usize> {
        self.0.iter().map(|&(_, at)| at).filter(|&at| at >= count).min()
    }

    /// The decimal mark, if a number in this row shows it.
    pub fn decimal_mark<'a>(&self, cell: &dyn Fn(usize) -> Cell<'a>) -> Option<char> {
        self.0.iter().filter(|(field, _)| field.is_number()).find_map(|&(_, at)| match cell(at) {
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
        for (field, at) in &self.0 {
            let cell = cell(*at);
            if let Err(flaw) = field.read(&cell, decimal, &mut tensors.values[field.tensor]) {
                let cause = || field.explain(&cell, &flaw);
                let fault = |problem| Fault { column: Some(field.name.clone()), problem };
                return tensors.skip(&flaw, cause).map_err(fault);
            }
        }
        tensors.kept += 1;
        Ok(())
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
