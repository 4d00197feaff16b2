//! The range of values that a tensor of integers can have.

use super::IntFunc;
use crate::limits;

/// The least and the greatest value that an integer can have.
#[derive(Clone, Copy, PartialEq)]
pub struct Bounds(pub f64, pub f64);

impl Bounds {
    pub const BOOLEAN: Self = Self(0.0, 1.0);
    pub(super) const ANY: Self = Self(i64::MIN as f64, i64::MAX as f64);
    pub(super) const ZERO: Self = Self(0.0, 0.0);

    pub fn size(self) -> f64 {
        self.1.max(-self.0)
    }

    pub(super) fn fit_floats(self) -> bool {
        self.size() <= limits::WHOLE as f64
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    pub(super) fn after(self, func: IntFunc, b: Self) -> Self {
        let around_zero = |size: f64| Self(-size, size);
        let times = |x: f64| Self(x * b.0, x * b.1).or(Self(x * b.1, x * b.0));
        let bounds = match func {
            IntFunc::Add => Self(self.0 + b.0, self.1 + b.1),
            IntFunc::Sub => Self(self.0 - b.1, self.1 - b.0),
            IntFunc::Mul => times(self.0).or(times(self.1)),
            IntFunc::Div => around_zero(self.size() / b.0.max(1.0)),
            IntFunc::Mod if b.0 > 0.0 => Self(0.0, b.1 - 1.0),
            IntFunc::Rem | IntFunc::Mod => around_zero(b.size()),
            IntFunc::Pow => Self::ANY,
            IntFunc::Max => return Self(self.0.max(b.0), self.1.max(b.1)),
            IntFunc::Min => return Self(self.0.min(b.0), self.1.min(b.1)),
            IntFunc::Compare => around_zero(1.0),
        };
        // What may overflow may wrap around to anything. The margin is for the bounds' own rounding.
        if bounds.size() < Self::ANY.1 / 2.0 { bounds } else { Self::ANY }
    }
}
