//! Sums that no honest cohort makes, and a window with too many strings.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::totals::Seen;
use super::*;

const FIELDS: &str = r#"
    name = "t"
    [statistics.keys]
    key = ["a", "b"]
    [statistics.fields.x]
    range = [1, 1e15]
    by = "key"
    bins = 3
    operators = ["sum", "mean", "variance", "product", "minimum", "maximum", "histogram", "quantiles"]
"#;

#[test]
fn any_sum_gives_results_that_can_be_stored_and_read() {
    let strings = "[statistics.fields.s]\ntype = \"string\"\noperators = [\"frequent\"]";
    let noise = "[statistics]\nmax_records = 1\n[privacy]\nepsilon = 1";
    let mut rng = StdRng::seed_from_u64(1);
    for more in ["type = \"float\"", strings, noise] {
        let task = Arc::new(Task::from_toml(&format!("{FIELDS}{more}")).unwrap());
        let statistics = task.statistics.as_ref().unwrap();
        let spec = StatisticsJob::of(task.clone(), 1).unwrap().spec(0, CohortId([1; 16]), 10);
        let mut read = || {
            let lane = || [0, 1, -1, i64::MAX, i64::MIN, rng.random()][rng.random_range(0..6)];
            let sum =
                covey_shared::vector::Vector::new(spec.layout(), std::iter::repeat_with(lane), &[]);
            Totals::read(statistics, &spec, &sum, 10)
        };
        for _ in 0..100 {
            let stored = serde_json::to_string(&read().merge(&read())).unwrap();
            let totals: Totals = serde_json::from_str(&stored).unwrap();
            let json = serde_json::to_string(&totals.results(statistics, 1, 0, "")).unwrap();
            let Results { clients, fields, .. } = serde_json::from_str(&json).unwrap();
            assert_eq!(clients, 20);
            assert!(fields["x"].mean.is_none_or(|mean| (1.0..=1e15).contains(&mean)));
        }
    }
}

#[test]
fn a_window_forgets_its_rarest_strings_to_stay_small() {
    let with = |texts: std::ops::Range<u32>| {
        let seen = texts.map(|text| (text.to_string(), Seen { count: 1, clients: 1 }));
        Totals { strings: [(0, seen.collect())].into(), ..Totals::default() }
    };
    assert!(!with(0..30_000).merge(&with(29_998..50_000)).pruned);
    let merged = with(0..30_000).merge(&with(29_998..50_001));
    assert!(merged.pruned);
    assert_eq!(Vec::from_iter(merged.strings[&0].keys()), ["29998", "29999"]);
}
