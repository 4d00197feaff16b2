//! The vectors of wrapping integers that a cohort sums.
//!
//! A vector holds the values, padded to a whole AES block, then the 64-bit totals, then at least 64
//! zero bits up to the end of a block. All lanes are little-endian. Those are also its wire bytes,
//! except that a narrow ring's values are bit-packed.
//!
//! It is a crate of its own so that the wasm module can have it built for speed.

mod hadamard;

use std::borrow::Cow;
use std::ops::RangeInclusive;

pub use hadamard::hadamard;
use zeroize::Zeroizing;

/// The size of an AES block. Both segments of a vector begin and end on one.
pub const BLOCK: usize = 16;

/// The width of a lane. Sums wrap at this many bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Lanes of 16 bits, of which only this many low ones count and are sent.
    Narrow(u8),
    Bits32,
    Bits64,
}

impl Width {
    pub const NARROW: RangeInclusive<u8> = 4..=16;

    pub fn from_bits(bits: u8) -> Option<Self> {
        match bits {
            32 => Some(Self::Bits32),
            64 => Some(Self::Bits64),
            _ => Self::NARROW.contains(&bits).then_some(Self::Narrow(bits)),
        }
    }

    pub fn bits(self) -> u8 {
        match self {
            Self::Narrow(bits) => bits,
            Self::Bits32 => 32,
            Self::Bits64 => 64,
        }
    }

    pub fn is_narrow(self) -> bool {
        matches!(self, Self::Narrow(_))
    }

    fn bytes(self) -> usize {
        usize::from(self.bits().max(16) / 8)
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
        (Width::Narrow(_), Sign::Plus) => lanes!(u16, wrapping_add),
        (Width::Narrow(_), Sign::Minus) => lanes!(u16, wrapping_sub),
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

    fn tail_bytes(self) -> usize {
        ((self.totals + 1) * 8).next_multiple_of(BLOCK)
    }

    /// In memory, which is also how much keystream a mask takes.
    pub fn bytes(self) -> usize {
        self.value_bytes() + self.tail_bytes()
    }

    pub fn upload_bytes(self) -> usize {
        match self.width {
            Width::Narrow(bits) => {
                (self.values * usize::from(bits)).div_ceil(8) + self.tail_bytes()
            }
            _ => self.bytes(),
        }
    }

    /// The lanes of an upload, which must have [`Self::upload_bytes`].
    pub fn unpack(self, upload: &[u8]) -> Cow<'_, [u8]> {
        let Width::Narrow(bits) = self.width else { return upload.into() };
        let (packed, tail) = upload.split_at(upload.len() - self.tail_bytes());
        let mut bytes = vec![0; self.value_bytes()];
        for (lanes, run) in bytes.chunks_mut(BLOCK).zip(packed.chunks(bits.into())) {
            let mut word = [0; BLOCK];
            word[..run.len()].copy_from_slice(run);
            let word = u128::from_le_bytes(word);
            fill(lanes, (0..8).map(|i| ((word >> (i * bits)) as u16).to_le_bytes()));
        }
        bytes.extend(tail);
        bytes.into()
    }
}

/// A run of lanes of one width.
pub struct Segment<'a> {
    /// Where the run begins in its vector, and so in the keystream: a multiple of [`BLOCK`].
    pub offset: usize,
    pub width: Width,
    pub bytes: &'a mut [u8],
}

impl Segment<'_> {
    /// Never inlined, so that it stays vectorized under a caller that is built for size.
    #[inline(never)]
    pub fn combine(&mut self, source: &[u8], sign: Sign) {
        combine(self.bytes, source, self.width, sign);
    }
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
            Width::Narrow(_) => fill(head, values.map(|value| (value as i16).to_le_bytes())),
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

    /// As it is sent. Eight narrow lanes pack into as many bytes as each has bits, lowest first.
    pub fn into_bytes(mut self) -> Vec<u8> {
        let Width::Narrow(bits) = self.layout.width else { return std::mem::take(&mut self.bytes) };
        let (head, tail) = self.bytes.split_at(self.layout.value_bytes());
        let mut packed = Vec::with_capacity(self.layout.upload_bytes() + BLOCK);
        for lanes in head.chunks(BLOCK) {
            let low = |lane: &[u8; 2]| u128::from(u16::from_le_bytes(*lane)) & ((1 << bits) - 1);
            let word =
                lanes.as_chunks().0.iter().rev().fold(0, |word, lane| word << bits | low(lane));
            packed.extend(&word.to_le_bytes()[..bits.into()]);
        }
        packed.truncate(self.layout.upload_bytes() - tail.len());
        packed.extend(tail);
        packed
    }
}

fn fill<const N: usize>(bytes: &mut [u8], words: impl Iterator<Item = [u8; N]>) {
    for (lane, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *lane = word;
    }
}

fn read(bytes: &[u8], width: Width) -> impl Iterator<Item = i64> {
    bytes.chunks_exact(width.bytes()).map(move |lane| match *lane {
        [a, b] => (i16::from_le_bytes([a, b]) << (16 - width.bits()) >> (16 - width.bits())).into(),
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
        _ => i64::from_le_bytes(lane.try_into().expect("a lane has 4 or 8 bytes")),
    })
}
