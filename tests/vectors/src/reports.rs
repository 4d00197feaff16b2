//! A report's binding, dedup tag and lanes. This starts from each vector's `numbers` and `strings`,
//! which the shared crate's tests work out of its `records`.

use std::time::Duration;

use covey_shared::CohortId;
use covey_shared::evaluation::DedupTag;
use covey_shared::privacy::Noise;
use covey_shared::statistics::{Answers, StatisticsPlan, Strings};

use crate::numbers::encoding;
use crate::script::rounding_up;
use crate::{array, assert_lanes, bytes, count, digest, list, parse, real, text};

pub fn check_reports() {
    for case in parse(include_str!("../data/reports.json")) {
        let (capacity, longest) = (count(&case["max_strings"]), count(&case["max_string_bytes"]));
        let plan = StatisticsPlan {
            window: count(&case["window"]),
            query: text(&case["form"]).into(),
            strings: Strings { capacity, bytes: longest },
            heartbeat: Duration::ZERO,
            privacy: None,
            sizes: None,
            helper: None,
        };
        let task = text(&case["task"]);
        let noised = case["encoding"].is_object().then(|| encoding(&case["encoding"]));
        assert_eq!(plan.binding(task, noised), digest(&case["subject"]), "{}", case["name"]);
        let dedup_tag = DedupTag::new(&bytes(&case["secret"]), task, plan.window);
        assert_eq!(dedup_tag.digest, digest(&case["mark"]), "{}", case["name"]);

        let strings = list(&case["strings"]);
        let answers = Answers {
            numbers: list(&case["numbers"]).iter().map(real).collect(),
            keys: strings.iter().flat_map(|string| bytes(&string["key"])).collect(),
            counts: strings.iter().map(|string| real(&string["count"])).collect(),
        };
        let cohort = CohortId(array(&case["cohort"]));
        let vector = plan.encode(&answers, cohort, noised, Noise::of_client, &mut rounding_up());
        assert_lanes(&vector.unwrap(), &case);
    }
}
