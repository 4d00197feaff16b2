//! One value of a table, and the ways in which it can be wrong.

use std::borrow::Cow;

/// What pandas, R, SQL, spreadsheets and the UCI data sets write for a value that is not there.
const BLANKS: [&str; 10] = ["", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "None", "\\N", "?"];
const MOST_QUOTED_CHARACTERS: usize = 60;
const MOST_LISTED: usize = 12;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Missing,
    Number(f64),
    Text(Cow<'a, str>),
}

impl Cell<'_> {
    pub fn is_blank(&self) -> bool {
        match self {
            Self::Missing => true,
            Self::Number(number) => number.is_nan(),
            Self::Text(text) => BLANKS.iter().any(|blank| blank.eq_ignore_ascii_case(text.trim())),
        }
    }

    /// As the subject of a sentence.
    pub(super) fn quoted(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) if !text.trim().is_empty() => quote(text.trim()),
            _ => "an empty cell".into(),
        }
    }
}

/// Why a cell gives no value. The task may let a row with one of the first two go by.
pub(super) enum Flaw {
    Missing,
    Unlisted,
    /// Text without a digit, where a number belongs.
    Word,
    /// Holds the rest of a sentence about the cell.
    Wrong(String),
}

/// Shortened, and without the control characters that a terminal would obey.
pub(super) fn quote(text: &str) -> String {
    let mut letters = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let start: String = letters.by_ref().take(MOST_QUOTED_CHARACTERS).collect();
    format!("\"{start}{}\"", if letters.next().is_some() { "…" } else { "" })
}

pub(super) fn list(words: &[String]) -> String {
    let quoted: Vec<String> = words.iter().take(MOST_LISTED).map(|word| quote(word)).collect();
    match words.len() - quoted.len() {
        0 => quoted.join(", "),
        more => format!("{} and {more} more", quoted.join(", ")),
    }
}
