//! Noised updates, and what a participation costs.

use covey_shared::encoding::{Contribution, Failure};
use covey_shared::privacy::{DpGuarantee, epsilon};
use covey_shared::secagg::{Fraction, Sizing};
use covey_shared::staleness::discount;

use crate::numbers::{assert_binding, assert_encodes, encoding};
use crate::{assert_close, count, floats, list, parse, real};

pub fn check_noised() {
    for case in parse(include_str!("../data/noised.json")) {
        assert_binding(&case);
        // A client that adds its own noise has no fixed lanes.
        if case["encoding"]["noise"]["central"] == true {
            // The examples and the metrics must not show in any lane.
            let contribution =
                Contribution::new(floats(&case["update"]), 60, None, Some(2.25), Some(0.625));
            let weight = discount(count(&case["behind"]));
            assert_encodes(&contribution.unwrap().discounted(weight), &case);
        }
    }
    for case in parse(include_str!("../data/failures.json")) {
        let failure = if case["diverged"] == true { Failure::Diverged } else { Failure::Other };
        assert_encodes(&Contribution::failed(list(&case["values"]).len(), failure), &case);
    }
}

pub fn check_costs() {
    for case in parse(include_str!("../data/costs.json")) {
        let [clients, neighbours, threshold, dropouts] =
            ["clients", "neighbours", "threshold", "dropouts"]
                .map(|name| count(&case["sizing"][name]));
        let sizing = Sizing::new(clients, neighbours, threshold, dropouts).unwrap();
        let collusion = Fraction::percent(count(&case["collusion_percent"]) as u8);
        let (encoding, delta) = (encoding(&case["encoding"]), real(&case["delta"]));
        let mechanism = encoding.noise().unwrap().mechanism;
        let guarantee = DpGuarantee { mechanism, cost: 0.0, delta, max_participations: 1 };
        let cost = guarantee.as_kept(encoding, sizing, collusion).unwrap().cost;
        assert_close(cost, &case["cost"], &case);
        for after in list(&case["epsilons"]) {
            assert_close(
                epsilon(cost * real(&after["participations"]), delta),
                &after["epsilon"],
                &case,
            );
        }
    }
}
