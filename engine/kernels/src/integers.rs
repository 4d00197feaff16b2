//! Exact arithmetic on 64-bit integers, each of which is held in three floats.

/// Running totals along the middle axis of integers `[outer, len, inner]`, of which the last `kept`
/// are written. Both tensors come as their three [parts](split), one after another.
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub func: IntFunc,
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
    pub kept: usize,
}

/// A function of two integers, as PyTorch defines it. `integers.wgsl` switches on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntFunc {
    Add = 0,
    Sub = 1,
    Mul = 2,
    /// Rounds towards 0.
    Div = 3,
    /// The remainder with the sign of the dividend.
    Rem = 4,
    /// The remainder with the sign of the divisor.
    Mod = 5,
    Pow = 6,
    Max = 7,
    Min = 8,
    /// The sign of `a - b`.
    Compare = 9,
}

impl IntFunc {
    /// An overflow wraps around. Dividing by 0 gives `None`.
    #[inline(never)]
    pub fn apply(self, a: i64, b: i64) -> Option<i64> {
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div | Self::Rem | Self::Mod if b == 0 => return None,
            Self::Div => a.wrapping_div(b),
            Self::Rem | Self::Mod => {
                let left = a.wrapping_rem(b);
                if self == Self::Mod && left != 0 && (left ^ b) < 0 { left + b } else { left }
            }
            Self::Pow if b < 0 && !(a == 1 || a == -1) => 0,
            Self::Pow => {
                let (mut power, mut base, mut bits) = (1i64, a, b as u64);
                while bits != 0 {
                    power = power.wrapping_mul(if bits & 1 == 1 { base } else { 1 });
                    (base, bits) = (base.wrapping_mul(base), bits >> 1);
                }
                power
            }
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Compare => a.cmp(&b) as i64,
        })
    }
}

/// The bits in the last of an integer's parts.
const LOW: u32 = 20;

/// Drops the fraction. As on x86, a float that is out of range gives the least integer.
pub fn truncate(x: f32) -> i64 {
    if x < i64::MAX as f32 { x as i64 } else { i64::MIN }
}

/// The nearest float, and the high and the low half of what that leaves. So a float that is whole
/// needs only two zeros to be the parts of an integer.
#[inline(never)]
pub fn split(value: i64) -> [f32; 3] {
    let nearest = value as f32;
    let rest = value.wrapping_sub(truncate(nearest));
    [nearest, (rest >> LOW) as f32, (rest & ((1 << LOW) - 1)) as f32]
}

/// Undoes [`split`]. NaN marks what has no value, such as a quotient by 0.
#[inline(never)]
pub fn join([nearest, high, low]: [f32; 3]) -> Option<i64> {
    let rest = (i64::from(high as i32) << LOW) + i64::from(low as i32);
    (!nearest.is_nan()).then(|| truncate(nearest).wrapping_add(rest))
}

pub(crate) fn scan(&Scan { func, outer, len, inner, kept }: &Scan, a: &[f32], out: &mut [f32]) {
    for line in 0..outer * inner {
        let place = |part: usize, len: usize, entry: usize| {
            ((part * outer + line / inner) * len + entry) * inner + line % inner
        };
        let mut total = None;
        for entry in 0..len {
            let next = join([0, 1, 2].map(|part| a[place(part, len, entry)]));
            let both = total.zip(next);
            total = if entry == 0 { next } else { both.and_then(|(a, b)| func.apply(a, b)) };
            if let Some(entry) = (entry + kept).checked_sub(len) {
                for (part, value) in total.map_or([f32::NAN; 3], split).into_iter().enumerate() {
                    out[place(part, kept, entry)] = value;
                }
            }
        }
    }
}
