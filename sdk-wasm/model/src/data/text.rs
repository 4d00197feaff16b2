//! A file's bytes as text, and what to say of a file that holds none.

/// What a decoder leaves in place of a byte that its encoding lacks.
pub const BAD_BYTE: char = char::REPLACEMENT_CHARACTER;
pub(super) const BAD_BYTE_CURE: &str = "has a byte that is not valid in the file's encoding; set \
    `encoding`, such as to \"windows-1252\", or save the file as \"CSV UTF-8\"";

/// How files begin that people take for a table of text, and what to do with each.
const SIGNATURES: [(&str, &str); 5] = [
    ("\u{1f}", "gzipped; unpack it"),
    ("PK\u{3}\u{4}", "a workbook or a ZIP archive; save the sheet as CSV, or unpack the archive"),
    ("PAR1\u{15}", "a Parquet file; save its table as CSV"),
    ("SQLite format 3\0", "a SQLite database; export its table as CSV"),
    ("%PDF-", "a PDF document; get its table as CSV"),
];
/// How many characters at a file's start tell whether it is text.
const EXAMINED: usize = 1024;

/// Refuses a binary file, which would else be refused for what it seems to say. `if_text` is the
/// cure for UTF-16 that no byte-order mark announces, which looks the same.
pub fn check_text(text: &str, if_text: &str) -> Result<(), String> {
    if let Some((_, kind)) = SIGNATURES.iter().find(|(start, _)| text.starts_with(start)) {
        return Err(format!("the file is {kind}"));
    }
    let start = || text.chars().take(EXAMINED);
    // One random byte in twelve is such a control character. Text has a stray one, or colour codes.
    let controls = start().filter(|&c| c < '\u{1b}' && !c.is_whitespace()).count();
    if controls > (start().count() / 20).max(2) {
        return Err(format!(
            "the file is binary, as an archive or a workbook is; unpack it, or save its table as \
             text. If it is text in UTF-16, {if_text}"
        ));
    }
    Ok(())
}

/// Decodes by the byte-order mark, else by `encoding`, else as UTF-8, and tells whether a byte was
/// bad. For wasm, `js/examples.ts` does this with the platform's decoder.
#[cfg(not(target_arch = "wasm32"))]
pub fn decode<'a>(
    bytes: &'a [u8],
    encoding: Option<&str>,
) -> Result<(std::borrow::Cow<'a, str>, bool), String> {
    let name = encoding.unwrap_or("utf-8");
    let unknown = || {
        let name = super::cell::quote(name);
        format!("`encoding` must be a name such as \"windows-1252\" or \"shift_jis\", not {name}")
    };
    let found = encoding_rs::Encoding::for_label_no_replacement(name.as_bytes());
    let (text, _, has_bad_bytes) = found.ok_or_else(unknown)?.decode(bytes);
    Ok((text, has_bad_bytes))
}
