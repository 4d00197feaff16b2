//! Task files with `[helper]`: their defaults, their rules, and the noise and ring of their batches.

use std::time::Duration;

use covey_shared::encoding::{Contribution, Encoding, Scale};
use covey_shared::privacy::Mechanism;
use covey_shared::task::{BatchSizes, Calibration, ServerOptimizer, Task, TaskError};
use covey_shared::vector::Vector;
use covey_shared::weights::{Shape, Tensor};
use covey_shared::{CohortId, ENCODING_REVISION};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

/// P-256's generator, compressed.
const KEY: &str = "A2sX0fLhLEJH-Lzm5WOkQPJ3A32BLeszoPShOUXYmMKW";
const EXACT: &str = "[privacy]\nmechanism = 'none'";
const COUNT: &str = "[statistics.fields.a]\noperators = ['count']";

fn read(settings: &str, values: usize) -> Result<Task, TaskError> {
    if settings.contains("[statistics") {
        return Task::from_toml(&format!("name = 't'\n{settings}"));
    }
    Task::from_toml(&format!("name = 't'\nmodel = 'm'\n{settings}"))?.derive(&Shape::flat(values))
}

fn task(settings: &str) -> Task {
    read(settings, 100).unwrap()
}

/// Through JSON, as a task is stored.
fn changed(task: &Task, patch: Value) -> Result<Task, TaskError> {
    let stored: Task = serde_json::from_value(json!(task)).unwrap();
    assert_eq!(&stored, task);
    let changed = stored.changed(patch.as_object().unwrap())?;
    if changed.statistics.is_some() { Ok(changed) } else { changed.derive(&Shape::flat(100)) }
}

fn encoding(task: &Task, values: usize) -> Encoding {
    let (shape, most) = (Shape::flat(values), task.round_batch().most);
    task.encoding(&shape, Scale::FIRST, CohortId([7; 16]), most, ENCODING_REVISION).unwrap()
}

#[test]
fn the_heading_alone_gives_private_rounds_of_a_hundred() {
    let task = task("[helper]");
    let (helper, privacy) = (task.helper.as_ref().unwrap(), task.privacy.unwrap());
    assert_eq!((helper.remote(), helper.expiry), (None, Duration::from_secs(30 * 86_400)));
    assert_eq!(task.round_batch(), BatchSizes { least: 100, full: 100, most: 200 });
    assert_eq!(
        (privacy.mechanism, privacy.epsilon, privacy.max_participations, privacy.clip_quantile),
        (Mechanism::Helper, Some(8.0), 1, Some(0.5))
    );
    assert_eq!((task.max_staleness(), task.round_sizes().max_dropout), (20, 0.0));
}

#[test]
fn what_is_stated_stays() {
    let sizes = |round: &str| {
        let BatchSizes { least, full, most } = task(&format!("[helper]\n{round}")).round_batch();
        [least, full, most]
    };
    assert_eq!(sizes("[round]\nclients = 10"), [10, 10, 20]);
    assert_eq!(sizes("[round]\nclients = 500\nmin_clients = 3"), [3, 500, 1000]);
    assert_eq!(sizes("[round]\nmin_clients = 300"), [300, 300, 600]);
    assert_eq!(sizes("[round]\nclients = 100000"), [100_000, 100_000, 110_000]);
    assert_eq!(
        sizes(&format!("{EXACT}\n[tables.a]\n[round]\nclients = 9000")),
        [9000, 9000, 10_000]
    );

    let privacy = task("[helper]\n[privacy]\nnoise_multiplier = 2").privacy.unwrap();
    assert_eq!((privacy.epsilon, privacy.clip_quantile), (None, None));
    let remote = format!(
        "[helper]\nurl = 'http://[::1]:1/h'\nkey = '{KEY}'\norigin = 'https://A.test:443/'"
    );
    let helper = task(&remote).helper.unwrap();
    assert_eq!(helper.remote(), Some(("http://[::1]:1/h", KEY.parse().unwrap())));
    assert_eq!(helper.origin.as_deref(), Some("https://a.test"));
    task(&format!("[helper]\nurl = 'http://helper.test'\nkey = '{KEY}'\nallow_http = true"));
}

#[test]
fn only_a_task_that_states_no_rate_gets_an_adaptive_server() {
    let optimizer = |task: Task| (task.server.optimizer, task.server.learning_rate);
    assert_eq!(optimizer(task("[helper]")), (ServerOptimizer::Adam, 0.01));
    for stated in [
        "[train]\nlearning_rate = 0.01",
        "[server]\noptimizer = 'fedavg'",
        "[privacy]\nclip_norm = 1",
        EXACT,
    ] {
        let task = task(&format!("[helper]\n{stated}"));
        assert_eq!(changed(&task, json!({})).unwrap(), task);
        assert_eq!(optimizer(task), (ServerOptimizer::FedAvg, 1.0), "{stated}");
    }
    let with_rate = |section: &str| {
        optimizer(
            changed(&task("[helper]"), json!({ section: { "learning_rate": 0.02 } })).unwrap(),
        )
    };
    assert_eq!(with_rate("server"), (ServerOptimizer::Adam, 0.02));
    assert_eq!(with_rate("train"), (ServerOptimizer::Adam, 0.01));
}

#[test]
fn exact_sums_stay_exact_until_a_change_says_otherwise() {
    let (noised, exact) = (task("[helper]"), task(&format!("[helper]\n{EXACT}")));
    assert_eq!((exact.privacy, exact.max_staleness(), exact.round.clients), (None, 0, 100));
    assert_eq!(changed(&exact, json!({})).unwrap(), exact);
    assert_eq!(changed(&exact, json!({ "rounds": 3 })).unwrap().privacy, None);
    assert_eq!(changed(&noised, json!({ "privacy": { "mechanism": "none" } })).unwrap(), exact);
    for privacy in [json!(null), json!({ "mechanism": null }), json!({ "mechanism": "helper" })] {
        assert_eq!(changed(&exact, json!({ "privacy": privacy })).unwrap(), noised);
    }
    let error = changed(&exact, json!({ "privacy": { "epsilon": 1 } })).unwrap_err();
    assert!(error.to_string().starts_with("`privacy.epsilon` has no effect"), "{error}");

    // These are the sizes that a task without a helper has by default.
    let small = task(&format!("[helper]\n{EXACT}\n[round]\nclients = 10\nmin_clients = 3"));
    assert_eq!(changed(&small, json!({})).unwrap(), small);
    assert_ne!(small.as_written(), exact.as_written());
}

#[test]
fn a_task_gains_and_loses_its_helper_and_keeps_its_noise() {
    let (gain, lose) = (json!({ "helper": {} }), json!({ "helper": null }));
    let plain = task("");
    assert_eq!(changed(&plain, gain.clone()).unwrap(), task("[helper]"));
    assert_eq!(changed(&plain, lose.clone()).unwrap(), plain);
    assert_eq!(changed(&task(&format!("[helper]\n{EXACT}")), lose.clone()).unwrap(), plain);

    let privacy = "[privacy]\nepsilon = 8\nmax_participations = 1";
    assert_eq!(changed(&task("[helper]"), lose).unwrap(), task(privacy));
    assert_eq!(changed(&task(privacy), gain).unwrap(), task("[helper]"));
}

#[test]
fn a_task_without_the_new_keys_has_the_json_that_it_had() {
    let settings = json!(task("[privacy]\nepsilon = 4"));
    assert!(settings.get("helper").is_none());
    assert_eq!(
        settings["schedule"],
        json!({ "decay": "none", "factor": 0.1, "rounds": null, "warmup": 0 })
    );
}

#[test]
fn errors_name_the_key_and_the_cure() {
    let with_key = |url: &str| format!("url = '{url}'\nkey = '{KEY}'");
    let none = "set `privacy.mechanism = \"none\"`";
    let cases: [(&str, &str); _] = [
        ("url = 'https://h.test'", "`helper.key` is required with `helper.url`"),
        (&format!("key = '{KEY}'"), "`helper.url` is required with `helper.key`"),
        ("url = 'https://h.test'\nkey = 'AAAA'", "`helper.key` is wrong"),
        (&with_key("http://h.test"), "`helper.url` must begin with https://"),
        (&with_key("http://localhost.h.test"), "`helper.allow_http = true`"),
        (&with_key("h.test:8471"), "`helper.url` must be a URL"),
        (&with_key("https://me:secret@h.test"), "`helper.url` must have no user"),
        (&with_key(&format!("https://h.test/{}", "a".repeat(2048))), "at most 2048 bytes"),
        ("allow_http = true", "`helper.allow_http` applies only with"),
        ("origin = 'https://a.test/covey'", "`helper.origin` must have no path"),
        ("origin = 'a.test'", "`helper.origin` must be a URL"),
        ("expiry = '2years'", "`helper.expiry` must be between"),
        ("uri = 'https://h.test'", "did you mean `helper.url`?"),
        ("[privacy]\nmechanism = 'central'", "must be \"helper\" in a task with `[helper]`"),
        ("[privacy]\nmechanism = 'none'\ndelta = 0.1", "`privacy.delta` has no effect"),
        ("[round]\nmode = 'async'", "`round.mode` does not apply with `[helper]`"),
        ("[round]\nconcurrency = 300", "`round.concurrency` does not apply"),
        ("[round]\ncohort_size = 50", "`round.cohort_size` does not apply"),
        ("[secure]\nmax_dropout = 0.1", "`secure` does not apply"),
        ("[round]\nmax_staleness = 101", "`round.max_staleness` must be at most 100"),
        (&format!("{EXACT}\n[round]\nmax_staleness = 1"), "`round.max_staleness` does not apply"),
        ("[round]\nclients = 100001", "`round.clients` must be between 2 and 100000"),
        ("[round]\nclients = 50\nmin_clients = 51", "`round.clients`, which is 50"),
        (&format!("{COUNT}\n[round]\nclients = 10001"), "10000 with `[tables]` or `[statistics]`"),
        ("[compression]\nbits = 7", "the sum of a batch of 200"),
        ("[tables.a]", none),
        ("[train]\nnormalize_steps = true", none),
        ("[statistics.fields.a]\ntype = 'string'\noperators = ['frequent']", none),
    ];
    for (settings, expected) in cases {
        let error = read(&format!("[helper]\n{settings}"), 100).unwrap_err().to_string();
        assert!(error.contains(expected), "{settings}: {error}");
    }
    let batch_norm = Shape(vec![Tensor { range: 0..4, statistic: true }]);
    let error = Calibration::of(&task("[helper]"), &batch_norm).unwrap_err().to_string();
    assert!(error.contains("BatchNorm") && error.ends_with(none), "{error}");
    let error = read("[privacy]\nmechanism = 'helper'\nepsilon = 1", 100).unwrap_err();
    assert!(error.to_string().contains("only in a task with `[helper]`"), "{error}");
}

#[test]
fn statistics_need_no_more_than_the_heading() {
    let noised = task(&format!("[helper]\n{COUNT}"));
    assert_eq!(noised.statistics.as_ref().unwrap().max_records, Some(1));
    assert_eq!(noised.evaluation_batch(), BatchSizes { least: 100, full: 100, most: 10_000 });
    let exact = changed(&noised, json!({ "privacy": { "mechanism": "none" } })).unwrap();
    assert_eq!(exact, task(&format!("[helper]\n{EXACT}\n{COUNT}")));
}

/// By the conversion of Canonne, Kamath and Steinke, ε = 8 at δ = 10⁻⁶ affords most at order 4 or 5.
#[test]
fn a_report_costs_what_its_terms_say_and_uses_the_whole_budget() {
    let affordable =
        |order: f64| (8.0 - (1.0 - 1.0 / order).ln() + (1e-6 * order).ln() / (order - 1.0)) / order;
    let budget = affordable(4.0).max(affordable(5.0));
    for (clients, values) in
        [(3, 1), (100, 26_010), (100_000, 1), (100_000, 10_000), (1000, 1_000_000)]
    {
        let task = read(&format!("[helper]\n[round]\nclients = {clients}"), values).unwrap();
        let cost = Calibration::of(&task, &Shape::flat(values)).unwrap().unwrap().guarantee().cost;
        let noise = encoding(&task, values).noise().unwrap();
        let ratio = noise.bound(values) as f64 / noise.sigma() as f64;
        assert_eq!(cost, ratio * ratio / 2.0);
        assert!((0.99 * budget..=budget).contains(&cost), "{cost} of {budget} for {clients}");
    }
}

/// Updates that are all alike make the largest sum, which is one encoding times their number.
#[test]
fn the_ring_holds_a_batch_that_is_as_full_as_it_can_be() {
    let rng = &mut StdRng::seed_from_u64(1);
    for (privacy, values) in
        [("[privacy]\nclip_norm = 1", 1), ("[privacy]\nclip_norm = 1", 1000), (EXACT, 1000)]
    {
        let task =
            read(&format!("[helper]\n{privacy}\n[round]\nclients = 100000"), values).unwrap();
        let (encoding, most) = (encoding(&task, values), task.round_batch().most);
        let mut update = vec![0.0; values];
        update[0] = 1.0;
        let one = encoding.encode(
            &Contribution::new(update, 1, None, Some(0.0), Some(0.0)).unwrap(),
            most,
            rng,
        );
        let all = |lane: i64| lane.wrapping_mul(most.into());
        let totals = Vec::from_iter(one.totals().map(all));
        let sum = Vector::new(one.layout(), one.values().map(all), &totals);
        let aggregate = encoding.decode(&sum, most, most, &[]).unwrap();
        let mean = aggregate.sum[0] / aggregate.weight;
        assert!((mean - 1.0).abs() < 2e-3, "{mean} with {privacy} and {values} values");
    }
}

#[test]
fn a_schedule_may_change_the_servers_rate_in_place_of_the_clients() {
    let schedule = "rounds = 4\n[schedule]\ndecay = 'linear'\nfactor = 0";
    let rates = |task: &Task| {
        [1, 3].map(|round| {
            (task.training_in(round).learning_rate, task.server_in(round).learning_rate)
        })
    };
    let of_server = task(&format!("{schedule}\napplies_to = 'server'"));
    assert_eq!(rates(&of_server), [(0.01, 1.0), (0.01, 0.5)]);
    assert_eq!(rates(&task(schedule)), [(0.01, 1.0), (0.005, 1.0)]);
    let reset = changed(&of_server, json!({ "schedule": { "applies_to": null } })).unwrap();
    assert_eq!(reset, task(schedule));
}
