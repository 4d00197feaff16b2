//! The limits on connections, request rate, size and time, set low.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use covey_shared::Ticket;
use covey_shared::wire::{Outcome, Request};
use futures_util::future::join_all;
use reqwest::{Response, StatusCode};
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::support::{Member, ORIGIN, Server, task_folder};

fn start(flags: &[&str]) -> (Server, TempDir) {
    let folder = task_folder("dense.onnx", "[round]\nclients = 3");
    (Server::spawn(Server::command(&folder).args(flags)), folder)
}

fn connect(server: &Server, first_words: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket.write_all(first_words.as_bytes()).unwrap();
    socket
}

/// All that the server says before it closes the connection.
fn last_words(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).expect("the server closes the connection");
    String::from_utf8_lossy(&bytes).into()
}

fn status_of(socket: &mut TcpStream) -> String {
    let mut line = [0; 12];
    socket.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

/// Drops the client's open connections.
fn reconnect(server: &mut Server) {
    server.http = covey_client::platform::http_client(&server.url.parse().unwrap()).unwrap();
}

async fn visit(server: &Server) -> Response {
    server.get("tasks/t/model").header("origin", ORIGIN).send().await.unwrap()
}

/// Visits until the answer has this status.
async fn visit_until(server: &Server, status: StatusCode) -> Response {
    for _ in 0..2_000 {
        let response = visit(server).await;
        if response.status() == status {
            return response;
        }
        sleep(Duration::from_millis(5)).await;
    }
    panic!("the server never answered {status}");
}

async fn assert_a_page_can_read(response: Response, code: &str) {
    let headers = response.headers();
    assert_eq!(headers["retry-after"], "1");
    assert_eq!(headers["access-control-allow-origin"], ORIGIN);
    assert_eq!(headers["access-control-expose-headers"], "retry-after,date,covey-via");
    let error: Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
    assert_eq!(error["code"], code);
}

#[tokio::test]
async fn a_crowd_is_turned_away_while_the_cohort_and_the_operator_go_on() {
    let (mut server, _folder) = start(&["--max-connections", "8"]);
    let update = vec![0.5; server.weights().await.len()];
    let mut members = Vec::new();
    for _ in 0..3 {
        members.push(Member::join(&server).await);
    }
    // The members' old connections stay open and idle, so that they free no permit.
    let _idle = server.http.clone();
    reconnect(&mut server);
    rlimit::increase_nofile_limit(1_024).unwrap();
    // More than the permits and the pending queue hold together.
    let mut crowd: Vec<_> = (0..300).map(|_| connect(&server, "")).collect();

    let refused = visit(&server).await;
    assert_eq!(refused.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert_a_page_can_read(refused, "unavailable").await;
    let outcomes = join_all(members.into_iter().map(async |(member, secrets)| {
        let (uploaded, upload) = member.mask(&server, secrets, &update, 1).await;
        member.finish(&server, uploaded, &upload).await
    }));
    assert_eq!(outcomes.await, vec![Outcome::Committed { version: 1, counted: true }; 3]);
    assert_eq!(server.status().await["round"], 1);
    // The permit of a member or of the operator does not serve the public.
    assert_eq!(visit(&server).await.status(), StatusCode::SERVICE_UNAVAILABLE);

    assert_eq!(last_words(crowd.pop().unwrap()), "");
    drop(crowd);
    visit_until(&server, StatusCode::OK).await;
}

#[tokio::test]
async fn requests_past_the_rate_are_refused_until_it_allows_more() {
    let (server, _folder) = start(&["--max-request-rate", "2"]);
    let (member, _) = Member::join(&server).await;
    let refused = visit_until(&server, StatusCode::TOO_MANY_REQUESTS).await;
    assert_a_page_can_read(refused, "rate-limited").await;

    assert_eq!(server.status().await["admitted"], 1);
    let early = member.send(&server, &Request::Unmask(Vec::new())).await;
    assert_eq!(early, Err("out-of-order".into()));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(visit(&server).await.status(), StatusCode::OK);
}

#[test]
fn slow_and_idle_connections_are_closed() {
    let (server, _folder) = start(&["--request-timeout", "1s"]);
    let silent = connect(&server, "");
    let half_a_head = connect(&server, "GET /v1/tasks/t/model HTTP/1.1\r\nhost: t");
    let idle = connect(&server, "GET /v1/tasks/t/model HTTP/1.1\r\nhost: t\r\n\r\n");
    let mut trickle =
        connect(&server, "POST /v1/tasks/t/check-in HTTP/1.1\r\ncontent-length: 1000\r\n\r\n");
    for _ in 0..15 {
        std::thread::sleep(Duration::from_millis(100));
        trickle.write_all(b"x").unwrap();
    }
    assert_eq!(status_of(&mut trickle), "408");
    assert_eq!(last_words(silent), "");
    assert_eq!(last_words(half_a_head), "");
    assert!(last_words(idle).starts_with("HTTP/1.1 200"));
}

#[test]
fn a_client_that_reads_no_replies_is_cut_off() {
    let (server, _folder) = start(&["--request-timeout", "1s"]);
    let mut socket = connect(&server, "");
    socket.set_write_timeout(Some(Duration::from_secs(20))).unwrap();
    // Each refusal repeats the name, so the replies soon fill the buffers between the two.
    let request = format!("GET /v1/tasks/{}/model HTTP/1.1\r\n\r\n", "n".repeat(10_000));
    let error = (0..100_000).find_map(|_| socket.write_all(request.as_bytes()).err()).unwrap();
    assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
}

#[tokio::test]
async fn large_headers_and_bodies_are_refused_before_they_end() {
    let (server, _folder) = start(&[]);
    let head = |bytes| format!("GET /v1/tasks/t/model HTTP/1.1\r\ncookie: {}", "c".repeat(bytes));
    assert_eq!(status_of(&mut connect(&server, &(head(15_000) + "\r\n\r\n"))), "200");
    assert_eq!(status_of(&mut connect(&server, &head(17_000))), "431");
    assert_eq!(
        status_of(&mut connect(&server, &(head(1) + &"\r\na: b".repeat(101) + "\r\n"))),
        "431"
    );

    let (member, _) = Member::join(&server).await;
    let post = |route: &str, rest: &str| {
        status_of(&mut connect(&server, &format!("POST /v1/tasks/t/{route} HTTP/1.1\r\n{rest}")))
    };
    assert_eq!(post("check-in", "content-length: 9000\r\n\r\n"), "413");
    let chunked = format!("transfer-encoding: chunked\r\n\r\nffffff\r\n{}", "x".repeat(9_000));
    assert_eq!(post("check-in", &chunked), "413");
    let share = format!("cohorts/{}/share", member.cohort);
    assert_eq!(post(&share, "content-length: 270000\r\n\r\n"), "413");
    assert_eq!(server.post(&share, vec![0; 200_000]).await, Err("malformed".into()));

    let upload = Request::Upload(&vec![0; 1 << 20]).encode(&Ticket([1; 32]));
    let lost = format!("cohorts/{}/upload", "0".repeat(32));
    assert_eq!(server.post(&lost, upload).await, Err("unknown-cohort".into()));
}
