//! The row that a key has before anyone has trained it. Clients and the aggregator each work it out.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Initializer {
    /// Otherwise uniform.
    pub is_normal: bool,
    /// The standard deviation, or the bound on either side of zero.
    pub scale: f32,
    pub seed: u64,
}

/// SplitMix64 (Steele, Lea and Flood 2014).
fn next(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

impl Initializer {
    pub fn fill(self, mut key: u64, row: &mut [f32]) {
        let mut state = self.seed ^ next(&mut key);
        let mut uniform = || (next(&mut state) >> 11) as f64 / (1u64 << 52) as f64 - 1.0;
        for value in row {
            let drawn = loop {
                let x = uniform();
                if !self.is_normal {
                    break x;
                }
                // Marsaglia's polar method.
                let square = x * x + uniform().powi(2);
                if square > 0.0 && square < 1.0 {
                    break x * (-2.0 * square.ln() / square).sqrt();
                }
            };
            *value = drawn as f32 * self.scale;
        }
    }
}
