//! Rounds over HTTP in which one client is faulty.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use covey_shared::secagg::Step;
use covey_shared::secagg::client::Advertised;
use covey_shared::wire::{Outcome, Reply, Request};
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::{Member, Server, task_folder};

/// What a loaded machine may add to a wait.
const SLACK: Duration = Duration::from_secs(10);
const COUNTED: Outcome = Outcome::Committed { version: 1, counted: true };

/// Three honest clients, each of which moves every weight by 0.25.
async fn honest(server: &Server, length: usize) -> Vec<Outcome> {
    server.round(&vec![(vec![0.25; length], 1); 3]).await
}

async fn assert_moved_by_the_honest(server: &Server, old: &[f32]) {
    let new = server.weights().await;
    assert!(old.iter().zip(new).all(|(old, new)| (new - old - 0.25).abs() < 1e-5));
}

/// Sends the first 100 bytes, and gives the rest.
fn begin_upload<'a>(server: &Server, member: &Member, body: &'a [u8]) -> (TcpStream, &'a [u8]) {
    let mut socket = TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
    let (path, length) = (format!("/v1/tasks/t/cohorts/{}/upload", member.cohort), body.len());
    write!(socket, "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n").unwrap();
    socket.write_all(&body[..100]).unwrap();
    (socket, &body[100..])
}

/// A fourth client sends the start of its upload, and then a byte after each `pause`. Returns how
/// long the round took from there.
async fn round_with_slow_upload(deadline: &str, pause: Duration) -> Duration {
    let settings = format!("[round]\nclients = 4\nstep_timeout = '3s'\ndeadline = '{deadline}'");
    let folder = task_folder("dense.onnx", &settings);
    let server = Server::start(&folder);
    let old = server.weights().await;
    let slow = async {
        let (member, secrets) = Member::join(&server).await;
        let began = Instant::now();
        let (_, upload) = member.mask(&server, secrets, &vec![9.0; old.len()], 1).await;
        let body = Request::Upload(&upload).encode(&member.ticket);
        let (mut socket, rest) = begin_upload(&server, &member, &body);
        let trickle = async {
            for byte in rest {
                tokio::time::sleep(pause).await;
                // The server may hang up once the step has closed.
                _ = socket.write_all(&[*byte]);
            }
        };
        let outcome = tokio::select! {
            outcome = member.outcome(&server) => outcome,
            () = trickle => panic!("the round waited for the whole upload"),
        };
        assert_eq!(outcome, Outcome::Committed { version: 1, counted: false });
        let took = began.elapsed();
        assert_eq!(member.send(&server, &Request::Upload(&upload)).await, Err("late".into()));
        took
    };
    let (outcomes, took) = tokio::join!(honest(&server, old.len()), slow);
    assert_eq!(outcomes, [COUNTED; 3]);
    assert_moved_by_the_honest(&server, &old).await;
    took
}

#[tokio::test]
async fn a_stalled_or_trickled_upload_costs_a_round_at_most_its_deadline() {
    let (stalled, trickled) = tokio::join!(
        round_with_slow_upload("2m", Duration::from_secs(3600)),
        round_with_slow_upload("5s", Duration::from_millis(100)),
    );
    assert!(stalled < Duration::from_secs(3) + SLACK, "{stalled:?}");
    assert!(trickled < Duration::from_secs(5) + SLACK, "{trickled:?}");
}

#[tokio::test]
async fn an_upload_of_random_bytes_aborts_its_cohort_and_never_reaches_the_model() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 4");
    let server = Server::start(&folder);
    let old = server.weights().await;
    let faulty = async {
        let (member, secrets) = Member::join(&server).await;
        let (uploaded, mut upload) = member.mask(&server, secrets, &old, 1).await;
        StdRng::seed_from_u64(1).fill_bytes(&mut upload);
        member.finish(&server, uploaded, &upload).await
    };
    let (outcomes, outcome) = tokio::join!(honest(&server, old.len()), faulty);
    assert!(matches!(&outcome, Outcome::Aborted { cause } if cause.contains("did not cancel")));
    assert_eq!(outcomes, vec![outcome; 3]);
    let status = server.status().await;
    assert!(status["round"] == 0 && status["failures"][0]["round"] == 1, "{status}");
    assert_eq!(server.weights().await, old);

    assert_eq!(server.round(&vec![(vec![0.25; old.len()], 1); 4]).await, [COUNTED; 4]);
    assert_moved_by_the_honest(&server, &old).await;
}

#[tokio::test]
async fn a_replayed_ticket_joins_no_second_cohort() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 3");
    let server = Server::start(&folder);
    let update = vec![0.25; server.weights().await.len()];
    let mut members = join_all([(); 3].map(async |()| {
        let (member, secrets) = Member::join(&server).await;
        let (uploaded, upload) = member.mask(&server, secrets, &update, 1).await;
        assert_eq!(member.finish(&server, uploaded, &upload).await, COUNTED);
        (member, upload)
    }))
    .await;
    let (mut used, upload) = members.remove(0);

    let advert = Box::new(Advertised::new(&mut StdRng::seed_from_u64(1)).1);
    for request in [
        Request::CheckIn { schema: None, origin: None, reported: None },
        Request::Advertise { version: 1, advert },
    ] {
        let reply = server.post(request.route(), request.encode(&used.ticket)).await;
        assert_eq!(reply, Err("conflict".into()), "{}", request.route());
    }

    let next = join_all([(); 3].map(|()| Member::join(&server))).await;
    next[0].0.poll(&server, Step::Advertise).await;
    used.cohort = next[0].0.cohort;
    // The second round's lanes are half as wide.
    let upload = Request::Upload(&upload[..upload.len() / 2]);
    assert_eq!(used.send(&server, &upload).await, Err("unknown-ticket".into()));
    assert_eq!(used.send(&server, &Request::Poll(Step::Advertise)).await, Err("late".into()));
}

#[tokio::test]
async fn a_slow_upload_makes_way_for_the_others_and_still_counts() {
    // One upload of this model is larger than all the memory for uploads.
    let folder = task_folder(
        "../../../examples/mnist/2nn.onnx",
        "[round]\nclients = 3\nstep_timeout = '1m'",
    );
    let server = Server::spawn(Server::command(&folder).args(["--max-upload-memory", "1"]));
    let old = server.weights().await;
    let members = join_all([(); 3].map(async |()| {
        let (member, secrets) = Member::join(&server).await;
        let masked = member.mask(&server, secrets, &vec![0.25; old.len()], 1).await;
        (member, masked)
    }))
    .await;

    let body = Request::Upload(&members[0].1.1).encode(&members[0].0.ticket);
    let (mut socket, rest) = begin_upload(&server, &members[0].0, &body);
    tokio::time::sleep(Duration::from_millis(200)).await;
    for (member, (_, upload)) in &members[1..] {
        assert_eq!(member.send(&server, &Request::Upload(upload)).await, Ok(Reply::Accepted));
    }
    socket.write_all(rest).unwrap();
    let status = tokio::task::spawn_blocking(|| BufReader::new(socket).lines().next());
    assert_eq!(status.await.unwrap().unwrap().unwrap(), "HTTP/1.1 200 OK");
    let finish = async |(member, (uploaded, upload)): (Member, (_, Vec<u8>))| {
        member.finish(&server, uploaded, &upload).await
    };
    assert_eq!(join_all(members.into_iter().map(finish)).await, [COUNTED; 3]);
    assert_moved_by_the_honest(&server, &old).await;
}

#[tokio::test]
async fn uploads_that_get_no_memory_are_read_into_files_and_still_count() {
    let folder = task_folder(
        "../../../examples/mnist/2nn.onnx",
        "[round]\nclients = 8\nstep_timeout = '1m'",
    );
    let server = Server::spawn(Server::command(&folder).args(["--max-upload-memory", "1"]));
    let old = server.weights().await;
    let member = async |()| {
        let (member, secrets) = Member::join(&server).await;
        let (uploaded, upload) = member.mask(&server, secrets, &vec![0.25; old.len()], 1).await;
        let body = Request::Upload(&upload).encode(&member.ticket);
        let (mut socket, rest) = begin_upload(&server, &member, &body);
        // Each has the memory for half a second in turn, so the last ones give up waiting for it.
        tokio::time::sleep(Duration::from_secs(3)).await;
        socket.write_all(rest).unwrap();
        let status = tokio::task::spawn_blocking(|| BufReader::new(socket).lines().next());
        assert_eq!(status.await.unwrap().unwrap().unwrap(), "HTTP/1.1 200 OK");
        member.finish(&server, uploaded, &upload).await
    };
    assert_eq!(join_all([(); 8].map(member)).await, [COUNTED; 8]);
    assert_moved_by_the_honest(&server, &old).await;
}
