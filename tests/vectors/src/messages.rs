//! The wire format. A message has many valid layouts, so the decoder is held to the vectors' bytes,
//! and the encoder to the decoder.

use covey_shared::encoding::Encoding;
use covey_shared::secagg::{Keys, Roster};
use covey_shared::training::Loss;
use covey_shared::wire::{ModelInfo, Outcome, Plan, Reply, Request};
use hex::encode as hex;
use serde_json::{Value, json};

use crate::{MESSAGES, REFUSED, bytes, parse};

pub fn check_messages() {
    for case in parse(MESSAGES) {
        let (kind, fields) = if let Some(body) = case.get("request").map(bytes) {
            let (ticket, request) = Request::decode(&body).unwrap();
            let described = describe_request(&request);
            assert_eq!(ticket.0, body[..32]);
            assert!(Request::decode(&request.encode(&ticket)).unwrap() == (ticket, request));
            described
        } else {
            let reply = Reply::decode(&bytes(&case["reply"])).unwrap();
            assert_eq!(Reply::decode(&reply.encode()).as_ref(), Ok(&reply));
            describe_reply(&reply)
        };
        assert_eq!((&json!(kind), &fields), (&case["type"], &case["fields"]));
    }
}

pub fn check_refusals() {
    for case in parse(REFUSED) {
        let refusal = match case.get("request") {
            Some(body) => Request::decode(&bytes(body)).err(),
            None => Reply::decode(&bytes(&case["reply"])).err(),
        };
        let code = refusal.map(|refusal| refusal.code.as_str());
        assert_eq!(code, case["code"].as_str(), "{}", case["name"]);
    }
}

fn describe_request(request: &Request<'_>) -> (&'static str, Value) {
    match request {
        Request::CheckIn { schema } => ("CheckIn", json!({ "schema": schema })),
        Request::Advertise { version, advert } => {
            let (keys, commitment) = (keys(&advert.keys), hex(advert.commitment.0));
            ("Advertise", json!({ "version": version, "keys": keys, "commitment": commitment }))
        }
        Request::Share(shares) => {
            let sealed = Value::from_iter(shares.sealed.iter().map(|share| {
                json!({
                    "ciphertext": hex(share.ciphertext),
                    "seed_hash": hex(share.seed_hash.0),
                    "key_hash": hex(share.key_hash.0),
                })
            }));
            ("Share", json!({ "sealed": sealed, "own_seed_hash": hex(shares.own_seed_hash.0) }))
        }
        Request::Upload(masked) => ("Upload", json!({ "masked": hex(masked) })),
        Request::Unmask(reveal) => {
            let shares = reveal.iter().map(|s| json!({ "owner": s.owner, "value": hex(s.value) }));
            ("Unmask", json!({ "shares": Value::from_iter(shares) }))
        }
        Request::Poll(step) => ("Poll", json!({ "step": format!("{step:?}") })),
        Request::Leave => ("Leave", json!({})),
    }
}

fn describe_reply(reply: &Reply) -> (&'static str, Value) {
    match reply {
        Reply::Model(info) => ("ModelInfo", model(info)),
        Reply::Plan(fields) => ("Plan", plan(fields)),
        Reply::ComeBack(after) => ("ComeBack", json!({ "after_ms": after.as_millis() as u64 })),
        Reply::Closed { reason, version } => {
            ("Closed", json!({ "reason": reason, "version": version }))
        }
        Reply::Joined { cohort, joined, needed } => {
            ("Joined", json!({ "cohort": hex(cohort.0), "joined": joined, "needed": needed }))
        }
        Reply::Accepted => ("Accepted", json!({})),
        Reply::Pending { joined, needed } => {
            ("Pending", json!({ "joined": joined, "needed": needed }))
        }
        Reply::Roster(fields, encoding) => ("Roster", roster(fields, *encoding)),
        Reply::Inbox(inbox) => {
            let deliveries = inbox
                .iter()
                .map(|d| json!({ "sender": d.sender, "ciphertext": hex(d.ciphertext) }));
            ("Inbox", json!({ "deliveries": Value::from_iter(deliveries) }))
        }
        Reply::Dropouts(ids) => ("Dropouts", json!({ "ids": ids })),
        Reply::Outcome(Outcome::Committed { version, counted }) => {
            ("Committed", json!({ "version": version, "counted": counted }))
        }
        Reply::Outcome(Outcome::Aborted { cause }) => ("Aborted", json!({ "cause": cause })),
    }
}

fn keys(keys: &Keys) -> Value {
    let [channel, mask] = keys.to_bytes().map(hex);
    json!({ "channel": channel, "mask": mask })
}

fn model(info: &ModelInfo) -> Value {
    json!({
        "version": info.version,
        "graph": hex(info.graph.0),
        "weights": hex(info.weights.0),
        "data": hex(info.data.0),
        "quantized": info.quantized,
    })
}

fn plan(plan: &Plan) -> Value {
    let training = &plan.training;
    let (Loss::Named(loss) | Loss::Output { output: loss }) = &training.loss;
    json!({
        "model": model(&plan.model),
        "training": {
            "loss": loss,
            "loss_in_graph": matches!(training.loss, Loss::Output { .. }),
            "output": training.output,
            "ignore_label": training.ignore_label,
            "optimizer": training.optimizer,
            "learning_rate": training.learning_rate,
            "momentum": training.momentum,
            "weight_decay": training.weight_decay,
            "max_grad_norm": training.max_grad_norm,
            "epochs": training.epochs,
            "batch_size": training.batch_size,
            "shuffle": training.shuffle,
            "max_steps": training.max_steps,
        },
        "max_weight": plan.max_weight,
        "heartbeat_ms": plan.heartbeat.as_millis() as u64,
    })
}

fn roster(roster: &Roster, encoding: Encoding) -> Value {
    let peers = roster.peers.iter().map(|peer| json!({ "id": peer.id, "keys": keys(&peer.keys) }));
    let sketch = (encoding.sketch())
        .map(|s| json!({ "seed": hex(s.seed), "kept": s.kept, "statistics": s.statistics }));
    json!({
        "id": roster.id,
        "clients": roster.sizing.clients(),
        "neighbours": roster.sizing.neighbours(),
        "threshold": roster.sizing.threshold(),
        "dropouts": roster.sizing.dropouts(),
        "peers": Value::from_iter(peers),
        "encoding": {
            "bits": encoding.layout().width.bits(),
            "range": encoding.range(),
            "length": encoding.parameters(),
            "sketch": sketch,
        },
    })
}
