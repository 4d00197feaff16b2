//! A client's side of a cohort, given one wrong message.

use covey_shared::Ticket;
use covey_shared::secagg::client::{Advertised, Masking, Objection, Policy, Shared, Uploaded};
use covey_shared::secagg::{Delivery, Fraction, Keys, Mask, RevealedShare, Roster, Sizing, Step};
use covey_shared::vector::{Layout, Vector};
use static_assertions::assert_not_impl_any;

use crate::harness::{Harness, small_ring};

// A step takes its state by value. With no copy of it, a client cannot mask twice with the same
// secrets, or answer a second dropout list.
assert_not_impl_any!(Advertised: Clone, std::fmt::Debug);
assert_not_impl_any!(Shared: Clone, std::fmt::Debug);
assert_not_impl_any!(Masking: Clone, std::fmt::Debug);
assert_not_impl_any!(Uploaded: Clone, std::fmt::Debug);
assert_not_impl_any!(Mask: std::fmt::Debug);
assert_not_impl_any!(RevealedShare: std::fmt::Debug);
assert_not_impl_any!(Ticket: std::fmt::Debug);
assert_not_impl_any!(Vector: std::fmt::Debug);

fn object_to_roster(
    count: usize,
    policy: Policy,
    alter: impl Fn(&mut Roster),
) -> Option<Objection> {
    let mut cohort = Harness::new(count, 1);
    let mut roster = cohort.roster(0);
    alter(&mut roster);
    let terms = cohort.terms;
    cohort.deal(0, &terms, &roster, &policy).err()
}

#[test]
fn a_client_checks_its_roster() {
    let usual = Policy::default();
    let object = |alter: fn(&mut Roster)| object_to_roster(10, usual, alter);
    assert_eq!(object(|_| ()), None);
    assert_eq!(
        object(|roster| roster.sizing = Sizing::new(10, 9, 5, 3).unwrap()),
        Some(Objection::WeakThreshold)
    );
    assert_eq!(object(|roster| roster.peers.truncate(8)), Some(Objection::WrongNeighbours));
    assert_eq!(
        object(|roster| roster.peers[1].id = roster.peers[0].id),
        Some(Objection::WrongNeighbours)
    );
    assert_eq!(object(|roster| roster.id = u32::MAX), Some(Objection::WrongNeighbours));
    assert_eq!(
        object(|roster| roster.peers[1].keys = roster.peers[0].keys),
        Some(Objection::RepeatedKey)
    );

    assert_eq!(object(|roster| roster.peers[0].id = roster.id), Some(Objection::WrongNeighbours));
    assert_eq!(
        object(|roster| {
            let [channel, _] = roster.peers[0].keys.to_bytes();
            roster.peers[0].keys = Keys::from_bytes(&channel, &channel).unwrap();
        }),
        Some(Objection::RepeatedKey)
    );

    let narrower_ring = |roster: &mut Roster| roster.sizing = Sizing::new(100, 20, 6, 30).unwrap();
    assert_eq!(object_to_roster(100, usual, narrower_ring), Some(Objection::WeakThreshold));
    let weaker_ring = |roster: &mut Roster| roster.sizing = Sizing::new(100, 28, 5, 30).unwrap();
    assert_eq!(object_to_roster(100, usual, weaker_ring), Some(Objection::WeakThreshold));
    let wary = Policy { min_collusion: Fraction::percent(40), ..usual };
    assert_eq!(object_to_roster(10, wary, |_| ()), Some(Objection::WeakThreshold));
    let sociable = Policy { min_clients: 8, ..usual };
    assert_eq!(
        object_to_roster(10, sociable, |_| ()),
        Some(Objection::SmallCohort { clients: 7, wanted: 8 })
    );
}

#[test]
fn a_client_checks_its_inbox() {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..10);
    let mut object = |i: usize, values, alter: fn(&mut Vec<Delivery>)| {
        let mut inbox = cohort.inbox(i);
        alter(&mut inbox);
        let input = Vector::zeros(Layout { values, ..cohort.terms.layout });
        cohort.clients[i].shared.take().unwrap().mask(&inbox, input).err()
    };
    assert_eq!(object(0, 10, |inbox| inbox.truncate(6)), None);
    assert_eq!(object(1, 10, |inbox| inbox.truncate(5)), Some(Objection::TooFewNeighbours));
    assert_eq!(object(2, 10, |inbox| inbox[8].sender = 10), Some(Objection::UnknownSender));
    assert_eq!(object(3, 10, |inbox| inbox[1] = inbox[0].clone()), Some(Objection::UnknownSender));
    assert_eq!(object(4, 11, |_| ()), Some(Objection::WrongLength));
}

#[test]
fn a_client_checks_its_dropout_list() {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..10);
    cohort.step(Step::Upload, 0..10);
    let mut object = |i: usize, list: fn(u32, &[u32]) -> Vec<u32>| {
        let roster = cohort.roster(i);
        let others: Vec<u32> = roster.peers.iter().map(|peer| peer.id).collect();
        cohort.clients[i].uploaded.take().unwrap().unmask(&list(roster.id, &others)).err()
    };
    assert_eq!(object(0, |_, others| others[..3].to_vec()), None);
    assert_eq!(object(1, |_, others| others[..4].to_vec()), Some(Objection::TooFewNeighbours));
    assert_eq!(object(2, |me, _| vec![me]), Some(Objection::UnknownDropout));
    assert_eq!(object(3, |_, _| vec![10]), Some(Objection::UnknownDropout));
    assert_eq!(object(4, |_, others| vec![others[0]; 2]), Some(Objection::UnknownDropout));
}

#[test]
fn a_client_refuses_its_own_keys_as_a_neighbours() {
    let mut cohort = Harness::new(3, 1);
    let (terms, mut roster) = (cohort.terms, cohort.roster(0));
    let itself = cohort.roster(1).peers.into_iter().find(|peer| peer.id == roster.id);
    roster.peers[0].keys = itself.unwrap().keys;
    assert_eq!(cohort.deal(0, &terms, &roster, &Policy::default()), Err(Objection::RepeatedKey));
}

#[test]
fn a_dropout_list_may_not_name_a_neighbour_that_never_shared() {
    let mut cohort = Harness::new(10, 1);
    let absent = cohort.roster(9).id;
    cohort.step(Step::Share, 0..9);
    cohort.step(Step::Upload, 0..9);
    let objection = cohort.clients[0].uploaded.take().unwrap().unmask(&[absent]).err();
    assert_eq!(objection, Some(Objection::UnknownDropout));
}

#[test]
fn on_the_ring_a_client_does_not_count_itself_toward_the_threshold() {
    let mut cohort = Harness::with_sizing(small_ring());
    let threshold = small_ring().threshold() as usize;
    cohort.step(Step::Share, 0..cohort.clients.len());
    let mut object = |i: usize, senders: usize, dropouts: usize| {
        let (inbox, input) = (cohort.inbox(i), cohort.one_hot(i));
        let masking = cohort.clients[i].shared.take().unwrap().mask(&inbox[..senders], input)?;
        let dropped: Vec<u32> = inbox[..dropouts].iter().map(|each| each.sender).collect();
        masking.finish().0.unmask(&dropped).map(|reveal| reveal.len())
    };
    assert_eq!(object(0, threshold + 1, 1), Ok(threshold + 1));
    assert_eq!(object(1, threshold + 1, 2), Err(Objection::TooFewNeighbours));
    assert_eq!(object(2, threshold - 1, 0), Err(Objection::TooFewNeighbours));
}

#[test]
fn a_ciphertext_opens_only_in_its_own_direction() {
    let mut cohort = Harness::new(3, 1);
    let shares = cohort.make_shares(0);
    cohort.server.share(&cohort.ticket(0), shares.clone()).unwrap();
    cohort.step(Step::Share, 1..3);
    let mut inbox = cohort.inbox(0);
    inbox[0].ciphertext = shares.sealed[0].ciphertext;
    let input = cohort.one_hot(0);
    let masking = cohort.clients[0].shared.take().unwrap().mask(&inbox, input).unwrap();
    let reveal = masking.finish().0.unmask(&[]).unwrap();
    assert!(reveal.len() == 2 && reveal.iter().all(|share| share.owner != inbox[0].sender));
}
