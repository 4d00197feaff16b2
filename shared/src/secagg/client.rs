//! A client's side of a cohort. Each step consumes the one before it, so a client cannot mask
//! twice with the same secrets or answer two dropout lists.

use rand::CryptoRng;

use super::keys::{Channel, Context, Kind, PrivateKey, SharePair, commitment};
use super::shamir::{Dealer, Secret};
use super::{
    Advert, Agreements, DEFAULT_MIN_CLIENTS, Delivery, Fraction, Keys, Mask, Masked, Peer, Reveal,
    RevealedShare, Roster, SealedShare, SharedSecret, Shares, Sizing, Terms,
};
use crate::ENCODING_REVISION;
use crate::helper_key::HelperKey;
use crate::privacy::DpPolicy;
use crate::vector::{Layout, Vector};

/// The weakest sum that a client will join, whatever the aggregator asks. The default is that
/// for a local server, and [`PolicyOptions`](crate::policy::PolicyOptions) gives any other.
#[derive(Clone, Debug)]
pub struct Policy {
    /// With any, the client takes part only in batches of these helpers.
    pub helpers: Vec<HelperKey>,
    /// The fewest clients in a sum that holds this one's input, after the dropouts allowed.
    pub min_clients: u32,
    pub min_collusion: Fraction,
    /// `None`: masking without noise will do.
    pub privacy: Option<DpPolicy>,
    /// Whether to train embedding tables, whose sum shows the keys that a cohort touched.
    pub tables: bool,
    /// Whether to fetch only the shards that it needs of them, which the server sees.
    pub shards: bool,
    /// Whether to report strings that nobody declared, each of which the sum shows.
    pub strings: bool,
    /// Whether to do without HTTPS.
    pub http: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            helpers: Vec::new(),
            min_clients: DEFAULT_MIN_CLIENTS,
            min_collusion: Fraction::percent(5),
            privacy: None,
            tables: false,
            shards: false,
            strings: false,
            http: true,
        }
    }
}

impl Policy {
    pub fn check_sum(&self, clients: u32) -> Result<(), Violation> {
        let wanted = self.min_clients;
        (clients >= wanted).then_some(()).ok_or(Violation::SmallCohort { clients, wanted })
    }
}

/// A number with two decimals, without the code for printing floats, which a page would download.
pub(crate) struct Hundredths(pub u64);

impl std::fmt::Display for Hundredths {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:02}", self.0 / 100, self.0 % 100)
    }
}

/// Why a client refuses a task, or leaves a cohort without answering.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("the sum may have only {clients} clients, and the policy asks for at least {wanted}")]
    SmallCohort { clients: u32, wanted: u32 },
    #[error("the cohort's neighbours and threshold withstand less collusion than the policy asks")]
    WeakThreshold,
    #[error("the task adds no noise, and the policy asks for differential privacy")]
    NoNoise,
    #[error("the task leaves its noise to the server, which the policy does not allow")]
    CentralNoise,
    #[error("the task's helper is not pinned, so its noise counts as the server's own")]
    UnpinnedHelper,
    #[error("the task has no helper with a key that the client pins")]
    OtherHelper,
    #[error("the task's epsilon is {}, which is more than the policy allows", Hundredths(*hundredths))]
    LittleNoise { hundredths: u64 },
    #[error(
        "the task has sparse tables, whose sum shows the server the keys that a cohort touched, and the policy does not allow them"
    )]
    SparseTables,
    #[error("the server would see every string of a cohort, which the policy does not allow")]
    Strings,
    #[error("the roster does not list this client's neighbours")]
    WrongNeighbours,
    #[error("the roster repeats a key")]
    RepeatedKey,
    #[error("shares came from a stranger, or twice from one neighbour")]
    UnknownSender,
    #[error("the input does not have the cohort's length")]
    WrongLength,
    #[error("the dropout list names a client that did not share with this one")]
    UnknownDropout,
    #[error("too few neighbours are left to keep this client's input private")]
    TooFewNeighbours,
}

/// A client that has made its secrets for one cohort.
pub struct Advertised {
    channel_key: PrivateKey,
    mask_key: PrivateKey,
    seed: Secret,
    keys: Keys,
}

impl Advertised {
    pub fn new(rng: &mut impl CryptoRng) -> (Self, Advert) {
        let (channel_key, mask_key) = (PrivateKey::random(rng), PrivateKey::random(rng));
        let seed = Secret::random(rng);
        let keys = Keys { channel: channel_key.public(), mask: mask_key.public() };
        let advert = Advert { keys, commitment: commitment(&seed), revision: ENCODING_REVISION };
        (Self { channel_key, mask_key, seed, keys }, advert)
    }

    /// Lets a faster platform do the key agreements of the next two steps. `agree` gives a secret
    /// for each of the others in turn. Any that it leaves off are worked out here when needed.
    pub async fn agree_ahead<F: Future<Output = Vec<SharedSecret>>>(
        &mut self,
        roster: &Roster,
        agree: impl Fn(Agreements) -> F,
    ) {
        let (channels, masks) =
            roster.peers.iter().map(|peer| (peer.keys.channel, peer.keys.mask)).unzip();
        self.channel_key.agree_ahead(&self.keys.channel, channels, &agree).await;
        self.mask_key.agree_ahead(&self.keys.mask, masks, &agree).await;
    }

    pub fn share(
        self,
        terms: &Terms,
        roster: &Roster,
        policy: &Policy,
        rng: &mut impl CryptoRng,
    ) -> Result<(Shared, Shares), Violation> {
        self.check(roster, policy)?;
        let me = Peer { id: roster.id, keys: self.keys };
        let context = Context::new(terms, roster.sizing);
        let threshold = roster.sizing.threshold();
        let seeds = Dealer::new(&self.seed, threshold, rng);
        let mask_keys = Dealer::new(&self.mask_key.to_secret(), threshold, rng);

        let deal = |peer: &Peer| {
            let pair = SharePair { seed: seeds.share(peer.id), mask_key: mask_keys.share(peer.id) };
            let agreed = self.channel_key.agree(&peer.keys.channel);
            let sealed = SealedShare {
                ciphertext: context.channel(&agreed, &me, peer).seal(&pair),
                seed_hash: context.share_hash(Kind::Seed, me.id, peer.id, &pair.seed),
                key_hash: context.share_hash(Kind::MaskKey, me.id, peer.id, &pair.mask_key),
            };
            (sealed, (*peer, context.channel(&agreed, peer, &me)))
        };
        let (sealed, inbound) = roster.peers.iter().map(deal).unzip();
        let own_share = seeds.share(me.id);
        let own_seed_hash = context.share_hash(Kind::Seed, me.id, me.id, &own_share);
        let next = Shared {
            context,
            layout: terms.layout,
            me,
            self_mask: context.self_mask(&me, &self.seed),
            mask_key: self.mask_key,
            inbound,
            holdings: Uploaded { id: me.id, sizing: roster.sizing, own_share, held: Vec::new() },
        };
        Ok((next, Shares { sealed, own_seed_hash }))
    }

    fn check(&self, roster: &Roster, policy: &Policy) -> Result<(), Violation> {
        let sizing = roster.sizing;
        if !sizing.withstands(policy.min_collusion) {
            return Err(Violation::WeakThreshold);
        }
        policy.check_sum(sizing.assured_survivors())?;
        let ids = roster.peers.iter().map(|peer| peer.id);
        if roster.id >= sizing.clients() || !ids.eq(sizing.neighbours_of(roster.id)) {
            return Err(Violation::WrongNeighbours);
        }
        let keys = roster.peers.iter().map(|peer| &peer.keys).chain([&self.keys]);
        let keys: Vec<_> = keys.flat_map(Keys::to_bytes).collect();
        // There are few, and a set would add to what a page downloads.
        if (0..keys.len()).any(|at| keys[..at].contains(&keys[at])) {
            return Err(Violation::RepeatedKey);
        }
        Ok(())
    }
}

/// A client that has dealt out shares of its secrets.
pub struct Shared {
    context: Context,
    layout: Layout,
    me: Peer,
    self_mask: Mask,
    mask_key: PrivateKey,
    inbound: Vec<(Peer, Channel)>,
    holdings: Uploaded,
}

impl Shared {
    /// `inbox` is ordered by sender.
    pub fn mask(self, inbox: &[Delivery], input: Vector) -> Result<Masking, Violation> {
        if input.layout() != self.layout {
            return Err(Violation::WrongLength);
        }
        let mut next = self.holdings;
        let mut masks = vec![self.self_mask];
        let mut inbound = self.inbound.into_iter();
        for delivery in inbox {
            let (peer, channel) = inbound
                .find(|(peer, _)| peer.id == delivery.sender)
                .ok_or(Violation::UnknownSender)?;
            // A neighbour whose ciphertext does not open is still masked with. Otherwise one bad
            // client would remove its whole neighbourhood from the cohort.
            masks.push(self.context.pair_mask(
                &self.me,
                &self.mask_key.agree(&peer.keys.mask),
                &peer,
            ));
            next.held.push((peer.id, channel.open(&delivery.ciphertext)));
        }
        next.check_enough(inbox.len())?;
        Ok(Masking { input, masks, next })
    }
}

/// An input with its masks still to be applied. The only way on is to apply all of them.
pub struct Masking {
    input: Vector,
    masks: Vec<Mask>,
    next: Uploaded,
}

impl Masking {
    /// Masks with the portable AES.
    pub fn finish(self) -> (Uploaded, Masked) {
        self.finish_by(|input, masks| {
            for mut segment in input.segments(1 << 16) {
                masks.iter().for_each(|mask| mask.apply(&mut segment));
            }
        })
    }

    /// Masks with a faster kernel. `apply` must apply every mask to the vector.
    pub fn finish_by(mut self, apply: impl FnOnce(&mut Vector, &[Mask])) -> (Uploaded, Masked) {
        apply(&mut self.input, &self.masks);
        (self.next, Masked(self.input.into_bytes()))
    }

    /// As [`Self::finish_by`], for a kernel that must be awaited and may fail, such as WebCrypto.
    pub async fn finish_with<E>(
        mut self,
        apply: impl AsyncFnOnce(&mut Vector, &[Mask]) -> Result<(), E>,
    ) -> Result<(Uploaded, Masked), E> {
        apply(&mut self.input, &self.masks).await?;
        Ok((self.next, Masked(self.input.into_bytes())))
    }
}

/// A client that has masked its input, and holds nothing but shares.
pub struct Uploaded {
    id: u32,
    sizing: Sizing,
    own_share: Secret,
    held: Vec<(u32, Option<SharePair>)>,
}

impl Uploaded {
    /// `dropped` is in ascending order.
    pub fn unmask(self, dropped: &[u32]) -> Result<Reveal, Violation> {
        let mut owners = self.held.iter();
        if !dropped.iter().all(|id| owners.any(|(owner, _)| owner == id)) {
            return Err(Violation::UnknownDropout);
        }
        self.check_enough(self.held.len() - dropped.len())?;

        let reveal = |owner, share: &Secret| RevealedShare { owner, value: *share.to_bytes() };
        let mut shares = Reveal::with_capacity(self.held.len() + 1);
        for (owner, pair) in &self.held {
            let Some(pair) = pair else { continue };
            shares.push(reveal(
                *owner,
                if dropped.contains(owner) { &pair.mask_key } else { &pair.seed },
            ));
        }
        if self.sizing.is_complete() {
            let place = shares.partition_point(|share| share.owner < self.id);
            shares.insert(place, reveal(self.id, &self.own_share));
        }
        Ok(shares)
    }

    fn check_enough(&self, neighbours: usize) -> Result<(), Violation> {
        let (sizing, neighbours) = (self.sizing, neighbours as u32);
        let enough = if sizing.is_complete() {
            neighbours + 1 >= sizing.assured_survivors()
        } else {
            neighbours >= sizing.threshold()
        };
        enough.then_some(()).ok_or(Violation::TooFewNeighbours)
    }
}
