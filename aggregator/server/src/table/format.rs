//! The forms that a file of rows may have.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const MAX_FILE_BYTES: usize = (1 << 30) + (1 << 20);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Lines of `key:v1 v2 …`
    Text,
    /// A line with the numbers of rows and of values, then lines of `key v1 v2 …`
    Word2vec,
    /// The tensors `keys` and `values`
    Safetensors,
}

/// FNV-1a, which an app can write in three lines.
pub fn word_key(word: &str) -> u64 {
    word.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// What the user says of a file.
#[derive(Clone, Copy, Default)]
pub struct Reading<'a> {
    /// `None`: the bytes tell it.
    pub format: Option<Format>,
    /// Whether a line's first word is hashed to its key.
    pub words: bool,
    /// Of text without a byte-order mark. `None`: UTF-8.
    pub encoding: Option<&'a str>,
}
