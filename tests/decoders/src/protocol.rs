//! What comes over the network. The seeds are the protocol's test vectors.

use std::sync::LazyLock;
use std::time::Duration;

use covey_shared::encoding::Contribution;
use covey_shared::secagg::client::{Advertised, Policy};
use covey_shared::secagg::{Fraction, Step, Terms};
use covey_shared::wire::{Reply, Request};
use covey_shared::{CohortId, Digest, weights};
use covey_vectors::{COHORTS, MESSAGES, REFUSED, bytes, parse, server};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use crate::Target;

pub const REQUEST: Target =
    Target { name: "request", run: request, seeds: || fields(&[MESSAGES, REFUSED], "request") };
pub const REPLY: Target = Target { name: "reply", run: reply, seeds: replies };
pub const COHORT: Target = Target { name: "cohort", run: cohort, seeds: scripts };
pub const WEIGHTS: Target =
    Target { name: "weights", run: blocks, seeds: || fields(&[covey_vectors::WEIGHTS], "blob") };

/// The cohorts whose vectors hold every message: the complete graph, the ring and a narrow ring.
static PLAYS: LazyLock<Vec<Value>> = LazyLock::new(|| parse(COHORTS)[..3].to_vec());
const ROUTES: [&str; 3] = ["share", "upload", "unmask"];
/// A script's actions, after one for each route.
const WAIT: u8 = 3;
const LEAVE: u8 = 4;

pub(crate) fn fields(files: &[&str], name: &str) -> Vec<Vec<u8>> {
    files.iter().flat_map(|file| parse(file)).filter_map(|case| case.get(name).map(bytes)).collect()
}

fn request(body: &[u8]) -> bool {
    let Ok((ticket, request)) = Request::decode(body) else { return false };
    assert!(Request::decode(&request.encode(&ticket)).unwrap() == (ticket, request));
    true
}

fn replies() -> Vec<Vec<u8>> {
    let rosters = PLAYS.iter().map(|play| bytes(&play["clients"][0]["roster"]));
    fields(&[MESSAGES, REFUSED], "reply").into_iter().chain(rosters).collect()
}

/// A roster also goes through what a client does with it.
fn reply(body: &[u8]) -> bool {
    let Ok(reply) = Reply::decode(body) else { return false };
    // Bytes are compared, because a plan may hold a NaN.
    let encoded = reply.encode();
    assert_eq!(Reply::decode(&encoded).unwrap().encode(), encoded);
    let Reply::Roster(roster, Some(encoding)) = reply else { return true };

    let rng = &mut StdRng::seed_from_u64(1);
    let length = encoding.parameters().min(1_000);
    let statistics = encoding.sketch().map_or(0, |sketch| sketch.statistics as usize).min(length);
    let contribution = Contribution::new(vec![0.5; length], 7, None, Some(1.0), Some(1.0)).unwrap();
    let contribution = contribution.with_statistics(Vec::from_iter(Some(0..statistics)));
    if encoding.suits(&contribution) {
        encoding.encode(&contribution, roster.sizing.clients(), rng);
    }
    let terms =
        Terms { cohort: CohortId([0; 16]), binding: Digest([0; 32]), layout: encoding.layout() };
    let policy = Policy { min_collusion: Fraction::percent(0), ..Policy::default() };
    Advertised::new(rng).0.share(&terms, &roster, &policy, rng).is_ok()
}

/// Each play's honest course, which waits out a step if a client drops out in it.
fn scripts() -> Vec<Vec<u8>> {
    let script = |(index, play): (u8, &Value)| {
        let clients = play["clients"].as_array().unwrap();
        let (mut script, mut awaited) = (vec![index], clients.len());
        for (action, route) in (0..).zip(ROUTES) {
            script.extend((0..clients.len() as u8).flat_map(|client| [action, client, 0, 0]));
            let senders = clients.iter().filter(|client| client.get(route).is_some()).count();
            if senders < std::mem::replace(&mut awaited, senders) {
                script.extend([WAIT, 0, u8::MAX, 0]);
            }
        }
        script
    };
    (0..).zip(&*PLAYS).map(script).collect()
}

/// The first byte picks a play, and each four after it are an action of one of its clients: sending
/// a step's message with one byte altered, waiting, or leaving. Accepted means summed.
fn cohort(script: &[u8]) -> bool {
    let Some((&index, actions)) = script.split_first() else { return false };
    let play = &PLAYS[usize::from(index) % PLAYS.len()];
    let clients = play["clients"].as_array().unwrap();
    let (mut cohort, mut now) = (server::seal(play), Duration::ZERO);
    let (mut is_poisoned, mut ending) = (false, None);
    for &[action, client, amount, flip] in actions.as_chunks().0 {
        let client = &clients[usize::from(client) % clients.len()];
        let (ticket, _) = Request::split_ticket(&bytes(&client["ticket"])).unwrap();
        match action % 5 {
            WAIT => now += server::TIMEOUT * amount.into() / 255,
            LEAVE => cohort.leave(&ticket),
            step => {
                let route = ROUTES[usize::from(step)];
                let Some(mut body) = client.get(route).map(bytes) else { continue };
                let place = (usize::from(action / 5) << 8 | usize::from(amount)) % body.len();
                body[place] ^= flip;
                let accepted = server::post(&mut cohort, &body).is_ok();
                is_poisoned |= accepted && flip != 0 && route == "upload";
            }
        }
        if let Some(end) = cohort.advance(now) {
            assert!(ending.replace(end).is_none(), "the cohort ended twice");
        }
        for step in [Step::Advertise, Step::Share, Step::Upload, Step::Unmask] {
            _ = cohort.answer(&ticket, step);
        }
    }
    let Some(Ok(sum)) = ending.map(|ending| ending.and_then(server::unmask)) else { return false };
    assert!(is_poisoned || server::is_sum_of(play, &sum), "a sum of true uploads is false");
    true
}

fn blocks(blob: &[u8]) -> bool {
    let weights = weights::from_blocks(blob);
    assert!(weights.len() <= blob.len(), "a blob unfolds into more weights than it has bytes");
    !weights.is_empty()
}
