//! The commands, as a user runs them.

use std::io::Write;
use std::process::Command;

use covey_engine::Graph;
use covey_shared::weights;
use flate2::write::GzEncoder;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Server, covey, fixture, task_folder};

pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn fails(command: &mut Command, expected: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && output.stdout.is_empty() && message.contains(expected),
        "{expected}: {message}"
    );
}

pub const TWO_NN: &str = "../../../examples/mnist/2nn.onnx";

#[test]
fn check_shows_what_follows_from_a_task() {
    let folder = task_folder(TWO_NN, "[round]\nclients = 1000");
    let report: Value = serde_json::from_str(&succeeds(&mut covey(
        folder.path(),
        &["check", "task.toml", "--json"],
    )))
    .unwrap();
    let figures = json!([report["parameters"], report["neighbours"], report["threshold"]]);
    assert_eq!(figures, json!([785 * 200 + 201 * 200 + 201 * 10, 74, 24]));
    // Whole blocks of 16 bytes, with 37 totals and the closing bits.
    assert_eq!(report["upload_bytes"], 4 * 199_212 + 8 * 38);

    let external = task_folder("external.onnx", "");
    assert!(succeeds(&mut covey(external.path(), &["check", "task.toml"])).contains("is valid"));
}

#[test]
fn a_bad_task_or_model_is_refused_by_name() {
    let cases = [
        ("unsupported.onnx", "", "Det"),
        ("missing.onnx", "", "missing.onnx"),
        ("dense.json", "", "`model`"),
        ("dense.onnx", "[train]\nloss = \"cosine\"", "`train.loss`"),
        ("dense.onnx", "[data]\nscale = [1, 2]", "`data.scale` has 2"),
        ("dense.onnx", "[train]\nfreeze = [\"nothing\"]", "`train.freeze`"),
        ("dense.onnx", "[train]\nbatchsize = 3", "`train.batch_size`"),
        ("dense.onnx", "[data]\nclasses = [\"only\"]", "`data.classes` lists 1"),
    ];
    for (model, settings, expected) in cases {
        let folder = task_folder(model, settings);
        fails(&mut covey(folder.path(), &["check", "task.toml", "--json"]), expected);
        fails(&mut Server::command(&folder), expected);
        assert!(!folder.path().join("covey-data").exists());
    }
}

#[test]
fn serve_takes_new_settings_but_not_another_model_or_a_wildcard() {
    let folder = task_folder("dense.onnx", "");
    drop(Server::start(&folder));
    let edit = |other: TempDir| {
        std::fs::copy(other.path().join("task.toml"), folder.path().join("task.toml")).unwrap()
    };
    edit(task_folder("conv.onnx", ""));
    fails(&mut Server::command(&folder), "began with another model");
    edit(task_folder("dense.onnx", "rounds = 7"));
    fails(Server::command(&folder).args(["--allow-origin", "*"]), "name one origin");
    let server = Server::start(&folder);
    assert!(
        succeeds(&mut covey(folder.path(), &["task", "show", "t", "--server", &server.url]))
            .contains("0 of 7 rounds")
    );
}

#[tokio::test]
async fn show_and_pull_give_each_round() {
    let folder = task_folder("dense.onnx", "rounds = 1\n[round]\nclients = 3");
    let server = Server::start(&folder);
    let first = Graph::from_onnx(&std::fs::read(fixture("dense.onnx")).unwrap()).unwrap();
    server.round(&vec![(vec![0.25; first.parameter_count()], 2); 3]).await;
    let call = |args: &[&str]| covey(folder.path(), &[args, &["--server", &server.url]].concat());
    let read = |name| std::fs::read(folder.path().join(name)).unwrap();

    let status: Value =
        serde_json::from_str(&succeeds(&mut call(&["task", "show", "t", "--json"]))).unwrap();
    let summary =
        json!([status["name"], status["state"], status["round"], status["history"][0]["examples"]]);
    assert_eq!(summary, json!(["t", "ended", 1, 6]));

    succeeds(&mut call(&["model", "pull", "t", "-o", "first.onnx", "--round", "0"]));
    assert_eq!(
        Graph::from_onnx(&read("first.onnx")).unwrap().initial_weights(),
        first.initial_weights()
    );
    succeeds(&mut call(&["model", "pull", "t", "-o", "last.safetensors"]));
    let bytes = read("last.safetensors");
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    for parameter in first.parameters() {
        let tensor = tensors.tensor(&parameter.name).unwrap();
        assert_eq!(tensor.shape(), parameter.shape);
        let old = &first.initial_weights()[parameter.range.clone()];
        assert!(
            weights::from_bytes(tensor.data())
                .iter()
                .zip(old)
                .all(|(new, old)| (new - old - 0.25).abs() < 1e-6)
        );
    }

    fails(&mut call(&["model", "pull", "t", "-o", "model.pt"]), ".onnx or .safetensors");
    fails(&mut call(&["model", "pull", "t", "-o", "x.onnx", "--round", "2"]), "no round 2");
    fails(&mut call(&["task", "show", "a/b"]), "no task named \"a/b\"");
    fails(
        call(&["task", "show", "t"]).env("COVEY_ADMIN_TOKEN", "wrong"),
        "token is missing or wrong",
    );
    fails(call(&["task", "show", "t"]).env_remove("COVEY_ADMIN_TOKEN"), "set COVEY_ADMIN_TOKEN");
}

/// Gzipped IDX files of 200 images, in each of which the label says which stripe is lit.
pub fn write_stripes(folder: &TempDir, cut: usize) {
    let labels: Vec<u8> = (0..200).map(|row| row % 10).collect();
    let pixels = labels
        .iter()
        .flat_map(|&label| (0..784).map(move |i| if i / 78 == u32::from(label) { 255 } else { 0 }));
    let images = [
        &[0, 0, 8, 3, 0, 0, 0, 200, 0, 0, 0, 28, 0, 0, 0, 28],
        pixels.collect::<Vec<u8>>().as_slice(),
    ]
    .concat();
    let labels = [&[0, 0, 8, 1, 0, 0, 0, 200], labels.as_slice()].concat();
    for set in ["train", "t10k"] {
        for (kind, bytes) in
            [("images-idx3", &images[..images.len() - cut]), ("labels-idx1", &labels)]
        {
            let file = std::fs::File::create(folder.path().join(format!("{set}-{kind}-ubyte.gz")))
                .unwrap();
            GzEncoder::new(file, flate2::Compression::fast()).write_all(bytes).unwrap();
        }
    }
}

#[test]
fn simulate_reads_gzipped_files_and_names_what_is_wrong() {
    let settings = "rounds = 6\n[data]\nscale = 0.004\n[train]\nlearning_rate = 0.1\nbatch_size = 5\nepochs = 3\n[round]\nclients = 5";
    let folder = task_folder(TWO_NN, settings);
    let simulate = |args: &[&str]| {
        covey(folder.path(), &[&["simulate", "task.toml", "--data", "."], args].concat())
    };
    fails(&mut simulate(&[]), "no file named like train-images");
    write_stripes(&folder, 1);
    fails(&mut simulate(&[]), "does not match its shape");
    write_stripes(&folder, 0);
    fails(&mut simulate(&["--clients", "4"]), "`round.clients` takes 5");
    fails(&mut simulate(&["--dropout", "0.4"]), "`secure.max_dropout`");
    fails(&mut simulate(&["--partition", "shards:0"]), "shards:N");

    let lines = succeeds(&mut simulate(&["--clients", "8", "--dropout", "0.2"]));
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .zip(1..)
            .all(|(line, round)| line["round"] == round && line["examples"] == 100)
    );
    assert_eq!((lines.len(), &lines[5]["test_accuracy"]), (6, &json!(1.0)));
}
