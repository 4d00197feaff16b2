//! The credentials that the server checks and shows: clients' and aggregators' tokens, and
//! its own certificate.

mod aggregators;
mod keys;
pub mod tls;
mod tokens;
mod watched;

use std::io;
use std::path::Path;

use covey_model::data::decode;

pub use self::aggregators::{AggregatorArgs, Aggregators};
pub use self::keys::check_secret;
pub use self::tokens::{ALL_TASKS, ClientTokens, TokenArgs};

/// A file of keys or of a token, without what an editor may have put around them. It may be
/// UTF-16, as Windows PowerShell's `>` writes it.
pub fn read_text(path: &Path) -> io::Result<String> {
    match decode(&std::fs::read(path)?, None).map_err(io::Error::other)? {
        (text, false) => Ok(text.trim_start_matches('\u{feff}').trim().into()),
        (_, true) => Err(io::Error::other("it is not text; save it as UTF-8")),
    }
}
