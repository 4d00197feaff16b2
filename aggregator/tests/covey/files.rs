//! The commands that write a starter and train on files.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use covey_engine::Graph;
use covey_model::data;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{fails, succeeds};
use crate::support::{Server, covey, task_folder};

fn starter() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    succeeds(&mut covey(folder.path(), &["init"]));
    folder
}

fn edit(folder: &TempDir, from: &str, to: &str, change: impl Fn(String) -> String) {
    let text = std::fs::read_to_string(folder.path().join(from)).unwrap();
    std::fs::write(folder.path().join(to), change(text)).unwrap();
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn join(folder: &TempDir, server: &Server, args: &[&str]) -> Command {
    covey(folder.path(), &[&["join", &server.url, "starter", "--json", "--data"], args].concat())
}

#[test]
fn init_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("README.md"), "mine").unwrap();
    fails(&mut covey(folder.path(), &["init"]), "README.md exists");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    succeeds(&mut covey(folder.path(), &["init", "new/folder"]));
    succeeds(&mut covey(folder.path(), &["check", "new/folder/task.toml"]));
}

#[test]
fn check_fits_the_data_table_to_the_model() {
    let ranker = "../../../examples/ranker/model.onnx";
    let numbers = "[train]\nloss = 'mse'\n[data.inputs.numbers]\nfeatures = ['a', 'b']";
    let both = format!("{numbers}\n[data.inputs.item]\nfeatures = ['id']");
    let cases = [
        ("dense.onnx", "[data]\nfeatures = ['a']".into(), "`data.features` gives 1 values"),
        ("dense.onnx", "[data]\nlabel = ['a', 'b']".into(), "`data.label` gives 2"),
        ("dense.onnx", "[data]\nimage_shape = [9, 9]".into(), "[9, 9] is not the shape"),
        ("dense.onnx", "[data]\nfill = { a = 1 }".into(), "`data.fill.a` is not among"),
        ("dense.onnx", "[data]\nmissing = 'zero'".into(), "`data.missing` is wrong"),
        ("dense.onnx", "[data]\nencoding = 'ansi'".into(), "`encoding` must be a name"),
        ("dense.onnx", "[data]\nencodng = 'latin1'".into(), "did you mean `data.encoding`?"),
        (ranker, numbers.into(), "the task needs `data.inputs.item.features`"),
        (ranker, format!("{both}\n[data.inputs.user]"), "`data.inputs.user` names no input"),
        (ranker, format!("{both}\nscales = 2"), "did you mean `data.inputs.item.scale`?"),
        (ranker, format!("{both}\n[data]\nscale = 2"), "go under each [data.inputs.NAME]"),
        (
            ranker,
            format!("{both}\n[data.categories]\nid = {:?}", Vec::from_iter(0..10)),
            "room for 9",
        ),
    ];
    for (model, settings, expected) in cases {
        fails(&mut covey(task_folder(model, &settings).path(), &["check", "task.toml"]), expected);
    }
}

#[test]
fn simulate_splits_a_csv_file_and_holds_a_share_back() {
    let folder = starter();
    let simulate = |args: &[&str]| {
        covey(folder.path(), &[&["simulate", "task.toml", "--data"], args].concat())
    };
    // Each of the three clients holds one class.
    let by_plant =
        lines(&succeeds(&mut simulate(&["page/sample.csv", "--partition", "column:Plant"])));
    assert!(by_plant.len() == 20 && by_plant.iter().all(|line| line["examples"] == 240));
    assert!(by_plant[19]["test_accuracy"].as_f64().unwrap() > 0.8);

    let once = ["page/sample.csv", "--clients", "3", "--rounds", "1"];
    for (flags, examples) in
        [(["--test-share", "0.5"], 150), (["--test-data", "page/sample.csv"], 300)]
    {
        assert_eq!(
            lines(&succeeds(&mut simulate(&[&once[..], &flags].concat())))[0]["examples"],
            examples
        );
    }
    fails(&mut simulate(&["page/sample.csv", "--partition", "column:soil"]), "only 2 clients");
    fails(&mut simulate(&["page/sample.csv", "--partition", "column:site"]), "no column \"site\"");
    fails(&mut simulate(&["absent.csv"]), "absent.csv");
    std::fs::File::create(folder.path().join("huge.csv")).unwrap().set_len(1 << 30).unwrap();
    fails(&mut simulate(&["huge.csv"]), "the limit is 256 MiB");
}

#[test]
fn the_encoding_flag_decodes_a_file() {
    let folder = starter();
    edit(&folder, "task.toml", "task.toml", |task| task.replace("\"ivy\"", "\"Šípek\""));
    let sample = std::fs::read_to_string(folder.path().join("page/sample.csv")).unwrap();
    let parts = Vec::from_iter(sample.split("ivy").map(str::as_bytes));
    std::fs::write(folder.path().join("czech.csv"), parts.join(&b"\x8a\xedpek"[..])).unwrap();
    let args = ["simulate", "task.toml", "--data", "czech.csv", "--rounds", "1", "--clients", "3"];
    fails(&mut covey(folder.path(), &args), "set `encoding`");
    let printed = succeeds(covey(folder.path(), &args).args(["--encoding", "windows-1250"]));
    assert_eq!(lines(&printed)[0]["examples"], 240);
}

#[test]
fn simulate_drops_the_same_share_of_each_cohort() {
    let folder = starter();
    edit(&folder, "task.toml", "task.toml", |task| {
        task.replace("clients = 3", "clients = 15\ncohort_size = 5")
    });
    let args =
        ["simulate", "task.toml", "--data", "page/sample.csv", "--dropout", "0.2", "--rounds", "4"];
    let rounds = lines(&succeeds(&mut covey(folder.path(), &args)));
    assert!(rounds.len() == 4 && rounds.iter().all(|line| line["clients"] == 12), "{rounds:?}");
}

#[test]
fn simulate_scores_a_regression_by_its_error() {
    let settings = "rounds = 8\n[train]\nloss = 'mse'\nlearning_rate = 0.1\nbatch_size = 4\n[round]\nclients = 3";
    let folder = task_folder("../../../examples/organizations/model.onnx", settings);
    let rows: String =
        (0..200).map(|row| format!("{0},0,0,0,0,{0}\n", f64::from(row - 100) / 100.0)).collect();
    std::fs::write(folder.path().join("line.csv"), format!("a,b,c,d,e,label\n{rows}")).unwrap();
    let args = ["simulate", "task.toml", "--data", "line.csv", "--clients", "3"];
    let last = lines(&succeeds(&mut covey(folder.path(), &args))).pop().unwrap();
    assert!(last["test_accuracy"].is_null() && last["test_mae"].as_f64().unwrap() < 0.1, "{last}");
}

#[test]
fn join_trains_on_each_form_of_a_file_and_the_pulled_model_knows_its_data() {
    let folder = starter();
    edit(&folder, "task.toml", "task.toml", |task| task.replace("rounds = 20", "rounds = 2"));
    edit(&folder, "page/sample.csv", "german.csv", |file| file.replace(',', ";").replace('.', ","));
    edit(&folder, "page/sample.csv", "bad.csv", |file| file + "1,wide,clay,ivy");
    let server = Server::start(&folder);
    fails(&mut join(&folder, &server, &["bad.csv"]), "bad.csv: row 302, column \"width\"");
    let alone =
        lines(&succeeds(&mut join(&folder, &server, &["german.csv", "--max-wait", "200ms"])));
    assert_eq!(alone, [json!({ "rounds": 0, "reason": "max-wait", "version": 0 })]);

    let clients =
        [&["german.csv"][..], &["page/sample.csv"], &["page/sample.csv", "--rounds", "2"]].map(
            |args| {
                join(&folder, &server, args)
                    .stdout(Stdio::piped())
                    .stderr(Stdio::null())
                    .spawn()
                    .unwrap()
            },
        );
    for (client, reason) in clients.into_iter().zip(["task-ended", "task-ended", "done"]) {
        let printed = lines(str::from_utf8(&client.wait_with_output().unwrap().stdout).unwrap());
        assert_eq!(printed[0], json!({ "phase": "committed", "version": 1, "rounds": 1 }));
        assert_eq!(printed[2], json!({ "rounds": 2, "reason": reason, "version": 2 }));
    }

    let pull = ["model", "pull", "starter", "-o", "out.onnx", "--server", &server.url];
    succeeds(&mut covey(folder.path(), &pull));
    let graph = Graph::from_onnx(&std::fs::read(folder.path().join("out.onnx")).unwrap()).unwrap();
    let (json, version) = data::from_onnx(&graph);
    assert_eq!(
        (data::parse(json).unwrap().classes.unwrap()[1].as_str(), version),
        ("ivy", Some(2))
    );
}

#[cfg(unix)]
#[test]
fn join_leaves_its_cohort_when_interrupted() {
    let folder = starter();
    let server = Server::start(&folder);
    let mut command = join(&folder, &server, &["page/sample.csv"]);
    let mut client = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(client.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("1 of 3")));
    succeeds(Command::new("sh").args(["-c", &format!("kill -INT {}", client.id())]));
    let printed = lines(str::from_utf8(&client.wait_with_output().unwrap().stdout).unwrap());
    assert_eq!(printed[0]["reason"], "interrupted");
    let show = ["task", "show", "starter", "--json", "--server", &server.url];
    assert_eq!(lines(&succeeds(&mut covey(folder.path(), &show)))[0]["joined"], 0);
}
