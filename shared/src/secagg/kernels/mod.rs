//! The loops that sum uploads and apply masks, in the best form that this processor has.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod fused;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

#[cfg(feature = "server")]
use rayon::prelude::*;

pub use self::portable::Kernels;
use self::portable::PORTABLE;
use super::mask::Mask;
use crate::vector::Vector;

/// A thread takes this much of the vector through all masks, while it stays in that core's cache.
const RANGE_BYTES: usize = 64 * 1024;

impl Kernels {
    /// Those that this processor can run, fastest first.
    pub fn available() -> Vec<Self> {
        let mut kernels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        kernels.extend(x86::detect());
        #[cfg(target_arch = "aarch64")]
        kernels.extend(neon::detect());
        kernels.push(PORTABLE);
        kernels
    }

    pub fn best() -> Self {
        static BEST: LazyLock<Kernels> = LazyLock::new(|| Kernels::available()[0]);
        *BEST
    }

    /// For a client, which starts no pool of threads in its program.
    pub fn apply_masks_on_this_thread(self, vector: &mut Vector, masks: &[Mask]) {
        for mut range in vector.segments(RANGE_BYTES) {
            masks.iter().for_each(|mask| (self.mask)(mask, &mut range));
        }
    }

    #[cfg(feature = "server")]
    pub fn apply_masks(self, vector: &mut Vector, masks: &[Mask]) {
        self.apply_masks_with(vector, masks, |work| work());
    }

    /// `run` is given each range's work on the thread that is to do it, so that it can time it.
    #[cfg(feature = "server")]
    pub fn apply_masks_with(
        self,
        vector: &mut Vector,
        masks: &[Mask],
        run: impl Fn(&mut dyn FnMut()) + Sync,
    ) {
        let mut ranges: Vec<_> = vector.segments(RANGE_BYTES).collect();
        ranges.par_iter_mut().for_each(|range| {
            run(&mut || masks.iter().for_each(|mask| (self.mask)(mask, range)));
        });
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::vector::{BLOCK, Layout, Segment, Sign, Width};

    #[test]
    fn every_kernel_matches_the_aes_crate() {
        let rng = &mut StdRng::seed_from_u64(7);
        for kernels in Kernels::available() {
            println!("checking {}", kernels.name);
            for blocks in (0..70).chain([257, 1000]) {
                let width =
                    [Width::Narrow(16), Width::Bits32, Width::Bits64][rng.random_range(0..3)];
                let sign = if rng.random() { Sign::Plus } else { Sign::Minus };
                let mask = Mask { key: rng.random::<[u8; 16]>().into(), sign };
                // The counter is about to carry into a higher byte.
                let offset =
                    BLOCK * ((1 << (8 * rng.random_range(1..4))) - rng.random_range(0..20));
                let start: Vec<u8> = (0..blocks * BLOCK).map(|_| rng.random()).collect();
                let run = |kernels: Kernels| {
                    let mut bytes = start.clone();
                    (kernels.mask)(&mask, &mut Segment { offset, width, bytes: &mut bytes });
                    (kernels.add)(&mut bytes, &start, width);
                    bytes
                };
                assert_eq!(run(kernels), run(PORTABLE), "{} on {blocks} blocks", kernels.name);
            }
        }
    }

    #[test]
    fn ranges_continue_one_keystream() {
        let layout = Layout { width: Width::Bits32, values: 50_001, totals: 3 };
        let mut vector = Vector::new(layout, 0..50_001, &[1, 2, 3]);
        for apply in [Kernels::apply_masks, Kernels::apply_masks_on_this_thread] {
            let mask = Mask { key: [9; 16].into(), sign: Sign::Plus };
            vector.segments(1 << 30).for_each(|mut whole| mask.apply(&mut whole));
            assert!(!vector.ends_with_zeros());
            apply(Kernels::best(), &mut vector, &[mask.inverse()]);
            assert!(
                vector.values().eq(0..50_001)
                    && vector.totals().eq([1, 2, 3])
                    && vector.ends_with_zeros()
            );
        }
    }
}
