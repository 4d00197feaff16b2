//! Seeded schedules of faults, run through the real dispatch and the real client on virtual time.
//!
//! Each `device` runs sessions of `covey_client`, over a faulty `network`, against a `server` that
//! drives a `Host` and its cohorts, and keeps its `store` in memory. The `ledger` hears what each
//! side saw, and checks it.

mod device;
mod ledger;
mod network;
mod schedule;
mod server;
mod store;
mod world;

use std::collections::BTreeMap;

use rayon::prelude::*;

use self::schedule::simulate;

const SCHEDULES: u64 = 2_000;

/// `COVEY_SEEDS=FIRST..END` runs other schedules, or one that failed.
#[test]
fn every_schedule_ends_in_the_exact_sum_or_a_clean_abort() {
    let seeds = std::env::var("COVEY_SEEDS").map_or(0..SCHEDULES, |range| {
        let (first, end) = range.split_once("..").expect("COVEY_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let run = |seed| (seed, std::panic::catch_unwind(|| simulate(seed).seen));
    let (mut seen, mut failures) = (BTreeMap::<&str, u64>::new(), Vec::new());
    for (seed, result) in seeds.clone().into_par_iter().map(run).collect::<Vec<_>>() {
        match result {
            Ok(kinds) => kinds.into_iter().for_each(|kind| *seen.entry(kind).or_default() += 1),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let cause = text.or(panic.downcast_ref().copied()).unwrap_or_default();
                failures.push(format!("COVEY_SEEDS={seed}..{}: {cause}", seed + 1));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    println!("{seen:#?}");
    if seeds.count() as u64 >= SCHEDULES {
        let count = |kind| seen.get(kind).copied().unwrap_or(0);
        let kinds = [&network::FAULTS[..], &device::FAULTS, &[server::FAULT], &ledger::ENDINGS];
        for kind in kinds.concat() {
            assert!(count(kind) >= 20, "only {} schedules had: {kind}", count(kind));
        }
        assert!(count("a sum in a sparse graph") > 0 && count("a stale update") > 0);
    }
}

/// Else the seed that a failure names would not bring it back.
#[test]
fn a_seed_decides_every_message_and_its_time() {
    let traces =
        |seeds: std::ops::Range<u64>| Vec::from_iter(seeds.map(|seed| simulate(seed).trace));
    let first = traces(1..40);
    assert_eq!(first, traces(1..40));
    assert_ne!(first[0], first[1]);
}
