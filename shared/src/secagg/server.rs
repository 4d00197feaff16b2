//! The aggregator's side of a sealed cohort, from the Share step to the last revealed share.
//!
//! Times are durations since any fixed moment. A refused message changes nothing, and a repeat of
//! an accepted one is accepted again at any later time.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rand::CryptoRng;
use rand::seq::SliceRandom;

use super::keys::{Context, Kind};
use super::recovery::{Abort, Owner, Recovery};
use super::shamir::Secret;
use super::{
    Advert, Delivery, Fraction, Peer, Reveal, RevealedShare, Roster, Shares, Sizing, Step, Terms,
};
use crate::vector::{Layout, Vector, Width};
use crate::{Code, Digest, Refusal, Ticket};

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// A member that is silent for this long has dropped out.
    pub silence: Duration,
    /// No step lasts longer, however much is heard from a member.
    pub step: Duration,
}

/// What a member gets for asking after a step.
#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// The step has not closed, or the cohort ended in it.
    Pending,
    Roster(Roster),
    Inbox(Vec<Delivery>),
    Dropouts(Vec<u32>),
}

/// An upload and its hash, which is slow enough to be worth computing before taking a lock.
pub struct Upload<'a> {
    masked: &'a [u8],
    digest: Digest,
}

impl<'a> Upload<'a> {
    pub fn new(masked: &'a [u8]) -> Self {
        Self { masked, digest: Digest::of(masked) }
    }
}

struct Member {
    receipt: Digest,
    advert: Advert,
    neighbours: Vec<u32>,
    heard: Duration,
    left: bool,
    shares: Option<Shares>,
    upload: Option<Digest>,
    reveal: Option<Digest>,
    /// Shares of this member's secret, with their holders, that matched their hashes.
    collected: Vec<(u32, Secret)>,
}

impl Member {
    fn has_sent(&self, step: Step) -> bool {
        match step {
            Step::Advertise => true,
            Step::Share => self.shares.is_some(),
            Step::Upload => self.upload.is_some(),
            Step::Unmask => self.reveal.is_some(),
        }
    }

    fn may_send(&self, step: Step) -> bool {
        match step {
            Step::Advertise | Step::Share => true,
            Step::Upload => self.has_sent(Step::Share),
            Step::Unmask => self.has_sent(Step::Upload),
        }
    }

    /// The hash that this member gave for the one share that `holder` may reveal.
    fn expected_hash(&self, own_id: u32, holder: u32) -> Option<(Kind, Digest)> {
        let shares = self.shares.as_ref()?;
        if holder == own_id {
            return Some((Kind::Seed, shares.own_seed_hash));
        }
        let sealed = &shares.sealed[self.neighbours.binary_search(&holder).ok()?];
        Some(match self.upload {
            Some(_) => (Kind::Seed, sealed.seed_hash),
            None => (Kind::MaskKey, sealed.key_hash),
        })
    }
}

pub struct Cohort {
    context: Context,
    sizing: Sizing,
    /// How many members may lie together without getting an honest one blamed.
    colluders: usize,
    layout: Layout,
    timeouts: Timeouts,
    members: Vec<Member>,
    /// By the receipt of each member's ticket.
    ids: HashMap<Digest, u32>,
    step: Step,
    step_began: Duration,
    /// The uploads so far. `None` once the cohort has ended.
    sum: Option<Vector>,
}

impl Cohort {
    /// Numbers the clients in a random order, which decides who neighbours whom. Each is
    /// named by its ticket's receipt.
    pub fn seal(
        terms: &Terms,
        sizing: Sizing,
        mut clients: Vec<(Digest, Advert)>,
        timeouts: Timeouts,
        now: Duration,
        rng: &mut impl CryptoRng,
    ) -> Self {
        assert_eq!(clients.len(), sizing.clients() as usize, "the sizing is for these clients");
        clients.shuffle(rng);
        let member = |(id, &(receipt, advert))| Member {
            receipt,
            advert,
            neighbours: sizing.neighbours_of(id),
            heard: now,
            left: false,
            shares: None,
            upload: None,
            reveal: None,
            collected: Vec::new(),
        };
        Self {
            context: Context::new(terms, sizing),
            sizing,
            colluders: sizing.clients() as usize,
            layout: terms.layout,
            timeouts,
            members: (0..).zip(&clients).map(member).collect(),
            ids: clients.iter().map(|(receipt, _)| *receipt).zip(0..).collect(),
            step: Step::Share,
            step_began: now,
            sum: Some(Vector::zeros(terms.layout)),
        }
    }

    /// Lets a dealer be blamed on the word of more than this share of the cohort, and of at least two
    /// members. Otherwise that takes a whole threshold.
    pub fn with_collusion(self, collusion: Fraction) -> Self {
        Self { colluders: collusion.ceil_of(self.sizing.clients()).max(1) as usize, ..self }
    }

    pub fn sizing(&self) -> Sizing {
        self.sizing
    }

    pub fn step(&self) -> Step {
        self.step
    }

    /// How many members have sent that step's message.
    pub fn senders(&self, step: Step) -> u32 {
        self.members.iter().filter(|member| member.has_sent(step)).count() as u32
    }

    /// Whether the input of the member with this receipt is in the sum.
    pub fn has_survived(&self, receipt: Digest) -> bool {
        self.has_sent(receipt, Step::Upload)
    }

    pub fn has_sent(&self, receipt: Digest, step: Step) -> bool {
        self.ids.get(&receipt).is_some_and(|&id| self.members[id as usize].has_sent(step))
    }

    pub fn share(&mut self, ticket: &Ticket, shares: Shares) -> Result<(), Refusal> {
        let (id, member) = self.member(ticket)?;
        if let Some(first) = &member.shares {
            return same_as_before(*first == shares, Step::Share);
        }
        self.check_open(member, Step::Share)?;
        if shares.sealed.len() != member.neighbours.len() {
            let (sent, wanted) = (shares.sealed.len(), member.neighbours.len());
            return Err(
                Code::Malformed.because(format!("{sent} shares came for {wanted} neighbours"))
            );
        }
        self.members[id as usize].shares = Some(shares);
        Ok(())
    }

    /// The size of this member's upload, or why it would be refused whatever it holds.
    pub fn expect_upload(&self, ticket: &Ticket) -> Result<usize, Refusal> {
        let (_, member) = self.member(ticket)?;
        if member.upload.is_none() {
            self.check_open(member, Step::Upload)?;
        }
        Ok(self.layout.upload_bytes())
    }

    /// Adds the upload to the sum with `add(target, source, width)`, and keeps only its hash.
    pub fn upload(
        &mut self,
        ticket: &Ticket,
        upload: &Upload<'_>,
        add: impl Fn(&mut [u8], &[u8], Width),
    ) -> Result<(), Refusal> {
        let (sent, wanted) = (upload.masked.len(), self.expect_upload(ticket)?);
        let (id, member) = self.member(ticket)?;
        if let Some(first) = member.upload {
            return same_as_before(first == upload.digest, Step::Upload);
        }
        if sent != wanted {
            return Err(
                Code::Malformed.because(format!("the upload has {sent} bytes, not {wanted}"))
            );
        }
        let lanes = self.layout.unpack(upload.masked);
        for segment in self.sum.iter_mut().flat_map(|sum| sum.segments(lanes.len())) {
            let source = &lanes[segment.offset..][..segment.bytes.len()];
            add(segment.bytes, source, segment.width);
        }
        self.members[id as usize].upload = Some(upload.digest);
        Ok(())
    }

    pub fn unmask(&mut self, ticket: &Ticket, reveal: &Reveal) -> Result<(), Refusal> {
        let (holder, member) = self.member(ticket)?;
        let digest = reveal_digest(reveal);
        if let Some(first) = member.reveal {
            return same_as_before(first == digest, Step::Unmask);
        }
        self.check_open(member, Step::Unmask)?;
        if !reveal.is_sorted_by(|a, b| a.owner < b.owner) {
            return Err(Code::Malformed.because("the shares are not in ascending order of owner"));
        }
        let checked = reveal.iter().map(|share| self.check_share(holder, share));
        let checked: Vec<Option<Secret>> = checked.collect::<Result<_, _>>()?;
        if self.sum.is_some() {
            for (share, secret) in reveal.iter().zip(checked) {
                self.members[share.owner as usize]
                    .collected
                    .extend(secret.map(|secret| (holder, secret)));
            }
        }
        self.members[holder as usize].reveal = Some(digest);
        Ok(())
    }

    /// `None` for a share that fails its hash: the owner may be at fault, so it is only dropped.
    fn check_share(&self, holder: u32, share: &RevealedShare) -> Result<Option<Secret>, Refusal> {
        let owner = share.owner;
        let (kind, hash) = (self.members.get(owner as usize))
            .filter(|_| owner != holder || self.sizing.is_complete())
            .and_then(|member| member.expected_hash(owner, holder))
            .ok_or_else(|| {
                Code::Malformed.because(format!("client {owner} dealt this one no share"))
            })?;
        Ok(Secret::from_bytes(&share.value)
            .filter(|secret| self.context.share_hash(kind, owner, holder, secret) == hash))
    }

    /// Unmask is always pending here, since its answer is the round's outcome.
    pub fn answer(&self, ticket: &Ticket, step: Step) -> Result<Answer, Refusal> {
        let (id, member) = self.member(ticket)?;
        if step != Step::Unmask && !member.has_sent(step) {
            self.check_open(member, step)?;
            return Err(
                Code::OutOfOrder.because(format!("this client has not sent its {step} message"))
            );
        }
        let neighbours = member.neighbours.iter().map(|&id| (id, &self.members[id as usize]));
        Ok(match step {
            Step::Advertise => {
                let peers =
                    neighbours.map(|(id, other)| Peer { id, keys: other.advert.keys }).collect();
                Answer::Roster(Roster { id, sizing: self.sizing, peers, window: None })
            }
            Step::Share if self.step > step => {
                let delivery = |(sender, other): (u32, &Member)| {
                    let place = other.neighbours.binary_search(&id).ok()?;
                    Some(Delivery {
                        sender,
                        ciphertext: other.shares.as_ref()?.sealed[place].ciphertext,
                    })
                };
                Answer::Inbox(neighbours.filter_map(delivery).collect())
            }
            Step::Upload if self.step > step => {
                let dropped = neighbours
                    .filter(|(_, other)| other.shares.is_some() && other.upload.is_none());
                Answer::Dropouts(dropped.map(|(id, _)| id).collect())
            }
            _ => Answer::Pending,
        })
    }

    /// Notes that a member's upload is still arriving, or is being held back. A repeat of it does
    /// not prolong a later step.
    pub fn heard(&mut self, ticket: &Ticket, now: Duration) {
        if self.step == Step::Upload
            && let Some(&id) = self.ids.get(&ticket.receipt())
        {
            self.members[id as usize].heard = now;
        }
    }

    /// Stops waiting for a member. What it has sent still counts.
    pub fn leave(&mut self, ticket: &Ticket) {
        if let Some(&id) = self.ids.get(&ticket.receipt()) {
            self.members[id as usize].left = true;
        }
    }

    /// When the open step closes if nothing more arrives. `None` once the cohort has ended.
    pub fn deadline(&self) -> Option<Duration> {
        self.sum.as_ref()?;
        let awaited = |m: &&Member| !m.left && m.may_send(self.step) && !m.has_sent(self.step);
        let last_heard = self.members.iter().filter(awaited).map(|member| member.heard).max();
        Some(last_heard.map_or(self.step_began, |heard| {
            (heard.max(self.step_began) + self.timeouts.silence)
                .min(self.step_began + self.timeouts.step)
        }))
    }

    /// Closes the steps that are due. Returns how the cohort ended, exactly once.
    pub fn advance(&mut self, now: Duration) -> Option<Result<Recovery, Abort>> {
        loop {
            let due = self.deadline()? <= now;
            if self.step == Step::Unmask {
                // The threshold is all that is needed, so nobody waits for the slowest member.
                let threshold = self.sizing.threshold() as usize;
                let enough = self
                    .members
                    .iter()
                    .all(|m| m.shares.is_none() || m.collected.len() >= threshold);
                return match (enough, due) {
                    (true, _) => self.recovery().map(Ok),
                    (false, true) => self.abort(self.why_shares_lack()),
                    (false, false) => None,
                };
            }
            if !due {
                return None;
            }
            let clients = self.senders(self.step);
            let needed = self.sizing.min_survivors();
            if clients < needed {
                return self.abort(Abort::TooFewClients { step: self.step, clients, needed });
            }
            self.step = if self.step == Step::Share { Step::Upload } else { Step::Unmask };
            self.step_began = now;
        }
    }

    /// A missing share may be its holder's fault, so a dealer is blamed only if more witnesses lack
    /// its share than may collude. A witness is a holder that revealed some valid share.
    fn why_shares_lack(&self) -> Abort {
        let holders = |member: &Member| -> HashSet<u32> {
            member.collected.iter().map(|&(holder, _)| holder).collect()
        };
        let witnesses: HashSet<u32> = self.members.iter().flat_map(holders).collect();
        let threshold = self.sizing.threshold() as usize;
        let suspect = |(id, member): (u32, &Member)| {
            // One that could open no share either was most likely told other terms.
            let is_astray = member.reveal.is_some() && !witnesses.contains(&id);
            let is_short = member.shares.is_some() && member.collected.len() < threshold;
            let holders = holders(member);
            let lacks = |id: &&u32| witnesses.contains(id) && !holders.contains(id);
            let lacking = member.neighbours.iter().filter(lacks).count();
            (is_short && !is_astray).then_some((member.receipt, lacking))
        };
        let suspects = Vec::from_iter((0..).zip(&self.members).filter_map(suspect));
        let lacked_by = |least: usize| -> Vec<Digest> {
            suspects.iter().filter(|&&(_, lacking)| lacking >= least).map(|&(who, _)| who).collect()
        };
        let mut dealers = lacked_by(threshold.min(self.colluders + 1));
        if dealers.len() > self.colluders {
            // Either side has more liars than were allowed for. So that a few of them cannot have all
            // the others blamed, it then takes as many witnesses as could rebuild a secret.
            dealers = lacked_by(threshold);
        }
        if dealers.is_empty() { Abort::TooFewShares } else { Abort::FalseShares { dealers } }
    }

    /// Ends the cohort without a sum.
    pub fn abandon(&mut self) {
        self.sum = None;
        self.members.iter_mut().for_each(|member| member.collected.clear());
    }

    fn abort(&mut self, cause: Abort) -> Option<Result<Recovery, Abort>> {
        self.abandon();
        Some(Err(cause))
    }

    fn recovery(&mut self) -> Option<Recovery> {
        let owner = |(id, member): (u32, &mut Member)| Owner {
            peer: Peer { id, keys: member.advert.keys },
            receipt: member.receipt,
            commitment: member.advert.commitment,
            uploaded: member.upload.is_some(),
            shares: std::mem::take(&mut member.collected),
        };
        let owners = (0..).zip(&mut self.members).map(owner).collect();
        Some(Recovery { context: self.context, sizing: self.sizing, sum: self.sum.take()?, owners })
    }

    fn member(&self, ticket: &Ticket) -> Result<(u32, &Member), Refusal> {
        let id = self.ids.get(&ticket.receipt());
        let id =
            *id.ok_or_else(|| Code::UnknownTicket.because("this ticket is not in the cohort"))?;
        Ok((id, &self.members[id as usize]))
    }

    fn check_open(&self, member: &Member, step: Step) -> Result<(), Refusal> {
        // Unmask can end before every survivor has answered. The rest are on time, just not needed.
        let ended = self.sum.is_none() && self.step != Step::Unmask;
        if ended || step < self.step || (step == self.step && !member.may_send(step)) {
            Err(Code::Late.because(format!("the cohort's {step} step has closed to this client")))
        } else if step > self.step {
            Err(Code::OutOfOrder
                .because(format!("the cohort is at {}, not yet at {step}", self.step)))
        } else {
            Ok(())
        }
    }
}

fn same_as_before(same: bool, step: Step) -> Result<(), Refusal> {
    let conflict =
        || Code::Conflict.because(format!("this client already sent another {step} message"));
    same.then_some(()).ok_or_else(conflict)
}

fn reveal_digest(reveal: &Reveal) -> Digest {
    let owners: Vec<u8> = reveal.iter().flat_map(|share| share.owner.to_le_bytes()).collect();
    let values = reveal.iter().map(|share| share.value.as_slice());
    Digest::of_parts("covey reveal", &values.chain([owners.as_slice()]).collect::<Vec<_>>())
}
