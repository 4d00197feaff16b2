//! A generator that gives the bytes that a vector lists.

use std::convert::Infallible;

use rand::rand_core::{TryCryptoRng, TryRng, utils};

/// A draw of zero rounds up.
pub fn rounding_up() -> Script<impl Iterator<Item = u8>> {
    Script(std::iter::repeat(0))
}

/// Stands in for the system's generator, and gives these bytes.
pub struct Script<I>(pub I);

impl<I: Iterator<Item = u8>> TryRng for Script<I> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        utils::next_word_via_fill(self)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        utils::next_word_via_fill(self)
    }

    fn try_fill_bytes(&mut self, target: &mut [u8]) -> Result<(), Infallible> {
        target.fill_with(|| self.0.next().expect("the vector has no more secrets"));
        Ok(())
    }
}

impl<I: Iterator<Item = u8>> TryCryptoRng for Script<I> {}
