//! A client's side of a cohort, given one wrong message.

use covey_shared::Ticket;
use covey_shared::secagg::client::{Advertised, Masking, Policy, Shared, Uploaded, Violation};
use covey_shared::secagg::{Delivery, Fraction, Keys, Mask, RevealedShare, Roster, Sizing, Step};
use covey_shared::vector::{Layout, Vector};
use static_assertions::assert_not_impl_any;

use crate::harness::{Harness, small_sparse_graph};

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

fn roster_violation(
    count: usize,
    policy: Policy,
    alter: impl Fn(&mut Roster),
) -> Option<Violation> {
    let mut cohort = Harness::new(count, 1);
    let mut roster = cohort.roster(0);
    alter(&mut roster);
    let terms = cohort.terms;
    cohort.deal(0, &terms, &roster, &policy).err()
}

#[test]
fn a_client_checks_its_roster() {
    let usual = Policy::default;
    let violation_of = |alter: fn(&mut Roster)| roster_violation(10, usual(), alter);
    assert_eq!(violation_of(|_| ()), None);
    assert_eq!(
        violation_of(|roster| roster.sizing = Sizing::new(10, 9, 5, 3).unwrap()),
        Some(Violation::WeakThreshold)
    );
    assert_eq!(violation_of(|roster| roster.peers.truncate(8)), Some(Violation::WrongNeighbours));
    assert_eq!(
        violation_of(|roster| roster.peers[1].id = roster.peers[0].id),
        Some(Violation::WrongNeighbours)
    );
    assert_eq!(violation_of(|roster| roster.id = u32::MAX), Some(Violation::WrongNeighbours));
    assert_eq!(
        violation_of(|roster| roster.peers[1].keys = roster.peers[0].keys),
        Some(Violation::RepeatedKey)
    );

    assert_eq!(
        violation_of(|roster| roster.peers[0].id = roster.id),
        Some(Violation::WrongNeighbours)
    );
    assert_eq!(
        violation_of(|roster| {
            let [channel, _] = roster.peers[0].keys.to_bytes();
            roster.peers[0].keys = Keys::from_bytes(&channel, &channel).unwrap();
        }),
        Some(Violation::RepeatedKey)
    );

    let fewer_neighbours =
        |roster: &mut Roster| roster.sizing = Sizing::new(100, 20, 6, 30).unwrap();
    assert_eq!(roster_violation(100, usual(), fewer_neighbours), Some(Violation::WeakThreshold));
    let lower_threshold =
        |roster: &mut Roster| roster.sizing = Sizing::new(100, 28, 5, 30).unwrap();
    assert_eq!(roster_violation(100, usual(), lower_threshold), Some(Violation::WeakThreshold));
    let wary = Policy { min_collusion: Fraction::percent(40), ..usual() };
    assert_eq!(roster_violation(10, wary, |_| ()), Some(Violation::WeakThreshold));
    let sociable = Policy { min_clients: 8, ..usual() };
    assert_eq!(
        roster_violation(10, sociable, |_| ()),
        Some(Violation::SmallCohort { clients: 7, wanted: 8 })
    );
}

#[test]
fn a_client_checks_its_inbox() {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..10);
    let mut violation_of = |i: usize, values, alter: fn(&mut Vec<Delivery>)| {
        let mut inbox = cohort.inbox(i);
        alter(&mut inbox);
        let input = Vector::zeros(Layout { values, ..cohort.terms.layout });
        cohort.clients[i].shared.take().unwrap().mask(&inbox, input).err()
    };
    assert_eq!(violation_of(0, 10, |inbox| inbox.truncate(6)), None);
    assert_eq!(violation_of(1, 10, |inbox| inbox.truncate(5)), Some(Violation::TooFewNeighbours));
    assert_eq!(violation_of(2, 10, |inbox| inbox[8].sender = 10), Some(Violation::UnknownSender));
    assert_eq!(
        violation_of(3, 10, |inbox| inbox[1] = inbox[0].clone()),
        Some(Violation::UnknownSender)
    );
    assert_eq!(violation_of(4, 11, |_| ()), Some(Violation::WrongLength));
}

#[test]
fn a_client_checks_its_dropout_list() {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..10);
    cohort.step(Step::Upload, 0..10);
    let mut violation_of = |i: usize, list: fn(u32, &[u32]) -> Vec<u32>| {
        let roster = cohort.roster(i);
        let others: Vec<u32> = roster.peers.iter().map(|peer| peer.id).collect();
        cohort.clients[i].uploaded.take().unwrap().unmask(&list(roster.id, &others)).err()
    };
    assert_eq!(violation_of(0, |_, others| others[..3].to_vec()), None);
    assert_eq!(
        violation_of(1, |_, others| others[..4].to_vec()),
        Some(Violation::TooFewNeighbours)
    );
    assert_eq!(violation_of(2, |me, _| vec![me]), Some(Violation::UnknownDropout));
    assert_eq!(violation_of(3, |_, _| vec![10]), Some(Violation::UnknownDropout));
    assert_eq!(violation_of(4, |_, others| vec![others[0]; 2]), Some(Violation::UnknownDropout));
}

#[test]
fn a_client_refuses_its_own_keys_as_a_neighbours() {
    let mut cohort = Harness::new(3, 1);
    let (terms, mut roster) = (cohort.terms, cohort.roster(0));
    let itself = cohort.roster(1).peers.into_iter().find(|peer| peer.id == roster.id);
    roster.peers[0].keys = itself.unwrap().keys;
    assert_eq!(cohort.deal(0, &terms, &roster, &Policy::default()), Err(Violation::RepeatedKey));
}

#[test]
fn a_dropout_list_may_not_name_a_neighbour_that_never_shared() {
    let mut cohort = Harness::new(10, 1);
    let absent = cohort.roster(9).id;
    cohort.step(Step::Share, 0..9);
    cohort.step(Step::Upload, 0..9);
    let violation = cohort.clients[0].uploaded.take().unwrap().unmask(&[absent]).err();
    assert_eq!(violation, Some(Violation::UnknownDropout));
}

#[test]
fn in_a_sparse_graph_a_client_does_not_count_itself_toward_the_threshold() {
    let mut cohort = Harness::with_sizing(small_sparse_graph());
    let threshold = small_sparse_graph().threshold() as usize;
    cohort.step(Step::Share, 0..cohort.clients.len());
    let mut violation_of = |i: usize, senders: usize, dropouts: usize| {
        let (inbox, input) = (cohort.inbox(i), cohort.one_hot(i));
        let masking = cohort.clients[i].shared.take().unwrap().mask(&inbox[..senders], input)?;
        let dropped: Vec<u32> = inbox[..dropouts].iter().map(|each| each.sender).collect();
        masking.finish().0.unmask(&dropped).map(|reveal| reveal.len())
    };
    assert_eq!(violation_of(0, threshold + 1, 1), Ok(threshold + 1));
    assert_eq!(violation_of(1, threshold + 1, 2), Err(Violation::TooFewNeighbours));
    assert_eq!(violation_of(2, threshold - 1, 0), Err(Violation::TooFewNeighbours));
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
