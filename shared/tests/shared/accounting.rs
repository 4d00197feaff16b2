//! Epsilon against Google's dp-accounting, the ledger, and what tasks and clients refuse.

use covey_shared::CohortId;
use covey_shared::encoding::Scale;
use covey_shared::privacy::{DpGuarantee, DpPolicy, Entry, Mechanism, Spent, epsilon};
use covey_shared::secagg::client::Violation;
use covey_shared::secagg::{Fraction, Sizing};
use covey_shared::task::{Calibration, Task, TaskError};
use covey_shared::weights::{Shape, Tensor};

/// `settings` begins under `[privacy]`.
pub fn task(settings: &str) -> Result<Task, TaskError> {
    Task::from_toml(&format!("name = 't'\nmodel = 'm'\n[privacy]\n{settings}"))
}

pub fn calibrate(settings: &str, length: usize) -> Result<Calibration, TaskError> {
    Ok(Calibration::of(&task(settings)?, &Shape::flat(length))?.unwrap())
}

#[test]
fn epsilon_is_above_the_exact_gaussian_and_near_its_renyi_bound() {
    let rows: Vec<&str> = include_str!("epsilons/gaussian.csv").lines().skip(1).collect();
    assert_eq!(rows.len(), 69);
    for row in rows {
        let numbers: Vec<f64> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
        let [multiplier, participations, delta, exact, renyi] = numbers[..] else {
            panic!("{row}")
        };
        for (extra, length) in [
            ("mechanism = 'central'", 1),
            ("", 100),
            ("clip_quantile = 0.5", 200_000),
            ("[round]\nclients = 60", 1_700_000),
        ] {
            let settings = format!(
                "noise_multiplier = {multiplier}\nmax_participations = {participations}\ndelta = {delta}\n{extra}"
            );
            let ours = calibrate(&settings, length).unwrap().guarantee().epsilon();
            assert!(ours >= exact && (ours / renyi - 1.0).abs() < 0.1, "{row} {extra}: {ours}");
        }
    }
}

#[test]
fn a_cost_bounds_the_skellam_divergence_at_every_order() {
    for (multiplier, length) in [(1e-7, 4), (0.5, 1), (4.0, 10_000)] {
        let calibration = calibrate(&format!("noise_multiplier = {multiplier}"), length).unwrap();
        let noise = calibration.encoding(Scale::FIRST, CohortId([0; 16]), 10).noise().unwrap();
        let (root, mu) = ((length as f64).sqrt(), noise.variance * 6.0);
        assert!(noise.steps >= 32.0 * root);
        assert!((mu.sqrt() / noise.steps / multiplier - 1.0).abs() < 1e-12);
        let l2 = noise.steps + root;
        let l1 = (root * l2).min(l2 * l2);
        for order in [2.0, 3.0, 64.0] {
            let extra = ((2.0 * order - 1.0) * l2 * l2 + 6.0 * l1) / (4.0 * mu * mu);
            let paper = order * l2 * l2 / (2.0 * mu) + extra.min(1.5 * l1 / mu);
            assert!(order * calibration.guarantee().cost >= paper * (1.0 - 1e-12));
        }
    }
}

#[test]
fn a_wanted_epsilon_finds_the_least_noise() {
    // dp-accounting gives 5.2215 for one round at a multiplier of 1.
    let one = calibrate("epsilon = 5.2215\nmax_participations = 1", 1000).unwrap();
    assert!((one.multiplier() - 1.0).abs() < 0.01, "{}", one.multiplier());
    for (wanted, extra) in
        [(0.1, ""), (2.0, "clip_quantile = 0.5"), (50.0, "mechanism = 'central'")]
    {
        let found =
            calibrate(&format!("epsilon = {wanted}\n{extra}"), 200_000).unwrap().guarantee();
        assert!((0.9999 * wanted..=wanted).contains(&found.epsilon()), "{}", found.epsilon());
    }
}

#[test]
fn impossible_settings_are_refused_with_the_reason() {
    for (settings, expected) in [
        ("epsilon = 1\nnoise_multiplier = 1", "`privacy` needs one of"),
        ("epsilom = 1", "did you mean `privacy.epsilon`?"),
        ("noise_multiplier = 0", "`privacy.noise_multiplier` must be a positive"),
        ("epsilon = nan", "`privacy.epsilon` must be a positive"),
        ("epsilon = 1\nclip_norm = -1", "`privacy.clip_norm` must be a positive"),
        ("epsilon = 1\ndelta = 1", "`privacy.delta` must be above 0 and below 1"),
        ("epsilon = 1\nclip_quantile = 0", "`privacy.clip_quantile` must be above 0"),
        ("epsilon = 1\nclip_rate = -0.1", "`privacy.clip_rate` must be above 0"),
        ("epsilon = 1\nmax_participations = 0", "`privacy.max_participations` must be at least 1"),
        ("epsilon = 1\nmechanism = 'local'", "`privacy.mechanism` is wrong"),
        ("epsilon = 1\n[train]\nnormalize_steps = true", "cannot go with `[privacy]`"),
        ("epsilon = 1e-8\ndelta = 1e-30", "`privacy.epsilon` is out of reach with this"),
        ("epsilon = 0.001", "`privacy.epsilon` is out of reach: noise of multiplier"),
        ("noise_multiplier = 1e6", "cannot fit a ring of 32 bits"),
        ("noise_multiplier = 4\n[compression]\nbits = 16", "16 bits; leave it out"),
        ("noise_multiplier = 0.1\n[compression]\nbits = 8", "8 bits; use 14 or more"),
    ] {
        let message = calibrate(settings, 10_000).unwrap_err().to_string();
        assert!(message.contains(expected), "{settings}: {message}");
    }
    let batch_norm = Shape(vec![Tensor { range: 0..4, statistic: true }]);
    let error = Calibration::of(&task("epsilon = 1").unwrap(), &batch_norm).unwrap_err();
    assert!(error.to_string().contains("BatchNorm"));
}

#[test]
fn every_cohort_of_a_task_keeps_its_guarantee() {
    for settings in ["epsilon = 3", "noise_multiplier = 1e-9", "noise_multiplier = 300"] {
        let settings = format!("{settings}\n[round]\nclients = 100");
        let (task, calibration) = (task(&settings).unwrap(), calibrate(&settings, 50_000).unwrap());
        let guarantee = calibration.guarantee();
        for clients in 3..=100 {
            let encoding = calibration.encoding(Scale::FIRST, CohortId([0; 16]), clients);
            let kept =
                guarantee.as_kept(encoding, task.sizing(clients).unwrap(), Fraction::percent(5));
            assert!((kept.unwrap().cost / guarantee.cost - 1.0).abs() < 1e-12, "{clients}");
        }
    }
}

#[test]
fn a_client_works_out_epsilon_from_the_roster() {
    let calibration = calibrate("epsilon = 3", 100).unwrap();
    let (guarantee, dp_policy) = (calibration.guarantee(), DpPolicy::new(3.0));
    let encoding = calibration.encoding(Scale::FIRST, CohortId([0; 16]), 10);
    let verdict = |threshold, dropouts, collusion| {
        let sizing = Sizing::new(10, 9, threshold, dropouts).unwrap();
        dp_policy.check(guarantee.as_kept(encoding, sizing, Fraction::percent(collusion)))
    };
    assert_eq!(verdict(7, 3, 5), Ok(()));
    for weaker in [verdict(6, 3, 5), verdict(7, 4, 5), verdict(7, 3, 20)] {
        assert!(
            matches!(weaker, Err(Violation::LittleNoise { hundredths: 320..340 })),
            "{weaker:?}"
        );
    }
    assert_eq!(dp_policy.check(None), Err(Violation::NoNoise));
    // A generous delta does not buy a smaller epsilon.
    let lax = calibrate("epsilon = 3\ndelta = 0.01", 100).unwrap().guarantee();
    assert!(dp_policy.check(Some(lax)).is_err());
    let central = Some(DpGuarantee { mechanism: Mechanism::Central, ..guarantee });
    assert_eq!(dp_policy.check(central), Err(Violation::CentralNoise));
    assert_eq!(DpPolicy { allow_central: true, ..dp_policy }.check(central), Ok(()));
}

#[test]
fn the_ledger_holds_the_costliest_client_through_changes_of_settings() {
    let guarantee = |cost, max_participations| {
        Some(DpGuarantee {
            mechanism: Mechanism::Distributed,
            cost,
            delta: 1e-6,
            max_participations,
        })
    };
    let entry = |cost, most, cohorts| Entry { guarantee: guarantee(cost, most), cohorts };
    for (entries, participations, cost) in [
        (vec![], 0, 0.0),
        (vec![entry(0.5, 10, 4)], 4, 2.0),
        (vec![entry(0.5, 10, 400)], 10, 5.0),
        (vec![entry(0.5, 10, 400), entry(2.0, 10, 3)], 10, 9.5),
        (vec![entry(0.5, 10, 400), entry(2.0, 2, 50), entry(1.0, 2, 50)], 10, 8.0),
        // A lower limit later takes nothing back.
        (vec![entry(1.0, 30, 25), entry(0.5, 10, 50)], 30, 27.5),
    ] {
        let spent = Spent::of(&entries, guarantee(0.5, 10)).unwrap();
        assert_eq!(
            (spent.participations, spent.epsilon),
            (participations, Some(epsilon(cost, 1e-6)))
        );
        assert_eq!(spent.max_epsilon, Some(epsilon(cost.max(5.0), 1e-6)));
    }
    let unnoised = Entry { guarantee: None, cohorts: 2 };
    assert_eq!(Spent::of(&[unnoised], None), None);
    let spent = Spent::of(&[entry(0.5, 10, 4), unnoised], None).unwrap();
    assert_eq!((spent.epsilon, spent.unnoised_cohorts), (None, 2));
}
