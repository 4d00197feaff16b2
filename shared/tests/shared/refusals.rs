//! The aggregator's side of a cohort, given one wrong message.

use covey_shared::secagg::client::Policy;
use covey_shared::secagg::server::Answer;
use covey_shared::secagg::{Abort, RevealedShare, Roster, Shares, Sizing, Step, Terms};
use covey_shared::{Code, Refusal, Ticket};

use crate::harness::{Harness, sizing, small_sparse_graph};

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

#[test]
fn a_ticket_from_another_cohort_is_unknown_at_every_step() {
    let (mut cohort, replayed) = (Harness::new(3, 1), Harness::new(3, 2).ticket(0));
    let shares = cohort.make_shares(0);
    let codes = [
        code(cohort.server.answer(&replayed, Step::Advertise)),
        code(cohort.server.share(&replayed, shares)),
        code(cohort.server.expect_upload(&replayed)),
        code(cohort.server.unmask(&replayed, &Vec::new())),
    ];
    assert_eq!(codes, [Some(Code::UnknownTicket); 4]);
}

#[test]
fn too_few_dealers_abort_before_any_upload_is_asked_for() {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..6);
    assert_eq!(
        cohort.counted(),
        Err(Abort::TooFewClients { step: Step::Share, clients: 6, needed: 7 })
    );
    assert_eq!(cohort.server.answer(&cohort.ticket(0), Step::Share), Ok(Answer::Pending));
    assert_eq!(code(cohort.server.expect_upload(&cohort.ticket(0))), Some(Code::Late));
}

#[test]
fn two_uploads_are_never_unmasked_whatever_dropout_is_allowed() {
    let mut cohort = Harness::with_sizing(sizing(3, 34, 0).unwrap());
    assert_eq!(cohort.server.sizing().threshold(), 2);
    cohort.step(Step::Share, 0..3);
    cohort.step(Step::Upload, 0..2);
    assert_eq!(
        cohort.counted(),
        Err(Abort::TooFewClients { step: Step::Upload, clients: 2, needed: 3 })
    );
    assert_eq!(code(cohort.server.unmask(&cohort.ticket(0), &Vec::new())), Some(Code::Late));
}

/// Three clients, so that every share is needed. Client 0 deals these shares.
fn with_dealt(alter: fn(&mut Shares)) -> Result<Vec<usize>, Abort> {
    let mut cohort = Harness::new(3, 1);
    let mut shares = cohort.make_shares(0);
    alter(&mut shares);
    cohort.server.share(&cohort.ticket(0), shares).unwrap();
    cohort.step(Step::Share, 1..3);
    cohort.step(Step::Upload, 0..3);
    cohort.step(Step::Unmask, 0..3);
    cohort.counted()
}

#[test]
fn a_badly_dealt_share_is_never_used() {
    assert_eq!(with_dealt(|_| ()), Ok(vec![0, 1, 2]));
    let faults: [fn(&mut Shares); 4] = [
        |shares| shares.sealed[0].ciphertext[0] ^= 1,
        |shares| shares.sealed[0].ciphertext[79] ^= 1,
        |shares| shares.sealed[0].seed_hash.0[0] ^= 1,
        |shares| shares.own_seed_hash.0[0] ^= 1,
    ];
    assert_eq!(faults.map(with_dealt), [const { Err(Abort::TooFewShares) }; 4]);
    let swapped = with_dealt(|shares| shares.sealed.swap(0, 1));
    assert!(matches!(swapped, Err(Abort::FalseShares { .. })), "{swapped:?}");
}

#[test]
fn a_badly_revealed_share_is_never_used() {
    let faults: [fn(&mut [RevealedShare]); 3] = [
        |reveal| reveal[1].value[31] ^= 1,
        |reveal| reveal[1].value = reveal[2].value,
        // It is past the group's order.
        |reveal| reveal[1].value = [0xff; 32],
    ];
    for alter in faults {
        let mut cohort = Harness::new(3, 1);
        cohort.step(Step::Share, 0..3);
        cohort.step(Step::Upload, 0..3);
        let mut reveal = cohort.make_reveal(0);
        alter(&mut reveal);
        cohort.server.unmask(&cohort.ticket(0), &reveal).unwrap();
        cohort.step(Step::Unmask, 1..3);
        assert_eq!(cohort.counted(), Err(Abort::TooFewShares));
    }
}

#[test]
fn the_key_share_of_a_client_that_uploaded_is_not_taken() {
    let mut cohort = Harness::new(5, 1);
    cohort.step(Step::Share, 0..5);
    cohort.step(Step::Upload, 0..5);
    let live = cohort.roster(4).id;
    for i in 0..4 {
        let reveal = cohort.clients[i].uploaded.take().unwrap().unmask(&[live]).unwrap();
        cohort.server.unmask(&cohort.ticket(i), &reveal).unwrap();
    }
    cohort.step(Step::Unmask, [4]);
    // A whole threshold of holders has given no valid share of its seed.
    let dealers = vec![cohort.ticket(4).receipt()];
    assert_eq!(cohort.counted(), Err(Abort::FalseShares { dealers }));
}

#[test]
fn on_the_ring_only_a_neighbour_holds_a_share() {
    let mut cohort = Harness::with_sizing(small_sparse_graph());
    let (count, me) = (cohort.clients.len(), cohort.roster(0).id);
    cohort.step(Step::Share, 0..count);
    cohort.step(Step::Upload, 0..count);
    for owner in [me, (me + count as u32 / 2) % count as u32] {
        let reveal = vec![RevealedShare { owner, value: [1; 32] }];
        assert_eq!(code(cohort.server.unmask(&cohort.ticket(0), &reveal)), Some(Code::Malformed));
    }
    let peers = cohort.roster(0).peers;
    let reveal = cohort.make_reveal(0);
    assert!(reveal.iter().map(|share| share.owner).eq(peers.iter().map(|peer| peer.id)));
}

#[test]
fn a_false_seed_aborts_and_the_other_secret_is_not_asked_for() {
    let mut cohort = Harness::with_adverts(5, 1, |adverts| adverts[0].1.commitment.0[0] ^= 1);
    for step in [Step::Share, Step::Upload, Step::Unmask] {
        cohort.step(step, 0..5);
    }
    let dealers = vec![cohort.ticket(0).receipt()];
    assert_eq!(cohort.counted(), Err(Abort::FalseShares { dealers }));
    let list = cohort.server.answer(&cohort.ticket(1), Step::Upload);
    assert_eq!((list, cohort.server.deadline()), (Ok(Answer::Dropouts(Vec::new())), None));
}

#[test]
fn a_dealer_whose_shares_too_many_cannot_open_is_named() {
    // Seven of ten rebuild a secret, and two of four on the ring.
    let complete = sizing(10, 30, 5).unwrap();
    for (sizing, spoilt, uploads) in [
        (complete, 9, false),
        (complete, 9, true),
        (complete, 3, false),
        (complete, 4, true),
        (small_sparse_graph(), 3, false),
    ] {
        let (mut cohort, count) = (Harness::with_sizing(sizing), sizing.clients() as usize);
        let mut shares = cohort.make_shares(0);
        shares.sealed[..spoilt].iter_mut().for_each(|share| share.ciphertext[0] ^= 1);
        cohort.server.share(&cohort.ticket(0), shares).unwrap();
        cohort.step(Step::Share, 1..count);
        for step in [Step::Upload, Step::Unmask] {
            cohort.step(step, usize::from(!uploads)..count);
        }
        let dealers = vec![cohort.ticket(0).receipt()];
        assert_eq!(cohort.counted(), Err(Abort::FalseShares { dealers }), "{spoilt}, {uploads}");
    }
}

/// Of ten honest dealers, three drop out. The `liars` then keep back the shares of the `victims`.
fn with_liars(liars: usize, victims: std::ops::Range<usize>) -> Result<Vec<usize>, Abort> {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..10);
    cohort.step(Step::Upload, 0..7);
    let victims = Vec::from_iter(victims.map(|victim| cohort.roster(victim).id));
    for liar in 0..liars {
        let mut reveal = cohort.make_reveal(liar);
        reveal.retain(|share| !victims.contains(&share.owner));
        cohort.server.unmask(&cohort.ticket(liar), &reveal).unwrap();
    }
    cohort.step(Step::Unmask, liars..7);
    cohort.counted()
}

#[test]
fn as_many_liars_as_may_collude_get_no_honest_dealer_named() {
    for victims in [6..7, 9..10, 1..10] {
        assert_eq!(with_liars(1, victims), Err(Abort::TooFewShares));
    }
}

#[test]
fn more_liars_below_the_threshold_cannot_get_several_named() {
    for (liars, victims) in [(2, 8..10), (2, 2..10), (6, 6..10)] {
        assert_eq!(with_liars(liars, victims), Err(Abort::TooFewShares));
    }
}

#[test]
fn a_change_to_any_closing_bit_aborts() {
    // The harness has one total, so the last 8 bytes close the vector.
    for from_end in [1, 8] {
        let mut cohort = Harness::new(3, 1);
        cohort.step(Step::Share, 0..3);
        let mut upload = cohort.make_upload(0, cohort.one_hot(0)).as_bytes().to_vec();
        let place = upload.len() - from_end;
        upload[place] ^= 0x80;
        cohort.upload(0, &upload).unwrap();
        cohort.step(Step::Upload, 1..3);
        cohort.step(Step::Unmask, 0..3);
        assert_eq!(cohort.counted(), Err(Abort::CorruptSum));
    }
}

#[test]
fn a_client_that_was_told_other_terms_cannot_be_summed() {
    let faults: [fn(&mut Terms, &mut Roster); 4] = [
        |terms, _| terms.binding.0[0] ^= 1,
        |terms, _| terms.cohort.0[0] ^= 1,
        |_, roster| roster.sizing = Sizing::new(5, 4, 5, 1).unwrap(),
        |_, roster| roster.sizing = Sizing::new(5, 4, 4, 0).unwrap(),
    ];
    for alter in faults {
        let mut cohort = Harness::new(5, 1);
        let (mut terms, mut roster) = (cohort.terms, cohort.roster(0));
        alter(&mut terms, &mut roster);
        let shares = cohort.deal(0, &terms, &roster, &Policy::default()).unwrap();
        cohort.server.share(&cohort.ticket(0), shares).unwrap();
        cohort.step(Step::Share, 1..5);
        cohort.step(Step::Upload, 0..5);
        cohort.step(Step::Unmask, 0..5);
        assert_eq!(cohort.counted(), Err(Abort::TooFewShares));
    }
}
