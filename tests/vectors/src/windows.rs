//! An asynchronous cohort's window, and the update of a client that is behind.

use covey_shared::staleness::{VersionWindow, discount};

use crate::numbers::{assert_encodes, contribution, encoding};
use crate::{assert_close, count, digest, list, model, parse, text};

pub fn check_windows() {
    for case in parse(include_str!("../data/windows.json")) {
        let (model, fields) = (model(&case), &case["window"]);
        let weights = list(&fields["weights"]).iter().map(digest).collect();
        let window = VersionWindow { newest: count(&fields["newest"]), weights };
        assert_eq!(window.digest(), digest(&case["digest"]), "{}", case["name"]);
        let (encoding, task) = (encoding(&case["encoding"]), text(&case["task"]));
        let binding = encoding.binding(task, window.newest, model.graph, window.digest());
        assert_eq!(binding, digest(&case["subject"]), "{}", case["name"]);

        let weight = discount(window.staleness(&model).unwrap());
        assert_close(weight, &case["staleness_weight"], &case);
        assert_encodes(&contribution(&case).discounted(weight), &case);
    }
}
