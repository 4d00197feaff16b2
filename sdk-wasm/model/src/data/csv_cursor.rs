//! Cuts CSV text into rows and cells.

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::table::{Fault, RowPosition};

const MAX_ROW_BYTES: usize = 4 << 20;
const MAX_COLUMNS: usize = 1 << 18;

/// A cursor over the rows that are not empty.
pub(super) struct CsvCursor<'a> {
    text: &'a str,
    parser: csv_core::Reader,
    /// Where in the text the current row starts and ends.
    start: usize,
    pub end: usize,
    /// Its cells without their quotes, where each one ends, and how many there are.
    cells: Vec<u8>,
    ends: Vec<usize>,
    pub count: usize,
}

impl<'a> CsvCursor<'a> {
    pub fn new(text: &'a str, start: usize, delimiter: char) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter as u8).build();
        let room = text.len() + 2;
        let (cells, ends) = (vec![0; room.min(MAX_ROW_BYTES)], vec![0; room.min(MAX_COLUMNS)]);
        Self { text, parser, start, end: start, cells, ends, count: 0 }
    }

    /// Returns whether there was another row.
    pub fn advance(&mut self) -> Result<bool, String> {
        let (mut written, bytes) = (0, self.text.as_bytes());
        (self.start, self.count) = (self.end, 0);
        loop {
            let (cells, ends) = (&mut self.cells[written..], &mut self.ends[self.count..]);
            let (result, read, wrote, ended) =
                self.parser.read_record(&bytes[self.end..], cells, ends);
            (self.end, written, self.count) =
                (self.end + read, written + wrote, self.count + ended);
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::End => return Ok(false),
                ReadRecordResult::Record if self.filled() == 0 => {
                    (self.start, written, self.count) = (self.end, 0, 0);
                }
                ReadRecordResult::Record => return self.check_quotes(written).map(|()| true),
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => {
                    return Err(format!(
                        "it is past the limit of {} MiB or {MAX_COLUMNS} cells, or has a quote that is never closed",
                        MAX_ROW_BYTES >> 20
                    ));
                }
            }
        }
    }

    /// The parser forgives a stray quote, and takes the rows that follow it for one cell.
    fn check_quotes(&self, written: usize) -> Result<(), String> {
        let breaks = |bytes: &[u8]| bytes.contains(&b'\n') || bytes.contains(&b'\r');
        if !breaks(&self.cells[..written]) {
            return Ok(());
        }
        let mut rest = &self.text[self.start..self.end];
        for cell in
            (0..self.count).map(|at| self.raw_cell(at)).filter(|cell| breaks(cell.as_bytes()))
        {
            let quoted = format!("\"{}\"", cell.replace('"', "\"\""));
            rest = rest.split_once(&quoted).ok_or("it has a quote that is never closed")?.1;
        }
        Ok(())
    }

    fn raw_cell(&self, at: usize) -> &str {
        let Some(&end) = self.ends[..self.count].get(at) else { return "" };
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        str::from_utf8(&self.cells[start..end]).expect("text that is cut at ASCII marks is text")
    }

    /// Empty past the row's end. The parser leaves the quotes of `a, "b"` in place.
    pub fn cell(&self, at: usize) -> &str {
        let cell = self.raw_cell(at);
        match cell.as_bytes() {
            [b' ', b'"', .., b'"'] => &cell[2..cell.len() - 1],
            _ => cell,
        }
    }

    /// The number of cells up to the last that is not empty.
    pub fn filled(&self) -> usize {
        // Old programs end a file with Ctrl-Z.
        let is_empty = |at| self.cell(at).chars().all(|c| c.is_whitespace() || c == '\u{1a}');
        (0..self.count).rfind(|&at| !is_empty(at)).map_or(0, |at| at + 1)
    }

    pub fn is_last(&self) -> bool {
        !self.text[self.end..].contains(char::is_alphanumeric)
    }

    pub fn locate(&self, fault: Fault) -> String {
        let row = self.text[self.start..].trim_start_matches(['\r', '\n']);
        fault.at(RowPosition::Line(line_at(self.text.as_bytes(), self.text.len() - row.len())))
    }
}

/// Counts from 1, as an editor does.
fn line_at(bytes: &[u8], offset: usize) -> usize {
    let ends_line = |&at: &usize| match bytes[at] {
        b'\r' => bytes.get(at + 1) != Some(&b'\n'),
        byte => byte == b'\n',
    };
    1 + (0..offset).filter(ends_line).count()
}
