//! The commands that an operator tries on a task with `[helper]` before any visitor comes.

use std::net::TcpListener;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{TWO_NN, fails, succeeds, write_stripes};
use crate::support::{Server, covey, task_folder};

const LINEAR: &str = "../../../examples/mnist/linear.onnx";
const TANH: &str = "../../../examples/mnist/tanh.onnx";
const EXACT: &str = "[privacy]\nmechanism = 'none'";
/// P-256's generator and its negative, compressed.
const KEYS: [&str; 2] = [
    "A2sX0fLhLEJH-Lzm5WOkQPJ3A32BLeszoPShOUXYmMKW",
    "AmsX0fLhLEJH-Lzm5WOkQPJ3A32BLeszoPShOUXYmMKW",
];

/// The JSON and the text.
fn check(folder: &TempDir, flags: &[&str]) -> (Value, String) {
    let run = |more: &[&str]| {
        succeeds(&mut covey(folder.path(), &[&["check", "task.toml"], flags, more].concat()))
    };
    (serde_json::from_str(&run(&["--json"])).unwrap(), run(&[]))
}

fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() / expected - 1.0).abs() < 0.01, "{value} for {expected}");
}

fn warnings(report: &Value) -> String {
    report["warnings"].to_string()
}

/// A helper's address at which a connection would show.
fn unused_helper() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, format!("[helper]\nurl = '{url}'\nkey = '{}'", KEYS[0]))
}

#[test]
fn check_says_how_large_a_model_the_noise_allows() {
    let (report, text) = check(&task_folder(TANH, "[helper]"), &[]);
    let figures = ["helper", "clients", "min_reports", "max_reports", "mechanism", "warnings"];
    assert_eq!(
        json!(figures.map(|key| &report[key])),
        json!(["embedded", 100, 100, 200, "helper", []])
    );
    assert_near(&report["epsilon"], 8.0);
    // Epsilon 8 takes a multiplier of 0.695, the votes 2% more, and two servers add the noise.
    assert_near(&report["noise_to_signal"], 0.709 * (2.0 * 25_386f64).sqrt() / 100.0);
    assert!(text.contains("Batch       100 reports") && !text.contains("Cohort"), "{text}");

    let (large, _) = check(&task_folder(TWO_NN, "[helper]\n[privacy]\nepsilon = 1"), &[]);
    assert!(warnings(&large).contains("the model has 199210; raise `round.clients`"), "{large}");
}

#[test]
fn check_says_what_a_page_needs_for_each_kind_of_helper() {
    let remote = format!("[helper]\nurl = 'https://helper.test'\nkey = '{}'", KEYS[0]);
    let (report, text) = check(&task_folder(LINEAR, &remote), &[]);
    assert_eq!(report["elsewhere"], json!([]));
    assert!(text.contains(&format!("connect(url, {{ helper: \"{}\" }})", KEYS[0])), "{text}");
    for (settings, consent) in
        [("[helper]".into(), "allowCentral"), (format!("{remote}\n{EXACT}"), "allowExact")]
    {
        let (report, _) = check(&task_folder(LINEAR, &settings), &[]);
        assert_eq!(
            report["elsewhere"][0]["page"],
            format!("connect(url, {{ policy: {{ {consent}: true }} }})")
        );
    }
}

#[test]
fn check_says_how_long_a_round_takes() {
    let folder = task_folder(TANH, "rounds = 60\n[helper]");
    let (report, text) = check(&folder, &["--visitors", "400"]);
    assert_near(&report["traffic"]["round_seconds"], 6.0 * 3600.0);
    assert!(text.contains("about 6 hours for a round, and 15 days for all 60"), "{text}");
    // Four times the reports have four times the signal, which bears sixteen times the values.
    let sizes = [&report["traffic"]["max_parameters_daily"], &report["max_parameters"]];
    let [daily, usual] = sizes.map(|size| size.as_f64().unwrap());
    assert!((14.0..18.0).contains(&(daily / usual)), "{daily} and {usual}");

    let (quiet, _) = check(&folder, &["--visitors", "3"]);
    assert!(quiet["traffic"]["round_seconds"].is_null());
    assert!(warnings(&quiet).contains("raise `helper.expiry`"), "{quiet}");
    let (cohorts, _) = check(&task_folder(TANH, ""), &["--visitors", "2160"]);
    assert_near(&cohorts["traffic"]["online"], 1.0);
    assert!(warnings(&cohorts).contains("3 visitors online together"), "{cohorts}");
    fails(&mut covey(folder.path(), &["check", "task.toml", "--visitors", "0"]), "--visitors");
}

#[test]
fn check_says_how_many_windows_the_budget_covers() {
    let folder = tempfile::tempdir().unwrap();
    let statistics = |privacy: &str, visitors| {
        let fields = "[statistics]\nwindow = '1day'\n[statistics.fields.a]\noperators = ['count']";
        let text = format!("name = 't'\n[helper]\n{privacy}\n{fields}");
        std::fs::write(folder.path().join("task.toml"), text).unwrap();
        check(&folder, &["--visitors", visitors])
    };
    let (once, _) = statistics("", "60");
    assert_eq!(once["windows"], 1);
    assert!(warnings(&once).contains("counts in one window"), "{once}");
    assert!(warnings(&once).contains("a window gets about 60 reports"), "{once}");

    let (weekly, text) = statistics("[privacy]\nmax_participations = 7", "500");
    assert_eq!(json!([weekly["windows"], weekly["warnings"]]), json!([7, []]));
    assert_near(&weekly["traffic"]["window_reports"], 500.0);
    assert_near(&weekly["noise"], 0.695 * (2.0 * 7f64).sqrt());
    assert!(text.contains("covers 7 windows"), "{text}");
}

#[test]
fn leaving_another_partys_helper_or_its_noise_needs_the_operators_word() {
    let (_listener, helper) = unused_helper();
    let folder = task_folder("dense.onnx", &helper);
    let server = Server::spawn(
        Server::command(&folder).env("COVEY_HELPER_TOKEN", "the-helpers-token-of-this-test-alone"),
    );
    let update = |settings: &[&str]| {
        let mut command = covey(folder.path(), &["task", "update", "t", "--server", &server.url]);
        command.args(settings.iter().flat_map(|setting| ["--set", setting]));
        command
    };
    fails(&mut update(&["helper.url=", "helper.key="]), "could read each upload");
    fails(&mut update(&["helper="]), "if the server invented clients");
    fails(&mut update(&["privacy.mechanism=none"]), "would have no noise");
    fails(&mut update(&["privacy.epsilon=9"]), "less noise");
    let rotated =
        update(&[&format!("helper.key={}", KEYS[1]), "round.clients=5000"]).output().unwrap();
    let said = String::from_utf8_lossy(&rotated.stderr);
    assert!(rotated.status.success() && said.contains("among those that they pin"), "{said}");
    succeeds(update(&["privacy.mechanism=none"]).arg("--allow-weaker-privacy"));
}

fn simulate(folder: &TempDir, flags: &[&str]) -> Vec<Value> {
    let args = [&["simulate", "task.toml", "--data", "."], flags].concat();
    let lines = succeeds(&mut covey(folder.path(), &args));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn simulate_has_each_visitor_once_and_leaves_the_tasks_helper_alone() {
    let (listener, helper) = unused_helper();
    let settings = "[round]\nclients = 10\n[data]\nscale = 0.004\n[privacy]\nepsilon = 1000";
    let folder =
        task_folder(LINEAR, &format!("{helper}\norigin = 'https://site.test'\n{settings}"));
    write_stripes(&folder, 0);
    let lines = simulate(&folder, &["--clients", "35"]);
    let rounds =
        lines.iter().map(|line| json!([line["round"], line["clients"], line["precision"]]));
    assert!(rounds.eq((1..=3).map(|round| json!([round, 10, "noised"]))), "{lines:?}");
    assert!(lines.iter().all(|line| line["staleness"] == 0.0), "{lines:?}");
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    let refused = |flags: &[&str], expected| {
        let args = [&["simulate", "task.toml", "--data", "."], flags].concat();
        fails(&mut covey(folder.path(), &args), expected);
    };
    refused(&["--dropout", "0.1"], "--dropout does not apply with `[helper]`");
    refused(&["--over-select"], "without `[helper]`");
}

/// All five clients are in every round, and both protocols sum them exactly.
#[test]
fn simulate_learns_the_same_from_exact_batches_as_from_cohorts() {
    let settings = "rounds = 3\n[data]\nscale = 0.004\n[train]\nlearning_rate = 0.1\nshuffle = false\n[round]\nclients = 5";
    let [batches, cohorts] =
        [format!("{settings}\n[helper]\n{EXACT}"), settings.into()].map(|settings| {
            let folder = task_folder(LINEAR, &settings);
            write_stripes(&folder, 0);
            simulate(&folder, &["--clients", "5"])
        });
    assert_eq!(batches.len(), 3);
    for (batch, cohort) in batches.iter().zip(&cohorts) {
        assert_eq!((&batch["examples"], &batch["dropped"]), (&json!(200), &json!(0)));
        assert_near(&batch["loss"], cohort["loss"].as_f64().unwrap());
    }
}
