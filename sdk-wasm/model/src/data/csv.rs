//! Reads a CSV file as spreadsheets save it: finds its delimiter, header and decimal mark.

use covey_shared::data::DELIMITERS;

use super::cell::quote;
use super::csv_cursor::CsvCursor;
use super::number::{self, Decimal, shown_mark};
use super::table::Fault;
use super::text::{BAD_BYTE, BAD_BYTE_CURE, check_text};
use super::words::{Found, Words};
use crate::error::Error;

/// The header is among this many rows at the top, not counting empty ones.
const HEADER_ROWS: usize = 50;

/// How a file is written. What is left out is worked out from the file.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
pub struct Dialect {
    pub delimiter: Option<char>,
    pub decimal: Option<char>,
}

/// The rows under a file's header, each checked for what would make it pass for another.
pub(super) struct CsvRows<'a> {
    text: &'a str,
    header: Header,
    stated_decimal: Option<char>,
    pub cursor: CsvCursor<'a>,
    /// How many cells the first row has.
    width: Option<usize>,
    /// The most cells of any row so far, and the fewest of a row whose last cell is empty.
    most: usize,
    fewest: usize,
    /// Whether the file has any, which spares most files a search of each cell.
    has_bad_bytes: bool,
}

impl<'a> CsvRows<'a> {
    /// The header is the row that has most of the `wanted` names.
    pub fn open(text: &'a str, dialect: Dialect, wanted: &[String]) -> Result<Self, String> {
        let Dialect { delimiter, decimal: stated_decimal } = dialect;
        if delimiter.is_some_and(|mark| !DELIMITERS.contains(&mark)) {
            return Err(r#"`delimiter` must be ",", ";", "\t" or "|""#.into());
        }
        if !matches!(stated_decimal, None | Some('.' | ',')) {
            return Err(r#"`decimal` must be "." or ",""#.into());
        }
        check_text(text, "set `encoding`")?;
        let text = text.trim_start_matches('\u{feff}');

        let header = Header::find(text, delimiter, wanted)?;
        let cursor = CsvCursor::new(text, header.end, header.delimiter);
        let has_bad_bytes = text[header.end..].contains(BAD_BYTE);
        let (width, most, fewest) = (None, 0, usize::MAX);
        Ok(Self { text, header, stated_decimal, cursor, width, most, fewest, has_bad_bytes })
    }

    pub fn names(&self) -> &[String] {
        &self.header.names
    }

    /// Adds to a problem with the header that a name in it is spoilt, if one is.
    pub fn explain(&self, problem: String) -> String {
        match self.names().iter().find(|name| name.contains(BAD_BYTE)) {
            Some(name) => format!("{problem}. The name {} {BAD_BYTE_CURE}", quote(name)),
            None => problem,
        }
    }

    /// The decimal mark that was stated, or else the one that these columns of numbers show.
    pub fn decimal(&self, numbers: &[usize]) -> Decimal {
        let Self { text, header, .. } = self;
        let has_commas = header.delimiter == ',';
        let shown = || {
            // A file of whole numbers would otherwise be cut up twice.
            let body = &text[header.end..];
            let has_marks = body.contains('.') || body.contains(if has_commas { '"' } else { ',' });
            let mut cursor = CsvCursor::new(text, header.end, header.delimiter);
            while has_marks && cursor.advance().ok()? {
                if let Some(mark) = numbers.iter().find_map(|&at| shown_mark(cursor.cell(at))) {
                    return Some(mark);
                }
            }
            None
        };
        Decimal::choose(self.stated_decimal, shown, has_commas)
    }

    /// Moves to the next row, and returns whether there is one. `used` are the columns to be read.
    pub fn advance(&mut self, used: &[usize]) -> Result<bool, Fault> {
        while self.cursor.advance()? {
            if !self.header.is_repeated_by(&self.cursor) {
                if self.has_bad_bytes {
                    used.iter().try_for_each(|&at| self.check_bytes(at))?;
                }
                return self.check_length(used).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Spreadsheets end a table so, and its numbers could pass for those of any other row.
    pub fn is_total(&self) -> bool {
        let title = self.cursor.cell(0).trim().trim_end_matches(':');
        let titles = ["total", "totals", "grand total", "sum", "average"];
        titles.iter().any(|word| word.eq_ignore_ascii_case(title)) && self.cursor.is_last()
    }

    /// Says in which row the fault is.
    pub fn locate(&self, fault: Fault) -> Error {
        Error::Data(self.cursor.locate(fault))
    }

    /// A spoilt word must not pass for one that is merely not listed.
    pub fn check_bytes(&self, at: usize) -> Result<(), Fault> {
        let cell = self.cursor.cell(at);
        if !cell.contains(BAD_BYTE) {
            return Ok(());
        }
        let problem = format!("{} {BAD_BYTE_CURE}", quote(cell));
        Err(Fault { column: Some(self.header.names[at].clone()), problem })
    }

    /// The cells of a row of the wrong length may have shifted, so it is neither filled nor skipped.
    fn check_length(&mut self, used: &[usize]) -> Result<(), Fault> {
        let (count, filled) = (self.cursor.count, self.cursor.filled());
        let named = self.header.names.len();
        let width = named.max(*self.width.get_or_insert(count));
        // Empty cells past the header are harmless only if the first row has as many.
        if filled > named || count > width || count < self.header.filled() {
            let unreached = used.iter().filter(|&&at| at >= count).min();
            let column = unreached.map(|&at| self.header.names[at].clone());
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

struct Header {
    names: Vec<String>,
    delimiter: char,
    /// Where the rows begin.
    end: usize,
}

impl Header {
    /// The row, and the delimiter, that give most of the task's columns. Of equally good ones it
    /// is the widest, which a title is not, and then the first.
    fn find(text: &str, delimiter: Option<char>, wanted: &[String]) -> Result<Self, String> {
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
