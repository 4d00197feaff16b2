//! Evaluation under noise, from clients' labels to the figures and their stated errors, against
//! plain arithmetic on the labels.

use std::sync::Arc;

use covey_rounds::{EvaluationJob, EvaluationSpec};
use covey_shared::encoding::Contribution;
use covey_shared::evaluation::{Metrics, Scoring, Tally, Totals};
use covey_shared::privacy::{DiscreteGaussian, DpGuarantee, Mechanism};
use covey_shared::task::{Calibration, Task};
use covey_shared::vector::Vector;
use covey_shared::weights::Shape;
use covey_shared::{CohortId, Digest, ModelInfo};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// A label, and the logit of a yes.
type Label = (bool, f64);

const HELPER: &str = "[helper]\n[evaluate]";
const FAINT: &str =
    "[privacy]\nnoise_multiplier = 1e-4\nmechanism = \"central\"\n[round]\nclients = 9";

fn spec(settings: &str, classes: u32, clients: u32) -> (EvaluationSpec, Option<DpGuarantee>) {
    let shape = Shape::flat(7850);
    let task = Task::from_toml(&format!("name = \"t\"\nmodel = \"m\"\n{settings}")).unwrap();
    let task = task.derive(&shape).unwrap();
    let guarantee = Calibration::of(&task, &shape).unwrap().map(Calibration::guarantee);
    let (blob, scoring) = (Digest::of(b"blob"), Scoring::new(classes, 500).unwrap());
    let (graph, weights, data) = (blob, blob, blob);
    let model = ModelInfo { version: 0, graph, weights, data, quantized: false, tables: None };
    let job = EvaluationJob::of(Arc::new(task), guarantee).unwrap();
    let (plan, spec) =
        (job.plan(model, scoring), job.spec(model, scoring, CohortId([7; 16]), clients));
    assert_eq!((plan.privacy, plan.scoring), (guarantee, Some(spec.scoring)));
    // Another node runs it from its JSON.
    (serde_json::from_str(&serde_json::to_string(&spec).unwrap()).unwrap(), guarantee)
}

fn loss(&(label, logit): &Label) -> f64 {
    (if label { -logit } else { logit }).exp().ln_1p()
}

fn is_right(&(label, logit): &Label) -> f64 {
    f64::from(label == (logit > 0.0))
}

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, n), value| (sum + value, n + 1.0));
    sum / count
}

/// Five labels each, of a model that is right four times in five.
fn clients(count: usize, rng: &mut StdRng) -> Vec<Vec<Label>> {
    let mut label = |_| {
        let label = rng.random_bool(0.5);
        (label, rng.random_range(-1.0..4.0) * if label { 1.0 } else { -1.0 })
    };
    (0..count).map(|_| (0..5).map(&mut label).collect()).collect()
}

fn values(spec: &EvaluationSpec, labels: &[Label]) -> Contribution {
    let mut tally = Tally::new(spec.scoring, labels.len());
    for label in labels {
        tally.add(1.0, loss(label));
        tally.classify(1.0, label.0.into(), &[0.0, label.1]);
    }
    tally.finish_within(spec.scoring.limits().unwrap()).unwrap()
}

fn add(a: &Vector, b: &Vector) -> Vector {
    Vector::new(a.layout(), a.values().zip(b.values()).map(|(a, b)| a + b), &[])
}

fn sum(spec: &EvaluationSpec, clients: &[Vec<Label>], rng: &mut StdRng) -> Vector {
    let encode =
        |labels: &Vec<Label>| spec.encoding().unwrap().encode(&values(spec, labels), 200, rng);
    clients.iter().map(encode).fold(Vector::zeros(spec.layout()), |all, one| add(&all, &one))
}

/// As the helper releases it, and the aggregator reads it.
fn released(spec: &EvaluationSpec, sum: &Vector, clients: u32) -> Totals {
    let sigma = spec.encoding().unwrap().noise().unwrap().sigma();
    spec.read(&add(sum, &DiscreteGaussian::new(sigma).unwrap().vector(sum.layout())), clients)
}

/// Over 1,000 draws the ratio deviates by 0.022, so honest errors fail less than once in 10⁷ runs.
fn assert_scatter(name: &str, draws: &[Metrics], truth: f64, read: fn(&Metrics) -> (f64, f64)) {
    let misses =
        Vec::from_iter(draws.iter().map(read).map(|(value, error)| (value - truth) / error));
    let ratio = mean(misses.iter().map(|miss| miss * miss)).sqrt();
    assert!((0.82..1.18).contains(&ratio), "the {name} deviates by {ratio} of its stated error");
    let bias = mean(misses);
    assert!(bias.abs() < 0.35, "the {name} is off by {bias} of its stated error on average");
}

fn assert_headlines(draws: &[Metrics], clients: &[Vec<Label>]) {
    let over_clients =
        |of: fn(&Label) -> f64| mean(clients.iter().map(|own| mean(own.iter().map(of))));
    assert_scatter("loss", draws, over_clients(loss), |m| {
        (m.loss, m.standard_errors.unwrap().loss)
    });
    assert_scatter("accuracy", draws, over_clients(is_right), |m| {
        (m.accuracy.unwrap(), m.standard_errors.unwrap().accuracy.unwrap())
    });
    let hits =
        clients.len() as f64 * over_clients(|&(label, logit)| f64::from(label && logit > 0.0));
    assert_scatter("cell", draws, hits, |m| {
        (m.confusion.as_ref().unwrap()[1][1], m.standard_errors.unwrap().confusion.unwrap())
    });
}

#[test]
fn a_hundred_clients_at_the_helpers_defaults_give_useful_figures_with_true_errors() {
    let (rng, (spec, _)) = (&mut StdRng::seed_from_u64(1), spec(HELPER, 2, 200));
    let clients = clients(100, rng);
    let sum = sum(&spec, &clients, rng);
    let draws = Vec::from_iter((0..1000).map(|_| released(&spec, &sum, 100).metrics(0)));
    assert_headlines(&draws, &clients);
    for errors in draws.iter().map(|metrics| metrics.standard_errors.unwrap()) {
        assert!(errors.accuracy.unwrap() < 0.016 && errors.loss < 0.05, "{errors:?}");
        // Two servers' noise of multiplier 0.69, on a count with 1 ⁄ 4.25 of the squared norm.
        assert!((errors.examples - 0.69 * f64::sqrt(2.0 * 4.25)).abs() < 0.03, "{errors:?}");
    }
}

#[test]
fn the_errors_of_several_sums_add_up_and_cover_the_auc() {
    let (rng, (spec, _)) = (&mut StdRng::seed_from_u64(2), spec(HELPER, 2, 200));
    let clients = clients(800, rng);
    let sums = Vec::from_iter(clients.chunks(200).map(|batch| sum(&spec, batch, rng)));
    let draw = |_| {
        let batches = sums.iter().map(|sum| released(&spec, sum, 200));
        batches.reduce(|all, one| all.merge(&one)).unwrap().metrics(0)
    };
    let draws = Vec::from_iter((0..1000).map(draw));
    assert_headlines(&draws, &clients);

    // The edges of eight bins, between which a pair ties.
    let bin = |logit: f64| {
        [-6.0, -2.0, -2.0 / 3.0, 0.0, 2.0 / 3.0, 2.0, 6.0].partition_point(|&edge| edge <= logit)
    };
    let labels = clients.concat();
    let [yes, no] = [true, false].map(|wanted| {
        Vec::from_iter(labels.iter().filter(|label| label.0 == wanted).map(|label| bin(label.1)))
    });
    let pairs = yes
        .iter()
        .flat_map(|yes| no.iter().map(move |no| 0.5 + 0.5 * f64::from(yes.cmp(no) as i8)));
    assert_scatter("AUC", &draws, mean(pairs), |m| {
        (m.auc.unwrap(), m.standard_errors.unwrap().auc.unwrap())
    });
}

#[test]
fn a_cohorts_errors_count_the_noise_of_each_member() {
    let settings = "[privacy]\nnoise_multiplier = 0.05\n[round]\nclients = 8\n[evaluate]\nbins = 2";
    let (rng, (spec, _)) = (&mut StdRng::seed_from_u64(3), spec(settings, 2, 8));
    // One of the eight has dropped out.
    let clients = clients(7, rng);
    let draws =
        Vec::from_iter((0..300).map(|_| spec.read(&sum(&spec, &clients, rng), 7).metrics(0)));
    assert_headlines(&draws, &clients);
}

#[test]
fn clients_weigh_up_to_the_limit_and_their_losses_are_clipped() {
    let settings = format!("{FAINT}\n[evaluate]\nmax_examples = 4\nloss_range = [0.1, 2.0]");
    let (rng, (spec, _)) = (&mut StdRng::seed_from_u64(4), spec(&settings, 2, 9));
    let clients = [vec![(true, 1.0)], vec![(true, -30.0), (false, -1.0)], vec![(false, -9.0); 50]];
    let zeros = Vector::zeros(spec.layout());
    let metrics = spec.read(&add(&sum(&spec, &clients, rng), &zeros), 4).metrics(0);
    // They count as 1, 2 and 4 examples, and the fourth client, which failed, as none.
    let expected = [(loss(&(true, 1.0)) + 2.0 * 2.0 + 4.0 * 0.1) / 7.0, 6.0 / 7.0, 6.0 / 7.0];
    let found = [metrics.loss, metrics.accuracy.unwrap(), metrics.clipped.unwrap()];
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.003), "{found:?}");
    let cells = Vec::from_iter(metrics.confusion.unwrap().concat().iter().map(|cell| cell.round()));
    assert_eq!((metrics.clients, metrics.examples, cells), (4, 7, vec![5.0, 0.0, 1.0, 1.0]));
}

#[test]
fn no_tally_is_longer_than_the_norm_so_none_is_shortened() {
    let rng = &mut StdRng::seed_from_u64(5);
    for classes in [0, 2, 10, 101] {
        let (spec, _) = spec(&format!("{FAINT}\n[evaluate]\nloss_range = [0, 1]"), classes, 9);
        // One label that is wrong, and clipped, puts every value at its extreme.
        let mut tally = Tally::new(spec.scoring, 1);
        tally.add(1.0, 50.0);
        if classes > 0 {
            tally.classify(1.0, 0, &Vec::from_iter((0..classes).map(f64::from)));
        }
        let (encoding, limits) = (spec.encoding().unwrap(), spec.scoring.limits().unwrap());
        let vector = encoding.encode(&tally.finish_within(limits).unwrap(), 9, rng);
        let norm = vector.values().map(|lane| (lane as f64).powi(2)).sum::<f64>().sqrt();
        assert!((norm / encoding.noise().unwrap().steps - 1.0).abs() < 1e-4, "{classes}: {norm}");
        let count = encoding.decode(&vector, 9, 1, &[]).unwrap().sum[0];
        let shares = 2.25 + f64::from(classes > 0) + f64::from((2..=100).contains(&classes));
        assert!((count * shares.sqrt() - 1.0).abs() < 0.002, "{classes}: {count}");
    }
}

#[test]
fn figures_that_the_noise_swamps_have_their_whole_range_as_error() {
    let settings = "[helper]\n[privacy]\nepsilon = 0.1\n[round]\nclients = 3\n[evaluate]";
    let (rng, (spec, _)) = (&mut StdRng::seed_from_u64(6), spec(settings, 2, 6));
    let sum = sum(&spec, &clients(3, rng), rng);
    for metrics in (0..200).map(|_| released(&spec, &sum, 3).metrics(0)) {
        let errors = metrics.standard_errors.unwrap();
        assert_eq!((errors.loss, errors.accuracy, errors.clipped), (2.7, Some(1.0), 1.0));
        assert!(errors.auc.is_none_or(|error| error == 1.0), "{errors:?}");
        assert!((0.0..=2.7).contains(&metrics.loss) && metrics.examples <= 3, "{metrics:?}");
        assert!((0.0..=1.0).contains(&metrics.accuracy.unwrap()));
    }
}

#[test]
fn a_participation_costs_what_one_of_training_does() {
    let cohorts = "[round]\nclients = 40\n[evaluate]\nclients = 30\nmin_clients = 30";
    let distributed = format!("[privacy]\nepsilon = 4\n{cohorts}\n[secure]\nmax_dropout = 0.1");
    let central = format!("[privacy]\nnoise_multiplier = 2\nmechanism = \"central\"\n{cohorts}");
    let sketched = format!("[compression]\nkeep = 0.5\n{HELPER}");
    for settings in [HELPER, &distributed, &central, &sketched] {
        for classes in [2, 100] {
            let (spec, guarantee) = spec(settings, classes, 30);
            let (noise, guarantee) =
                (spec.encoding().unwrap().noise().unwrap(), guarantee.unwrap());
            // Of 30, three may drop out and two collude.
            let honest = if noise.mechanism == Mechanism::Distributed { 25 } else { 1 };
            let ratio = noise.cost(spec.layout().values, honest) / guarantee.cost;
            assert!((0.999..=1.0 + 1e-9).contains(&ratio), "{settings}: {ratio}");
            assert_eq!(noise.mechanism, guarantee.mechanism);
        }
    }
}

#[test]
fn only_sums_of_one_meaning_share_their_totals() {
    let binding = |settings: &str| spec(settings, 2, 9).0.binding;
    let noised = |keys: &str| binding(&format!("{FAINT}\n[evaluate]\nbins = 8\n{keys}"));
    let all = [
        binding("[evaluate]\nbins = 8"),
        noised(""),
        noised("max_examples = 2"),
        noised("loss_range = [0, 9]"),
    ];
    assert!((1..all.len()).all(|end| !all[..end].contains(&all[end])));
    // More noise only widens the errors.
    assert_eq!(binding(HELPER), noised(""));
}
