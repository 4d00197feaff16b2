//! Reads the rows of a CSV file, or of a table in memory, as the records of a report of statistics.

use std::collections::BTreeSet;

use covey_shared::statistics::{BadValue, Encoder, Kind, Measure, StatisticsQuery, Value};
use icu_normalizer::ComposingNormalizerBorrowed;

use super::cell::{Cell, Flaw};
use super::csv::{CsvRows, Dialect};
use super::number::{Decimal, shown_mark};
use super::table::{Fault, RowPosition, position};
use super::words::{Found, Words};
use crate::error::Error;

pub fn add_records(encoder: &mut Encoder, text: &str, dialect: Dialect) -> Result<(), Error> {
    let mut rows = CsvRows::open(text, dialect, &wanted(encoder.query())).map_err(Error::Data)?;
    let columns = Columns::find(encoder.query(), &Words::new(rows.names()), false);
    let columns = columns.map_err(|why| Error::Data(rows.explain(why)))?;
    let (used, decimal) = (columns.used(), rows.decimal(&columns.numbers()));
    let starts_with_strings =
        columns.fields.iter().any(|field| field.is_string && field.columns == [0]);

    let mut count = 0;
    while rows.advance(&used).map_err(|fault| rows.locate(fault))? {
        count += 1;
        check_count(count)?;
        let cursor = &rows.cursor;
        let is_key =
            |(at, keys): &(usize, Words)| *at == 0 && listed(keys, cursor.cell(0)).is_some();
        if rows.is_total() && !starts_with_strings && !columns.keys.iter().any(is_key) {
            let problem = "it holds totals, which are not a record; remove it".to_string();
            return Err(rows.locate(problem.into()));
        }
        let added = columns.add(encoder, decimal, |at| Content::Text(cursor.cell(at)));
        added.map_err(|fault| rows.locate(fault))?;
    }
    Ok(())
}

/// A cell of a table in memory. Its text is what a CSV file would have, so that both are read alike.
pub enum Entry {
    Text(String),
    List(Vec<String>),
}

/// The columns that a query reads of a table in memory.
pub struct RecordTable {
    columns: Columns,
    rows: usize,
    /// By the column's index. Those that were not filled have only missing values.
    entries: Vec<Vec<Entry>>,
}

impl RecordTable {
    /// `is_ragged` says that the `names` are merely those that some row has. Any other is then a
    /// column of missing values, and no error.
    pub fn new(
        query: &StatisticsQuery,
        names: &[String],
        rows: usize,
        is_ragged: bool,
    ) -> Result<Self, Error> {
        check_count(rows)?;
        let (mut all, given) = (names.to_vec(), Words::new(names));
        if is_ragged || rows == 0 {
            for name in wanted(query) {
                if given.find(&name) == Found::Nowhere && !all.contains(&name) {
                    all.push(name);
                }
            }
        }
        let columns = Columns::find(query, &Words::new(&all), true).map_err(Error::Data)?;
        Ok(Self { columns, rows, entries: names.iter().map(|_| Vec::new()).collect() })
    }

    /// Gets each column that the query reads, by the index of its name.
    pub fn fill<E>(&mut self, read: impl Fn(usize) -> Result<Vec<Entry>, E>) -> Result<(), E> {
        for at in self.columns.used() {
            if let Some(entries) = self.entries.get_mut(at) {
                *entries = read(at)?;
            }
        }
        Ok(())
    }

    pub fn add_to(&self, encoder: &mut Encoder) -> Result<(), Error> {
        let content = |row, at: usize| match self.entries.get(at).and_then(|all| all.get(row)) {
            Some(Entry::Text(text)) => Content::Text(text),
            Some(Entry::List(texts)) => Content::List(texts),
            None => Content::Text(""),
        };
        let numbers = self.columns.numbers();
        let mark_in = |row| {
            numbers.iter().find_map(|&at| match content(row, at) {
                Content::Text(text) => shown_mark(text),
                Content::List(_) => None,
            })
        };
        let decimal = Decimal::choose(None, || (0..self.rows).find_map(mark_in), true);
        (0..self.rows).try_for_each(|row| {
            let added = self.columns.add(encoder, decimal, |at| content(row, at));
            added.map_err(|fault| Error::Data(fault.at(RowPosition::Item("records", row))))
        })
    }
}

fn check_count(records: usize) -> Result<(), Error> {
    Encoder::check_count(records).map_err(|error| Error::Data(error.to_string()))
}

/// The names of the columns that a CSV file must have.
fn wanted(StatisticsQuery { measures, keys, .. }: &StatisticsQuery) -> Vec<String> {
    let keys = keys.iter().map(|(column, _)| column.clone());
    measures.iter().flat_map(column_names).chain(keys).collect()
}

/// Where a row has what a query reads.
struct Columns {
    /// Each with the keys that the task lists.
    keys: Vec<(usize, Words)>,
    /// One for each measure.
    fields: Vec<Field>,
}

impl Columns {
    /// Where a cell may be a list, an array may also be a single column.
    fn find(query: &StatisticsQuery, header: &Words, has_lists: bool) -> Result<Self, String> {
        let key = |(column, listed): &(String, Vec<String>)| {
            Ok((position(header, column)?, Words::new(listed)))
        };
        let field = |measure: &Measure| {
            let is_list = has_lists && header.find(&measure.column) != Found::Nowhere;
            let names = if is_list { vec![measure.column.clone()] } else { column_names(measure) };
            Ok(Field {
                columns: names
                    .iter()
                    .map(|name| position(header, name))
                    .collect::<Result<_, String>>()?,
                by: measure.by,
                is_number: measure.range.is_some(),
                is_string: measure.kind == Kind::String,
                is_spread: measure.length.is_some() && !is_list,
            })
        };
        Ok(Self {
            keys: query.keys.iter().map(key).collect::<Result<_, String>>()?,
            fields: query.measures.iter().map(field).collect::<Result<_, String>>()?,
        })
    }

    fn used(&self) -> Vec<usize> {
        let fields = self.fields.iter().flat_map(|field| field.columns.iter().copied());
        let all = BTreeSet::from_iter(fields.chain(self.keys.iter().map(|(at, _)| *at)));
        all.into_iter().collect()
    }

    fn numbers(&self) -> Vec<usize> {
        let fields = self.fields.iter().filter(|field| field.is_number);
        fields.flat_map(|field| field.columns.iter().copied()).collect()
    }

    /// Adds one row, whose cells `content` gives by their index.
    fn add<'a>(
        &'a self,
        encoder: &mut Encoder,
        decimal: Decimal,
        content: impl Fn(usize) -> Content<'a>,
    ) -> Result<(), Fault> {
        for (index, field) in self.fields.iter().enumerate() {
            let value = field.value(&content, decimal);
            let key = field.by.map(|by| {
                let (at, keys) = &self.keys[by];
                match content(*at) {
                    Content::Text(text) => {
                        RecordValue::Cell(listed(keys, text).unwrap_or(text), decimal)
                    }
                    Content::List(_) => RecordValue::Array(Vec::new()),
                }
            });
            encoder.add(index, key.as_ref().unwrap_or(&value), &value).map_err(explain)?;
        }
        Ok(())
    }
}

enum Content<'a> {
    Text(&'a str),
    List(&'a [String]),
}

/// An array has a column for each element, named as the results name it.
fn column_names(Measure { column, length, .. }: &Measure) -> Vec<String> {
    let elements = |length| (0..length).map(|element| format!("{column}[{element}]")).collect();
    length.map_or_else(|| vec![column.clone()], elements)
}

/// The key as the task spells it.
fn listed<'a>(keys: &'a Words, cell: &str) -> Option<&'a str> {
    let Found::At(at) = keys.find(cell) else { return None };
    Some(&keys.listed[at])
}

fn explain(BadValue { value, column, problem }: BadValue<RecordValue>) -> Fault {
    let cure = "stands for a missing value; remove the row, or set the task's `missing = \"skip\"`";
    let quoted = match value {
        RecordValue::Array(_) => "a list".into(),
        _ => Cell::Text(value.text().into()).quoted(),
    };
    let problem = format!("{quoted} {}", problem.as_deref().unwrap_or(cure));
    Fault { column: Some(column), problem }
}

/// Where a row has what one measure reads.
struct Field {
    columns: Vec<usize>,
    by: Option<usize>,
    is_number: bool,
    is_string: bool,
    /// Whether it is an array with a column for each element.
    is_spread: bool,
}

impl Field {
    fn value<'a>(
        &self,
        content: impl Fn(usize) -> Content<'a>,
        decimal: Decimal,
    ) -> RecordValue<'a> {
        let single = |text: &'a str| match self.is_string {
            true => RecordValue::String(text.trim()),
            false => RecordValue::Cell(text, decimal),
        };
        let cell = |&at: &usize| match content(at) {
            Content::Text(text) => single(text),
            Content::List(all) => RecordValue::Array(all.iter().map(|text| single(text)).collect()),
        };
        match self.is_spread {
            true => RecordValue::Array(self.columns.iter().map(cell).collect()),
            false => cell(&self.columns[0]),
        }
    }
}

#[derive(Clone)]
enum RecordValue<'a> {
    /// A number or a key.
    Cell(&'a str, Decimal),
    /// Any word may be one, so "None" or "NA" is not missing.
    String(&'a str),
    Array(Vec<Self>),
}

impl Value for RecordValue<'_> {
    fn is_blank(&self) -> bool {
        match *self {
            Self::Cell(text, decimal) => matches!(decimal.read(text), Err(Flaw::Missing)),
            Self::String(text) => text.is_empty(),
            Self::Array(_) => false,
        }
    }

    fn number(&self) -> Result<f64, String> {
        let Self::Cell(text, decimal) = *self else { return Err("is not a number".into()) };
        decimal.read(text).map_err(|flaw| match flaw {
            Flaw::Wrong(problem) => problem,
            _ => "is not a number; write one, or leave the cell empty if it is missing".into(),
        })
    }

    fn text(&self) -> String {
        match *self {
            Self::Cell(text, _) => text.into(),
            // Some programs save an accent apart from its letter, which a keyboard does not.
            Self::String(text) => ComposingNormalizerBorrowed::new_nfc().normalize(text).into(),
            Self::Array(_) => String::new(),
        }
    }

    fn elements(&self) -> Option<Vec<Self>> {
        if let Self::Array(elements) = self { Some(elements.clone()) } else { None }
    }
}
