//! A native client has no page around it, so nothing holds it back.

use super::interface::Platform;

#[derive(Default)]
pub struct Eligibility(());

impl Eligibility {
    pub(crate) async fn hold(&self, _idle: bool) -> Option<String> {
        None
    }

    pub(crate) async fn unless_lapsed<T>(
        &self,
        _: &dyn Platform,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        Some(work.await)
    }

    /// A program that is interrupted sends its report when it runs again.
    pub(crate) fn is_withdrawn(&self) -> bool {
        false
    }

    pub(crate) async fn heard(&self) {}

    pub(crate) async fn take_turn(&self) -> bool {
        true
    }

    pub(crate) fn has_turn(&self) -> bool {
        true
    }

    /// Another process may have the same state folder.
    pub(crate) fn is_alone(&self) -> bool {
        false
    }
}
