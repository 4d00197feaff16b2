//! Replays each client of the vectors' cohorts from its secrets, and compares all that it sends.

use covey_shared::secagg::client::{Advertised, Masking, Policy, Uploaded};
use covey_shared::secagg::{Advert, Agreements, Fraction, Masked, Roster, SharedSecret, Terms};
use covey_shared::vector::Vector;
use covey_shared::wire::{Reply, Request};
use covey_shared::{CohortId, Digest};
use serde_json::Value;

use crate::script::Script;
use crate::{COHORTS, array, bytes, count, integers, list, parse};

/// `agree` and `apply_masks` are the implementations of ECDH and AES under test.
pub async fn check_clients(
    agree: impl AsyncFn(Agreements) -> Vec<SharedSecret>,
    apply_masks: impl AsyncFn(Masking) -> (Uploaded, Masked),
) {
    // A cohort without a sum has a dishonest client, which Covey cannot play.
    for cohort in parse(COHORTS).iter().filter(|cohort| cohort["sum"].is_object()) {
        for client in list(&cohort["clients"]) {
            replay(cohort, client, &agree, &apply_masks).await;
        }
    }
}

fn reply(client: &Value, name: &str) -> Reply {
    Reply::decode(&bytes(&client[name])).unwrap()
}

pub(crate) fn terms_and_roster(cohort: &Value, client: &Value) -> (Terms, Roster) {
    let Reply::Roster(roster, Some(encoding)) = reply(client, "roster") else {
        panic!("not a roster")
    };
    let [graph, weights] = ["graph", "weights"].map(|name| Digest(array(&cohort[name])));
    let task = cohort["task"].as_str().unwrap();
    let binding = encoding.binding(task, count(&cohort["version"]), graph, weights);
    assert_eq!(binding.0, array(&cohort["subject"]), "{}", cohort["name"]);
    let cohort = CohortId(array(&cohort["cohort"]));
    (Terms { cohort, binding, layout: encoding.layout() }, roster)
}

/// The bytes from which a client draws its secrets. `p256` reads a private key lowest byte first.
fn secrets(client: &Value) -> impl Iterator<Item = u8> {
    let [seeds, keys] = ["seed_polynomial", "key_polynomial"].map(|name| list(&client[name]));
    let private = [&client["channel_key"], &keys[0]].map(|key| bytes(key).into_iter().rev());
    private.into_iter().flatten().chain(seeds.iter().chain(&keys[1..]).flat_map(bytes))
}

async fn replay(
    cohort: &Value,
    client: &Value,
    agree: &impl AsyncFn(Agreements) -> Vec<SharedSecret>,
    apply_masks: &impl AsyncFn(Masking) -> (Uploaded, Masked),
) {
    let (terms, roster) = terms_and_roster(cohort, client);
    let place = format!("client {} of {}", roster.id, cohort["name"]);
    let compare = |request: Request<'_>| {
        let (route, body) = (request.route(), bytes(&client[request.route()]));
        assert!(Request::decode(&body).unwrap().1 == request, "the {route} of {place}");
    };
    let rng = &mut Script(secrets(client));
    let (mut advertised, advert) = Advertised::new(rng);
    let advert = Box::new(Advert { revision: 0, ..advert });
    compare(Request::Advertise { version: count(&cohort["version"]), advert });
    if client.get("share").is_none() {
        return;
    }

    // The vectors' neighbour graph is too small to withstand any collusion.
    let policy = Policy { min_collusion: Fraction::percent(0), ..Policy::default() };
    advertised.agree_ahead(&roster, |agreements| agree(agreements)).await;
    let (shared, shares) = advertised.share(&terms, &roster, &policy, rng).unwrap();
    compare(Request::Share(shares));
    if client.get("unmask").is_none() {
        return;
    }

    let Reply::Inbox(inbox) = reply(client, "inbox") else { panic!("not an inbox") };
    let values = integers(&client["values"]).into_iter().cycle();
    let input = Vector::new(terms.layout, values, &integers(&client["totals"]));
    let (uploaded, masked) = apply_masks(shared.mask(&inbox, input).unwrap()).await;
    assert_eq!(Digest::of(masked.as_bytes()).0, array(&client["masked_sha256"]), "{place}");

    let Reply::Dropouts(dropped) = reply(client, "dropouts") else { panic!("not a list") };
    compare(Request::Unmask(uploaded.unmask(&dropped).unwrap()));
}
