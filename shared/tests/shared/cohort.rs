//! Whole cohorts: exact sums under dropouts, and what an upload shows.

use std::time::Duration;

use covey_shared::secagg::server::Answer;
use covey_shared::secagg::{Abort, Mask, Step};
use covey_shared::vector::{Layout, Segment, Sign, Vector, Width};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Harness, LONGEST_STEP, SILENCE};

#[test]
fn any_dropouts_end_in_the_exact_sum_or_a_clean_abort() {
    let (mut sums, mut aborts) = (0, 0);
    for seed in 0..120 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let count = rng.random_range(3..12);
        // How many of the three steps each client finishes.
        let stays: Vec<u8> = (0..count)
            .map(|_| if rng.random_bool(0.25) { rng.random_range(0..3) } else { 3 })
            .collect();
        let staying = |steps| (0..count).filter(|&i| stays[i] >= steps).collect::<Vec<_>>();
        let mut cohort = Harness::new(count, seed);
        for (steps, step) in [(1, Step::Share), (2, Step::Upload), (3, Step::Unmask)] {
            cohort.step(step, staying(steps));
        }
        if staying(3).len() >= count - count * 3 / 10 {
            assert_eq!(cohort.counted(), Ok(staying(2)), "seed {seed}");
            sums += 1;
        } else {
            assert!(
                matches!(cohort.counted(), Err(Abort::TooFewClients { .. } | Abort::TooFewShares)),
                "seed {seed}"
            );
            aborts += 1;
        }
    }
    assert!(sums > 30 && aborts > 30, "{sums} sums and {aborts} aborts");
}

#[test]
fn the_sparse_graph_survives_the_most_dropouts_allowed() {
    let mut cohort =
        Harness::with_layout(100, Layout { width: Width::Bits64, values: 101, totals: 1 }, 1);
    assert_eq!(cohort.roster(0).peers.len(), 28);
    cohort.step(Step::Share, 0..92);
    cohort.step(Step::Upload, 0..78);
    cohort.step(Step::Unmask, 0..70);
    assert_eq!(cohort.counted(), Ok((0..78).collect()));
}

#[test]
fn too_few_uploads_abort_before_any_share_is_asked_for() {
    let mut cohort = Harness::new(10, 1);
    cohort.step(Step::Share, 0..10);
    cohort.step(Step::Upload, 0..6);
    assert_eq!(
        cohort.counted(),
        Err(Abort::TooFewClients { step: Step::Upload, clients: 6, needed: 7 })
    );
    assert_eq!(cohort.server.answer(&cohort.ticket(0), Step::Upload), Ok(Answer::Pending));
}

#[test]
fn nobody_waits_for_a_client_that_left_or_is_not_needed() {
    let mut cohort = Harness::new(10, 1);
    cohort.server.leave(&cohort.ticket(9));
    cohort.step(Step::Share, 0..9);
    cohort.step(Step::Upload, 0..9);
    cohort.send(Step::Unmask, 0..7);
    cohort.ending = cohort.server.advance(cohort.now);
    assert_eq!((cohort.counted(), cohort.now), (Ok((0..9).collect()), Duration::ZERO));
    cohort.send(Step::Unmask, 7..9);
}

#[test]
fn a_slow_upload_is_awaited_only_until_the_step_limit() {
    let mut cohort = Harness::new(4, 1);
    cohort.step(Step::Share, 0..4);
    cohort.send(Step::Upload, 0..3);
    assert_eq!(cohort.server.deadline(), Some(SILENCE));
    cohort.server.heard(&cohort.ticket(3), SILENCE / 2);
    assert_eq!(cohort.server.deadline(), Some(SILENCE * 3 / 2));
    cohort.server.heard(&cohort.ticket(3), LONGEST_STEP - SILENCE / 2);
    assert_eq!(cohort.server.deadline(), Some(LONGEST_STEP));

    cohort.step(Step::Upload, []);
    cohort.server.heard(&cohort.ticket(0), LONGEST_STEP + SILENCE / 2);
    assert_eq!(cohort.server.deadline(), Some(LONGEST_STEP + SILENCE));
}

#[test]
fn a_ciphertext_that_does_not_open_costs_only_that_share() {
    let mut cohort = Harness::new(5, 1);
    let mut shares = cohort.make_shares(0);
    shares.sealed[0].ciphertext[3] ^= 1;
    cohort.server.share(&cohort.ticket(0), shares).unwrap();
    cohort.step(Step::Share, 1..5);
    cohort.step(Step::Upload, 0..5);
    cohort.step(Step::Unmask, 0..5);
    assert_eq!(cohort.counted(), Ok((0..5).collect()));
}

#[test]
fn a_revealed_share_that_fails_its_hash_is_dropped() {
    let mut cohort = Harness::new(5, 1);
    cohort.step(Step::Share, 0..5);
    cohort.step(Step::Upload, 0..5);
    let mut reveal = cohort.make_reveal(0);
    reveal.iter_mut().for_each(|share| share.value[31] ^= 1);
    cohort.server.unmask(&cohort.ticket(0), &reveal).unwrap();
    cohort.step(Step::Unmask, 1..5);
    assert_eq!(cohort.counted(), Ok((0..5).collect()));
}

#[test]
fn an_upload_of_random_bytes_aborts() {
    let mut cohort = Harness::new(5, 1);
    cohort.step(Step::Share, 0..5);
    let noise: Vec<u8> = (0..cohort.terms.layout.bytes()).map(|_| cohort.rng.random()).collect();
    cohort.upload(0, &noise).unwrap();
    cohort.step(Step::Upload, 1..5);
    cohort.step(Step::Unmask, 1..5);
    assert_eq!(cohort.counted(), Err(Abort::CorruptSum));
}

#[test]
fn uploads_of_one_input_are_uniform_and_never_alike() {
    let layout = Layout { width: Width::Bits32, values: 1 << 16, totals: 1 };
    let mut cohort = Harness::with_layout(3, layout, 1);
    cohort.step(Step::Share, 0..3);
    let [a, b] = [0, 1].map(|i| cohort.make_upload(i, Vector::zeros(layout)));
    let difference: Vec<u8> = a.as_bytes().iter().zip(b.as_bytes()).map(|(a, b)| a ^ b).collect();
    for bytes in [a.as_bytes(), b.as_bytes(), &difference] {
        let mut counts = [0.0; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1.0);
        let expected = bytes.len() as f64 / 256.0;
        let chi_squared: f64 =
            counts.iter().map(|count| (count - expected).powi(2) / expected).sum();
        // With 255 degrees of freedom the mean is 255 and the deviation 22.6.
        assert!((165.0..345.0).contains(&chi_squared), "{chi_squared}");
    }
}

fn keystream(key: [u8; 16]) -> String {
    let mut bytes = [0; 32];
    Mask { key: key.into(), sign: Sign::Plus }.apply(&mut Segment {
        offset: 0,
        width: Width::Bits32,
        bytes: &mut bytes,
    });
    hex::encode(bytes)
}

#[test]
fn a_mask_is_aes_ctr_from_a_zero_block() {
    // AES-128 of the blocks 0 and 1 under the zero key, as in GCM's first test case.
    assert_eq!(
        keystream([0; 16]),
        "66e94bd4ef8a2c3b884cfa59ca342b2e58e2fccefa7e3061367f1d57a4e7455a"
    );
}

#[test]
fn keys_with_the_same_words_in_another_order_give_other_masks() {
    let key: [u8; 16] = std::array::from_fn(|i| i as u8);
    let mut swapped = key;
    swapped.rotate_left(4);
    assert_ne!(keystream(key), keystream(swapped));
}
