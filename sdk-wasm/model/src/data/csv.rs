//! Reads a CSV file as spreadsheets save it: finds its delimiter, header and decimal mark.

use covey_shared::data::DELIMITERS;

use super::cell::{Cell, quote};
use super::csv_cursor::CsvCursor;
use super::layout::Layout;
use super::number::{self, Decimal};
use super::table::{Columns, Fault, position};
use super::tensors::Tensors;
use super::text::{BAD_BYTE, BAD_BYTE_CURE, check_text};
use super::words::{Found, Words};
use crate::error::Error;

/// A few milliseconds of work.
const SLICE_BYTES: usize = 1 << 20;
/// The header is among this many rows at the top, not counting empty ones.
const HEADER_ROWS: usize = 50;

/// How a file is written. What is left out is worked out from the file.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
pub struct Dialect {
    pub delimiter: Option<char>,
    pub decimal: Option<char>,
}

/// A file that is being read into a [`Reader`](super::Reader).
pub struct CsvFile<'a> {
    tensors: &'a mut Tensors,
    header: Header,
    columns: Columns,
    decimal: Decimal,
    cursor: CsvCursor<'a>,
    /// How many cells the first row has.
    width: Option<usize>,
    /// The most cells of any row so far, and the fewest of a row whose last cell is empty.
    most: usize,
    fewest: usize,
    /// Whether the file has any, which spares most files a search of each cell.
    has_bad_bytes: bool,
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
        if delimiter.is_some_and(|mark| !DELIMITERS.contains(&mark)) {
            return Err(r#"`delimiter` must be ",", ";", "\t" or "|""#.into());
        }
        if !matches!(decimal, None | Some('.' | ',')) {
            return Err(r#"`decimal` must be "." or ",""#.into());
        }
        check_text(text, "set `encoding`")?;
        let text = text.trim_start_matches('\u{feff}');

        let header = Header::find(text, delimiter, layout)?;
        let columns = Columns::find(layout, &header.names).map_err(|problem| {
            match header.names.iter().find(|name| name.contains(BAD_BYTE)) {
                Some(name) => format!("{problem}. The name {} {BAD_BYTE_CURE}", quote(name)),
                None => problem,
            }
        })?;
        let has_commas = header.delimiter == ',';
        let shown = || {
            // A file of whole numbers would otherwise be cut up twice.
            let body = &text[header.end..];
            let has_marks = body.contains('.') || body.contains(if has_commas { '"' } else { ',' });
            let mut cursor = CsvCursor::new(text, header.end, header.delimiter);
            while has_marks && cursor.advance().ok()? {
                if let Some(mark) = columns.decimal_mark(&|at| Cell::Text(cursor.cell(at).into())) {
                    return Some(mark);
                }
            }
            None
        };
        let decimal = Decimal::choose(decimal, shown, has_commas);
        let cursor = CsvCursor::new(text, header.end, header.delimiter);
        let has_bad_bytes = text[header.end..].contains(BAD_BYTE);
        let (width, most, fewest) = (None, 0, usize::MAX);
        Ok(Self { tensors, header, columns, decimal, cursor, width, most, fewest, has_bad_bytes })
    }

    /// Reads the next slice of the file, and returns whether there is more.
    pub fn advance(&mut self) -> Result<bool, Error> {
        let until = self.cursor.end + SLICE_BYTES;
        while self.cursor.end < until {
            if !self.next_row()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads the rest, and gives the text in this column of each row that was kept.
    pub fn read_keyed(mut self, column: &str) -> Result<Vec<String>, Error> {
        let at = position(&Words::new(&self.header.names), column).map_err(Error::Data)?;
        let (mut keys, before) = (Vec::new(), self.tensors.kept);
        while self.next_row()? {
            if self.tensors.kept > before + keys.len() {
                self.check_bytes(at).map_err(|fault| Error::Data(self.cursor.locate(fault)))?;
                keys.push(self.cursor.cell(at).trim().into());
            }
        }
        Ok(keys)
    }

    fn next_row(&mut self) -> Result<bool, Error> {
        let read = match self.cursor.advance() {
            Ok(true) => self.read_row().map(|()| true),
            other => other.map_err(Fault::from),
        };
        read.map_err(|fault| Error::Data(self.cursor.locate(fault)))
    }

    /// A spoilt word must not pass for one that is merely not listed.
    fn check_bytes(&self, at: usize) -> Result<(), Fault> {
        let cell = self.cursor.cell(at);
        if !cell.contains(BAD_BYTE) {
            return Ok(());
        }
        let problem = format!("{} {BAD_BYTE_CURE}", quote(cell));
        Err(Fault { column: Some(self.header.names[at].clone()), problem })
    }

    fn read_row(&mut self) -> Result<(), Fault> {
        if self.header.is_repeated_by(&self.cursor) {
            return Ok(());
        }
        if self.has_bad_bytes {
            self.columns.used().try_for_each(|at| self.check_bytes(at))?;
        }
        self.check_length()?;
        let Self { tensors, columns, decimal, cursor, .. } = self;
        if is_total(cursor) && !columns.has_words_in(0) {
            return Err("it holds totals, which are not an example; remove it".to_string().into());
        }
        columns.read(&|at| Cell::Text(cursor.cell(at).into()), *decimal, tensors)
    }

    /// The cells of a row of the wrong length may have shifted, so it is neither filled nor skipped.
    fn check_length(&mut self) -> Result<(), Fault> {
        let (count, filled) = (self.cursor.count, self.cursor.filled());
        let named = self.header.names.len();
        let width = named.max(*self.width.get_or_insert(count));
        // Empty cells past the header are harmless only if the first row has as many.
        if filled > named || count > width || count < self.header.filled() {
            let column = self.columns.first_from(count).map(|at| self.header.names[at].clone());
            let problem = format!("the header has {named} cells, and the row has {count}");
            return Err(Fault { column, problem });
        }
        // Where other rows end with a delimiter, an empty last cell may be that, after a lost cell.
        self.most = self.most.max(count);
        if filled < self.header.filled() {
            self.fewest = self.fewest.min(count);
        }
        if self.fewest < self.most {
            let other = if count == self.fewest { self.most } else { self.fewest };
            return Err(
                format!("an earlier row has {other} cells, and this one has {count}").into()
            );
        }
        Ok(())
    }
}

/// Spreadsheets end a table so, and its numbers could pass for an example's.
fn is_total(cursor: &CsvCursor) -> bool {
    let title = cursor.cell(0).trim().trim_end_matches(':');
    let titles = ["total", "totals", "grand total", "sum", "average"];
    titles.iter().any(|word| word.eq_ignore_ascii_case(title)) && cursor.is_last()
}

struct Header {
    names: Vec<String>,
    delimiter: char,
    /// Where the rows begin.
    end: usize,
}

impl Header {
    /// The row, and the delimiter, that give most of the task's columns. Of equally good ones it
    /// is the widest, which a title is not, and then the first.
    fn find(text: &str, delimiter: Option<char>, layout: &Layout) -> Result<Self, String> {
        let wanted = Columns::wanted(layout)?;
        let (mut best, mut failure) = (None::<(_, Self)>, None);
        // The comma is last, so that `1,5` stays whole in a file with one column.
        let marks = DELIMITERS.into_iter().rev();
        for mark in marks.filter(|&mark| delimiter.is_none_or(|stated| stated == mark)) {
            let mut cursor = CsvCursor::new(text, 0, mark);
            for _ in 0..HEADER_ROWS {
                match cursor.advance() {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(problem) => {
                        failure = Some(cursor.locate(problem.into()));
                        break;
                    }
                }
                let names: Vec<String> =
                    (0..cursor.count).map(|at| cursor.cell(at).trim().into()).collect();
                let words = Words::new(&names);
                let found = wanted.iter().filter(|name| words.find(name) != Found::Nowhere).count();
                let merit = (found, cursor.filled());
                if best.as_ref().is_none_or(|(most, _)| merit > *most) {
                    best = Some((merit, Self { names, delimiter: mark, end: cursor.end }));
                }
                // Rows below the header must not compete with it.
                if found > 0 && found == wanted.len() && merit.1 > 1 {
                    break;
                }
            }
        }
        match (best, failure) {
            (Some(((0, _), _)) | None, Some(failure)) => Err(failure),
            (None, None) => Err("the CSV file is empty".into()),
            (Some(((0, _), header)), _) if header.has_numbers() => {
                Err("the CSV file needs a header, which is a row with the columns' names".into())
            }
            (Some((_, header)), _) => Ok(header),
        }
    }

    /// The number of columns up to the last that has a name.
    fn filled(&self) -> usize {
        self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |at| at + 1)
    }

    fn has_numbers(&self) -> bool {
        self.names
            .iter()
            .any(|name| number::parse(name, '.').or(number::parse(name, ',')).is_some())
    }

    /// As it is in files that were joined end to end.
    fn is_repeated_by(&self, cursor: &CsvCursor) -> bool {
        let cell = |at| cursor.cell(at).trim_start_matches('\u{feff}').trim();
        self.names.iter().enumerate().all(|(at, name)| cell(at) == name)
            && cursor.filled() <= self.names.len()
    }
}
