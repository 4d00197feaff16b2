//! Seeded schedules of faults, run through both sides' real state machines on virtual time.
//!
//! `client` and `server` stand in for the SDK's driver and the coordinator, and exchange encoded
//! messages over a faulty `network`. The `ledger` hears what each side saw, and checks it.

mod client;
mod ledger;
mod network;
mod server;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::task::{Context, Waker};
use std::time::Duration;

use covey_shared::task::Task;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use self::client::Client;
use self::ledger::Ledger;
use self::network::{Event, Network};
use self::server::Server;

const SCHEDULES: u64 = 2_000;
/// One seed in this many has a cohort large enough for a sparse graph, which costs as much as fifty.
const SPARSE_GRAPH_EVERY: u64 = 500;
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(40);
/// Clients stop waiting for a cohort after this long.
const SESSION_TIME: Duration = Duration::from_secs(120);
/// By then the last cohort has ended, its clients have heard so, and no timer is left.
const HORIZON: Duration = Duration::from_secs(600);

struct World {
    network: RefCell<Network>,
    ledger: RefCell<Ledger>,
}

fn random_task(seed: u64, rng: &mut StdRng) -> Task {
    let sizes = if seed.is_multiple_of(SPARSE_GRAPH_EVERY) {
        format!("clients = {}", rng.random_range(66..80))
    } else if rng.random_bool(0.25) {
        format!("clients = {}\ncohort_size = {}", rng.random_range(6..9), rng.random_range(3..5))
    } else {
        format!("clients = {}", [3, 4, 4, 4, 4, 5, 5, 7][rng.random_range(0..8)])
    };
    let (rounds, mode) = match rng.random_range(0..100) {
        0..10 => (3, "mode = 'async'\nmax_staleness = 1"),
        10..20 => (2, ""),
        _ => (1, ""),
    };
    let compression = if rng.random_bool(0.3) { "bits = 11" } else { "" };
    let (step_timeout, deadline) = (STEP_TIMEOUT.as_secs(), DEADLINE.as_secs());
    let text = format!(
        "name = 't'\nmodel = 'm'\nrounds = {rounds}\n[compression]\n{compression}\n\
         [round]\nstep_timeout = '{step_timeout}s'\ndeadline = '{deadline}s'\n{mode}\n{sizes}"
    );
    Task::from_toml(&text).unwrap()
}

/// Gives the kinds of fault and ending that the schedule had.
fn simulate(seed: u64) -> Vec<&'static str> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let task = random_task(seed, rng);
    let population = task.round.clients as usize + rng.random_range(0..3);
    let world = World {
        network: RefCell::new(Network::new(StdRng::from_rng(rng))),
        ledger: RefCell::default(),
    };
    let mut server = Server::new(&world, task, population, StdRng::from_rng(rng));
    // One corrupt upload ends a cohort, so a large one would never be summed.
    let frailty = [0.0, 0.1, 0.2, 0.4][rng.random_range(0..4)] * (8.0 / population as f64).min(1.0);
    let mut sessions: Vec<_> = (0..population)
        .map(|index| Client::new(&world, index, frailty, StdRng::from_rng(rng)))
        .map(|client| Some(Box::pin(client.run_session())))
        .collect();
    (0..population)
        .for_each(|index| world.network.borrow_mut().after(Duration::ZERO, Event::Wake(index)));

    for _ in 0..1_000_000 {
        let deadline = server.deadline();
        let Some(event) = world.network.borrow_mut().next(deadline) else {
            assert!(sessions.iter().all(Option::is_none), "a client waits for nothing");
            drop(sessions);
            let (network, ledger) = (world.network.borrow(), world.ledger.borrow());
            ledger.close();
            return network.faults.iter().chain(&ledger.seen).copied().collect();
        };
        assert!(world.network.borrow().now < HORIZON, "the schedule does not end");
        if let Event::Wake(index) = event {
            let context = &mut Context::from_waker(Waker::noop());
            sessions[index].take_if(|session| session.as_mut().poll(context).is_ready());
        } else {
            server.handle(event);
        }
    }
    panic!("time stands still");
}

/// `COVEY_SEEDS=FIRST..END` runs other schedules, or one that failed.
#[test]
fn every_schedule_ends_in_the_exact_sum_or_a_clean_abort() {
    let seeds = std::env::var("COVEY_SEEDS").map_or(0..SCHEDULES, |range| {
        let (first, end) = range.split_once("..").expect("COVEY_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let run = |seed| (seed, std::panic::catch_unwind(|| simulate(seed)));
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
        for kind in [network::FAULTS.as_slice(), &client::FAULTS, &ledger::ENDINGS].concat() {
            assert!(count(kind) >= 20, "only {} schedules had: {kind}", count(kind));
        }
        assert!(count("a sum in a sparse graph") > 0 && count("a stale update") > 0);
    }
}
