//! Updates to embedding tables. Each table's rows go into an [`Iblt`] after the dense values, so an
//! input has the same length whichever rows its client touched, and however many.

use rand::Rng;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::update::peak;
use super::{Contribution, Encoding};
use crate::Digest;
use crate::iblt::Iblt;
use crate::table::{MAX_DIM, MAX_TABLES};
use crate::vector::{Vector, Width};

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

/// What a client's training changed in one table. Each key is there once.
pub struct Rows {
    pub dim: usize,
    pub keys: Zeroizing<Vec<u64>>,
    pub values: Zeroizing<Vec<f32>>,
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

impl Encoding {
    /// Rows go with neither compression nor noise, which both have a sketch.
    pub fn with_tables(self, sparse: Sparse) -> Option<Self> {
        let fits = |iblt: Iblt| iblt.values <= MAX_DIM && iblt.lanes() <= MAX_LANES;
        let is_valid = self.sketch.is_none()
            && sparse.capacity.clients <= crate::secagg::MAX_CLIENTS
            && sparse.iblts(self.width).all(fits);
        is_valid.then_some(Self { sparse: Some(sparse), ..self })
    }

    pub fn sparse(self) -> Option<Sparse> {
        self.sparse
    }

    /// One for each table. Their lanes follow the dense values, in this order.
    pub fn iblts(self) -> Vec<Iblt> {
        self.sparse.map_or(Vec::new(), |sparse| sparse.iblts(self.width).collect())
    }

    /// Rows share the weight and the range of the dense values.
    pub(super) fn encode_sparse(
        self,
        contribution: &Contribution,
        clients: u32,
        rng: &mut impl Rng,
    ) -> Vector {
        let Contribution { update, rows, .. } = contribution;
        let largest = rows.iter().fold(peak(update), |all, rows| all.max(peak(&rows.values)));
        let (weight, totals) = self.weigh(contribution, self.range / largest, clients);
        // At its full size from the start, so that no copy is left unwiped.
        let mut lanes = Zeroizing::new(Vec::with_capacity(self.layout().values));
        lanes.extend(self.lanes(update, weight, clients, rng));
        for (iblt, rows) in self.iblts().into_iter().zip(rows) {
            let start = lanes.len();
            lanes.resize(start + iblt.lanes() as usize, 0);
            let values =
                Zeroizing::new(Vec::from_iter(self.lanes(&rows.values, weight, clients, rng)));
            for (key, values) in rows.keys.iter().zip(values.chunks(rows.dim)) {
                iblt.insert(&mut lanes[start..], &key.to_le_bytes(), values);
            }
        }
        Vector::new(self.layout(), lanes.iter().copied(), &totals)
    }
}
