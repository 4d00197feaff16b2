//! Numbers as people write them: with either decimal mark, and with groups of thousands.
//!
//! A table has one decimal mark. `1,234` alone does not show which, but `1,5` or `1.234,5` does.

use super::cell::{Cell, Flaw};

/// Besides the point or comma that is not the decimal mark.
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

/// The words that are numbers.
const TRUTHS: [(&str, f64); 4] = [("false", 0.0), ("true", 1.0), ("no", 0.0), ("yes", 1.0)];

/// A table's decimal mark, and how it is known.
#[derive(Clone, Copy)]
pub(super) enum Decimal {
    Stated(char),
    Shown(char),
    /// A number shows a comma, in a table where `1.234` would else be taken as it stands.
    CommaAmongPoints,
    /// No number shows it. `1.234` is taken as it stands where programs wrote the table.
    Unknown {
        trusts_point: bool,
    },
}

impl Decimal {
    pub fn choose(
        stated: Option<char>,
        shown: impl FnOnce() -> Option<char>,
        trusts_point: bool,
    ) -> Self {
        let seen = |mark| {
            if mark == ',' && trusts_point { Self::CommaAmongPoints } else { Self::Shown(mark) }
        };
        let known = stated.map(Self::Stated).or_else(|| shown().map(seen));
        known.unwrap_or(Self::Unknown { trusts_point })
    }

    pub fn read(self, text: &str) -> Result<f64, Flaw> {
        // Most cells are whole numbers, which no decimal mark concerns.
        if let Ok(whole) = text.parse::<u32>() {
            return Ok(whole.into());
        }
        let text = text.trim();
        let number = match self {
            Self::Stated(mark) | Self::Shown(mark) => parse(text, mark),
            Self::CommaAmongPoints => {
                parse(text, ',').filter(|_| text.contains(',') || !text.contains('.'))
            }
            Self::Unknown { trusts_point } => {
                let is_ambiguous = text.bytes().any(|c| c == b',' || (c == b'.' && !trusts_point));
                parse(text, '.').filter(|_| !is_ambiguous)
            }
        };
        let truth = || TRUTHS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        number.or_else(|| truth().map(|truth| truth.1)).ok_or_else(|| self.flaw(text))
    }

    fn flaw(self, text: &str) -> Flaw {
        // Any other text, such as "high" or "12 kg", says something that a fill must not replace.
        if Cell::Text(text.into()).is_blank() || text == "#DIV/0!" {
            return Flaw::Missing;
        }
        if !text.contains(char::is_numeric) {
            return Flaw::Word;
        }
        Flaw::Wrong(match (self, parse(text, '.'), parse(text, ',')) {
            (_, None, None) => "is not a plain number".into(),
            (Self::Stated(mark), ..) => format!("is not a number where `decimal` is \"{mark}\""),
            (Self::Shown(mark), ..) => {
                format!("has another decimal mark than the \"{mark}\" of the other numbers")
            }
            (Self::CommaAmongPoints, _, None) => return Self::Shown(',').flaw(text),
            (_, point, comma) => format!(
                "could be {} or {}; set `decimal` to \".\" or \",\"",
                point.unwrap_or_default(),
                comma.unwrap_or_default()
            ),
        })
    }
}

/// The decimal mark, if the text is a number with only one of the two.
pub(super) fn shown_mark(text: &str) -> Option<char> {
    if !text.bytes().any(|c| matches!(c, b'.' | b',')) {
        return None;
    }
    match (parse(text.trim(), '.'), parse(text.trim(), ',')) {
        (Some(_), None) => Some('.'),
        (None, Some(_)) => Some(','),
        _ => None,
    }
}

pub(super) fn parse(text: &str, mark: char) -> Option<f64> {
    if (mark == '.' || !text.contains('.'))
        && let Ok(number) = text.parse::<f64>()
    {
        return Some(number).filter(|number| !number.is_nan());
    }
    let digits = text.strip_prefix(['-', '−', '+']).unwrap_or(text);
    let mut plain = String::from(if text.starts_with(['-', '−']) { "-" } else { "" });
    let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
    let other = if mark == '.' { ',' } else { '.' };
    let Some(group_mark) = whole.chars().find(|c| *c == other || GROUP_MARKS.contains(c)) else {
        plain.extend(digits.chars().map(|c| if c == mark { '.' } else { c }));
        return plain.parse().ok().filter(|_| !digits.starts_with(['-', '+']));
    };
    for (index, group) in whole.split(group_mark).enumerate() {
        let leads = index == 0 && (1..=3).contains(&group.len()) && !group.starts_with('0');
        let follows = index > 0 && group.len() == 3;
        if !(leads || follows) || !group.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        plain.push_str(group);
    }
    plain.extend([".", fraction]);
    plain.parse().ok()
}
