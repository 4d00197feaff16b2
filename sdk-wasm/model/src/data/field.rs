//! Makes one cell into the values that it stands for.

use std::sync::Arc;

use covey_engine::Labels;
use covey_shared::table::parse_key;

use super::cell::{Cell, Flaw, list};
use super::number::Decimal;
use super::words::{Found, Words};

/// The engine holds integers as `f32`, which is exact below this.
const WHOLE: f64 = (1 << 24) as f64;

/// A key is read as this many values of 16 bits, lowest first.
pub(super) const KEY_PARTS: usize = 4;

/// A column in use.
pub(super) struct Field {
    pub name: String,
    /// Which of the tensors its values go to.
    pub tensor: usize,
    pub kind: Kind,
    /// Stands in for a missing cell.
    pub fill: Option<Cell<'static>>,
}

pub(super) enum Kind {
    Number {
        scaling: Scaling,
        range: Range,
    },
    /// Of a row in a table.
    Key,
    Category {
        words: Arc<Words>,
        has_other: bool,
        one_hot: bool,
    },
    /// `ignored` is the task's `ignore_label`, which apps may pass as a number.
    Class {
        words: Arc<Words>,
        one_hot: bool,
        ignored: Option<f64>,
    },
}

/// Where a field's values came from.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Cell,
    Fill,
    /// The category for words that are not listed.
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Scaling {
    pub scale: f64,
    pub offset: f64,
}

impl Scaling {
    pub const NONE: Self = Self { scale: 1.0, offset: 0.0 };

    pub fn apply(self, raw: f64) -> f64 {
        raw * self.scale + self.offset
    }
}

/// What a number may be once it is scaled.
#[derive(Clone, Copy)]
pub(super) enum Range {
    Any,
    Whole,
    /// Picks one of this many rows of a table in the model.
    Index(usize),
    Label {
        kind: Labels,
        ignored: Option<f64>,
    },
    Weight,
}

impl Range {
    /// Completes "must be", if the value is outside.
    fn broken_rule(self, value: f64) -> Option<String> {
        let is_whole = || value.fract() == 0.0 && value.abs() < WHOLE;
        match self {
            _ if !(value as f32).is_finite() => Some("within the range of float32".into()),
            Self::Whole if !is_whole() => Some(format!("a whole number below {WHOLE} in size")),
            Self::Index(count) if !is_whole() || !(0.0..count as f64).contains(&value) => {
                Some(Labels::Classes(count.max(1)).rule())
            }
            Self::Label { kind, ignored }
                if !kind.allow(value as f32) && ignored != Some(value) =>
            {
                Some(kind.rule())
            }
            Self::Weight if value < 0.0 => Some("at least 0".into()),
            _ => None,
        }
    }
}

impl Field {
    /// How many values a cell gives.
    pub fn width(&self) -> usize {
        match &self.kind {
            Kind::Category { words, has_other, one_hot: true } => {
                words.listed.len() + usize::from(*has_other)
            }
            Kind::Class { words, one_hot: true, .. } => words.listed.len(),
            _ => 1,
        }
    }

    pub fn is_number(&self) -> bool {
        matches!(self.kind, Kind::Number { .. })
    }

    /// Appends the cell's values, or the fill's.
    pub fn read(&self, cell: &Cell, decimal: Decimal, out: &mut Vec<f32>) -> Result<Origin, Flaw> {
        if let Kind::Key = self.kind {
            let fill = self.fill.as_ref().filter(|_| cell.is_blank());
            let key = key(fill.unwrap_or(cell))?;
            out.extend((0..KEY_PARTS).map(|part| f32::from((key >> (16 * part)) as u16)));
            return Ok(fill.map_or(Origin::Cell, |_| Origin::Fill));
        }
        let (value, origin) = match (self.value(cell, decimal), &self.fill, &self.kind) {
            (Err(Flaw::Missing), Some(fill), _) => {
                (self.value(fill, Decimal::Stated('.'))?, Origin::Fill)
            }
            (Ok(place), _, Kind::Category { words, .. })
                if place as usize == words.listed.len() =>
            {
                (place, Origin::Other)
            }
            (value, ..) => (value?, Origin::Cell),
        };
        match self.kind {
            Kind::Category { one_hot: true, .. } | Kind::Class { one_hot: true, .. } => {
                out.extend((0..self.width()).map(|slot| f32::from(slot == value as usize)));
            }
            _ => out.push(value as f32),
        }
        Ok(origin)
    }

    /// The scaled number, or the word's place in its list.
    pub fn value(&self, cell: &Cell, decimal: Decimal) -> Result<f64, Flaw> {
        match &self.kind {
            Kind::Number { scaling, range } => {
                let raw = match cell {
                    Cell::Text(text) => decimal.read(text)?,
                    Cell::Number(number) if !number.is_nan() => *number,
                    _ => return Err(Flaw::Missing),
                };
                let value = scaling.apply(raw);
                let Some(rule) = range.broken_rule(value) else { return Ok(value) };
                let scaled = if value == raw { "" } else { " after `scale` and `offset`" };
                Err(Flaw::Wrong(format!("must be {rule}{scaled}")))
            }
            Kind::Key => key(cell).map(|key| key as f64),
            Kind::Category { words, has_other, .. } => match place(words, cell) {
                Err(Flaw::Unlisted) if *has_other => Ok(words.listed.len() as f64),
                found => found,
            },
            Kind::Class { words, one_hot, ignored } => match (place(words, cell), cell) {
                // A program counts classes from 0. A file might count from 1, so its text is no index.
                (Err(Flaw::Unlisted), &Cell::Number(index))
                    if (ignored == &Some(index) && !one_hot) || is_index(words, index) =>
                {
                    Ok(index)
                }
                (found, _) => found,
            },
        }
    }

    /// A sentence on what is wrong with the cell.
    pub fn explain(&self, cell: &Cell, flaw: &Flaw) -> String {
        let quoted = cell.quoted();
        match (flaw, &self.kind) {
            (Flaw::Wrong(problem), _) => format!("{quoted} {problem}"),
            (
                Flaw::Word,
                Kind::Number { range: Range::Label { kind: Labels::Classes(_), .. }, .. },
            ) => {
                format!("{quoted} is not a number, and the task lists no `classes`")
            }
            (Flaw::Word, _) => format!(
                "{quoted} is not a number; write one, or leave the cell empty if it is missing"
            ),
            (Flaw::Missing, _) => format!("{quoted} stands for a missing value"),
            (Flaw::Unlisted, Kind::Class { words, .. }) => {
                format!("{quoted} is not among the task's classes: {}", list(&words.listed))
            }
            (Flaw::Unlisted, Kind::Category { words, .. }) => {
                format!("{quoted} is not among the column's categories: {}", list(&words.listed))
            }
            (Flaw::Unlisted, Kind::Number { .. } | Kind::Key) => {
                unreachable!("numbers have no list")
            }
        }
    }
}

/// Any other spelling, such as a spreadsheet's `1.2E+18`, may have lost digits.
fn key(cell: &Cell) -> Result<u64, Flaw> {
    let key = match cell {
        _ if cell.is_blank() => return Err(Flaw::Missing),
        Cell::Number(number) if number.fract() == 0.0 && number.abs() < (1u64 << 53) as f64 => {
            Some(*number as i64 as u64)
        }
        Cell::Text(text) => parse_key(text),
        _ => None,
    };
    key.ok_or_else(|| {
        Flaw::Wrong("is not a key: a whole number of 64 bits, in plain digits".into())
    })
}

/// Where some classes are named by numbers, another number is a mistake and not an index.
fn is_index(classes: &Words, number: f64) -> bool {
    Labels::Classes(classes.listed.len()).allow(number as f32)
        && classes.listed.iter().all(|class| class.parse::<i64>().is_err())
}

fn place(words: &Words, cell: &Cell) -> Result<f64, Flaw> {
    let found = match cell {
        Cell::Missing => Found::Nowhere,
        Cell::Text(text) => words.find(text),
        Cell::Number(number) => match (words.find(&number.to_string()), number) {
            // JavaScript's booleans arrive as numbers.
            (Found::Nowhere, 0.0) => words.find("false"),
            (Found::Nowhere, 1.0) => words.find("true"),
            (found, _) => found,
        },
    };
    match found {
        Found::At(index) => Ok(index as f64),
        // A listed "NA" or "None" is a word like any other, so this comes second.
        _ if cell.is_blank() => Err(Flaw::Missing),
        Found::Twice => Err(Flaw::Wrong("is like several listed words, and equal to none".into())),
        Found::Nowhere => Err(Flaw::Unlisted),
    }
}
