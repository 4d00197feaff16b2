//! The credentials that the server checks and shows: clients' tokens, and its own certificate.

mod keys;
pub mod tls;
mod tokens;
mod watched;

pub use self::keys::check_secret;
pub use self::tokens::{ALL_TASKS, ClientTokens, TokenArgs};

/// A key or a token, without what an editor may have put around it.
pub fn trimmed(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}
