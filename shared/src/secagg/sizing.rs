//! The graph of a cohort: how many neighbours a client has, who they are, and the threshold.

pub const MIN_CLIENTS: u32 = 2;
/// Each of two clients can subtract its own input from their sum, so the task and both must ask for one.
pub const DEFAULT_MIN_CLIENTS: u32 = 3;
pub const MAX_CLIENTS: u32 = 10_000;
/// Bounds every list in a message.
pub const MAX_NEIGHBOURS: u32 = 1_024;

const ALWAYS_COMPLETE: u32 = 64;
const PRIVACY_FAILURE: f64 = 1.0 / (1u64 << 40) as f64;
const COMPLETION_FAILURE: f64 = 1.0 / (1u64 << 30) as f64;

/// The fewest inputs in the sum of a cohort of this size, whatever dropout is allowed. Only a cohort
/// that was sealed with two has a sum of two.
pub(crate) fn smallest_sum(clients: u32) -> u32 {
    clients.min(DEFAULT_MIN_CLIENTS)
}

/// A share of a cohort in millionths, because ⌈0.05 × 60⌉ is 4 in floating point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fraction(u64);

impl Fraction {
    const ONE: u64 = 1_000_000;

    /// `None` unless 0 ≤ `value` < 1.
    pub fn new(value: f64) -> Option<Self> {
        (0.0..1.0).contains(&value).then(|| Self((value * Self::ONE as f64).round() as u64))
    }

    pub const fn percent(percent: u8) -> Self {
        Self(percent as u64 * Self::ONE / 100)
    }

    pub fn floor_of(self, count: u32) -> u32 {
        (self.0 * u64::from(count) / Self::ONE) as u32
    }

    pub fn ceil_of(self, count: u32) -> u32 {
        (self.0 * u64::from(count)).div_ceil(Self::ONE) as u32
    }
}

/// n, k, t and D of one cohort. Clients are numbered from 0 in a shuffled order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizing {
    clients: u32,
    neighbours: u32,
    threshold: u32,
    dropouts: u32,
}

impl Sizing {
    /// The cheapest graph that is private and completes, if there is one.
    pub fn plan(clients: u32, max_dropout: Fraction, max_collusion: Fraction) -> Option<Self> {
        let (dropouts, corrupt) = (max_dropout.floor_of(clients), max_collusion.ceil_of(clients));
        let sparse = |neighbours| {
            let sparse = Self::new(clients, neighbours, 1, dropouts)?;
            let sparse = Self { threshold: sparse.least_private_threshold(corrupt)?, ..sparse };
            sparse.completes().then_some(sparse)
        };
        let most_neighbours =
            if clients > ALWAYS_COMPLETE { MAX_NEIGHBOURS.min(clients - 2) } else { 0 };
        (2..=most_neighbours).step_by(2).find_map(sparse).or_else(|| {
            Self::new(clients, clients.checked_sub(1)?, clients - dropouts, dropouts)
                .filter(|complete| complete.withstands(max_collusion))
        })
    }

    /// `None` unless the numbers describe a graph. It may still be too weak: see [`Self::withstands`].
    pub fn new(clients: u32, neighbours: u32, threshold: u32, dropouts: u32) -> Option<Self> {
        let sizing = Self { clients, neighbours, threshold, dropouts };
        // Of two clients, one share alone must not rebuild a secret.
        let valid = (MIN_CLIENTS..=MAX_CLIENTS).contains(&clients)
            && (clients > 2 || threshold == 2)
            && (smallest_sum(clients) - 1..=MAX_NEIGHBOURS.min(clients - 1)).contains(&neighbours)
            && (sizing.is_complete() || neighbours.is_multiple_of(2))
            && (1..=neighbours + u32::from(sizing.is_complete())).contains(&threshold)
            && dropouts < clients;
        valid.then_some(sizing)
    }

    pub fn clients(self) -> u32 {
        self.clients
    }

    pub fn neighbours(self) -> u32 {
        self.neighbours
    }

    pub fn threshold(self) -> u32 {
        self.threshold
    }

    pub fn dropouts(self) -> u32 {
        self.dropouts
    }

    /// Only on the complete graph does a client hold a share of its own secrets.
    pub fn is_complete(self) -> bool {
        self.neighbours == self.clients - 1
    }

    /// The fewest uploads whose sum may be unmasked.
    pub fn min_survivors(self) -> u32 {
        (self.clients - self.dropouts).max(smallest_sum(self.clients))
    }

    /// The same as far as a member can tell. On the complete graph it sees every dropout, and
    /// holds the server to the threshold.
    pub(super) fn assured_survivors(self) -> u32 {
        match self.is_complete() {
            true => self.threshold.max(smallest_sum(self.clients)),
            false => self.min_survivors(),
        }
    }

    /// In ascending order.
    pub fn neighbours_of(self, id: u32) -> Vec<u32> {
        let n = self.clients;
        if self.is_complete() {
            return (0..n).filter(|&other| other != id).collect();
        }
        let half = self.neighbours / 2;
        let first = (id + n - half) % n;
        let end = first + 2 * half + 1;
        // Those past the last id wrap around to the front.
        (0..end.saturating_sub(n)).chain(first..end.min(n)).filter(|&other| other != id).collect()
    }

    /// Whether inputs stay private when this share of the cohort helps the aggregator.
    pub fn withstands(self, collusion: Fraction) -> bool {
        let corrupt = collusion.ceil_of(self.clients);
        if self.is_complete() {
            2 * self.threshold > self.clients + corrupt
        } else {
            self.least_private_threshold(corrupt).is_some_and(|least| self.threshold >= least)
        }
    }

    /// In a sparse graph, privacy fails if some client has t corrupt neighbours, or if corrupt and
    /// dropped clients fill two stretches of k ⁄ 2 places and so cut the graph in two.
    fn least_private_threshold(self, corrupt: u32) -> Option<u32> {
        let (n, k) = (f64::from(self.clients), f64::from(self.neighbours));
        let missing = f64::from(corrupt + self.dropouts);
        let all_missing: f64 =
            (0..self.neighbours).map(f64::from).map(|i| (missing - i).max(0.0) / (n - i)).product();
        let cut = n * (n - k - 1.0) / 2.0 * all_missing;

        let others = self.clients - 1;
        let chances = hypergeometric(others, corrupt.min(others), self.neighbours);
        let mut at_least = 0.0;
        let private = (1..=self.neighbours).rev().take_while(|&threshold| {
            at_least += chances[threshold as usize];
            n * at_least + cut < PRIVACY_FAILURE
        });
        private.last()
    }

    fn completes(self) -> bool {
        let others = self.clients - 1;
        let chances = hypergeometric(others, others - self.dropouts, self.neighbours);
        let too_few: f64 = chances[..self.threshold as usize].iter().sum();
        f64::from(self.clients) * too_few < COMPLETION_FAILURE
    }
}

/// P[X = i] for i in 0..=draws. It works outward from the mode with only × and ÷, so nothing
/// overflows and every platform gets the same bits.
fn hypergeometric(population: u32, marked: u32, draws: u32) -> Vec<f64> {
    let unmarked = population - marked;
    let (least, most) = (draws.saturating_sub(unmarked), draws.min(marked));
    let mode = ((draws + 1) * (marked + 1) / (population + 2)).clamp(least, most);
    let rise = |i: u32| {
        f64::from((marked - i) * (draws - i)) / f64::from((i + 1) * (unmarked + i + 1 - draws))
    };
    let mut chances = vec![0.0; draws as usize + 1];
    chances[mode as usize] = 1.0;
    for i in mode..most {
        chances[i as usize + 1] = chances[i as usize] * rise(i);
    }
    for i in (least..mode).rev() {
        chances[i as usize] = chances[i as usize + 1] / rise(i);
    }
    let total: f64 = chances.iter().sum();
    chances.into_iter().map(|chance| chance / total).collect()
}
