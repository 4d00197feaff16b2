//! Tallies and their totals, against figures worked out by hand.

use std::collections::HashSet;
use std::time::Duration;

use covey_shared::evaluation::{Limits, Metrics, Scoring, Tally, TallyError, Totals};
use covey_shared::secagg::MAX_CLIENTS;
use covey_shared::task::Task;
use covey_shared::training::Training;
use covey_shared::vector::Vector;
use covey_shared::wire::{Plan, Reply};
use covey_shared::{Code, Digest, ModelInfo};

fn metrics(scoring: Scoring, labels: &[(usize, &[f64])]) -> Metrics {
    let cohort = |(class, logits): &(usize, &[f64])| {
        let mut tally = Tally::new(scoring, 1);
        tally.add(1.0, 0.25);
        tally.classify(1.0, *class, logits);
        Totals::read(scoring, &tally.finish().unwrap(), 3)
    };
    labels.iter().map(cohort).reduce(|a, b| a.merge(&b)).unwrap().metrics(0)
}

#[test]
fn a_confident_models_scores_are_still_told_apart() {
    // As probabilities, all four are above 0.9999. Three of the four pairs are in order.
    let labels: [(usize, &[f64]); 4] =
        [(0, &[0.0, 10.0]), (1, &[0.0, 12.0]), (0, &[0.0, 14.0]), (1, &[0.0, 900.0])];
    let fine = metrics(Scoring::new(2, 500).unwrap(), &labels);
    assert_eq!((fine.auc, fine.auc_error, fine.accuracy), (Some(0.75), Some(0.0), Some(0.5)));
    assert_eq!((fine.cohorts, fine.clients, fine.examples, fine.loss), (4, 12, 4, 0.25));
    let coarse = metrics(Scoring::new(2, 2).unwrap(), &labels);
    assert_eq!((coarse.auc, coarse.auc_error), (Some(0.5), Some(0.5)));
    let none = metrics(Scoring::new(2, 0).unwrap(), &labels);
    assert_eq!(none.confusion, Some(vec![vec![0.0, 2.0], vec![0.0, 2.0]]));
    assert_eq!((none.auc, none.class_auc), (None, None));
}

#[test]
fn past_a_hundred_classes_only_loss_and_accuracy_are_sent() {
    let (scoring, logits) =
        (Scoring::new(101, 500).unwrap(), Vec::from_iter((0..101).map(f64::from)));
    assert_eq!(scoring.layout().values, 0);
    let many = metrics(scoring, &[(100, &logits), (7, &logits)]);
    assert_eq!((many.accuracy, many.confusion, many.auc), (Some(0.5), None, None));
}

#[test]
fn a_loss_of_any_size_survives_the_largest_cohort() {
    let scoring = Scoring::new(0, 0).unwrap();
    let finish = |weight, loss| {
        let mut tally = Tally::new(scoring, 1);
        tally.add(weight, loss);
        tally.finish()
    };
    for (weight, loss) in [(1.0, 3e-9), (5e8, -0.7), (1000.0, 4.1e25)] {
        let one = finish(weight, loss).unwrap();
        let all = one.totals().map(|total| total.checked_mul(MAX_CLIENTS.into()).unwrap());
        let sum = Vector::new(one.layout(), [], &Vec::from_iter(all));
        let mean = Totals::read(scoring, &sum, MAX_CLIENTS).metrics(0).loss;
        assert!((mean / loss - 1.0).abs() < 1e-5, "{mean} for {loss}");
    }
    assert_eq!(finish(1.0, f64::NAN).err(), Some(TallyError::NotFinite));
    assert_eq!(finish(6e8, 1.0).err(), Some(TallyError::Weight));
}

#[test]
fn the_table_follows_the_round_and_names_its_faults() {
    let read = |keys: &str| {
        let round = "[round]\nclients = 40\ncohort_size = 20\nmin_clients = 8";
        Task::from_toml(&format!("name = \"t\"\nmodel = \"m\"\n{round}\n[evaluate]\n{keys}"))
    };
    for (keys, sizes) in [("", 8..=20), ("clients = 5", 5..=5), ("min_clients = 3", 3..=20)] {
        let task = read(keys).unwrap();
        assert_eq!(task.evaluate.unwrap().sizes(&task.round), sizes);
    }
    for (keys, message) in [
        ("clients = 1", "`evaluate.clients` must be between 2"),
        ("min_clients = 21", "`evaluate.min_clients` must be between 2"),
        ("bins = 1001", "`evaluate.bins` must be between 2 and 1000"),
        ("share = 0", "`evaluate.share` must be above 0"),
        ("max_examples = 0", "`evaluate.max_examples` must be between 1"),
        ("loss_range = [2, 1]", "`evaluate.loss_range` must be [low, high]"),
        ("loss_range = [0, inf]", "`evaluate.loss_range` must be [low, high]"),
        ("[privacy]\nepsilon = 4\n[train]\nloss = \"mse\"", "`evaluate.loss_range` is required"),
        ("bin = 5", "did you mean `evaluate.bins`?"),
    ] {
        let error = read(keys).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_plan_carries_its_limits_and_its_digest_covers_them() {
    let blob = Digest::of(b"blob");
    let (graph, weights, data) = (blob, blob, blob);
    let plan = |max_examples, loss_range| Plan {
        model: ModelInfo { version: 0, graph, weights, data, quantized: false, tables: None },
        training: Training::default(),
        max_weight: None,
        heartbeat: Duration::from_secs(1),
        scoring: Scoring::new(2, 500).unwrap().limited(Limits { max_examples, loss_range }),
        privacy: None,
        sizes: None,
        helper: None,
    };
    let plans =
        [plan(1, [0.0, 3.0]), plan(2, [0.0, 3.0]), plan(1, [-1.0, 3.0]), plan(1, [0.0, 4.0])];
    assert_eq!(HashSet::<Digest>::from_iter(plans.iter().map(Plan::digest)).len(), 4);
    let reply = Reply::Plan(Box::new(plan(77, [-0.125, 3.0])));
    let mut bytes = reply.encode();
    assert_eq!(Reply::decode(&bytes).unwrap(), reply);

    let at = bytes.windows(8).position(|each| each == (-0.125f64).to_le_bytes()).unwrap();
    for low in [3.0, f64::NAN, f64::NEG_INFINITY] {
        bytes[at..at + 8].copy_from_slice(&low.to_le_bytes());
        assert_eq!(Reply::decode(&bytes).unwrap_err().code, Code::Malformed);
    }
}
