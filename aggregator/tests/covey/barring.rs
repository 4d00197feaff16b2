//! What a member pays for making its cohort fail after the others have uploaded.

use covey_shared::Ticket;
use covey_shared::secagg::client::Advertised;
use covey_shared::secagg::{Advert, SealedShare, Shares, Step};
use covey_shared::wire::{Outcome, Reply, Request};
use futures_util::future::join_all;
use jsonwebtoken::{EncodingKey, Header, get_current_timestamp};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{Member, Server, task_folder};

const SECRET: &str = "a secret that is long enough to be accepted";

/// Its subjects have two participations each.
struct Site {
    server: Server,
    folder: TempDir,
    update: Vec<f32>,
}

fn serve(folder: &TempDir) -> Server {
    Server::spawn(Server::command(folder).args(["--jwt-secret", SECRET]))
}

impl Site {
    async fn start(clients: u32) -> Self {
        let privacy = "[privacy]\nnoise_multiplier = 1\nmax_participations = 2";
        let folder = task_folder("dense.onnx", &format!("[round]\nclients = {clients}\n{privacy}"));
        let mut site = Self { server: serve(&folder), folder, update: Vec::new() };
        site.log_in("a reader");
        site.update = vec![0.25; site.server.weights().await.len()];
        site
    }

    fn restart(self) -> Self {
        drop(self.server);
        Self { server: serve(&self.folder), folder: self.folder, update: self.update }
    }

    /// The requests from now on bear this subject's token.
    fn log_in(&mut self, subject: &str) {
        let claims = json!({ "sub": subject, "tasks": "t", "exp": get_current_timestamp() + 3600 });
        let key = EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
        let token = jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap();
        let headers =
            HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse().unwrap())]);
        let builder = covey_client::platform::http_builder().no_proxy().tls_certs_only([]);
        self.server.http = builder.default_headers(headers).build().unwrap();
    }

    /// Why the subject is turned away, if it is.
    async fn refusal(&mut self, subject: &str) -> Option<String> {
        self.log_in(subject);
        let ticket = Ticket::random(&mut UnwrapErr(SysRng));
        for _ in 0..600 {
            let check_in =
                Request::CheckIn { schema: None, origin: None, reported: None }.encode(&ticket);
            match self.server.post("check-in", check_in).await.unwrap() {
                Reply::ComeBack(_) => {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await
                }
                Reply::Closed { reason, .. } => return Some(reason),
                _ => {
                    self.server
                        .post("leave", Request::Leave { diverged: false }.encode(&ticket))
                        .await
                        .unwrap();
                    return None;
                }
            }
        }
        panic!("{subject} got no answer");
    }

    async fn join(&mut self, subject: &str, alter: fn(&mut Advert)) -> (Member, Advertised) {
        assert_eq!(self.refusal(subject).await, None, "{subject}");
        Member::join_with(&self.server, alter).await
    }

    /// Runs a cohort of these subjects, and gives the cause for which it failed.
    async fn cohort(&mut self, subjects: &[(&str, Conduct)]) -> Option<String> {
        let mut members = Vec::new();
        for &(subject, conduct) in subjects {
            let alter: fn(&mut Advert) = match conduct {
                Conduct::FalseSeed => |advert| advert.commitment.0[0] ^= 1,
                _ => |_| (),
            };
            members.push((self.join(subject, alter).await, conduct));
        }
        let act = |((member, secrets), conduct)| self.act(member, secrets, conduct);
        match join_all(members.into_iter().map(act)).await.remove(0) {
            Outcome::Aborted { cause } => Some(cause),
            Outcome::Committed { .. } => None,
        }
    }

    async fn act(&self, member: Member, secrets: Advertised, conduct: Conduct) -> Outcome {
        let server = &self.server;
        match conduct {
            Conduct::Honest | Conduct::FalseSeed => {
                let (uploaded, upload) = member.mask(server, secrets, &self.update, 1).await;
                return member.finish(server, uploaded, &upload).await;
            }
            Conduct::DealsAndLeaves => drop(member.mask(server, secrets, &self.update, 1).await),
            Conduct::DealsNoiseAndLeaves | Conduct::DealsNoiseAndUploads => {
                let Reply::Roster(roster, Some(encoding)) =
                    member.poll(server, Step::Advertise).await
                else {
                    panic!("no roster")
                };
                let hash = covey_shared::Digest([7; 32]);
                let share = SealedShare { ciphertext: [7; 80], seed_hash: hash, key_hash: hash };
                let shares =
                    Shares { sealed: vec![share; roster.peers.len()], own_seed_hash: hash };
                member.send(server, &Request::Share(shares)).await.unwrap();
                if matches!(conduct, Conduct::DealsNoiseAndUploads) {
                    member.poll(server, Step::Share).await;
                    let upload = vec![7; encoding.layout().upload_bytes()];
                    member.send(server, &Request::Upload(&upload)).await.unwrap();
                }
            }
            Conduct::LeavesAtOnce => drop(member.poll(server, Step::Advertise).await),
        }
        member.send(server, &Request::Leave { diverged: false }).await.unwrap();
        member.outcome(server).await
    }
}

#[derive(Clone, Copy)]
enum Conduct {
    Honest,
    FalseSeed,
    DealsNoiseAndLeaves,
    DealsNoiseAndUploads,
    DealsAndLeaves,
    LeavesAtOnce,
}

use Conduct::*;

#[tokio::test]
async fn a_dealer_of_false_shares_is_barred_for_good_and_nobody_else_is() {
    for conduct in [FalseSeed, DealsNoiseAndLeaves, DealsNoiseAndUploads] {
        let mut site = Site::start(7).await;
        let mut subjects = Vec::from(["ann", "bob", "cy", "di", "ed"].map(|name| (name, Honest)));
        subjects.extend([("flo", DealsAndLeaves), ("mal", conduct)]);
        let cause = site.cohort(&subjects).await.unwrap();
        assert!(cause.contains("do not rebuild the secret"), "{cause}");

        let mut site = site.restart();
        assert_eq!(site.refusal("mal").await.as_deref(), Some("barred"));
        subjects[5..].copy_from_slice(&[("flo", Honest), ("gus", Honest)]);
        assert_eq!(site.cohort(&subjects).await, None);
        // Flo left the first cohort and did not cause its failure, so that one was given back.
        assert_eq!(site.refusal("ann").await.as_deref(), Some("budget-spent"));
        assert_eq!(site.refusal("flo").await, None);
    }
}

#[tokio::test]
async fn a_member_that_fails_a_cohort_by_leaving_pays_as_the_uploaders_do() {
    let mut site = Site::start(3).await;
    for [first, second] in [["ann", "bob"], ["cy", "di"]] {
        let cause =
            site.cohort(&[(first, Honest), (second, Honest), ("mal", DealsAndLeaves)]).await;
        assert!(cause.unwrap().contains("finished the upload step"));
    }
    assert_eq!(site.refusal("mal").await.as_deref(), Some("budget-spent"));
}

#[tokio::test]
async fn one_that_leaves_a_cohort_which_commits_pays_nothing() {
    let mut site = Site::start(7).await;
    for names in [["a", "b", "c", "d", "e"], ["f", "g", "h", "i", "j"]] {
        let mut subjects = Vec::from(names.map(|name| (name, Honest)));
        subjects.extend([("early", LeavesAtOnce), ("late", DealsAndLeaves)]);
        assert_eq!(site.cohort(&subjects).await, None);
    }
    assert_eq!([site.refusal("early").await, site.refusal("late").await], [None, None]);
}
