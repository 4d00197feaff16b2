//! Reads the rows of a CSV file as a model's examples.

use super::cell::Cell;
use super::csv::{CsvRows, Dialect};
use super::layout::Layout;
use super::number::Decimal;
use super::table::{Columns, Fault, position};
use super::tensors::Tensors;
use super::words::Words;
use crate::error::Error;

/// A few milliseconds of work.
const SLICE_BYTES: usize = 1 << 20;

/// A file that is being read into a [`Reader`](super::Reader).
pub struct CsvFile<'a> {
    tensors: &'a mut Tensors,
    rows: CsvRows<'a>,
    columns: Columns,
    used: Vec<usize>,
    decimal: Decimal,
}

impl<'a> CsvFile<'a> {
    pub(super) fn open(
        text: &'a str,
        dialect: Dialect,
        layout: &Layout,
        tensors: &'a mut Tensors,
    ) -> Result<Self, String> {
        let delimiter = dialect.delimiter.or(layout.data.delimiter);
        let decimal = dialect.decimal.or(layout.data.decimal);
        let rows = CsvRows::open(text, Dialect { delimiter, decimal }, &Columns::wanted(layout)?)?;
        let columns =
            Columns::find(layout, rows.names()).map_err(|problem| rows.explain(problem))?;
        let decimal = rows.decimal(&Vec::from_iter(columns.numbers()));
        Ok(Self { tensors, rows, used: columns.used().collect(), columns, decimal })
    }

    /// Reads the next slice of the file, and returns whether there is more.
    pub fn advance(&mut self) -> Result<bool, Error> {
        let until = self.rows.cursor.end + SLICE_BYTES;
        while self.rows.cursor.end < until {
            if !self.next_row().map_err(|fault| self.rows.locate(fault))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads the rest, and gives the text in this column of each row that was kept.
    pub fn read_keyed(mut self, column: &str) -> Result<Vec<String>, Error> {
        let at = position(&Words::new(self.rows.names()), column).map_err(Error::Data)?;
        let (mut keys, before) = (Vec::new(), self.tensors.kept);
        while self.next_row().map_err(|fault| self.rows.locate(fault))? {
            if self.tensors.kept > before + keys.len() {
                self.rows.check_bytes(at).map_err(|fault| self.rows.locate(fault))?;
                keys.push(self.rows.cursor.cell(at).trim().into());
            }
        }
        Ok(keys)
    }

    fn next_row(&mut self) -> Result<bool, Fault> {
        let Self { tensors, rows, columns, used, decimal } = self;
        if !rows.advance(used)? {
            return Ok(false);
        }
        if rows.is_total() && !columns.has_words_in(0) {
            return Err("it holds totals, which are not an example; remove it".to_string().into());
        }
        columns.read(&|at| Cell::Text(rows.cursor.cell(at).into()), *decimal, tensors)?;
        Ok(true)
    }
}
