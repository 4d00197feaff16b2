//! Each side, given one wrong message.

use covey_shared::secagg::client::{Objection, Policy};
use covey_shared::secagg::{Delivery, Fraction, Roster, Sizing, Step};
use covey_shared::vector::{Layout, Vector};
use covey_shared::{Code, Refusal, Ticket};

use crate::harness::Harness;

fn code<T>(result: Result<T, Refusal>) -> Option<Code> {
    result.err().map(|refusal| refusal.code)
}

#[test]
fn the_server_refuses_wrong_messages_accepts_repeats_and_still_sums() {
    let mut cohort = Harness::new(10, 1);
    let [first, no_share, no_upload] = [0, 9, 8].map(|i| cohort.ticket(i));
    let zeros = vec![0; cohort.terms.layout.bytes()];

    let (shares, late_shares) = (cohort.make_shares(0), cohort.make_shares(9));
    let mut short = shares.clone();
    short.sealed.pop();
    assert_eq!(
        code(cohort.server.share(&Ticket([0; 32]), shares.clone())),
        Some(Code::UnknownTicket)
    );
    assert_eq!(code(cohort.server.share(&first, short)), Some(Code::Malformed));
    assert_eq!(code(cohort.server.answer(&first, Step::Share)), Some(Code::OutOfOrder));
    assert_eq!(code(cohort.server.share(&first, shares.clone())), None);
    assert_eq!(code(cohort.server.share(&first, late_shares.clone())), Some(Code::Conflict));
    assert_eq!(code(cohort.upload(0, &zeros)), Some(Code::OutOfOrder));
    assert_eq!(code(cohort.server.unmask(&first, &Vec::new())), Some(Code::OutOfOrder));
    cohort.step(Step::Share, 1..9);

    let inbox = cohort.inbox(0);
    let masked = cohort.make_upload(0, cohort.one_hot(0));
    assert_eq!(code(cohort.server.share(&no_share, late_shares)), Some(Code::Late));
    assert_eq!(code(cohort.server.answer(&no_share, Step::Share)), Some(Code::Late));
    assert_eq!(code(cohort.upload(9, &zeros)), Some(Code::Late));
    assert_eq!(code(cohort.upload(0, &zeros[16..])), Some(Code::Malformed));
    assert_eq!(code(cohort.upload(0, masked.as_bytes())), None);
    assert_eq!(code(cohort.upload(0, masked.as_bytes())), None);
    assert_eq!(code(cohort.upload(0, &zeros)), Some(Code::Conflict));
    cohort.step(Step::Upload, 1..8);

    let reveal = cohort.make_reveal(0);
    let (mut twice, mut stranger) = (reveal.clone(), reveal.clone());
    twice.insert(0, reveal[0].clone());
    stranger.last_mut().unwrap().owner = u32::MAX;
    assert_eq!(code(cohort.upload(8, &zeros)), Some(Code::Late));
    assert_eq!(code(cohort.server.unmask(&no_upload, &reveal)), Some(Code::Late));
    assert_eq!(code(cohort.server.unmask(&first, &twice)), Some(Code::Malformed));
    assert_eq!(code(cohort.server.unmask(&first, &stranger)), Some(Code::Malformed));
    assert_eq!(code(cohort.server.unmask(&first, &reveal)), None);
    assert_eq!(code(cohort.server.unmask(&first, &reveal)), None);
    assert_eq!(code(cohort.server.unmask(&first, &reveal[1..].to_vec())), Some(Code::Conflict));
    cohort.step(Step::Unmask, 1..7);

    assert_eq!(cohort.counted(), Ok((0..8).collect()));
    assert_eq!(code(cohort.server.share(&first, shares)), None);
    assert_eq!(code(cohort.upload(0, masked.as_bytes())), None);
    assert_eq!(cohort.inbox(0), inbox);
}

fn object_to_roster(
    count: usize,
    policy: Policy,
    alter: impl Fn(&mut Roster),
) -> Option<Objection> {
    let mut cohort = Harness::new(count, 1);
    let mut roster = cohort.roster(0);
    alter(&mut roster);
    cohort.clients[0]
        .advertised
        .take()
        .unwrap()
        .share(&cohort.terms, &roster, &policy, &mut cohort.rng)
        .err()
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
