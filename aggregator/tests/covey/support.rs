//! A `covey serve` process, and clients that speak the protocol message by message.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use covey_shared::encoding::Contribution;
use covey_shared::secagg::client::{Advertised, Policy, Uploaded};
use covey_shared::secagg::{Advert, Step, Terms};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{CohortId, ModelInfo, Ticket, weights};
use futures_util::future::join_all;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use serde_json::Value;
use tempfile::TempDir;

pub const TOKEN: &str = "the admin token";
pub const ORIGIN: &str = "https://app.example.com";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/fixtures").join(name)
}

/// A folder with a `task.toml` for the task `t`.
pub fn task_folder(model: &str, settings: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let text = format!("name = \"t\"\nmodel = '{}'\n{settings}", fixture(model).display());
    std::fs::write(folder.path().join("task.toml"), text).unwrap();
    folder
}

pub fn covey(folder: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_covey"));
    command.current_dir(folder).args(args).env("COVEY_ADMIN_TOKEN", TOKEN);
    command
}

pub struct Server {
    child: Child,
    pub url: String,
    pub http: reqwest::Client,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Server {
    pub fn command(folder: &TempDir) -> Command {
        covey(
            folder.path(),
            &[
                "serve",
                "task.toml",
                "--listen",
                "127.0.0.1:0",
                "--allow-origin",
                "https://App.example.com/",
            ],
        )
    }

    pub fn start(folder: &TempDir) -> Self {
        Self::spawn(&mut Self::command(folder))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the server starts")
            .unwrap();
        let url = line.strip_prefix("listening on ").unwrap().to_string();
        Self {
            child,
            http: covey_client::platform::http_client(&url.parse().unwrap()).unwrap(),
            url,
        }
    }

    /// The body, or the error's code.
    pub async fn send(request: reqwest::RequestBuilder) -> Result<Vec<u8>, String> {
        let response = request.send().await.unwrap();
        let (status, body) = (response.status(), response.bytes().await.unwrap());
        if status.is_success() {
            return Ok(body.into());
        }
        assert!(status.is_client_error(), "{status}");
        Err(serde_json::from_slice::<Value>(&body).unwrap()["code"].as_str().unwrap().into())
    }

    pub fn get(&self, path: &str) -> reqwest::RequestBuilder {
        self.http.get(format!("{}/v1/{path}", self.url))
    }

    pub async fn post(&self, path: &str, body: Vec<u8>) -> Result<Reply, String> {
        let request = self.http.post(format!("{}/v1/tasks/t/{path}", self.url)).body(body);
        Ok(Reply::decode(&Self::send(request).await?).unwrap())
    }

    pub async fn status(&self) -> Value {
        serde_json::from_slice(
            &Self::send(self.get("admin/tasks/t").bearer_auth(TOKEN)).await.unwrap(),
        )
        .unwrap()
    }

    pub async fn weights(&self) -> Vec<f32> {
        let Ok(Reply::Model(model, _)) =
            Reply::decode(&Self::send(self.get("tasks/t/model")).await.unwrap())
        else {
            panic!()
        };
        weights::from_bytes(
            &Self::send(self.get(&format!("tasks/t/blobs/{}", model.weights))).await.unwrap(),
        )
    }

    /// One round, in which each client sends its update with its number of examples.
    pub async fn round(&self, clients: &[(Vec<f32>, u64)]) -> Vec<Outcome> {
        join_all(clients.iter().map(async |(update, examples)| {
            let (member, secrets) = Member::join(self).await;
            let (uploaded, upload) = member.mask(self, secrets, update, *examples).await;
            member.finish(self, uploaded, &upload).await
        }))
        .await
    }
}

pub struct Member {
    pub ticket: Ticket,
    pub cohort: CohortId,
    model: ModelInfo,
}

impl Member {
    pub async fn join(server: &Server) -> (Self, Advertised) {
        Self::join_with(server, |_| ()).await
    }

    /// `alter` changes what the server receives.
    pub async fn join_with(server: &Server, alter: fn(&mut Advert)) -> (Self, Advertised) {
        let ticket = Ticket::random(&mut UnwrapErr(SysRng));
        let check_in =
            Request::CheckIn { schema: None, origin: None, reported: None }.encode(&ticket);
        let Ok(Reply::Plan(plan)) = server.post("check-in", check_in).await else {
            panic!("not admitted")
        };
        let (secrets, mut advert) = Advertised::new(&mut UnwrapErr(SysRng));
        alter(&mut advert);
        let advertise =
            Request::Advertise { version: plan.model.version, advert: Box::new(advert) }
                .encode(&ticket);
        let Ok(Reply::Joined { cohort, .. }) = server.post("advertise", advertise).await else {
            panic!("not joined")
        };
        (Self { ticket, cohort, model: plan.model }, secrets)
    }

    pub async fn send(&self, server: &Server, request: &Request<'_>) -> Result<Reply, String> {
        server
            .post(
                &format!("cohorts/{}/{}", self.cohort, request.route()),
                request.encode(&self.ticket),
            )
            .await
    }

    pub async fn poll(&self, server: &Server, step: Step) -> Reply {
        for _ in 0..100 {
            match self.send(server, &Request::Poll(step)).await.unwrap() {
                Reply::Pending { .. } => {}
                reply => return reply,
            }
        }
        panic!("{step} never closed");
    }

    /// Goes as far as having the upload ready.
    pub async fn mask(
        &self,
        server: &Server,
        secrets: Advertised,
        update: &[f32],
        examples: u64,
    ) -> (Uploaded, Vec<u8>) {
        let rng = &mut UnwrapErr(SysRng);
        let Reply::Roster(roster, Some(encoding)) = self.poll(server, Step::Advertise).await else {
            panic!("no roster")
        };
        let binding =
            encoding.binding("t", self.model.version, self.model.graph, self.model.weights);
        let terms = Terms { cohort: self.cohort, binding, layout: encoding.layout() };
        let (shared, shares) = secrets.share(&terms, &roster, &Policy::default(), rng).unwrap();
        assert_eq!(self.send(server, &Request::Share(shares)).await, Ok(Reply::Accepted));
        let Reply::Inbox(inbox) = self.poll(server, Step::Share).await else { panic!("no inbox") };
        let contribution =
            Contribution::new(update.to_vec(), examples, None, Some(2.0), Some(0.5)).unwrap();
        let input = encoding.encode(&contribution, roster.sizing.clients(), rng);
        let (uploaded, masked) = shared.mask(&inbox, input).unwrap().finish();
        (uploaded, masked.as_bytes().to_vec())
    }

    pub async fn finish(&self, server: &Server, uploaded: Uploaded, upload: &[u8]) -> Outcome {
        assert_eq!(self.send(server, &Request::Upload(upload)).await, Ok(Reply::Accepted));
        if let Reply::Dropouts(dropped) = self.poll(server, Step::Upload).await {
            assert_eq!(
                self.send(server, &Request::Unmask(uploaded.unmask(&dropped).unwrap())).await,
                Ok(Reply::Accepted)
            );
        }
        self.outcome(server).await
    }

    pub async fn outcome(&self, server: &Server) -> Outcome {
        let Reply::Outcome(outcome) = self.poll(server, Step::Unmask).await else {
            panic!("no outcome")
        };
        outcome
    }
}
