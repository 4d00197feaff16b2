//! Versions that come from a trainer, and the scores of all versions.

use std::time::Duration;

use covey_shared::weights;
use covey_shared::wire::Outcome;
use reqwest::Method;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::admin::{Operator, THREE, assert_moved, pick, pick_each};
use crate::cli::succeeds;
use crate::support::{Server, fixture};

/// The tensors of dense.onnx.
const DENSE: [(&str, &[usize]); 6] = [
    ("0.weight", &[19, 13]),
    ("0.bias", &[19]),
    ("2.weight", &[7, 19]),
    ("2.bias", &[7]),
    ("4.weight", &[3, 7]),
    ("4.bias", &[3]),
];

/// A safetensors file of zeros, but for the last tensor's values.
fn state(tensors: &[(&str, &[usize])], last: [f32; 3]) -> Vec<u8> {
    let zeros = |shape: &[usize]| vec![0; 4 * shape.iter().product::<usize>()];
    let mut data: Vec<Vec<u8>> = tensors.iter().map(|(_, shape)| zeros(shape)).collect();
    data.last_mut().unwrap()[..12].copy_from_slice(&weights::to_bytes(&last));
    let views = tensors.iter().zip(&data).map(|(&(name, shape), bytes)| {
        (name, TensorView::new(Dtype::F32, shape.into(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

#[tokio::test]
async fn a_push_voids_the_open_cohort_and_resets_the_optimizer() {
    let operator =
        Operator::serve("dense.onnx", &format!("{THREE}[server]\noptimizer = 'momentum'"));
    let first = operator.server.weights().await;
    operator.round(0.25).await;
    let _open = operator.half_a_round(8.0).await;
    operator.run("model pull t -o first.onnx --round 0");
    operator.refused("model push t first.onnx --if-version 0", "the latest version is 1");
    let pushed = operator.run("model push t first.onnx --if-version 1");
    assert_eq!(pick(&pushed, "version round origin"), json!([2, 1, "push"]));
    assert_eq!(operator.server.weights().await, first);

    assert_eq!(operator.round(0.5).await[0], Outcome::Committed { version: 3, counted: true });
    assert_moved(&operator.server.weights().await, &first, 0.5);
    let status = operator.run("task show t");
    let expected = json!([2, 3, "a model was pushed"]);
    assert_eq!(pick(&status, "round history/1/version failures/0/cause"), expected);
    assert_eq!(operator.run("model pull t -o made.onnx --round 1")["version"], 1);
    assert_eq!(operator.run("model publish t --version 2")["published"], 2);
    assert_eq!(operator.server.weights().await, first);
    operator.refused("model publish t --version 4", "no version 4");
    let listed = pick_each(&operator.lines("model list t"), "origin published");
    assert_eq!(
        listed,
        json!([["start", false], ["round", false], ["push", true], ["round", false]])
    );
}

#[test]
fn weights_that_do_not_fit_are_refused_by_name() {
    let operator = Operator::serve("dense.onnx", "");
    let with = |tensor| [&DENSE[..5], &[tensor]].concat();
    let whole = state(&DENSE, [0.0; 3]);
    for (file, expected) in [
        (state(&DENSE, [0.0, f32::NAN, 0.0]), "\"4.bias\" has NaN"),
        (state(&DENSE[1..], [0.0; 3]), "lacks \"0.weight\""),
        (state(&with(("4.bias", &[3, 1])), [0.0; 3]), "\"4.bias\" has the shape [3, 1]"),
        (state(&[&DENSE[..], &[("6.bias", &[3][..])]].concat(), [0.0; 3]), "unknown \"6.bias\""),
        (whole[..whole.len() - 1].into(), "not a whole safetensors file"),
        (Vec::new(), "the file is empty"),
    ] {
        operator.write("bad.safetensors", file);
        operator.refused("model push t bad.safetensors", expected);
    }
    operator.refused("model push t weights.pt", ".onnx or .safetensors");
    let push = |name| operator.command("model push t").arg(fixture(name)).output().unwrap();
    assert!(String::from_utf8_lossy(&push("conv.onnx").stderr).contains("lacks \"0.weight\""));
    assert_eq!(operator.lines("model list t").len(), 1);
    assert!(push("external.onnx").status.success());
}

#[tokio::test]
async fn metrics_and_notes_stay_text() {
    let operator = Operator::serve("dense.onnx", "");
    let (name, note) = ("a'); DROP TABLE tasks;--\u{1b}[2J", "two\nlines\u{9b}");
    operator.write("new.safetensors", state(&DENSE, [1.0; 3]));
    let flags = ["--metric", &format!("{name}=1"), "--note", note];
    succeeds(operator.command("model push t new.safetensors --metric loss=3").args(flags));
    let version = operator.run("model metrics t loss=0.25 f1=1e-3");
    let expected = json!([1, { name: 1.0, "loss": 0.25, "f1": 0.001 }, note]);
    assert_eq!(pick(&version, "version metrics note"), expected);
    let text = succeeds(&mut operator.command("model list t"));
    assert_eq!(text.chars().filter(|c| c.is_control()).collect::<String>(), "\n\n\n");
    operator.refused("model metrics t loss=nan", "finite");

    let many: Value = (0..98).map(|number| (number.to_string(), number)).collect();
    for (query, body) in [
        ("", json!({ "metrics": many })),
        ("", json!({ "note": "n".repeat(1001) })),
        ("", json!({ "loss": 1 })),
        ("?verison=0", json!({ "note": "n" })),
    ] {
        let request = operator.request(Method::POST, &format!("/t/metrics{query}")).json(&body);
        assert_eq!(Server::send(request).await, Err("malformed".into()), "{body}");
    }
    assert_eq!(operator.lines("model list t")[1], version);
}

/// Once every version has its score.
fn scored(operator: &Operator) -> Vec<Value> {
    for _ in 0..600 {
        let versions = operator.lines("model list t");
        if versions.iter().all(|version| version["test_loss"].is_number()) {
            return versions;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    panic!("a version was never scored");
}

#[tokio::test]
async fn every_version_is_scored_even_by_a_later_process() {
    let features: Vec<String> = (0..13).map(|column| format!("x{column}")).collect();
    let data = format!("{THREE}[data]\nfeatures = {features:?}\nlabel = 'y'");
    let operator = Operator::serve("dense.onnx", &data);
    // With no weights, the logits are the last bias: here the chances are 1/8, 2/8 and 5/8.
    operator.write("bias.safetensors", state(&DENSE, [1f32, 2.0, 5.0].map(f32::ln)));
    operator.run("model push t bias.safetensors");
    operator.round(0.0).await;

    let rows = |labels: &[&str]| {
        let rows = labels.iter().map(|label| format!("{}{label}\n", "0.5,".repeat(13)));
        format!("{},y\n{}", features.join(","), rows.collect::<String>())
    };
    operator.write("test.csv", rows(&["0", "3"]));
    operator.refused("task update t --set test.data=test.csv", "`test.data`");
    operator.write("test.csv", rows(&["0", "1", "2", "2"]));
    operator.run("task update t --set test.data=test.csv");
    std::fs::remove_file(operator.folder.path().join("test.csv")).unwrap();
    let operator = operator.kill_and_serve_again();
    operator.run("task update t --set rounds=9");
    operator.round(0.0).await;

    let loss = -(1.0f64 * 2.0 * 5.0 * 5.0 / 8f64.powi(4)).ln() / 4.0;
    let (versions, records) = (scored(&operator), operator.lines("task records t"));
    assert_eq!((versions.len(), records.len()), (4, 2));
    for each in versions[1..].iter().chain(&records) {
        assert!((each["test_loss"].as_f64().unwrap() - loss).abs() < 1e-4, "{each}");
        assert_eq!(each["test_accuracy"], 0.5);
    }
    operator.refused("task update t --set data.label=z", "`test.data`");
    operator.run("task restart t --set data.label=z --set test.data=");
}
