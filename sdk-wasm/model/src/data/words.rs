//! Looks words up in a list: columns in a header, classes, and categories.

use std::collections::HashMap;

/// A word is found as it is spelt, or else loosely, where only one listed word is like it.
pub(super) struct Words {
    pub listed: Vec<String>,
    exact: HashMap<String, Found>,
    loose: HashMap<String, Found>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Found {
    At(usize),
    Twice,
    Nowhere,
}

impl Words {
    pub fn new(listed: &[String]) -> Self {
        let index = |key: fn(&str) -> String| {
            let mut places = HashMap::new();
            for (at, word) in listed.iter().enumerate() {
                places
                    .entry(key(word))
                    .and_modify(|old| *old = Found::Twice)
                    .or_insert(Found::At(at));
            }
            places
        };
        Self { listed: listed.to_vec(), exact: index(str::to_owned), loose: index(loosen) }
    }

    pub fn find(&self, word: &str) -> Found {
        let exact = self.exact.get(word).or_else(|| self.exact.get(word.trim()));
        *exact.or_else(|| self.loose.get(&loosen(word))).unwrap_or(&Found::Nowhere)
    }
}

/// Takes away what spreadsheets and typists change: letter case, how accents are encoded, spaces
/// for underscores, spaces around a word, and the `.0` after a whole number.
fn loosen(word: &str) -> String {
    let word = word.trim();
    let whole = word.strip_suffix(".0").or_else(|| word.strip_suffix(",0"));
    let word = whole.filter(|whole| whole.parse::<i64>().is_ok()).unwrap_or(word);
    let mut loose = String::with_capacity(word.len());
    let lower = (!word.is_ascii()).then(|| lower_composed(word));
    for c in lower.as_deref().unwrap_or(word).chars() {
        if !c.is_whitespace() && c != '_' {
            // A sigma has a form of its own at the end of a word, which a capital does not show.
            loose.push(if c == 'ς' { 'σ' } else { c.to_ascii_lowercase() });
        } else if !loose.ends_with('_') {
            loose.push('_');
        }
    }
    loose
}

/// JavaScript has Unicode's tables already, so the module need not carry them.
#[cfg(target_arch = "wasm32")]
fn lower_composed(word: &str) -> String {
    js_sys::JsString::from(word).normalize("NFC").to_lower_case().into()
}

#[cfg(not(target_arch = "wasm32"))]
fn lower_composed(word: &str) -> String {
    icu_normalizer::ComposingNormalizerBorrowed::new_nfc().normalize(word).to_lowercase()
}
