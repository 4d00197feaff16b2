//! Reads the rows of a CSV file as the records of a report of statistics.

use covey_shared::statistics::{BadValue, Encoder, Kind, Measure, StatisticsQuery, Value};
use icu_normalizer::ComposingNormalizerBorrowed;

use super::cell::{Cell, Flaw};
use super::csv::{CsvRows, Dialect};
use super::csv_cursor::CsvCursor;
use super::number::Decimal;
use super::table::{Fault, position};
use super::words::{Found, Words};
use crate::error::Error;

pub fn add_records(encoder: &mut Encoder, text: &str, dialect: Dialect) -> Result<(), Error> {
    let StatisticsQuery { measures, keys, .. } = encoder.query();
    let names = Vec::from_iter(measures.iter().map(column_names));
    let mut wanted = names.concat();
    wanted.extend(keys.iter().map(|(column, _)| column.clone()));
    let mut rows = CsvRows::open(text, dialect, &wanted).map_err(Error::Data)?;
    let header = Words::new(rows.names());
    let find =
        |name: &String| position(&header, name).map_err(|why| Error::Data(rows.explain(why)));

    let (mut key_columns, mut fields, mut numbers) = (Vec::new(), Vec::new(), Vec::new());
    for (column, listed) in keys {
        key_columns.push((find(column)?, Words::new(listed)));
    }
    for (measure, names) in measures.iter().zip(&names) {
        let columns = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        numbers.extend(columns.iter().filter(|_| measure.range.is_some()));
        let (is_string, is_array) = (measure.kind == Kind::String, measure.length.is_some());
        fields.push(Field { columns, by: measure.by, is_string, is_array });
    }
    let used = wanted.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    let decimal = rows.decimal(&numbers);
    let starts_with_strings = fields.iter().any(|field| field.is_string && field.columns == [0]);

    let mut count = 0;
    while rows.advance(&used).map_err(|fault| rows.locate(fault))? {
        count += 1;
        Encoder::check_count(count).map_err(|error| Error::Data(error.to_string()))?;
        let cursor = &rows.cursor;
        let is_key =
            |(at, keys): &(usize, Words)| *at == 0 && listed(keys, cursor.cell(0)).is_some();
        if rows.is_total() && !starts_with_strings && !key_columns.iter().any(is_key) {
            let problem = "it holds totals, which are not a record; remove it".to_string();
            return Err(rows.locate(problem.into()));
        }
        for (index, field) in fields.iter().enumerate() {
            let value = field.value(cursor, decimal);
            let key = field.by.map(|by| {
                let (at, keys) = &key_columns[by];
                let key = listed(keys, cursor.cell(*at)).unwrap_or(cursor.cell(*at));
                CsvValue::Cell(key, decimal)
            });
            let added = encoder.add(index, key.as_ref().unwrap_or(&value), &value);
            added.map_err(|bad| rows.locate(explain(bad)))?;
        }
    }
    Ok(())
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

fn explain(BadValue { value, column, problem }: BadValue<CsvValue>) -> Fault {
    let cure = "stands for a missing value; remove the row, or set the task's `missing = \"skip\"`";
    let quoted = Cell::Text(value.text().into()).quoted();
    let problem = format!("{quoted} {}", problem.as_deref().unwrap_or(cure));
    Fault { column: Some(column), problem }
}

/// Where a row has what one measure reads.
struct Field {
    columns: Vec<usize>,
    by: Option<usize>,
    is_string: bool,
    is_array: bool,
}

impl Field {
    fn value<'a>(&self, cursor: &'a CsvCursor, decimal: Decimal) -> CsvValue<'a> {
        let cell = |&at: &usize| match self.is_string {
            true => CsvValue::String(cursor.cell(at).trim()),
            false => CsvValue::Cell(cursor.cell(at), decimal),
        };
        match self.is_array {
            true => CsvValue::Array(self.columns.iter().map(cell).collect()),
            false => cell(&self.columns[0]),
        }
    }
}

#[derive(Clone)]
enum CsvValue<'a> {
    /// A number or a key.
    Cell(&'a str, Decimal),
    /// Any word may be one, so "None" or "NA" is not missing.
    String(&'a str),
    Array(Vec<Self>),
}

impl Value for CsvValue<'_> {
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
