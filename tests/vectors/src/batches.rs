//! The protocol with a helper: plans' digests, a client's checks and reports, and the helper's side.

use covey_shared::batch::{Accepts, Expected, Kind, SignedTerms};
use covey_shared::secagg::Mask;
use covey_shared::vector::Vector;
use covey_shared::wire::{Reply, Request};
use serde_json::Value;

use crate::script::Script;
use crate::{BATCHES, MISMATCHES, assert_close, bytes, count, digest, integers, list, parse, text};

pub fn check_plans() {
    for case in parse(include_str!("../data/plans.json")) {
        let found = match Reply::decode(&bytes(&case["reply"])).unwrap() {
            Reply::Plan(plan) => plan.digest(),
            Reply::Survey(plan) => plan.digest(),
            other => panic!("{other:?} is no plan"),
        };
        assert_eq!(found, digest(&case["digest"]));
    }
}

pub fn offer(case: &Value) -> (SignedTerms, Accepts) {
    let reply = Reply::decode(&bytes(&case["reply"])).unwrap();
    let Reply::Offer(signed, accepts) = reply else { panic!("{reply:?} is no offer") };
    (*signed, accepts)
}

pub fn expected(case: &Value) -> Expected<'_> {
    let fields = &case["expected"];
    let kinds = [Kind::Training, Kind::Evaluation, Kind::Statistics];
    Expected {
        helper: text(&fields["helper"]).parse().unwrap(),
        origin: text(&fields["origin"]),
        task: text(&fields["task"]),
        kind: kinds.into_iter().find(|kind| fields["kind"] == format!("{kind:?}")).unwrap(),
        version: count(&fields["version"]),
        plan: digest(&fields["plan"]),
    }
}

pub fn check_mismatches() {
    for case in parse(MISMATCHES) {
        let (signed, accepts) = offer(&case);
        let found = format!("{:?}", expected(&case).check(&signed, &accepts).err());
        let wanted = format!("Some({}", text(&case["mismatch"]));
        assert!(found.starts_with(&wanted), "{found} in {}", case["name"]);
    }
}

pub async fn check_submissions(add_mask: impl AsyncFn(Vector, Mask) -> Vector) {
    for case in parse(BATCHES) {
        let (signed, accepts) = offer(&case);
        assert_eq!(signed.terms.digest(), digest(&case["terms"]), "{}", case["name"]);
        match &case["cost"] {
            Value::Null => assert_eq!(signed.terms.cost(), f64::INFINITY),
            cost => assert_close(signed.terms.cost(), cost, &case),
        }
        for report in list(&case["reports"]) {
            let checked = expected(&case).check(&signed, &accepts).unwrap();
            assert_eq!(checked.staleness, count(&case["staleness"]));
            let (values, totals) = (integers(&report["values"]), integers(&report["totals"]));
            let input = Vector::new(signed.terms.layout, values, &totals);
            let rng = &mut Script(bytes(&report["random"]).into_iter());
            let (nonce, sealed, mask) = checked.seal(input.layout(), rng).unwrap();
            let (masked, sent) =
                (add_mask(input, mask).await.into_bytes(), bytes(&report["request"]));
            let made = Request::Submit { nonce, sealed, masked: &masked, dedup_tag: None };
            assert!(Request::decode(&sent).unwrap().1 == made, "{}", case["name"]);
        }
    }
}

#[cfg(not(target_arch = "wasm32"))]
pub fn check_helper() {
    use covey_shared::batch::{BatchKey, Part, SigningKey};
    use covey_shared::vector::Sign;

    for case in parse(BATCHES) {
        let signed = offer(&case).0;
        let signing = SigningKey::from_bytes(&bytes(&case["signing_key"])).unwrap();
        let key = BatchKey::from_bytes(&bytes(&case["batch_key"])).unwrap();
        assert_eq!(signing.public().to_string(), case["expected"]["helper"]);
        assert_eq!(signing.sign(signed.terms.clone(), key.public()), signed);

        let (terms, layout) = (signed.terms.digest(), signed.terms.layout);
        let mut sum = Vector::zeros(layout);
        for report in list(&case["reports"]) {
            let sent = bytes(&report["request"]);
            let Ok((_, Request::Submit { nonce, sealed, masked, .. })) = Request::decode(&sent)
            else {
                panic!("not a report");
            };
            let part = Part::new(nonce, sealed, layout, masked).unwrap();
            assert_eq!(part.to_bytes()[..], bytes(&report["part"]));
            let lanes = layout.unpack(masked);
            for mut segment in sum.segments(4096) {
                segment.combine(&lanes[segment.offset..], Sign::Plus);
            }
            sum = key.open(terms, layout, &part).unwrap().inverse().applied_to(sum);
        }
        crate::assert_lanes(&sum, &case["sum"]);
        assert!(sum.ends_with_zeros());
        for bad in list(&case["unopened"]) {
            let part = Part::from_bytes(&bytes(&bad["part"])).unwrap();
            assert!(key.open(terms, layout, &part).is_none(), "{}", bad["name"]);
        }
    }
}
