//! An invertible Bloom lookup table (Goodrich and Mitzenmacher 2011) in the lanes of a vector.
//!
//! It is linear: the sum of clients' tables holds the union of their keys, and for each key the sum
//! of its values. Its size follows that union, and not the space that keys come from.
//!
//! A key is added to one cell in each quarter of the table. A cell's lanes are a count, the limbs of
//! the key followed by its checksum, and the values. Limbs leave room for a whole cohort's copies,
//! so a cell that holds only one key gives it back when divided by its count.

use crate::Digest;
use crate::vector::Width;

const PARTS: usize = 4;
/// The checksum also fills what is left of the last limb. It only has to make a false key rare:
/// that leaves other cells unbalanced, so the sum stalls and is never misread.
const LEAST_CHECKSUM_BITS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Iblt {
    /// Public, and new for each cohort, so that keys which collide once do not collide again.
    pub seed: [u8; 16],
    /// How many distinct keys the sum is sized for. That many stall once in a thousand times or less.
    pub capacity: u32,
    pub key_bytes: usize,
    /// Lanes of values for each key. There may be none.
    pub values: usize,
    /// Of 32 or 64 bits.
    pub width: Width,
    /// How many tables may be summed, each with a key once at most.
    pub clients: u32,
}

impl Iblt {
    /// Peeling needs 1.295 cells a key in the limit. The rest is for chance, which rules few keys.
    fn cells(self) -> usize {
        // No table is that large, and the count must fit a 32-bit `usize`.
        let keys = u64::from(self.capacity.min(1 << 31));
        (keys * 13 / 10 + 4 * keys.isqrt() + 32).next_multiple_of(PARTS as u64) as usize
    }

    fn limb_bits(self) -> usize {
        usize::from(self.width.bits()) - self.clients.max(2).next_power_of_two().ilog2() as usize
    }

    fn limbs(self) -> usize {
        (8 * self.key_bytes + LEAST_CHECKSUM_BITS).div_ceil(self.limb_bits())
    }

    fn cell_lanes(self) -> usize {
        1 + self.limbs() + self.values
    }

    /// Its length. Whoever takes the sizes from outside limits this before allocating.
    pub fn lanes(self) -> u64 {
        (self.cells() as u64).saturating_mul(self.cell_lanes() as u64)
    }

    /// A key's cells, and what one copy of it adds to their lanes before the values.
    fn locate(self, key: &[u8]) -> ([usize; PARTS], Vec<i64>) {
        let Digest(hash) = Digest::of_parts("covey iblt", &[&self.seed, key]);
        let part = self.cells() / PARTS;
        let cells = std::array::from_fn(|i| {
            let word = u64::from(u32::from_le_bytes(hash.as_chunks().0[i]));
            i * part + ((word * part as u64) >> 32) as usize
        });
        let (bytes, bits) = ([key, &hash[4 * PARTS..]].concat(), self.limb_bits());
        let mut head = vec![0; 1 + self.limbs()];
        head[0] = 1;
        for bit in 0..self.limbs() * bits {
            head[1 + bit / bits] |= i64::from(bytes[bit / 8] >> (bit % 8) & 1) << (bit % bits);
        }
        (cells, head)
    }

    /// Adds a key of `key_bytes` to `lanes`, which has [`Self::lanes`]. A lane wraps, but the sum of
    /// one key's values must fit: [`Width::bound`] sees to that.
    pub fn insert(self, lanes: &mut [i64], key: &[u8], values: &[i64]) {
        let (cells, head) = self.locate(key);
        for cell in cells {
            let cell = &mut lanes[cell * self.cell_lanes()..][..self.cell_lanes()];
            for (lane, &added) in cell.iter_mut().zip(head.iter().chain(values)) {
                *lane = lane.wrapping_add(added);
            }
        }
    }
}

/// One key of a sum.
#[cfg(feature = "server")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: Vec<u8>,
    /// How many of the tables held it.
    pub clients: u32,
    pub values: Vec<i64>,
}

/// The sum holds too many keys, or is not a sum of tables.
#[cfg(feature = "server")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stalled {
    /// About how many distinct keys it holds. A client can make this anything.
    pub keys: u32,
}

#[cfg(feature = "server")]
impl Iblt {
    /// Every key of a sum, in ascending order of its bytes, or none. The lanes may hold anything.
    pub fn peel(self, mut lanes: Vec<i64>) -> Result<Vec<Entry>, Stalled> {
        let size = self.cell_lanes();
        lanes.resize(self.cells() * size, 0);
        lanes.iter_mut().for_each(|lane| *lane = self.wrap(*lane));
        let stalled = Stalled { keys: self.estimate(&lanes) };

        let (mut entries, mut queue) = (Vec::new(), Vec::from_iter(0..self.cells()));
        // Each key of a true sum empties a cell for good.
        while entries.len() < self.cells()
            && let Some(cell) = queue.pop()
        {
            let Some((entry, cells)) = self.lone_key(cell, &lanes[cell * size..][..size]) else {
                continue;
            };
            let lone = lanes[cell * size..][..size].to_vec();
            for cell in cells {
                for (lane, taken) in lanes[cell * size..].iter_mut().zip(&lone) {
                    *lane = self.wrap(lane.wrapping_sub(*taken));
                }
            }
            queue.extend(cells);
            entries.push(entry);
        }
        entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let is_whole = lanes.iter().all(|&lane| lane == 0)
            && entries.windows(2).all(|pair| pair[0].key != pair[1].key);
        is_whole.then_some(entries).ok_or(stalled)
    }

    fn wrap(self, lane: i64) -> i64 {
        let spare = 64 - self.width.bits();
        lane << spare >> spare
    }

    /// What a cell holds, and that key's cells, if it holds one key.
    fn lone_key(self, cell: usize, lanes: &[i64]) -> Option<(Entry, [usize; PARTS])> {
        let clients = u32::try_from(lanes[0]).ok().filter(|n| (1..=self.clients).contains(n))?;
        let (found, values) = lanes.split_at(1 + self.limbs());
        let (mask, bits) = (u64::MAX >> (64 - self.width.bits()), self.limb_bits());
        let sums = found.iter().map(|&lane| lane as u64 & mask);
        let exact = |sum: u64| sum.is_multiple_of(clients.into()).then(|| sum / u64::from(clients));
        let one: Vec<i64> = sums.map(|sum| Some(exact(sum)? as i64)).collect::<Option<_>>()?;
        let mut key = vec![0; self.key_bytes];
        for bit in 0..8 * self.key_bytes {
            key[bit / 8] |= ((one[1 + bit / bits] >> (bit % bits) & 1) as u8) << (bit % 8);
        }
        let (cells, head) = self.locate(&key);
        (head == one && cells.contains(&cell))
            .then(|| (Entry { key, clients, values: values.into() }, cells))
    }

    /// From the share of empty cells while that says enough, and else the keys with their repeats.
    fn estimate(self, lanes: &[i64]) -> u32 {
        const ENOUGH_EMPTY: usize = 16;
        let counts = || lanes.iter().step_by(self.cell_lanes());
        let copies = counts().map(|&count| count.max(0) as f64).sum::<f64>() / PARTS as f64;
        let (empty, cells) = (counts().filter(|&&count| count == 0).count(), self.cells() as f64);
        let distinct = (cells / empty as f64).ln() * cells / PARTS as f64;
        (if empty < ENOUGH_EMPTY { copies } else { distinct.min(copies) }) as u32
    }
}
