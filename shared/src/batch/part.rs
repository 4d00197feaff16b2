//! The part of a report that the aggregator passes on to the helper.

use super::{Nonce, SealedSeed};
use crate::vector::{BLOCK, Layout};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub nonce: Nonce,
    pub sealed: SealedSeed,
    /// The masked vector's closing zeros, which hold the mask and nothing of the client's. By them
    /// the helper finds a vector that is not under its seed's mask, before it spoils the sum.
    pub closing: [u8; BLOCK],
}

impl Part {
    pub const LEN: usize = 16 + SealedSeed::LEN + BLOCK;

    /// `None` if `masked` is not the size of an upload of that `layout`.
    pub fn new(nonce: Nonce, sealed: SealedSeed, layout: Layout, masked: &[u8]) -> Option<Self> {
        let last = masked.last_chunk().filter(|_| masked.len() == layout.upload_bytes())?;
        Some(Self { nonce, sealed, closing: closing(layout, *last) })
    }

    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let bytes = [&self.nonce.0[..], &self.sealed.0, &self.closing].concat();
        bytes.try_into().expect("the length is the sum of these")
    }

    /// `None` unless there are [`Self::LEN`] bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (nonce, rest) = bytes.split_first_chunk()?;
        let (sealed, closing) = rest.split_first_chunk()?;
        let closing = closing.try_into().ok()?;
        Some(Self { nonce: Nonce(*nonce), sealed: SealedSeed(*sealed), closing })
    }
}

/// A vector's last block, less the total that may share it: the helper could unmask that.
pub(super) fn closing(layout: Layout, mut last: [u8; BLOCK]) -> [u8; BLOCK] {
    last[..8 * (layout.totals % 2)].fill(0);
    last
}
