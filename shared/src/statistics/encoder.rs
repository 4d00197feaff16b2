//! Works out the totals of a client's records that a query asks for. docs/protocol.md gives the
//! arithmetic. The query comes from the server, so no figure in it may cause a panic.

use std::collections::BTreeMap;

use super::plan::{Answers, GROUP_BYTES, Strings};
use super::query::{Kind, LIMB_BITS, LOG_UNIT, Measure, StatisticsQuery, Term};

/// With more, a total could overflow its lanes.
pub const MAX_RECORDS: u32 = 1 << 24;
/// The store rewrites a window's totals for each cohort.
pub const MAX_TOTALS: usize = 100_000;
/// Fills a string's key after its text. UTF-8 has no such byte.
pub const PADDING: u8 = 0xff;

/// One value of a record, as its platform holds it. Each has its own ways to write a number.
pub trait Value: Clone {
    fn is_blank(&self) -> bool;
    /// An error is the rest of a sentence about the value.
    fn number(&self) -> Result<f64, String>;
    fn text(&self) -> String;

    /// `None` unless it is a list.
    fn elements(&self) -> Option<Vec<Self>> {
        None
    }

    /// Whether [`Self::text`] is the value itself, and not the name of an object.
    fn is_text(&self) -> bool {
        true
    }

    /// A number, as a message to this platform's user has it.
    fn spell(number: f64) -> String {
        number.to_string()
    }
}

/// For a program that has its records as numbers.
impl Value for f64 {
    fn is_blank(&self) -> bool {
        self.is_nan()
    }

    fn number(&self) -> Result<f64, String> {
        Ok(*self)
    }

    fn text(&self) -> String {
        self.to_string()
    }
}

/// A value that the task does not allow. Its platform says where it is.
#[derive(Debug)]
pub struct BadValue<V> {
    pub value: V,
    /// That of the key or of the measure, with the index of an element as in `v[1]`.
    pub column: String,
    /// The rest of a sentence about the value, or `None` if it is missing.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncoderError {
    #[error("the task's query cannot be read: {0}")]
    Query(String),
    #[error("a report may have {MAX_RECORDS} records")]
    Records,
    #[error("the records have {found} distinct strings, and a cohort has room for {capacity}")]
    Strings { found: usize, capacity: u32 },
}

impl EncoderError {
    /// Under masks, nobody would see the wrong totals of a later release's operator.
    pub fn later_release() -> Self {
        Self::Query("it needs a later release of Covey".into())
    }
}

pub struct Encoder {
    query: StatisticsQuery,
    strings: Strings,
    /// For each column with keys, the index of each key.
    groups: Vec<BTreeMap<String, usize>>,
    /// Where each measure's totals begin.
    starts: Vec<usize>,
    totals: Vec<i128>,
    /// By the total that counts them, how often each string occurs.
    counts: Vec<BTreeMap<String, usize>>,
}

impl Encoder {
    pub fn new(mut query: StatisticsQuery, strings: Strings) -> Result<Self, EncoderError> {
        let (mut starts, mut end) = (Vec::new(), 0usize);
        for measure in &mut query.measures {
            let keys = measure.by.map(|by| query.keys.get(by).map_or(0, |(_, keys)| keys.len()));
            measure.groups = keys.unwrap_or(1);
            let totals = measure.parts.iter().map(|part| part.totals);
            let factors =
                [measure.groups, measure.elements(), totals.clone().fold(0, usize::saturating_add)];
            if totals.chain(factors).any(|count| count == 0) {
                return Err(EncoderError::Query("a measure has no totals".into()));
            }
            starts.push(end);
            end = end.saturating_add(factors.into_iter().fold(1, usize::saturating_mul));
        }
        if end > MAX_TOTALS {
            return Err(EncoderError::Query("it has too many totals".into()));
        }
        let mut groups = Vec::new();
        for (_, keys) in &query.keys {
            let mut indexes = BTreeMap::new();
            // Collecting would put a sort into the wasm module.
            for (index, key) in keys.iter().enumerate() {
                indexes.insert(key.clone(), index);
            }
            groups.push(indexes);
        }
        let counts = (0..end).map(|_| BTreeMap::new()).collect();
        Ok(Self { query, strings, groups, starts, totals: vec![0; end], counts })
    }

    /// Each `by` in it is an index into its `keys`.
    pub fn query(&self) -> &StatisticsQuery {
        &self.query
    }

    pub fn check_count(records: usize) -> Result<(), EncoderError> {
        if records > MAX_RECORDS as usize { Err(EncoderError::Records) } else { Ok(()) }
    }

    /// Adds what one record has for the measure of this index: the `key` in its `by`, which is not
    /// read without one, and the `cell` in its column.
    pub fn add<V: Value>(&mut self, index: usize, key: &V, cell: &V) -> Result<(), BadValue<V>> {
        let Self { query, strings, groups, starts, totals, counts } = self;
        let measure = &query.measures[index];
        let bad = |value: &V, column: &str, problem: String| BadValue {
            value: value.clone(),
            column: column.into(),
            problem: (!value.is_blank()).then_some(problem),
        };
        let group = match measure.by.map(|by| (by, groups[by].get(&key.text()))) {
            None => 0,
            Some((_, Some(&group))) => group,
            _ if if key.is_blank() { query.skip_missing } else { query.skip_unlisted } => {
                return Ok(());
            }
            Some((by, None)) => {
                return Err(bad(key, &query.keys[by].0, "is not among the task's keys".into()));
            }
        };
        let (is_array, width) = (measure.length.is_some(), measure.elements());
        let list = (is_array || measure.kind == Kind::String).then(|| cell.elements()).flatten();
        if is_array && !cell.is_blank() && list.as_ref().map(Vec::len) != Some(width) {
            return Err(bad(cell, &measure.column, format!("is not an array of {width}")));
        }
        let values = list.as_deref().unwrap_or(std::slice::from_ref(cell));
        for (element, value) in values.iter().enumerate() {
            let bad = |problem| match list {
                Some(_) => bad(value, &format!("{}[{element}]", measure.column), problem),
                None => bad(value, &measure.column, problem),
            };
            match value.is_blank() {
                true if query.skip_missing => continue,
                true => return Err(bad(String::new())),
                false => {}
            }
            let cell = group * width + if is_array { element } else { 0 };
            let at = starts[index] + cell * measure.cell_totals();
            measure.add(measure.number(value, query.clamp).map_err(bad)?, &mut totals[at..]);
            if measure.frequent {
                let text = text(value, strings.bytes as usize, query.clamp).map_err(bad)?;
                let count = counts[at].get(&text).map_or(1, |count| count + 1);
                counts[at].insert(text, count);
            }
        }
        Ok(())
    }

    /// The totals so far, as they are sent.
    pub fn answers(&self) -> Result<Answers, EncoderError> {
        let mut numbers = Vec::new();
        for (part, &total) in self.query.totals().zip(&self.totals) {
            let (low, high) = (total & ((1 << LIMB_BITS) - 1), total >> LIMB_BITS);
            match (self.query.noised, part.wide) {
                (true, _) => numbers.push(total as f64 * part.scale),
                (false, true) => numbers.extend([low as f64, high as f64]),
                (false, false) => numbers.push(total as f64),
            }
        }
        if !numbers.iter().all(|&number| (number as f32).is_finite()) {
            return Err(EncoderError::Query("a total is not finite".into()));
        }
        let Strings { capacity, bytes } = self.strings;
        let found = self.counts.iter().map(BTreeMap::len).sum();
        if found > capacity as usize {
            return Err(EncoderError::Strings { found, capacity });
        }
        let (mut keys, mut counts) = (Vec::new(), Vec::new());
        for (at, strings) in self.counts.iter().enumerate() {
            for (text, &count) in strings {
                counts.push(count as f64);
                keys.extend_from_slice(&(at as u32).to_le_bytes());
                keys.extend_from_slice(text.as_bytes());
                keys.resize(counts.len() * (GROUP_BYTES + bytes as usize), PADDING);
            }
        }
        Ok(Answers { numbers, keys, counts })
    }
}

impl Measure {
    /// The value as the task takes it.
    fn number<V: Value>(&self, value: &V, clamp: bool) -> Result<f64, String> {
        let Some([low, high]) = self.range else { return Ok(0.0) };
        let number = value.number()?;
        if !clamp && (number < low || number > high) {
            let (low, high) = (V::spell(low), V::spell(high));
            return Err(format!("is outside the range from {low} to {high}"));
        }
        let clamped = number.max(low).min(high);
        if self.kind == Kind::Integer && clamped != clamped.floor() {
            return Err("is not a whole number".into());
        }
        Ok(clamped)
    }

    /// Adds one value to the totals of its key and element, with which `totals` begins.
    fn add(&self, value: f64, totals: &mut [i128]) {
        let steps = round((value - self.origin) / self.step);
        let mut at = 0;
        for part in &self.parts {
            let (bin, added) = match part.term {
                Term::Count => (0, 1),
                Term::Sum => (0, steps),
                Term::Squares => (0, steps * steps),
                Term::Logarithm if value == 0.0 => (0, 0),
                Term::Logarithm => (0, round((value.abs().ln() - self.log_origin) / LOG_UNIT)),
                Term::Negative => (0, (value < 0.0).into()),
                Term::Zero => (0, (value == 0.0).into()),
                Term::Bins => {
                    // 0.3 / 0.1 is just under 3.
                    let slack = if self.kind == Kind::Float { 1e-9 } else { 0.0 };
                    let low = self.range.map_or(0.0, |[low, _]| low);
                    ((((value - low) / self.bin_width + slack) as usize).min(part.totals - 1), 1)
                }
            };
            totals[at + bin] = totals[at + bin].wrapping_add(added);
            at += part.totals;
        }
    }
}

/// A half rounds up. The result fits 64 bits, so that its square fits 128.
fn round(number: f64) -> i128 {
    let down = number.floor();
    i128::from(if number - down < 0.5 { down } else { down + 1.0 } as i64)
}

/// The value as a string of at most so many bytes.
fn text(value: &impl Value, bytes: usize, clamp: bool) -> Result<String, String> {
    if !value.is_text() {
        return Err("is not text".into());
    }
    let mut text = value.text();
    if text.len() > bytes && !clamp {
        return Err(format!("is longer than {bytes} bytes"));
    }
    text.truncate(text.floor_char_boundary(bytes));
    Ok(text)
}
