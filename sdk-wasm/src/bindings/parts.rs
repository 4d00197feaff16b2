//! What the entries to the module's parts have in common.
//!
//! A function with `#[wasm_split(PART, fallible)]` becomes async: it waits until the page has
//! fetched that part, and then runs. The build puts into the part what only such functions can
//! reach, so no call can arrive at code that is missing. `tools/bindgen/src/parts.rs` lists the
//! parts.

use covey_client::Boxed;
use wasm_split_helpers::SplitLoaderError;

use crate::error::Error;

/// What an entry gives for work that is async itself. It is boxed so that the caller polls and
/// drops it without naming its code.
pub type Entered<'a, T> = Result<Boxed<'a, Result<T, Error>>, Error>;

impl From<SplitLoaderError> for Error {
    fn from(error: SplitLoaderError) -> Self {
        Self(error.into())
    }
}
