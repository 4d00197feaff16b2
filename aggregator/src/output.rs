//! Prints a command's result in the form that was asked for.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub const JSON: Self = Self { json: true };

    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let line = if self.json { serde_json::to_string(value)? } else { text() };
        Ok(writeln!(std::io::stdout(), "{line}")?)
    }

    /// As JSON, each value has its own line.
    pub fn print_each(
        self,
        values: &[impl Serialize],
        text: impl FnOnce() -> String,
    ) -> Result<()> {
        match self.json {
            true => values.iter().try_for_each(|value| self.print(value, String::new)),
            false => self.print(&(), text),
        }
    }
}

/// Someone else's text, which must not move the cursor or begin a line of its own.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// A variant's name in JSON.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}
