//! Which sums a client contributes to: the defaults for its server, and its review of a task.

mod noise;
mod shortfall;

pub use self::shortfall::{SUM_OF_TWO, Shortfall};
use crate::helper_key::HelperKey;
use crate::privacy::{DpGuarantee, DpPolicy, Mechanism};
use crate::secagg::client::{Policy, Violation};
use crate::secagg::{Fraction, smallest_sum};

/// The defaults with a server that is not local.
pub const MAX_EPSILON: f64 = 10.0;
pub const MIN_SUM: u32 = 20;

/// What an app says of its policy. [`Self::resolve`] fills in the rest.
#[derive(Clone, Debug, Default)]
pub struct PolicyOptions {
    /// The keys that are pinned.
    pub helpers: Vec<HelperKey>,
    pub min_clients: Option<u32>,
    pub min_collusion: Option<Fraction>,
    pub max_epsilon: Option<f64>,
    pub max_delta: Option<f64>,
    pub allow_exact: bool,
    pub allow_central: bool,
    pub allow_http: bool,
    pub allow_tables: bool,
    pub allow_shard_fetch: bool,
    pub allow_strings: bool,
}

impl PolicyOptions {
    /// A local server runs on the client's own machine, so the defaults hide nothing from it.
    pub fn resolve(self, is_local: bool) -> Policy {
        let lenient = Policy::default();
        let default_sum = if is_local { lenient.min_clients } else { MIN_SUM };
        let default_epsilon = (!is_local && !self.allow_exact).then_some(MAX_EPSILON);
        let dp_policy = |default: DpPolicy| DpPolicy {
            max_delta: self.max_delta.unwrap_or(default.max_delta),
            allow_central: self.allow_central || self.allow_exact,
            trusts_helper: is_local || !self.helpers.is_empty(),
            is_stated: self.max_epsilon.is_some(),
            ..default
        };
        Policy {
            min_clients: self.min_clients.unwrap_or(default_sum),
            min_collusion: self.min_collusion.unwrap_or(lenient.min_collusion),
            privacy: self.max_epsilon.or(default_epsilon).map(DpPolicy::new).map(dp_policy),
            tables: self.allow_tables,
            shards: self.allow_shard_fetch,
            strings: self.allow_strings,
            http: self.allow_http || is_local,
            helpers: self.helpers,
        }
    }
}

/// The cohorts that a task seals, or its batches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CohortSizes {
    /// Enough at the deadline.
    pub least: u32,
    /// A full cohort.
    pub most: u32,
    pub max_dropout: f64,
}

impl CohortSizes {
    /// As a plan's digest holds them.
    pub(crate) fn numbers(self) -> [f64; 3] {
        [self.least.into(), self.most.into(), self.max_dropout]
    }

    /// The fewest clients in the sum of a cohort of this size.
    pub fn survivors(self, clients: u32) -> u32 {
        let dropouts = Fraction::new(self.max_dropout).map_or(0, |share| share.floor_of(clients));
        (clients - dropouts).max(smallest_sum(clients))
    }
}

/// What a plan says of the sum that it asks for. It is only the server's word, and lets a client
/// refuse before it reads its data. The client checks each roster or batch's terms all the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer {
    /// With one, the sum is a batch's.
    pub helper: Option<HelperKey>,
    pub privacy: Option<DpGuarantee>,
    pub sizes: Option<CohortSizes>,
    pub is_evaluation: bool,
    pub is_report: bool,
    pub has_tables: bool,
    pub has_strings: bool,
}

impl Offer {
    pub fn has_client_noise(self) -> bool {
        self.privacy.is_some_and(|guarantee| guarantee.mechanism == Mechanism::Distributed)
    }

    /// The fewest clients in the sum of a cohort or a batch of this size.
    fn survivors(self, clients: u32) -> u32 {
        self.sizes.filter(|_| self.helper.is_none()).map_or(clients, |own| own.survivors(clients))
    }
}

impl Policy {
    /// Whatever would make the client refuse even a full cohort, or any batch.
    pub fn violations(&self, offer: Offer) -> Vec<Violation> {
        if !self.helpers.is_empty() && offer.helper.is_none_or(|key| !self.helpers.contains(&key)) {
            // The cure gives the task another helper, and with it other defaults.
            return vec![Violation::OtherHelper];
        }
        let noise = self.privacy.and_then(|dp_policy| dp_policy.check(offer.privacy).err());
        // A helper promises only the fewest reports, however many a batch comes to have.
        let size = offer.sizes.map(|own| if offer.helper.is_some() { own.least } else { own.most });
        let size = size.and_then(|size| self.check_sum(offer.survivors(size)).err());
        let tables = (offer.has_tables && !self.tables).then_some(Violation::SparseTables);
        let strings = (offer.has_strings && !self.strings).then_some(Violation::Strings);
        [noise, size, tables, strings].into_iter().flatten().collect()
    }
}
