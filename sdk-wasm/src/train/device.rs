//! A client as one task's device state knows it: by its dedup tags, and by the notes of its earlier
//! calls.

use crate::Client;

#[derive(Clone, Copy)]
pub(super) struct Device<'a> {
    pub client: &'a Client,
    pub task: &'a str,
    /// Whether the client counts as one with all others that share its device state.
    pub is_device: bool,
}
