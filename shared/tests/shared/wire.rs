//! Messages to bytes and back, and bytes that are no message.

use std::time::Duration;

use covey_shared::encoding::{Encoding, Scale};
use covey_shared::evaluation::{DedupTag, Scoring};
use covey_shared::policy::CohortSizes;
use covey_shared::secagg::client::Advertised;
use covey_shared::secagg::{MAX_NEIGHBOURS, Shares, Step};
use covey_shared::training::{Loss, Training};
use covey_shared::wire::{MAX_MESSAGE_BYTES, Outcome, Plan, Reply, Request, UPLOAD_OVERHEAD};
use covey_shared::{Code, CohortId, Digest, ModelInfo, Ticket};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::Harness;

const TICKET: Ticket = Ticket([7; 32]);

fn samples() -> (Vec<Request<'static>>, Vec<Reply>) {
    let mut cohort = Harness::new(3, 1);
    let shares = cohort.make_shares(0);
    cohort.server.share(&cohort.ticket(0), shares.clone()).unwrap();
    cohort.step(Step::Share, 1..3);
    cohort.step(Step::Upload, 0..3);
    let requests = vec![
        Request::CheckIn { schema: None, origin: None, reported: None },
        Request::CheckIn { schema: Some("vocab-7"), origin: None, reported: None },
        Request::Evaluate { schema: None, version: None, dedup_tag: None },
        Request::Evaluate {
            schema: Some("s"),
            version: Some(0),
            dedup_tag: Some(DedupTag::new(b"k", "t", 0)),
        },
        Request::Advertise { version: 4, advert: Box::new(Advertised::new(&mut cohort.rng).1) },
        Request::Share(shares),
        Request::Upload(&[9; 48]),
        Request::Unmask(cohort.make_reveal(0)),
        Request::Poll(Step::Upload),
        Request::Leave { diverged: false },
    ];
    let model = ModelInfo {
        tables: Some(Digest::of(b"tables")),
        version: 4,
        graph: Digest::of(b"g"),
        weights: Digest::of(b"w"),
        data: Digest::of(b"data"),
        quantized: true,
    };
    let calibration = crate::accounting::calibrate("epsilon = 2\nclip_quantile = 0.5", 77).unwrap();
    let plan = Plan {
        privacy: Some(calibration.guarantee()),
        model,
        training: Training {
            proximal: 0.25,
            normalize_steps: true,
            loss: Loss::Output { output: "ranking".into() },
            output: Some("scores".into()),
            weight_decay: Some(0.0),
            max_grad_norm: Some(2.5),
            max_steps: Some(5),
            ..Training::default()
        },
        max_weight: None,
        heartbeat: Duration::from_millis(1500),
        scoring: Scoring::new(10, 500),
        sizes: Some(CohortSizes { least: 28, most: 64, max_dropout: 0.3 }),
        helper: None,
    };
    let with_tables =
        Plan { model: ModelInfo { tables: Some(model.graph), ..model }, ..plan.clone() };
    assert!(with_tables.offer(false).has_tables, "scoring in its plan must not fool a trainer");
    let replies = vec![
        Reply::Model(model, None),
        Reply::Model(model, Some(Box::new(plan.training.clone()))),
        Reply::Plan(Box::new(plan)),
        Reply::ComeBack(Duration::from_secs(3)),
        Reply::Queued(Duration::from_secs(3), calibration.guarantee()),
        Reply::Closed { reason: "task-ended".into(), version: 9 },
        Reply::Joined { cohort: CohortId([3; 16]), joined: 1, needed: 3 },
        Reply::Accepted,
        Reply::Pending { joined: 2, needed: 3 },
        Reply::Roster(cohort.roster(0), Encoding::new(32, 0.125, 77, None)),
        Reply::Roster(cohort.roster(0), Some(Encoding::new(64, 1.0, 150_000_000, None).unwrap())),
        Reply::Roster(cohort.roster(0), None),
        Reply::Roster(
            cohort.roster(0),
            Some(calibration.encoding(Scale::FIRST, CohortId([3; 16]), 3)),
        ),
        Reply::Inbox(cohort.inbox(0)),
        Reply::Dropouts(vec![1, 5]),
        Reply::Outcome(Outcome::Committed { version: 5, counted: true }),
        Reply::Outcome(Outcome::Aborted { cause: "why".into() }),
    ];
    (requests, replies)
}

#[test]
fn every_message_survives_the_wire() {
    let (requests, replies) = samples();
    for request in requests {
        assert!(Request::decode(&request.encode(&TICKET)).unwrap() == (TICKET, request));
    }
    for reply in replies {
        assert_eq!(Reply::decode(&reply.encode()), Ok(reply));
    }
}

#[test]
fn the_largest_messages_are_within_the_limits() {
    let shares = Harness::new(3, 1).make_shares(0);
    let most = Shares { sealed: vec![shares.sealed[0].clone(); MAX_NEIGHBOURS as usize], ..shares };
    let bytes = Request::Share(most).encode(&TICKET);
    assert!(bytes.len() <= MAX_MESSAGE_BYTES && Request::decode(&bytes).is_ok());
    assert!(Request::Upload(&[0; 4096]).encode(&TICKET).len() <= 4096 + UPLOAD_OVERHEAD);
}

fn refusal(bytes: &[u8]) -> Code {
    Request::decode(bytes).err().expect("a refusal").code
}

#[test]
fn wrong_bytes_get_typed_errors() {
    assert_eq!(refusal(b""), Code::Malformed);
    assert_eq!(refusal(&[b'x'; 100]), Code::Malformed);
    assert_eq!(
        refusal(&[&TICKET.0, Reply::Accepted.encode().as_slice()].concat()),
        Code::Malformed
    );

    let advert = Box::new(Advertised::new(&mut StdRng::seed_from_u64(1)).1);
    let [point, _] = advert.keys.to_bytes();
    let mut bytes = Request::Advertise { version: 0, advert }.encode(&TICKET);
    let start = bytes.windows(65).position(|window| window == point).unwrap();
    bytes[start + 64] ^= 1;
    assert_eq!(refusal(&bytes), Code::Malformed);

    // The protocol is the root table's first field.
    let mut bytes = Request::Leave { diverged: false }.encode(&TICKET);
    let table = Ticket::LEN + usize::from(bytes[Ticket::LEN]);
    let fields = table - usize::from(bytes[table]) + 4;
    let protocol = table + usize::from(bytes[fields]);
    bytes[protocol] = 2;
    assert_eq!(refusal(&bytes), Code::UnsupportedProtocol);
}

#[test]
fn damaged_messages_never_panic() {
    let (requests, replies) = samples();
    let requests = requests.iter().map(|request| request.encode(&TICKET)[Ticket::LEN..].to_vec());
    let rng = &mut StdRng::seed_from_u64(1);
    let mut refused = 0;
    for message in requests.chain(replies.iter().map(Reply::encode)) {
        for _ in 0..3000 {
            let mut bytes = message.clone();
            for _ in 0..rng.random_range(1..4) {
                let place = rng.random_range(0..bytes.len().min(120));
                bytes[place] = [0, 1, 4, 255, rng.random()][rng.random_range(0..5)];
            }
            if rng.random_bool(0.2) {
                bytes.truncate(rng.random_range(0..bytes.len()));
            }
            let as_request = Request::decode(&[&TICKET.0, bytes.as_slice()].concat()).is_ok();
            refused += u32::from(Reply::decode(&bytes).is_err() && !as_request);
        }
    }
    assert!(refused > 20_000, "{refused}");
}
