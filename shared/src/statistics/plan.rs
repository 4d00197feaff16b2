//! What a client is asked to report, and how its totals become lanes.

use std::time::Duration;

use rand::Rng;
use serde::{Deserialize, Serialize};

use crate::encoding::{Contribution, Encoding};
use crate::helper_key::HelperKey;
use crate::iblt::Iblt;
use crate::ids::doubles;
use crate::policy::{CohortSizes, Offer};
use crate::privacy::{DpGuarantee, Noise};
use crate::secagg::MAX_CLIENTS;
use crate::vector::{Layout, Vector, Width};
use crate::{CohortId, Digest};

pub const MAX_STRINGS: u32 = 50_000;
pub const MAX_STRING_BYTES: u32 = 256;
/// Before a string's text, its key says which field and group it is counted in.
pub const GROUP_BYTES: usize = 4;

/// What an admitted client is to report.
#[derive(Clone, Debug, PartialEq)]
pub struct StatisticsPlan {
    pub window: u32,
    /// A [`StatisticsQuery`](super::StatisticsQuery) as JSON.
    pub query: String,
    pub strings: Strings,
    /// How often to check in again while reading, to keep the place.
    pub heartbeat: Duration,
    pub privacy: Option<DpGuarantee>,
    pub sizes: Option<CohortSizes>,
    /// With one, the client reports to a batch.
    pub helper: Option<HelperKey>,
}

/// The capacity of a cohort's sum for strings that nobody declared. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strings {
    pub capacity: u32,
    /// Of the longest.
    pub bytes: u32,
}

impl Strings {
    pub(crate) fn is_valid(self) -> bool {
        self.capacity <= MAX_STRINGS && self.bytes <= MAX_STRING_BYTES
    }

    /// Its one value is how often the string occurs.
    pub fn table(self, cohort: CohortId) -> Option<Iblt> {
        (self.capacity > 0).then_some(Iblt {
            seed: cohort.0,
            capacity: self.capacity,
            key_bytes: GROUP_BYTES + self.bytes as usize,
            values: 1,
            width: Width::Bits64,
            clients: MAX_CLIENTS,
        })
    }

    /// Of a sum without noise: that many lanes of `numbers`, and then the table.
    pub fn layout(self, numbers: usize) -> Layout {
        let table = self.table(CohortId([0; 16])).map_or(0, Iblt::lanes);
        Layout { width: Width::Bits64, values: numbers + table as usize, totals: 0 }
    }
}

/// One client's totals.
pub struct Answers {
    /// Whole lanes, or in a plan with noise, values that are yet to be clipped.
    pub numbers: Vec<f64>,
    /// The keys of its strings end to end, and how often it has each.
    pub keys: Vec<u8>,
    pub counts: Vec<f64>,
}

impl StatisticsPlan {
    pub fn offer(&self) -> Offer {
        let has_strings = self.strings.capacity > 0;
        let Self { helper, privacy, sizes, .. } = *self;
        Offer { helper, privacy, sizes, has_strings, is_report: true, ..Offer::default() }
    }

    /// The hash of all but the heartbeat, which a batch's terms bind.
    pub fn digest(&self) -> Digest {
        let Self { window, query, strings, heartbeat: _, privacy, sizes, helper } = self;
        Digest::of_parts(
            "covey statistics plan",
            &[
                &doubles(Some([*window, strings.capacity, strings.bytes].map(f64::from))),
                query.as_bytes(),
                &doubles(privacy.map(DpGuarantee::numbers)),
                &doubles(sizes.map(CohortSizes::numbers)),
                helper.as_ref().map_or(&[], |key| &key.0),
            ],
        )
    }

    /// Names what a cohort sums. Clients that disagree on any of it derive different keys.
    pub fn binding(&self, task: &str, noised: Option<Encoding>) -> Digest {
        let Strings { capacity, bytes } = self.strings;
        let sizes = [self.window, capacity, bytes].map(u32::to_le_bytes);
        let parts = [task.as_bytes(), self.query.as_bytes(), sizes.as_flattened()];
        let binding = Digest::of_parts("covey report", &parts);
        noised.map_or(binding, |encoding| encoding.binding(task, self.window, binding, binding))
    }

    /// `None` if the cohort's encoding is not for these answers. With one, they are clipped and
    /// noised as an update is, so the guarantee holds whatever the query asked for.
    pub fn encode<R: Rng>(
        &self,
        Answers { numbers, keys, counts }: &Answers,
        cohort: CohortId,
        noised: Option<Encoding>,
        draw: fn(Noise, &mut R) -> i64,
        rng: &mut R,
    ) -> Option<Vector> {
        if let Some(encoding) = noised {
            let values = numbers.iter().map(|&number| number as f32).collect();
            let values = Contribution::new(values, 1, None, None, None).ok()?;
            let fits = encoding.noise().is_some() && encoding.suits(&values);
            return fits.then(|| encoding.encode_noised(&values, draw, rng));
        }
        let layout = self.strings.layout(numbers.len());
        let mut lanes = vec![0; layout.values];
        lanes.iter_mut().zip(numbers).for_each(|(lane, &number)| *lane = number as i64);
        if let Some(table) = self.strings.table(cohort) {
            for (key, &count) in keys.chunks_exact(table.key_bytes).zip(counts) {
                table.insert(&mut lanes[numbers.len()..], key, &[count as i64]);
            }
        }
        Some(Vector::new(layout, lanes.iter().copied(), &[]))
    }
}
