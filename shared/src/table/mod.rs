//! Embedding tables as they are stored and downloaded: a manifest for each version, which names
//! shards of rows. docs/protocol.md gives the bytes.

mod initializer;

pub use initializer::Initializer;

use crate::Digest;

/// The most that a client downloads, unless it may fetch by shard.
pub const MOST_WHOLE_BYTES: u64 = 512 << 20;
/// The most tables in a task.
pub const MAX_TABLES: usize = 8;
/// The most values in a row.
pub const MAX_DIM: usize = 4096;

/// A task's tables at one version, in the order in which its graph lists them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manifest(pub Vec<Table>);

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub dim: usize,
    pub initializer: Initializer,
    /// By ascending key. Each has the rows up to the next one's first.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    /// Its least key.
    pub first: u64,
    pub rows: u32,
    /// Of a blob with the keys in ascending order, and then their rows.
    pub digest: Digest,
}

impl Table {
    /// The shard that has the key if any has, and that would take it.
    pub fn shard_of(&self, key: u64) -> usize {
        self.shards.partition_point(|shard| shard.first <= key).saturating_sub(1)
    }

    pub fn rows(&self) -> u64 {
        self.shards.iter().map(|shard| u64::from(shard.rows)).sum()
    }

    /// Of all its shards.
    pub fn bytes(&self) -> u64 {
        self.rows().saturating_mul(self.row_bytes() as u64)
    }

    pub fn row_bytes(&self) -> usize {
        size_of::<u64>() + self.dim * size_of::<f32>()
    }

    /// Fills `row` from the blob of the key's shard, or else from the initializer. Returns whether
    /// it was stored.
    pub fn look_up(&self, blob: &[u8], key: u64, row: &mut [f32]) -> bool {
        let (keys, values) = blob.split_at(blob.len() / self.row_bytes() * size_of::<u64>());
        let found = keys.as_chunks().0.binary_search_by_key(&key, |&key| u64::from_le_bytes(key));
        match found {
            Ok(at) => {
                let stored = &values.as_chunks().0[at * self.dim..];
                row.iter_mut().zip(stored).for_each(|(to, &from)| *to = f32::from_le_bytes(from));
            }
            Err(_) => self.initializer.fill(key, row),
        }
        found.is_ok()
    }
}

impl Manifest {
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            let (&taken, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(taken)
        }
        let (bytes, mut tables) = (&mut bytes, Vec::new());
        while !bytes.is_empty() {
            let dim = u32::from_le_bytes(take(bytes)?) as usize;
            let initializer = Initializer {
                is_normal: take(bytes).filter(|&[kind]| kind < 2)? == [1],
                scale: f32::from_le_bytes(take(bytes)?),
                seed: u64::from_le_bytes(take(bytes)?),
            };
            let mut shards = Vec::new();
            for _ in 0..u32::from_le_bytes(take(bytes)?) {
                shards.push(Shard {
                    first: u64::from_le_bytes(take(bytes)?),
                    rows: u32::from_le_bytes(take(bytes)?),
                    digest: Digest(take(bytes)?),
                });
            }
            if !(1..=MAX_DIM).contains(&dim) || tables.len() == MAX_TABLES {
                return None;
            }
            tables.push(Table { dim, initializer, shards });
        }
        Some(Self(tables))
    }

    #[cfg(feature = "server")]
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for Table { dim, initializer, shards } in &self.0 {
            bytes.extend((*dim as u32).to_le_bytes());
            bytes.push(initializer.is_normal.into());
            bytes.extend(initializer.scale.to_le_bytes());
            bytes.extend(initializer.seed.to_le_bytes());
            bytes.extend((shards.len() as u32).to_le_bytes());
            for shard in shards {
                bytes.extend(shard.first.to_le_bytes());
                bytes.extend(shard.rows.to_le_bytes());
                bytes.extend(shard.digest.0);
            }
        }
        bytes
    }
}

/// What a table is called, whether the task file names its module or its parameter.
pub fn short_name(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

/// A key as people write it. A negative one, as an int64 tensor shows it, has the same 64 bits.
pub fn parse_key(text: &str) -> Option<u64> {
    let text = text.trim();
    match text.strip_prefix('-') {
        Some(digits) => digits.parse().ok().filter(|&size| size <= 1 << 63).map(u64::wrapping_neg),
        None => text.parse().ok(),
    }
}
