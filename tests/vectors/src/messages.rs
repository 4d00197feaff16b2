//! The wire format. A message has many valid layouts, so the decoder is held to the vectors' bytes,
//! and the encoder to the decoder.

use covey_shared::ModelInfo;
use covey_shared::batch::{Accepts, HelperKey, SignedTerms};
use covey_shared::encoding::{Capacity, Encoding};
use covey_shared::evaluation::DedupTag;
use covey_shared::privacy::{DpGuarantee, Mechanism, Noise};
use covey_shared::secagg::{Keys, Roster};
use covey_shared::statistics::StatisticsPlan;
use covey_shared::training::{Loss, Training};
use covey_shared::wire::{Outcome, Plan, Reply, Request};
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
        Request::CheckIn { schema, origin, reported } => {
            let of_helper = json!({ "origin": origin, "reported": reported });
            ("CheckIn", with(json!({ "schema": schema }), of_helper))
        }
        Request::Evaluate { schema, version, dedup_tag: sent } => (
            "Evaluate",
            json!({ "schema": schema, "version": version, "mark": sent.map(dedup_tag) }),
        ),
        Request::Report { schema, dedup_tag: sent } => {
            ("Report", json!({ "schema": schema, "mark": sent.map(dedup_tag) }))
        }
        Request::Advertise { version, advert } => {
            let (keys, commitment) = (keys(&advert.keys), hex(advert.commitment.0));
            let fields = json!({ "version": version, "keys": keys, "commitment": commitment });
            ("Advertise", with(fields, json!({ "revision": advert.revision })))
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
        Request::Leave { diverged } => ("Leave", with(json!({}), json!({ "diverged": diverged }))),
        Request::Offer { origin, kind, version, plan, reported, dedup_tag: sent } => {
            let (kind, mark) = (format!("{kind:?}"), sent.map(dedup_tag));
            let fields =
                json!({ "origin": origin, "kind": kind, "version": version, "plan": plan });
            ("Offer", with(fields, json!({ "reported": reported, "mark": mark })))
        }
        Request::Submit { nonce, sealed, masked, dedup_tag: sent } => {
            let (masked, mark) = (hex(masked), sent.map(dedup_tag));
            ("Submit", json!({ "nonce": nonce, "sealed": sealed, "masked": masked, "mark": mark }))
        }
    }
}

fn describe_reply(reply: &Reply) -> (&'static str, Value) {
    match reply {
        Reply::Model(info, own) => {
            ("ModelInfo", with(model(info), json!({ "training": own.as_deref().map(training) })))
        }
        Reply::Plan(fields) => ("Plan", plan(fields)),
        Reply::Survey(fields) => ("Survey", statistics_plan(fields)),
        Reply::ComeBack(after) | Reply::Queued(after, _) => {
            ("ComeBack", json!({ "after_ms": after.as_millis() as u64 }))
        }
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
        Reply::Offer(signed, accepts) => ("Offered", offer(signed, accepts)),
    }
}

fn offer(SignedTerms { terms, key, signature }: &SignedTerms, accepts: &Accepts) -> Value {
    let terms = json!({
        "protocol": terms.protocol,
        "batch": terms.batch,
        "origin": terms.origin,
        "task": terms.task,
        "helper": hex(terms.helper.0),
        "bits": terms.layout.width.bits(),
        "values": terms.layout.values,
        "totals": terms.layout.totals,
        "bound": terms.bound,
        "sigma": terms.sigma,
        "min_reports": terms.min_reports,
        "max_reports": terms.max_reports,
        "expiry": terms.expiry,
        "binding": terms.binding,
    });
    json!({
        "terms": terms,
        "key": key,
        "signature": signature,
        "kind": format!("{:?}", accepts.kind),
        "encoding": accepts.encoding.map(encoding),
        "newest": accepts.newest,
        "plans": accepts.plans,
    })
}

/// Adds the `optional` fields that do not have their defaults, since the vectors leave those out.
fn with(mut fields: Value, optional: Value) -> Value {
    for (name, value) in optional.as_object().unwrap() {
        if ![json!(null), json!(false), json!(0), json!(0.0)].contains(value) {
            fields[name] = value.clone();
        }
    }
    fields
}

fn dedup_tag(dedup_tag: DedupTag) -> Value {
    json!({ "version": dedup_tag.version, "digest": hex(dedup_tag.digest.0) })
}

fn guarantee(guarantee: DpGuarantee) -> Value {
    json!({
        "cost": guarantee.cost,
        "delta": guarantee.delta,
        "max_participations": guarantee.max_participations,
        "central": guarantee.mechanism != Mechanism::Distributed,
    })
}

fn with_helper(fields: Value, key: Option<HelperKey>, privacy: Option<DpGuarantee>) -> Value {
    let helper_noise = privacy.is_some_and(|own| own.mechanism == Mechanism::Helper);
    with(fields, json!({ "helper": key.map(|key| hex(key.0)), "helper_noise": helper_noise }))
}

fn statistics_plan(plan: &StatisticsPlan) -> Value {
    let fields = json!({
        "window": plan.window,
        "form": plan.query,
        "max_strings": plan.strings.capacity,
        "max_string_bytes": plan.strings.bytes,
        "heartbeat_ms": plan.heartbeat.as_millis() as u64,
        "privacy": plan.privacy.map(guarantee),
    });
    with_helper(fields, plan.helper, plan.privacy)
}

fn keys(keys: &Keys) -> Value {
    let [channel, mask] = keys.to_bytes().map(hex);
    json!({ "channel": channel, "mask": mask })
}

fn model(info: &ModelInfo) -> Value {
    let fields = json!({
        "version": info.version,
        "graph": hex(info.graph.0),
        "weights": hex(info.weights.0),
        "data": hex(info.data.0),
        "quantized": info.quantized,
    });
    with(fields, json!({ "tables": info.tables.map(|tables| hex(tables.0)) }))
}

fn training(training: &Training) -> Value {
    let (Loss::Named(loss) | Loss::Output { output: loss }) = &training.loss;
    let fields = json!({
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
    });
    let Training { proximal, normalize_steps, .. } = training;
    with(fields, json!({ "proximal": proximal, "normalize_steps": normalize_steps }))
}

fn plan(plan: &Plan) -> Value {
    let fields = json!({
        "model": model(&plan.model),
        "training": training(&plan.training),
        "max_weight": plan.max_weight,
        "heartbeat_ms": plan.heartbeat.as_millis() as u64,
    });
    let fields = with_helper(fields, plan.helper, plan.privacy);
    let scoring = plan.scoring.map(|s| json!({ "classes": s.classes(), "bins": s.bins() }));
    with(fields, json!({ "scoring": scoring, "privacy": plan.privacy.map(guarantee) }))
}

fn encoding(encoding: Encoding) -> Value {
    let sketch = (encoding.sketch())
        .map(|s| json!({ "seed": hex(s.seed), "kept": s.kept, "statistics": s.statistics }));
    let noise = encoding.noise().map(|Noise { mechanism, steps, variance, votes }| {
        let central = mechanism != Mechanism::Distributed;
        json!({ "steps": steps, "variance": variance, "central": central, "votes": votes })
    });
    let sparse = encoding.sparse().map(|sparse| {
        let Capacity { clients, dims, keys } = sparse.capacity;
        json!({ "seed": hex(sparse.seed), "clients": clients, "dims": dims, "keys": keys })
    });
    let fields = json!({
        "bits": encoding.layout().width.bits(),
        "range": encoding.range(),
        "length": encoding.parameters(),
        "sketch": sketch,
    });
    let bounds = (encoding.bounds())
        .map(|[trained, statistics]| json!({ "trained": trained, "statistics": statistics }));
    let fields = with(fields, json!({ "bounds": bounds, "diverged": encoding.counts_diverged() }));
    let helper_noise = encoding.noise().is_some_and(|own| own.mechanism == Mechanism::Helper);
    let fields = with(fields, json!({ "helper_noise": helper_noise }));
    with(fields, json!({ "steps": encoding.has_steps(), "noise": noise, "sparse": sparse }))
}

fn roster(roster: &Roster, summed: Option<Encoding>) -> Value {
    let peers = roster.peers.iter().map(|peer| json!({ "id": peer.id, "keys": keys(&peer.keys) }));
    let window = roster.window.as_ref().map(|window| {
        let weights = Value::from_iter(window.weights.iter().map(|weights| hex(weights.0)));
        json!({ "newest": window.newest, "weights": weights })
    });
    let fields = json!({
        "id": roster.id,
        "clients": roster.sizing.clients(),
        "neighbours": roster.sizing.neighbours(),
        "threshold": roster.sizing.threshold(),
        "dropouts": roster.sizing.dropouts(),
        "peers": Value::from_iter(peers),
        "encoding": summed.map(encoding),
    });
    with(fields, json!({ "window": window }))
}
