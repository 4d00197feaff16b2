//! The life of a task, through `covey task` and the admin API.

use std::process::Command;

use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Ticket, weights};
use futures_util::future::join_all;
use reqwest::Method;
use reqwest::multipart::{Form, Part};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{fails, succeeds};
use crate::support::{Member, Server, TOKEN, covey, fixture, task_folder};

pub const THREE: &str = "[round]\nclients = 3\n";

/// A server, and the commands of someone in its folder.
pub struct Operator {
    pub server: Server,
    pub folder: TempDir,
}

impl Operator {
    pub fn serve(model: &str, settings: &str) -> Self {
        let folder = task_folder(model, settings);
        Self { server: Server::start(&folder), folder }
    }

    pub fn kill_and_serve_again(self) -> Self {
        let Self { server, folder } = self;
        drop(server);
        Self { server: Server::start(&folder), folder }
    }

    pub fn command(&self, line: &str) -> Command {
        let words: Vec<&str> = line.split(' ').chain(["--server", &self.server.url]).collect();
        covey(self.folder.path(), &words)
    }

    pub fn lines(&self, line: &str) -> Vec<Value> {
        let printed = succeeds(self.command(line).arg("--json"));
        printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn run(&self, line: &str) -> Value {
        let [only] = self.lines(line).try_into().unwrap();
        only
    }

    pub fn refused(&self, line: &str, expected: &str) {
        fails(&mut self.command(line), expected);
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    pub fn write_task(&self, file: &str, name: &str, model: &str, settings: &str) {
        let model = fixture(model);
        self.write(file, format!("name = '{name}'\nmodel = '{}'\n{settings}", model.display()));
    }

    pub fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let url = format!("{}/v1/admin/tasks{path}", self.server.url);
        self.server.http.request(method, url).bearer_auth(TOKEN)
    }

    /// A round that adds `step` to every weight.
    pub async fn round(&self, step: f32) -> Vec<Outcome> {
        let update = vec![step; self.server.weights().await.len()];
        self.server.round(&vec![(update, 1); 3]).await
    }

    /// A cohort that has sealed, and whose clients have sent all but their updates.
    pub async fn half_a_round(&self, step: f32) -> impl Future<Output = Vec<Outcome>> {
        let (server, update) = (&self.server, vec![step; self.server.weights().await.len()]);
        let members = join_all((0..3).map(async |_| {
            let (member, secrets) = Member::join(server).await;
            (member.mask(server, secrets, &update, 1).await, member)
        }));
        let members = members.await;
        async move {
            let finish = async |((uploaded, upload), member): ((_, Vec<u8>), Member)| {
                member.finish(server, uploaded, &upload).await
            };
            join_all(members.into_iter().map(finish)).await
        }
    }
}

pub fn pick(value: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| value.pointer(&format!("/{key}")).cloned()).collect()
}

pub fn pick_each(values: &[Value], keys: &str) -> Value {
    values.iter().map(|value| pick(value, keys)).collect()
}

pub fn assert_moved(new: &[f32], old: &[f32], step: f32) {
    assert_eq!(new.len(), old.len());
    assert!(new.iter().zip(old).all(|(new, old)| (new - old - step).abs() < 1e-4));
}

fn file(name: &str) -> Part {
    Part::bytes(std::fs::read(fixture(name)).unwrap()).file_name(name.to_string())
}

#[tokio::test]
async fn tasks_are_created_listed_and_deleted() {
    let operator = Operator::serve("dense.onnx", THREE);
    operator.write_task("other.toml", "größe.v2", "external.onnx", "rounds = 4");
    let created = operator.run("task create other.toml --set round.deadline=30s");
    assert_eq!(
        pick(&created, "name state run round rounds"),
        json!(["größe.v2", "running", 1, 0, 4])
    );
    assert_eq!(operator.run("task show größe.v2")["task"]["round"]["deadline"], "30s");
    operator.refused("task create other.toml", "already");
    operator.refused("task create other.toml --set name=../x", "`name` must be");
    operator.refused("task create other.toml --set name=u --set train.loss=cosine", "`train.loss`");
    operator.round(0.25).await;
    let listed = pick_each(&operator.lines("task list"), "name round last/clients");
    assert_eq!(listed, json!([["größe.v2", 0, null], ["t", 1, 3]]));

    for name in ["..", "t/../t", "t?x", "t'--", "T", "%74"] {
        operator.refused(&format!("task delete {name}"), "task");
    }
    assert_eq!(
        Server::send(operator.request(Method::GET, "/t%00")).await,
        Err("unknown-task".into())
    );
    operator.run("task delete t");
    operator.refused("task show t", "no task named");
    let model = Server::send(operator.server.get("tasks/t/model")).await;
    assert_eq!(model, Err("unknown-task".into()));
    assert_eq!(operator.run("task create task.toml")["version"], 0);
    assert_eq!(operator.round(0.25).await[0], Outcome::Committed { version: 1, counted: true });
}

#[tokio::test]
async fn the_server_reads_no_path_that_a_request_names() {
    let operator = Operator::serve("dense.onnx", "");
    operator.write("test.csv", "a,b\n1,2\n");
    let task = |more: &str| {
        let text = format!("name = 'u'\nmodel = '{}'\n{more}", fixture("external.onnx").display());
        Form::new().text("task", text)
    };
    let whole = |more| {
        task(more).part("model", file("external.onnx")).part("external", file("external.onnx.data"))
    };
    let cases = [
        (task(""), "as the part `model`"),
        (task("").part("model", file("external.onnx")), "as a part `external`"),
        (whole("[test]\ndata = 'test.csv'"), "as the part `test`"),
        (whole("").text("test", "a,b"), "has no `test.data`"),
        (whole("").text("modle", ""), "unknown part \"modle\""),
        (whole("").text("task", ""), "twice"),
        (whole("").text("set", "[1]"), "the part `set` is not the right JSON"),
        (Form::new().part("model", file("dense.onnx")), "as the part `task`"),
    ];
    for (form, expected) in cases {
        let reply = operator.request(Method::POST, "").multipart(form).send().await.unwrap();
        let (status, body): (_, Value) = (reply.status(), reply.json().await.unwrap());
        assert!(status == 400 && body["message"].as_str().unwrap().contains(expected), "{body}");
    }
    for patch in [json!({ "test": { "data": "test.csv" } }), json!({ "model": "task.toml" })] {
        let reply = Server::send(operator.request(Method::PATCH, "/t").json(&patch)).await;
        assert_eq!(reply, Err("malformed".into()));
    }
    assert_eq!(operator.lines("task list").len(), 1);
    let created = operator.request(Method::POST, "").multipart(whole("")).send().await.unwrap();
    assert_eq!(created.status(), 201);
}

#[tokio::test]
async fn a_pause_and_new_settings_let_a_sealed_cohort_finish() {
    let operator = Operator::serve("dense.onnx", THREE);
    let first = operator.server.weights().await;
    let rest = operator.half_a_round(0.25).await;
    assert_eq!(operator.run("task update t --set server.learning_rate=2")["pending"], true);
    assert_eq!(operator.run("task pause t")["state"], "paused");
    let rates = "task/server/learning_rate next_task/server/learning_rate";
    assert_eq!(pick(&operator.run("task show t"), rates), json!([1.0, 2.0]));
    assert_eq!(rest.await[0], Outcome::Committed { version: 1, counted: true });
    assert_moved(&operator.server.weights().await, &first, 0.25);

    let check_in =
        Request::CheckIn { schema: None, origin: None, reported: None }.encode(&Ticket([1; 32]));
    assert!(!matches!(operator.server.post("check-in", check_in).await.unwrap(), Reply::Plan(_)));
    assert_eq!(operator.run("task resume t")["state"], "running");
    operator.round(0.25).await;
    assert_moved(&operator.server.weights().await, &first, 0.75);
    assert_eq!(operator.run("task update t --set rounds=2")["state"], "ended");
    assert_eq!(operator.run("task update t --set rounds=")["state"], "running");
}

#[test]
fn an_update_keeps_the_model_and_a_restart_may_change_it() {
    let operator = Operator::serve("dense.onnx", "[train]\nfreeze = ['0']\nlocal = ['4.bias']");
    assert_eq!(operator.run("task update t --set train.epochs=2")["warnings"], json!([]));
    operator.write_task("conv.toml", "t", "conv.onnx", "");
    operator.write_task("renamed.toml", "u", "dense.onnx", "");
    for (change, expected) in [
        ("t --set train.freeze=[]", "covey task restart"),
        ("t --set train.local=[]", "covey task restart"),
        ("conv.toml", "covey task restart"),
        ("t renamed.toml", "cannot be renamed"),
        ("t --set train.epoch=3", "did you mean `train.epochs`"),
        ("t --set data.scale=[1,2]", "`data.scale` has 2"),
        ("t --set rounds", "KEY=VALUE"),
        ("t", "--set"),
    ] {
        operator.refused(&format!("task update {change}"), expected);
    }
    let settings = || pick(&operator.run("task show t"), "run task/train/epochs task/train/freeze");
    assert_eq!(settings(), json!([1, 2, ["0"]]));
    operator.run("task restart t --set train.freeze=[]");
    assert_eq!(settings(), json!([2, 2, []]));
}

#[tokio::test]
async fn a_restart_keeps_earlier_runs_and_the_published_version() {
    let operator = Operator::serve("dense.onnx", &format!("rounds = 2\n{THREE}"));
    let first = operator.server.weights().await;
    operator.round(0.25).await;
    let _open = operator.half_a_round(0.25).await;
    let restarted = operator.run("task restart t");
    assert_eq!(pick(&restarted, "run round version last"), json!([2, 0, 2, null]));
    assert_moved(&operator.server.weights().await, &first, 0.25);
    operator.round(0.5).await;
    assert_moved(&operator.server.weights().await, &first, 0.5);
    operator.round(0.5).await;

    operator.run("model publish t --run 1 --round 1");
    operator.write_task("conv.toml", "t", "conv.onnx", THREE);
    assert_eq!(
        pick(&operator.run("task restart conv.toml"), "state published"),
        json!(["running", 1])
    );
    assert_moved(&operator.server.weights().await, &first, 0.25);
    operator.run("model unpublish t");
    assert_moved(&operator.server.weights().await, &first, 1.0);
    operator.run("model publish t");
    assert_ne!(operator.server.weights().await.len(), first.len());
    assert_eq!(operator.round(0.25).await[0], Outcome::Committed { version: 6, counted: true });

    assert_eq!(operator.run("model pull t -o old.safetensors --run 2 --round 2")["version"], 4);
    let bytes = std::fs::read(operator.folder.path().join("old.safetensors")).unwrap();
    let bias = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("4.bias").unwrap();
    assert_moved(&weights::from_bytes(bias.data()), &first[first.len() - 3..], 1.0);

    let records = |query: &str| {
        pick_each(&operator.lines(&format!("task records t{query}")), "outcome run round version")
    };
    let all = [
        json!(["committed", 1, 1, 1]),
        json!(["failed", 1, 2, null]),
        json!(["committed", 2, 1, 3]),
        json!(["committed", 2, 2, 4]),
        json!(["committed", 3, 1, 6]),
    ];
    assert_eq!(records(""), json!(all));
    assert_eq!(records(" --run 1"), json!(all[..2]));
    assert_eq!(records(" --after 3"), json!(all[3..]));
    for (query, versions) in
        [("", [[6]]), ("run=2&limit=1", [[4]]), ("run=2&after=0&limit=1", [[3]])]
    {
        let page = operator.request(Method::GET, &format!("/t?{query}")).send().await.unwrap();
        let page: Value = page.json().await.unwrap();
        assert_eq!(pick_each(page["history"].as_array().unwrap(), "version"), json!(versions));
    }
}

#[test]
fn serving_an_unchanged_file_again_undoes_nothing() {
    let state = |operator: &Operator| pick(&operator.run("task show t"), "state run rounds");
    let operator = Operator::serve("dense.onnx", "rounds = 1");
    operator.run("task update t --set rounds=2");
    operator.run("task pause t");
    operator.write_task("task.toml", "t", "dense.onnx", "# A comment is no change.\nrounds = 1");
    let operator = operator.kill_and_serve_again();
    assert_eq!(state(&operator), json!(["paused", 1, 2]));

    operator.write_task("task.toml", "t", "dense.onnx", "rounds = 3");
    let operator = operator.kill_and_serve_again();
    assert_eq!(state(&operator), json!(["paused", 1, 3]));

    // Nor does a file that was edited, and then sent through the API.
    operator.write_task("task.toml", "t", "dense.onnx", "rounds = 4");
    operator.run("task update task.toml");
    let conv = format!("--set=model={}", fixture("conv.onnx").display());
    succeeds(operator.command("task restart t --set rounds=5").arg(conv));
    assert_eq!(state(&operator.kill_and_serve_again()), json!(["paused", 2, 5]));
}
