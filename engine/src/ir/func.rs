//! The elementwise functions that the back ends implement.

/// A function of `a`, or of `a` and `b`. `map.wgsl` switches on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Func {
    Copy = 0,
    Neg = 1,
    Abs = 2,
    Sign = 3,
    Relu = 4,
    Sigmoid = 5,
    Tanh = 6,
    Exp = 7,
    Log = 8,
    Sqrt = 9,
    Erf = 10,
    Add = 11,
    Sub = 12,
    Mul = 13,
    Div = 14,
    Pow = 15,
    /// 0 where `b` is at most 0, else `a`: the gradient of Relu.
    Gate = 16,
}

impl Func {
    /// The definition, for constant folding and the CPU. NaN in `a` gives NaN.
    #[inline(always)]
    pub fn apply(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Neg => -a,
            Self::Abs => a.abs(),
            Self::Sign if a == 0.0 => 0.0,
            Self::Sign => a.signum(),
            Self::Relu if a < 0.0 => 0.0,
            Self::Gate if b <= 0.0 => 0.0,
            Self::Copy | Self::Relu | Self::Gate => a,
            Self::Sigmoid => 1.0 / (1.0 + (-a).exp()),
            Self::Tanh => a.tanh(),
            Self::Exp => a.exp(),
            Self::Log => a.ln(),
            Self::Sqrt => a.sqrt(),
            Self::Erf => libm::erff(a),
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
        }
    }
}
