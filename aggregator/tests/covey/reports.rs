//! The route that takes reports, message by message.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use covey_shared::batch::{BatchId, Expected, Kind, LOCAL_ORIGIN};
use covey_shared::encoding::Contribution;
use covey_shared::wire::{REPORT_OVERHEAD, Reply, Request};
use covey_shared::{Digest, Ticket};
use futures_util::future::join_all;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;

use crate::support::{Server, TOKEN, task_folder};

const EXACT: &str =
    "[helper]\n[privacy]\nmechanism = 'none'\n[round]\nclients = 3\nstep_timeout = '1s'";

struct Report {
    batch: BatchId,
    body: Vec<u8>,
    vector_bytes: usize,
}

impl Report {
    /// One that moves each of the model's weights by `step`.
    async fn new(server: &Server, step: f32) -> Self {
        let (rng, origin) = (&mut UnwrapErr(SysRng), LOCAL_ORIGIN);
        let ticket = Ticket::random(rng);
        let ask = async |request: Request<'_>| {
            for _ in 0..600 {
                match server.post(request.route(), request.encode(&ticket)).await.unwrap() {
                    Reply::ComeBack(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                    reply => return reply,
                }
            }
            panic!("no batch opens");
        };
        let check_in = Request::CheckIn { schema: None, origin: Some(origin), reported: None };
        let Reply::Plan(plan) = ask(check_in).await else { panic!("no plan") };
        let (helper, version, plan) = (plan.helper.unwrap(), plan.model.version, plan.digest());
        let (kind, dedup_tag) = (Kind::Training, None);
        let offer = Request::Offer { origin, kind, version, plan, reported: None, dedup_tag };
        let Reply::Offer(signed, accepts) = ask(offer).await else { panic!("no offer") };
        let expected = Expected { helper, origin, task: "t", kind, version, plan };
        let checked = expected.check(&signed, &accepts).unwrap();

        let update = vec![step; server.weights().await.len()];
        let update = Contribution::new(update, 1, None, Some(2.0), Some(0.5)).unwrap();
        let input = accepts.encoding.unwrap().encode(&update, signed.terms.max_reports, rng);
        let (nonce, sealed, mask) = checked.seal(input.layout(), rng).unwrap();
        let masked = &mask.applied_to(input).into_bytes();
        let body = Request::Submit { nonce, sealed, masked, dedup_tag }.encode(&ticket);
        Self { batch: signed.terms.batch, body, vector_bytes: masked.len() }
    }

    async fn post(&self, server: &Server, body: Vec<u8>) -> Result<Reply, String> {
        server.post(&format!("batches/{}/reports", self.batch), body).await
    }

    async fn send(&self, server: &Server) -> Result<Reply, String> {
        self.post(server, self.body.clone()).await
    }

    /// The same nonce and seed, with the vector as `alter` leaves it.
    fn altered(&self, alter: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let Ok((ticket, Request::Submit { nonce, sealed, masked, dedup_tag })) =
            Request::decode(&self.body)
        else {
            panic!("it is no report")
        };
        let mut masked = masked.to_vec();
        alter(&mut masked);
        Request::Submit { nonce, sealed, masked: &masked, dedup_tag }.encode(&ticket)
    }

    /// Sends only the headers.
    fn begin(&self, server: &Server, length: usize) -> TcpStream {
        let mut socket = TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let path = format!("/v1/tasks/t/batches/{}/reports", self.batch);
        write!(socket, "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n")
            .unwrap();
        socket
    }
}

fn status_of(socket: TcpStream) -> u16 {
    BufReader::new(socket).lines().next().unwrap().unwrap()[9..12].parse().unwrap()
}

async fn counts<const N: usize>(server: &Server, outcomes: [&str; N]) -> [u32; N] {
    let metrics = server.http.get(format!("{}/metrics", server.url)).bearer_auth(TOKEN);
    let metrics = String::from_utf8(Server::send(metrics).await.unwrap()).unwrap();
    outcomes.map(|outcome| {
        let series = format!("covey_reports_total{{task=\"t\",outcome=\"{outcome}\"}} ");
        let count = metrics.lines().find_map(|line| line.strip_prefix(&series));
        count.map_or(0, |count| count.parse().unwrap())
    })
}

/// Waits for the first round, and checks that it moved every weight by `step`.
async fn assert_moved(server: &Server, old: &[f32], step: f32) {
    for _ in 0..1200 {
        if server.status().await["round"] == 1 {
            let new = server.weights().await;
            assert!(old.iter().zip(new).all(|(old, new)| (new - old - step).abs() < 1e-5));
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("the batch does not commit");
}

#[tokio::test]
async fn a_report_counts_once_however_often_it_is_sent() {
    let folder = task_folder("dense.onnx", EXACT);
    let server = Server::start(&folder);
    let old = server.weights().await;
    let new = |step| Report::new(&server, step);
    let late = new(9.0).await;
    // Its offer lapses, or one of the next three would be offered another batch.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    let (a, b, c) = (new(0.125).await, new(0.25).await, new(0.375).await);
    assert_eq!([a.batch, b.batch, c.batch], [late.batch; 3]);
    let replies = join_all([&a, &a, &b, &a, &b].map(|report| report.send(&server))).await;
    assert_eq!(replies, vec![Ok(Reply::Accepted); 5]);
    let forged = a.altered(|masked| masked[0] ^= 1);
    assert_eq!(a.post(&server, forged.clone()).await, Err("conflict".into()));
    assert_eq!(counts(&server, ["stored", "repeated", "refused"]).await, [2, 3, 1]);

    drop(server);
    let server = Server::start(&folder);
    assert_eq!(c.send(&server).await, Ok(Reply::Accepted));
    assert_moved(&server, &old, 0.25).await;
    assert_eq!(a.send(&server).await, Ok(Reply::Accepted));
    assert_eq!(late.send(&server).await, Err("late".into()));
    assert_ne!(a.post(&server, forged).await, Ok(Reply::Accepted));
    assert_eq!(counts(&server, ["stored", "repeated"]).await, [1, 1]);
}

#[tokio::test]
async fn what_is_not_a_whole_report_is_refused_and_not_stored() {
    let folder = task_folder("dense.onnx", EXACT);
    let mut server = Server::spawn(Server::command(&folder).args(["--request-timeout", "2s"]));
    // The server closes idle connections as soon, so none is used twice.
    let builder = covey_client::platform::http_builder().no_proxy().tls_certs_only([]);
    server.http = builder.pool_max_idle_per_host(0).build().unwrap();
    let report = Report::new(&server, 0.25).await;
    let mut stalled = report.begin(&server, report.body.len());
    stalled.write_all(&report.body[..100]).unwrap();

    // These are answered though not a byte of their bodies has come.
    assert_eq!(status_of(report.begin(&server, report.vector_bytes - 1)), 400);
    assert_eq!(status_of(report.begin(&server, report.vector_bytes + REPORT_OVERHEAD + 1)), 413);
    let unknown = Report { batch: BatchId([0; 16]), body: Vec::new(), ..report };
    assert_eq!(status_of(unknown.begin(&server, report.body.len())), 409);

    let upload = Request::Upload(&vec![0; report.vector_bytes]).encode(&Ticket([0; 32]));
    let noise = Digest::of(b"noise").0.repeat(report.vector_bytes / 32 + 1);
    let (short, long) = (report.altered(|v| _ = v.pop()), report.altered(|v| v.push(0)));
    for body in [upload, noise, short, long] {
        assert_eq!(report.post(&server, body).await, Err("malformed".into()));
    }
    assert_eq!(server.post("batches/x/reports", Vec::new()).await, Err("malformed".into()));
    let url = format!("{}/v1/tasks/t/batches/{}/reports", server.url, report.batch);
    let stranger = server.http.post(url).header("origin", "https://other.example.com");
    assert_eq!(
        Server::send(stranger.body(report.body.clone())).await,
        Err("forbidden-origin".into())
    );
    assert_eq!(status_of(stalled), 408);
    assert_eq!(counts(&server, ["stored", "late"]).await, [0, 1]);
}

#[tokio::test]
async fn a_report_needs_a_token_and_hears_so_however_large_it_is() {
    let folder = task_folder("dense.onnx", EXACT);
    let secret = ["--jwt-secret", "a secret that is long enough to be accepted"];
    let server = Server::spawn(Server::command(&folder).args(secret));
    let report = Report { batch: BatchId([0; 16]), body: Vec::new(), vector_bytes: 0 };
    let body = vec![0; 16 << 20];
    let mut socket = report.begin(&server, body.len());
    socket.write_all(&body).unwrap();
    assert_eq!(status_of(socket), 401);
}
