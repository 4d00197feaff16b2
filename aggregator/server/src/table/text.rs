//! Reads rows from text: `key:v1 v2 …` with any of the usual separators, or word2vec's format.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use covey_model::data::{BAD_BYTE, Cell, check_text, decode};
use covey_shared::table::parse_key;

use super::format::{Format, Reading, word_key};

/// Besides white space and the comma, which may also be a decimal mark. Parentheses are not among
/// them, since a spreadsheet may put a negative number in those.
const SEPARATORS: [char; 8] = [':', ';', '|', '=', '[', ']', '"', '\''];

/// What people and pandas call the column of words.
const WORD_COLUMNS: [&str; 7] = ["word", "token", "term", "key", "id", "index", "name"];

const SAMPLED_LINES: usize = 1000;

fn shown(cell: &str) -> String {
    format!("{:?}", cell.chars().take(40).collect::<String>())
}

/// The cells of a line, with its commas taken as decimal marks if that gives a key and `dim` values.
fn cells(line: &str, dim: usize) -> Vec<&str> {
    let parts = line.split(|c: char| c.is_whitespace() || SEPARATORS.contains(&c));
    let parts: Vec<&str> =
        parts.map(|part| part.trim_matches(',')).filter(|part| !part.is_empty()).collect();
    // With one value, `7:1,5` may as well be a row that is too long.
    let fits = parts.len() == 1 + dim && (dim > 1 || line.contains([';', '\t']));
    // Such a row of the wrong length must not be split into one of the right length.
    let is_decimal = !line.contains('.')
        && (line.contains(';') || parts.iter().filter(|part| part.contains(',')).count() > 1);
    if (fits || is_decimal) && parts.first().is_some_and(|key| !key.contains(',')) {
        return parts;
    }
    parts.iter().flat_map(|part| part.split(',')).collect()
}

fn number(cell: &str) -> Option<f32> {
    cell.parse().or_else(|_| cell.replacen(',', ".", 1).replace('−', "-").parse()).ok()
}

/// Whether the cells are the numbers of `dim` columns, counted from `first`.
fn count_from(first: usize, cells: &[&str], dim: usize) -> bool {
    cells.iter().map(|cell| cell.parse().ok()).eq((first..first + dim).map(Some))
}

/// Whether a line above rows with keys is a title, or the names or numbers of columns.
fn is_heading(line: &str, dim: usize) -> bool {
    let cells = &cells(line, dim)[..];
    let counts = |cells: &[&str]| count_from(0, cells, dim);
    let is_row = cells.len() > dim.min(2) && cells[1..].iter().all(|cell| number(cell).is_some());
    (dim > 1 && counts(cells) && !line.contains(':'))
        || (number(cells[0]).is_none() && (!is_row || counts(&cells[1..])))
}

/// The same above rows with words. Any text may be a word, so only what follows it can tell.
fn is_heading_of_words(line: &str, dim: usize) -> bool {
    let cells = &cells(line, dim)[..];
    let Some((name, rest)) = cells.split_first() else { return false };
    // A value that is spoilt, as `(1.5)` or `NA` is, must not pass for a column's name.
    let is_name = |cell: &&str| {
        let is_value = number(cell).is_some() || Cell::Text((*cell).into()).is_blank();
        cell.is_empty() || (cell.starts_with(char::is_alphabetic) && !is_value)
    };
    let counts = |cells| (0..2).any(|first| count_from(first, cells, dim));
    // The exception is word2vec's header.
    let is_unnamed = counts(cells) && line != "1 2";
    let is_named = WORD_COLUMNS.iter().any(|known| known.eq_ignore_ascii_case(name))
        && line.contains([',', ';', '\t', '|'])
        && counts(rest);
    // A word such as "," leaves no cell, and then the first cell is a value.
    is_unnamed || is_named || (number(name).is_none() && rest.iter().all(is_name))
}

/// Whether a first row might as well number the columns.
fn may_be_heading(line: &str, dim: usize, words: bool) -> bool {
    let cells = &cells(line, dim)[..];
    let counts = match words {
        true => dim > 1 && cells.get(1..).is_some_and(|values| count_from(0, values, dim)),
        false => count_from(0, cells, dim + 1),
    };
    counts && !line.contains(':')
}

/// Whether the line is a word and `dim` values between marks, as in a CSV file, whose words may
/// have spaces without quotes.
fn is_cut_by(mark: char, line: &str, dim: usize) -> bool {
    let parts = line.strip_suffix(mark).unwrap_or(line).split(mark);
    let mut parts = parts.map(|part| number(part.trim().rsplit([' ', '\t']).next()?));
    parts.next() == Some(None) && parts.map(|value| value.is_some()).eq((0..dim).map(|_| true))
}

/// What follows the word on these lines, if that is more than a space.
fn word_ending<'a>(lines: impl Iterator<Item = &'a str> + Clone, dim: usize) -> Option<char> {
    let ends = |mark: char, line: &str| match line
        .strip_prefix('"')
        .and_then(|rest| rest.rsplit_once('"'))
    {
        Some((_, rest)) => rest.starts_with(mark) || line.contains(&format!("\"{mark}")),
        None => {
            line.split([' ', '\t']).next().is_some_and(|first| first.contains(mark))
                || (mark != ':' && is_cut_by(mark, line, dim))
        }
    };
    let on_all = |&mark: &char| lines.clone().all(|line| ends(mark, line));
    // One faulty line, or a word such as "route 66", must not change how the others are read.
    let on_most = |&mark: &char| {
        let sample = lines.clone().take(SAMPLED_LINES);
        2 * sample.clone().filter(|line| is_cut_by(mark, line, dim)).count() >= sample.count()
    };
    let found = [':', ';', '|', '=', ','].into_iter().find(on_all);
    found.or_else(|| [';', '|', ',', '\t'].into_iter().find(on_most))
}

/// A line's word, and its values. Where words `are_bare`, as GloVe's, a quote is part of one.
fn split_word(line: &str, ending: Option<char>, are_bare: bool) -> Option<(String, &str)> {
    let ending = ending.unwrap_or(' ');
    if let Some(quoted) = line.strip_prefix('"').filter(|_| !are_bare) {
        let (word, values) =
            quoted.split_once(&format!("\"{ending}")).or(quoted.rsplit_once('"'))?;
        return Some((word.replace("\"\"", "\""), values));
    }
    let first = line.split([' ', '\t']).next()?;
    let end = match ending {
        ' ' => Some(first.len()),
        ':' => first.rfind(ending),
        _ => line.find(ending),
    }?;
    Some((line[..end].trim_ascii_end().into(), &line[end..]))
}

pub fn read(
    bytes: &[u8],
    dim: usize,
    Reading { format, words, encoding }: Reading,
) -> Result<BTreeMap<u64, Vec<f32>>> {
    let (text, has_bad_bytes) = decode(bytes, encoding).map_err(anyhow::Error::msg)?;
    check_text(&text, "give `--encoding utf-16le`")
        .map_err(|cause| anyhow!("it is neither text nor a whole safetensors file: {cause}"))?;
    let text = text.trim_start_matches('\u{feff}');
    let lines = text
        .split(if text.contains('\n') { '\n' } else { '\r' })
        .map(|line| if words { line.trim_ascii() } else { line.trim() })
        .zip(1..);
    let is_blank = |line: &str| {
        let is_mark = |c: char| c.is_whitespace() || c == ',' || SEPARATORS.contains(&c);
        line.chars().all(is_mark) || (!words && line.starts_with('#'))
    };
    let mut lines = lines.filter(|(line, _)| !is_blank(line)).peekable();
    let is_heading = if words { is_heading_of_words } else { is_heading };
    while lines.next_if(|(line, _)| is_heading(line, dim)).is_some() {}

    let header = lines.peek().and_then(|&(line, at)| {
        let (count, length) = line.split_once(char::is_whitespace)?;
        Some((count.parse::<usize>().ok()?, length.trim().parse::<usize>().ok()?, at))
    });
    let header = match (format, header) {
        (Some(Format::Text), _) | (None, None) => None,
        (Some(_), None) => bail!("a word2vec file begins with its numbers of rows and of values"),
        (None, Some((count, length, at))) if dim == 1 => {
            ensure!(
                (count + 1, length) != (lines.clone().count(), 1),
                "line {at} could be a row or word2vec's header; set the format to text or word2vec"
            );
            None
        }
        (_, Some((count, length, at))) => {
            ensure!(
                length == dim,
                "line {at} announces rows of {length} values, and the table's have {dim}"
            );
            lines.next();
            Some((count, at))
        }
    };

    if let Some(&(line, at)) = lines.peek().filter(|_| format.is_none() && header.is_none()) {
        ensure!(
            !may_be_heading(line, dim, words),
            "line {at} could be a row or the numbers of columns; remove it, or set the format to text"
        );
    }

    let all = lines.clone().map(|(line, _)| line);
    let ending = (words && header.is_none()).then(|| word_ending(all.clone(), dim)).flatten();
    let are_bare =
        matches!(ending, None | Some('\t')) && !all.into_iter().all(|line| line.starts_with('"'));
    let (mut rows, mut marks) = (BTreeMap::new(), [None; 2]);
    for (line, at) in lines {
        let word = words.then(|| split_word(line, ending, are_bare)).flatten();
        let rest = word.as_ref().map(|(_, values)| format!("0 {values}"));
        let cells = cells(rest.as_deref().unwrap_or(line), dim);
        let name = word.as_ref().map_or(cells.first().copied().unwrap_or(line), |(word, _)| word);
        // Published vocabularies do have words with this character, in files that are sound.
        ensure!(
            !(has_bad_bytes && name.contains(BAD_BYTE)),
            "line {at}: {} is not {} text; give the file's `--encoding`, such as windows-1252",
            shown(name),
            encoding.unwrap_or("UTF-8")
        );
        let key =
            if words { Some(word_key(name)) } else { parse_key(name) }.with_context(|| {
                let cure = match number(name) {
                    Some(_) => "write keys as plain digits",
                    None => "to hash words to keys, give `--words`",
                };
                format!(
                    "line {at}: the key {} is not a whole number of 64 bits; {cure}",
                    shown(name)
                )
            })?;
        let count = cells.len().saturating_sub(1);
        ensure!(count == dim, "line {at} has {count} values, and the table's rows have {dim}");
        let mut row = Vec::with_capacity(dim);
        for cell in &cells[1..] {
            let value = number(cell).filter(|value| value.is_finite());
            row.push(
                value.with_context(|| {
                    format!("line {at}: {} is not a finite number", shown(cell))
                })?,
            );
            for (seen, mark) in marks.iter_mut().zip(['.', ',']) {
                *seen = seen.or(cell.contains(mark).then_some(at));
            }
        }
        if let [Some(point), Some(comma)] = marks {
            bail!(
                "line {comma} has a decimal comma or a group of thousands, and line {point} a decimal point"
            );
        }
        ensure!(rows.insert(key, row).is_none(), "line {at} repeats the key {}", shown(name));
    }
    if let Some((count, at)) = header {
        ensure!(
            count == rows.len(),
            "line {at} announces {count} rows, and the file has {}",
            rows.len()
        );
    }
    Ok(rows)
}
