//! Plays the vectors' messages to the aggregator's side of a cohort. The fuzzer starts from here too.

use std::time::Duration;

use covey_shared::secagg::server::{Answer, Cohort, Timeouts, Upload};
use covey_shared::secagg::{Abort, Recovery, Step};
use covey_shared::vector::{Sign, Vector, combine};
use covey_shared::wire::Request;
use covey_shared::{Code, Refusal, Ticket};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use crate::clients::terms_and_roster;
use crate::{bytes, integers, list};

pub const TIMEOUT: Duration = Duration::from_secs(10);

/// A cohort in which each client has the id that the vector gives it.
pub fn seal(vector: &Value) -> Cohort {
    let clients = list(&vector["clients"]);
    let (terms, roster) = terms_and_roster(vector, &clients[0]);
    let adverts = Vec::from_iter(clients.iter().map(|client| {
        match Request::decode(&bytes(&client["advertise"])).unwrap() {
            (ticket, Request::Advertise { advert, .. }) => (ticket, *advert),
            _ => panic!("not an advert"),
        }
    }));
    let seal = |adverts: Vec<(Ticket, _)>| {
        let (timeouts, rng) =
            (Timeouts { silence: TIMEOUT, step: TIMEOUT }, &mut StdRng::seed_from_u64(0));
        let adverts = adverts.iter().map(|(ticket, advert)| (ticket.receipt(), *advert)).collect();
        Cohort::seal(&terms, roster.sizing, adverts, timeouts, Duration::ZERO, rng)
    };
    // A first cohort shows where the shuffle takes each place.
    let first = seal(adverts.clone());
    let undone = adverts.iter().map(|(ticket, _)| match first.answer(ticket, Step::Advertise) {
        Ok(Answer::Roster(roster)) => adverts[roster.id as usize],
        _ => panic!("no roster"),
    });
    seal(undone.collect())
}

/// Gives the cohort a request's body.
pub fn post(cohort: &mut Cohort, body: &[u8]) -> Result<(), Refusal> {
    match Request::decode(body)? {
        (ticket, Request::Share(shares)) => cohort.share(&ticket, shares),
        (ticket, Request::Upload(masked)) => {
            let add = |sum: &mut [u8], lanes: &[u8], width| combine(sum, lanes, width, Sign::Plus);
            cohort.upload(&ticket, &Upload::new(masked), add)
        }
        (ticket, Request::Unmask(reveal)) => cohort.unmask(&ticket, &reveal),
        _ => Err(Code::Malformed.because("not a step's message")),
    }
}

pub fn unmask(recovery: Recovery) -> Result<Vector, Abort> {
    recovery.unmask(|sum, masks| {
        for mut segment in sum.segments(4096) {
            masks.iter().for_each(|mask| mask.apply(&mut segment));
        }
    })
}

pub fn is_sum_of(vector: &Value, sum: &Vector) -> bool {
    let values = integers(&vector["sum"]["values"]).into_iter().cycle().take(sum.layout().values);
    sum.values().eq(values) && sum.totals().eq(integers(&vector["sum"]["totals"]))
}

#[test]
fn the_server_gives_the_vectors_answers_and_sums() {
    use covey_shared::Ticket;
    use covey_shared::wire::Reply;

    let mut endings = Vec::new();
    // The long cohorts give only the hashes of their uploads.
    for vector in
        crate::parse(crate::COHORTS).iter().filter(|v| v["clients"][0]["upload"].is_string())
    {
        let (mut cohort, mut ending) = (seal(vector), None);
        let clients = list(&vector["clients"]);
        for (turn, route) in (1..).zip(["share", "upload", "unmask"]) {
            for body in clients.iter().filter_map(|client| client.get(route)) {
                post(&mut cohort, &bytes(body)).unwrap();
            }
            ending = cohort.advance(turn * TIMEOUT);
        }
        let steps =
            [(Step::Advertise, "roster"), (Step::Share, "inbox"), (Step::Upload, "dropouts")];
        for (client, (step, name)) in clients.iter().flat_map(|client| steps.map(|s| (client, s))) {
            let expected =
                client.get(name).map(|reply| match Reply::decode(&bytes(reply)).unwrap() {
                    Reply::Roster(roster, _) => Answer::Roster(roster),
                    Reply::Inbox(inbox) => Answer::Inbox(inbox),
                    Reply::Dropouts(ids) => Answer::Dropouts(ids),
                    other => panic!("{other:?}"),
                });
            assert_eq!(
                cohort.answer(&Ticket(crate::array(&client["ticket"])), step).ok(),
                expected
            );
        }
        endings.push(ending.unwrap().and_then(unmask).map(|sum| is_sum_of(vector, &sum)));
    }
    let [Ok(true), Ok(true), Ok(true), Err(Abort::FalseShares { dealers })] = &endings[..] else {
        panic!("{endings:?}")
    };
    assert_eq!(dealers.len(), 1);
}
