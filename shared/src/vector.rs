//! The vectors of wrapping integers that a cohort sums.
//!
//! A vector is its wire bytes: the values, padded to a whole AES block, then the 64-bit totals,
//! then at least 64 zero bits up to the end of a block. All lanes are little-endian.

use zeroize::Zeroizing;

/// The size of an AES block. Both segments of a vector begin and end on one.
pub const BLOCK: usize = 16;

/// The width of a lane. Sums wrap at this many bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Bits32,
    Bits64,
}

impl Width {
    pub fn from_bits(bits: u8) -> Option<Self> {
        [Self::Bits32, Self::Bits64].into_iter().find(|width| width.bits() == bits)
    }

    pub fn bits(self) -> u8 {
        match self {
            Self::Bits32 => 32,
            Self::Bits64 => 64,
        }
    }

    fn bytes(self) -> usize {
        usize::from(self.bits() / 8)
    }

    /// The largest magnitude that each of `clients` may put in a lane without overflowing the sum.
    pub fn bound(self, clients: u32) -> i64 {
        (i64::MAX >> (64 - self.bits())) / i64::from(clients)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Plus,
    Minus,
}

impl Sign {
    pub fn opposite(self) -> Self {
        match self {
            Self::Plus => Self::Minus,
            Self::Minus => Self::Plus,
        }
    }
}

/// Adds `source` to `target`, or subtracts it, lane by lane.
#[inline(always)] // So that a caller compiled for wider registers gets them.
pub fn combine(target: &mut [u8], source: &[u8], width: Width, sign: Sign) {
    macro_rules! lanes {
        ($lane:ty, $operation:ident) => {
            for (a, b) in target.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
                *a =
                    <$lane>::from_le_bytes(*a).$operation(<$lane>::from_le_bytes(*b)).to_le_bytes();
            }
        };
    }
    match (width, sign) {
        (Width::Bits32, Sign::Plus) => lanes!(u32, wrapping_add),
        (Width::Bits32, Sign::Minus) => lanes!(u32, wrapping_sub),
        (Width::Bits64, Sign::Plus) => lanes!(u64, wrapping_add),
        (Width::Bits64, Sign::Minus) => lanes!(u64, wrapping_sub),
    }
}

/// The shape that all of a cohort's vectors have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub width: Width,
    pub values: usize,
    /// Counts and metrics, which need 64 bits however narrow the values are.
    pub totals: usize,
}

impl Layout {
    fn value_bytes(self) -> usize {
        (self.values * self.width.bytes()).next_multiple_of(BLOCK)
    }

    pub fn bytes(self) -> usize {
        self.value_bytes() + ((self.totals + 1) * 8).next_multiple_of(BLOCK)
    }
}

/// A run of lanes of one width.
pub struct Segment<'a> {
    /// Where the run begins in its vector, and so in the keystream: a multiple of [`BLOCK`].
    pub offset: usize,
    pub width: Width,
    pub bytes: &'a mut [u8],
}

/// Before masking it holds a client's update, so it is wiped and has no `Debug`.
pub struct Vector {
    layout: Layout,
    bytes: Zeroizing<Vec<u8>>,
}

impl Vector {
    pub fn zeros(layout: Layout) -> Self {
        Self { layout, bytes: vec![0; layout.bytes()].into() }
    }

    /// Lanes for which no number is given stay zero.
    pub fn new(layout: Layout, values: impl IntoIterator<Item = i64>, totals: &[i64]) -> Self {
        let mut vector = Self::zeros(layout);
        let (head, tail) = vector.bytes.split_at_mut(layout.value_bytes());
        let values = values.into_iter().take(layout.values);
        match layout.width {
            Width::Bits32 => fill(head, values.map(|value| (value as i32).to_le_bytes())),
            Width::Bits64 => fill(head, values.map(i64::to_le_bytes)),
        }
        fill(tail, totals.iter().take(layout.totals).map(|total| total.to_le_bytes()));
        vector
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn values(&self) -> impl Iterator<Item = i64> {
        read(&self.bytes, self.layout.width).take(self.layout.values)
    }

    pub fn totals(&self) -> impl Iterator<Item = i64> {
        self.tail().take(self.layout.totals)
    }

    /// Whether the closing bits are zero, as they are in any input and any correct sum.
    pub fn ends_with_zeros(&self) -> bool {
        self.tail().skip(self.layout.totals).all(|lane| lane == 0)
    }

    fn tail(&self) -> impl Iterator<Item = i64> {
        read(&self.bytes[self.layout.value_bytes()..], Width::Bits64)
    }

    /// Cuts the vector into runs of at most `max_bytes`, which must be a multiple of [`BLOCK`].
    pub fn segments(&mut self, max_bytes: usize) -> impl Iterator<Item = Segment<'_>> {
        let split = self.layout.value_bytes();
        let (head, tail) = self.bytes.split_at_mut(split);
        [(0, self.layout.width, head), (split, Width::Bits64, tail)].into_iter().flat_map(
            move |(start, width, bytes)| {
                let runs = bytes.chunks_mut(max_bytes).enumerate();
                runs.map(move |(i, bytes)| Segment { offset: start + i * max_bytes, width, bytes })
            },
        )
    }

    pub(crate) fn into_bytes(mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }
}

fn fill<const N: usize>(bytes: &mut [u8], words: impl Iterator<Item = [u8; N]>) {
    for (lane, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *lane = word;
    }
}

fn read(bytes: &[u8], width: Width) -> impl Iterator<Item = i64> {
    bytes.chunks_exact(width.bytes()).map(|lane| match *lane {
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
        _ => i64::from_le_bytes(lane.try_into().expect("a lane has 4 or 8 bytes")),
    })
}
