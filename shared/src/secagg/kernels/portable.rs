//! A set of kernels, and the one that every processor can run.

use crate::secagg::mask::Mask;
use crate::vector::{Segment, Sign, Width, combine};

#[derive(Clone, Copy)]
pub struct Kernels {
    pub name: &'static str,
    /// Adds the second slice to the first, lane by lane.
    pub add: fn(&mut [u8], &[u8], Width),
    pub(super) mask: fn(&Mask, &mut Segment<'_>),
}

pub const PORTABLE: Kernels = Kernels {
    name: "portable",
    add: |target, source, width| combine(target, source, width, Sign::Plus),
    mask: Mask::apply,
};
