//! What a task with `[privacy]` gets for the keys that it leaves out.

use covey_shared::CohortId;
use covey_shared::encoding::Scale;
use covey_shared::privacy::epsilon;
use covey_shared::task::{Calibration, Task, TaskError};
use covey_shared::weights::Shape;
use serde_json::json;

fn derive(settings: &str, values: usize) -> Result<Task, TaskError> {
    Task::from_toml(&format!("name = 't'\nmodel = 'm'\n{settings}"))?.derive(&Shape::flat(values))
}

fn sizes(settings: &str, values: usize) -> (u32, u32) {
    let round = derive(settings, values).unwrap().round;
    (round.clients, round.min_clients)
}

/// The noise's length over that of so many updates, in so many cohorts, by plain arithmetic. With
/// the default shares, 65% of a cohort must bring the whole noise.
fn ratio(task: &Task, values: usize, clients: u32, cohorts: u32) -> f64 {
    let multiplier = Calibration::of(task, &Shape::flat(values)).unwrap().unwrap().multiplier();
    multiplier * (f64::from(cohorts) * values as f64 / 0.65).sqrt() / f64::from(clients)
}

#[test]
fn the_smallest_round_just_stands_out_from_the_noise() {
    for (privacy, values) in [("epsilon = 4", 100_000), ("epsilon = 8", 7850), ("epsilon = 1", 50)]
    {
        let task = derive(&format!("[privacy]\n{privacy}"), values).unwrap();
        let smallest = ratio(&task, values, task.round.min_clients, 1);
        assert!((0.9..1.0).contains(&smallest), "{smallest} for {privacy}");
        assert_eq!(task.round.clients, (task.round.min_clients * 5).div_ceil(4));
    }
    let task = derive("[privacy]\nepsilon = 4\n[round]\ncohort_size = 1000", 100_000).unwrap();
    let (clients, fewest) = (task.round.clients, task.round.min_clients);
    assert!(ratio(&task, 100_000, clients, clients / 1000) < 1.0 && fewest == 1000);
}

#[test]
fn a_round_is_large_enough_for_a_default_client_however_little_the_noise() {
    // Of 28, 8 may drop out.
    assert_eq!(sizes("[privacy]\nnoise_multiplier = 0.01", 10), (35, 28));
    let fields = "[statistics]\nmax_records = 1\n[statistics.fields.a]\noperators = ['count']";
    let privacy = "[privacy]\nepsilon = 4\nmax_participations = 1";
    let round = Task::from_toml(&format!("name = 't'\n{privacy}\n{fields}")).unwrap().round;
    assert_eq!((round.clients, round.min_clients), (35, 28));
}

#[test]
fn what_is_stated_stays() {
    let private = "[privacy]\nepsilon = 4\n[round]";
    assert_eq!(sizes(&format!("{private}\nclients = 50\nmin_clients = 5"), 100_000), (50, 5));
    assert_eq!(sizes(&format!("{private}\nclients = 50"), 100_000), (50, 50));
    assert_eq!(sizes(&format!("{private}\nmin_clients = 5000"), 100_000), (5000, 5000));
    assert_eq!(sizes("[privacy]\nnoise_multiplier = 0.01\n[round]\nclients = 10", 10), (10, 3));
    assert_eq!(sizes(&format!("{private}\nmode = 'async'\nconcurrency = 30"), 100_000), (30, 30));
    assert_eq!(sizes("", 100_000), (10, 3));

    let clipping = |keys: &str| {
        let privacy = derive(&format!("[privacy]\n{keys}"), 100).unwrap().privacy.unwrap();
        (privacy.clip_norm, privacy.clip_quantile)
    };
    assert_eq!(clipping("epsilon = 4"), (0.1, Some(0.5)));
    assert_eq!(clipping("epsilon = 4\nclip_norm = 2"), (2.0, None));
    assert_eq!(clipping("noise_multiplier = 4"), (1.0, None));
}

#[test]
fn noise_that_no_round_can_outgrow_is_refused() {
    let error = derive("[privacy]\nepsilon = 4", 20_000_000).unwrap_err().to_string();
    assert!(error.starts_with("`round.clients` is left out, and no round is large"), "{error}");
}

/// The figure in docs/privacy.md.
#[test]
fn invented_members_leave_a_client_its_own_noise_alone() {
    let task = derive("[privacy]\nepsilon = 4\n[round]\nclients = 64", 1000).unwrap();
    let encoding = task.encoding(&Shape::flat(1000), Scale::FIRST, CohortId([0; 16]), 64, 0);
    let cost = encoding.unwrap().noise().unwrap().cost(1000, 1);
    assert_eq!(epsilon(20.0 * cost, 1e-6).round(), 38.0);
}

#[test]
fn new_settings_derive_anew() {
    let changed = |task: &Task, patch: serde_json::Value| {
        // Through JSON, as a task is stored.
        let stored: Task = serde_json::from_value(json!(task)).unwrap();
        stored.changed(patch.as_object().unwrap()).unwrap().derive(&Shape::flat(7850)).unwrap()
    };
    let [plain, loose, tight] = ["", "[privacy]\nepsilon = 8", "[privacy]\nepsilon = 2"]
        .map(|settings| derive(settings, 7850).unwrap());
    assert_eq!(changed(&loose, json!({ "privacy": { "epsilon": 2 } })), tight);
    assert_eq!(changed(&plain, json!({ "privacy": { "epsilon": 2 } })), tight);
    assert_eq!(changed(&tight, json!({ "privacy": null })), plain);
    assert_eq!(changed(&tight, json!({ "round": { "clients": 40 } })).round.min_clients, 40);
    assert_eq!((tight.as_written().round, tight.as_written().derived), (plain.round, vec![]));
}
