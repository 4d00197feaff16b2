//! Updates to embedding tables. Each table's rows go into an [`Iblt`] after the dense values, so an
//! input has the same length whichever rows its client touched, and however many.

use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::iblt::Iblt;
use crate::table::MAX_TABLES;
use crate::vector::Width;

/// The most lanes that one table takes in an upload.
pub(super) const MAX_LANES: u64 = 1 << 24;

/// How many distinct keys a cohort has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Capacity {
    pub clients: u32,
    /// By table, with zeros after the last.
    pub dims: [u32; MAX_TABLES],
    pub keys: [u32; MAX_TABLES],
}

/// The part of an encoding that holds rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sparse {
    /// Public, and new for each cohort.
    pub seed: [u8; 16],
    pub capacity: Capacity,
}

impl Sparse {
    pub(super) fn iblts(self, width: Width) -> impl Iterator<Item = Iblt> {
        let Self { seed, capacity: Capacity { clients, dims, keys } } = self;
        (0..MAX_TABLES).take_while(move |&table| dims[table] > 0).map(move |table| {
            let (capacity, values) = (keys[table], dims[table] as usize);
            Iblt { seed, capacity, key_bytes: size_of::<u64>(), values, width, clients }
        })
    }

    pub(super) fn bind(self, binding: Digest) -> Digest {
        let Capacity { clients, dims, keys } = self.capacity;
        let [dims, keys] = [dims, keys].map(|numbers| numbers.map(u32::to_le_bytes));
        let clients = clients.to_le_bytes();
        let parts =
            [&binding.0, &self.seed[..], &clients, dims.as_flattened(), keys.as_flattened()];
        Digest::of_parts("covey tables", &parts)
    }
}
