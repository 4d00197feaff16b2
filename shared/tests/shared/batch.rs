//! What binds a report to its batch. With any of it altered, the client refuses or the seed stays shut.

use std::time::Duration;

use covey_shared::batch::{
    Accepts, BatchId, BatchKey, Expected, HelperKey, Kind, Mismatch, PROTOCOL, Part, SignedTerms,
    SigningKey, Terms, origin,
};
use covey_shared::encoding::{Encoding, Sketch};
use covey_shared::evaluation::{DedupTag, Scoring};
use covey_shared::policy::CohortSizes;
use covey_shared::privacy::{DpGuarantee, Mechanism, Noise};
use covey_shared::statistics::{StatisticsPlan, Strings};
use covey_shared::training::{Loss, Training};
use covey_shared::vector::{Layout, Vector, Width};
use covey_shared::wire::{Plan, REPORT_OVERHEAD, Reply, Request};
use covey_shared::{Digest, ModelInfo, Ticket};
use rand::SeedableRng;
use rand::rngs::StdRng;

const NOISE: Noise =
    Noise { mechanism: Mechanism::Helper, steps: 1000.0, variance: 1e6, votes: true };
const SKETCH: Sketch = Sketch { seed: [1; 16], kept: 8, statistics: 0 };
const GUARANTEE: DpGuarantee =
    DpGuarantee { mechanism: Mechanism::Helper, cost: 0.6, delta: 1e-6, max_participations: 1 };
const SIZES: CohortSizes = CohortSizes { least: 100, most: 100, max_dropout: 0.0 };
const OTHER: Digest = Digest([9; 32]);

fn rng(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

fn encoding(bits: u8, range: f64, length: u32, sketch: Sketch, noise: Noise) -> Encoding {
    Encoding::new(bits, range, length, Some(sketch)).unwrap().with_noise(noise).unwrap()
}

/// An honest offer, and the secrets and the plan behind it.
struct Batch {
    signing: SigningKey,
    key: BatchKey,
    plan: Plan,
    accepts: Accepts,
    signed: SignedTerms,
}

impl Batch {
    fn new() -> Self {
        let (signing, key) = (SigningKey::random(&mut rng(1)), BatchKey::random(&mut rng(2)));
        let [graph, weights, data] = [b"g", b"w", b"d"].map(|name| Digest::of(name));
        let plan = Plan {
            model: ModelInfo { version: 4, graph, weights, data, quantized: false, tables: None },
            training: Training::default(),
            max_weight: None,
            heartbeat: Duration::from_secs(1),
            scoring: None,
            privacy: Some(GUARANTEE),
            sizes: Some(SIZES),
            helper: Some(signing.public()),
        };
        let encoding = encoding(32, 1.0, 8, SKETCH, NOISE);
        let plans = vec![Digest::of(b"version 5"), plan.digest()];
        let accepts = Accepts { kind: Kind::Training, encoding: Some(encoding), newest: 5, plans };
        let (bound, sigma) = accepts.bound_and_sigma();
        let terms = Terms {
            protocol: PROTOCOL,
            batch: BatchId(SKETCH.seed),
            origin: "https://example.org".into(),
            task: "notes".into(),
            helper: signing.public(),
            layout: encoding.layout(),
            bound,
            sigma,
            min_reports: 100,
            max_reports: 200,
            expiry: 2_000_000_000,
            binding: accepts.binding(),
        };
        Self { signed: signing.sign(terms, key.public()), signing, key, plan, accepts }
    }

    fn expected(&self) -> Expected<'static> {
        Expected {
            helper: self.signing.public(),
            origin: "https://example.org",
            task: "notes",
            kind: Kind::Training,
            version: 4,
            plan: self.plan.digest(),
        }
    }

    /// What the helper gets of a client that takes up the offer.
    fn report(&self, signed: &SignedTerms, accepts: &Accepts) -> Result<Part, Mismatch> {
        let mut vector = Vector::zeros(self.signed.terms.layout);
        let layout = vector.layout();
        let (nonce, sealed, mask) =
            self.expected().check(signed, accepts)?.seal(layout, &mut rng(3))?;
        vector.segments(4096).for_each(|mut segment| mask.apply(&mut segment));
        Ok(Part::new(nonce, sealed, layout, &vector.into_bytes()).unwrap())
    }

    fn opens(&self, terms: &Terms, part: &Part) -> bool {
        self.key.open(terms.digest(), terms.layout, part).is_some()
    }
}

fn altered<T: Clone>(original: &T, alter: fn(&mut T)) -> T {
    let mut copy = original.clone();
    alter(&mut copy);
    copy
}

#[test]
fn each_field_of_the_terms_is_bound() {
    let alterations: [fn(&mut Terms); 14] = [
        |terms| terms.protocol += 1,
        |terms| terms.batch.0[0] ^= 1,
        |terms| terms.origin.push('x'),
        |terms| terms.task.push('x'),
        |terms| terms.helper = SigningKey::random(&mut rng(9)).public(),
        |terms| terms.layout.width = Width::Bits64,
        |terms| terms.layout.values -= 1,
        |terms| terms.layout.totals -= 1,
        |terms| terms.bound -= 1,
        |terms| terms.sigma -= 1,
        |terms| terms.min_reports -= 1,
        |terms| terms.max_reports += 1,
        |terms| terms.expiry += 1,
        |terms| terms.binding = OTHER,
    ];
    let batch = Batch::new();
    let honest = batch.report(&batch.signed, &batch.accepts).unwrap();
    assert!(batch.opens(&batch.signed.terms, &honest));
    for alter in alterations {
        let terms = altered(&batch.signed.terms, alter);
        // The aggregator shows a client other terms than the helper signed,
        let shown = SignedTerms { terms: terms.clone(), ..batch.signed.clone() };
        assert!(batch.report(&shown, &batch.accepts).is_err(), "{terms:?}");
        // or it passes a report on under other terms, even with the same key.
        assert!(!batch.opens(&terms, &honest), "{terms:?}");
    }
}

#[test]
fn the_keys_are_bound() {
    let batch = Batch::new();
    let (own, signer) = (BatchKey::random(&mut rng(8)), SigningKey::random(&mut rng(9)));
    let refusal = |signed| batch.report(&signed, &batch.accepts).err();
    let terms = || batch.signed.terms.clone();
    let swapped = SignedTerms { key: own.public(), ..batch.signed.clone() };
    assert_eq!(refusal(swapped), Some(Mismatch::Signature));
    assert_eq!(refusal(signer.sign(terms(), own.public())), Some(Mismatch::Signature));
    let renamed = signer.sign(Terms { helper: signer.public(), ..terms() }, own.public());
    assert!(renamed.verify());
    assert_eq!(refusal(renamed), Some(Mismatch::Helper));

    let part = batch.report(&batch.signed, &batch.accepts).unwrap();
    assert!(own.open(terms().digest(), terms().layout, &part).is_none());
}

#[test]
fn each_byte_of_a_part_is_bound() {
    let batch = Batch::new();
    let bytes = batch.report(&batch.signed, &batch.accepts).unwrap().to_bytes();
    for place in 0..Part::LEN {
        let mut bytes = bytes;
        bytes[place] ^= 1;
        assert!(!batch.opens(&batch.signed.terms, &Part::from_bytes(&bytes).unwrap()), "{place}");
    }
    assert_eq!(Part::from_bytes(&bytes[1..]), None);
    assert_eq!(Part::from_bytes(&[&bytes[..], &[0]].concat()), None);
}

/// The helper has the mask, so any lane that it saw it could read.
#[test]
fn a_part_holds_no_lane_of_the_client() {
    let Part { nonce, sealed, .. } = Part::from_bytes(&[0; Part::LEN]).unwrap();
    for width in [Width::Narrow(5), Width::Bits32, Width::Bits64] {
        for totals in 0..4 {
            let layout = Layout { width, values: 3, totals };
            let unmasked = Vector::new(layout, [-1; 3], &[-1; 3]).into_bytes();
            assert_eq!(Part::new(nonce, sealed, layout, &unmasked).unwrap().closing, [0; 16]);
            assert_eq!(Part::new(nonce, sealed, layout, &unmasked[1..]), None);
        }
    }
}

#[test]
fn each_field_of_the_plan_is_bound() {
    let alterations: [fn(&mut Plan); 33] = [
        |plan| plan.model.version += 1,
        |plan| plan.model.graph = OTHER,
        |plan| plan.model.weights = OTHER,
        |plan| plan.model.data = OTHER,
        |plan| plan.model.quantized = true,
        |plan| plan.model.tables = Some(OTHER),
        |plan| plan.training.loss = Loss::Named("mse".into()),
        |plan| plan.training.loss = Loss::Output { output: "cross-entropy".into() },
        |plan| plan.training.output = Some(String::new()),
        |plan| plan.training.output = Some("scores".into()),
        |plan| plan.training.ignore_label += 1,
        |plan| plan.training.optimizer.push('x'),
        |plan| plan.training.learning_rate *= 2.0,
        |plan| plan.training.momentum = 0.0,
        |plan| plan.training.weight_decay = Some(1.0),
        |plan| plan.training.max_grad_norm = Some(1.0),
        |plan| plan.training.max_steps = Some(1),
        |plan| plan.training.proximal = 1.0,
        |plan| plan.training.normalize_steps = true,
        |plan| plan.training.epochs += 1,
        |plan| plan.training.batch_size += 1,
        |plan| plan.training.shuffle = false,
        |plan| plan.max_weight = Some(1),
        |plan| plan.scoring = Scoring::new(0, 0),
        |plan| plan.privacy = None,
        |plan| plan.privacy = Some(DpGuarantee { mechanism: Mechanism::Central, ..GUARANTEE }),
        |plan| plan.privacy = Some(DpGuarantee { cost: 0.5, ..GUARANTEE }),
        |plan| plan.privacy = Some(DpGuarantee { delta: 1e-7, ..GUARANTEE }),
        |plan| plan.privacy = Some(DpGuarantee { max_participations: 2, ..GUARANTEE }),
        |plan| plan.sizes = Some(CohortSizes { least: 99, ..SIZES }),
        |plan| plan.sizes = Some(CohortSizes { most: 101, ..SIZES }),
        |plan| plan.sizes = Some(CohortSizes { max_dropout: 0.5, ..SIZES }),
        |plan| plan.helper = None,
    ];
    let batch = Batch::new();
    let staleness = |plan: &Plan| {
        let expected = Expected { plan: plan.digest(), ..batch.expected() };
        expected.check(&batch.signed, &batch.accepts).map(|checked| checked.staleness)
    };
    assert_eq!(staleness(&altered(&batch.plan, |plan| plan.heartbeat *= 2)), Ok(1));
    let plans = alterations.map(|alter| altered(&batch.plan, alter));
    for (index, plan) in plans.iter().enumerate() {
        assert_eq!(staleness(plan), Err(Mismatch::Plan), "{plan:?}");
        assert!(plans[..index].iter().all(|other| other.digest() != plan.digest()), "{plan:?}");
    }
}

#[test]
fn a_plan_has_the_same_digest_on_both_sides_of_the_wire() {
    let plan = altered(&Batch::new().plan, |plan| {
        plan.training.momentum = -0.0;
        plan.training.freeze.push("features.*".into());
    });
    let Ok(Reply::Plan(sent)) = Reply::decode(&Reply::Plan(Box::new(plan.clone())).encode()) else {
        panic!("not a plan");
    };
    assert_eq!(sent.digest(), plan.digest());
}

#[test]
fn each_field_of_a_statistics_plan_is_bound() {
    let plan = StatisticsPlan {
        window: 7,
        query: "{}".into(),
        strings: Strings::default(),
        heartbeat: Duration::from_secs(1),
        privacy: Some(GUARANTEE),
        sizes: Some(SIZES),
        helper: Some(HelperKey([2; 33])),
    };
    let alterations: [fn(&mut StatisticsPlan); 7] = [
        |plan| plan.window += 1,
        |plan| plan.query.push(' '),
        |plan| plan.strings.capacity = 1,
        |plan| plan.strings.bytes = 1,
        |plan| plan.privacy = None,
        |plan| plan.sizes = None,
        |plan| plan.helper = Some(HelperKey([3; 33])),
    ];
    for alter in alterations {
        assert_ne!(altered(&plan, alter).digest(), plan.digest());
    }
    assert_eq!(altered(&plan, |plan| plan.heartbeat *= 2).digest(), plan.digest());
}

#[test]
fn each_field_of_the_encoding_is_bound() {
    let batch = Batch::new();
    let with_noise = |noise| encoding(32, 1.0, 8, SKETCH, noise);
    let encodings = [
        encoding(64, 1.0, 8, SKETCH, NOISE),
        encoding(32, 2.0, 8, SKETCH, NOISE),
        encoding(32, 1.0, 9, SKETCH, NOISE),
        encoding(32, 1.0, 8, Sketch { seed: [2; 16], ..SKETCH }, NOISE),
        encoding(32, 1.0, 8, Sketch { kept: 7, ..SKETCH }, NOISE),
        with_noise(Noise { mechanism: Mechanism::Central, ..NOISE }),
        with_noise(Noise { steps: 1001.0, ..NOISE }),
        with_noise(Noise { variance: 2e6, ..NOISE }),
        with_noise(Noise { votes: false, ..NOISE }),
        with_noise(NOISE).with_steps(true),
        with_noise(NOISE).counting_diverged().unwrap(),
        Encoding::new(32, 1.0, 8, Some(SKETCH)).unwrap(),
    ];
    for encoding in encodings.map(Some).into_iter().chain([None]) {
        let accepts = Accepts { encoding, ..batch.accepts.clone() };
        assert_eq!(batch.report(&batch.signed, &accepts), Err(Mismatch::Binding), "{encoding:?}");
    }
}

#[test]
fn a_vector_with_lanes_that_the_helper_would_not_noise_gets_no_mask() {
    let batch = Batch::new();
    let checked = batch.expected().check(&batch.signed, &batch.accepts).unwrap();
    let layout = Layout { totals: 2, ..batch.signed.terms.layout };
    assert_eq!(checked.seal(layout, &mut rng(3)).err(), Some(Mismatch::Layout));
}

#[test]
fn a_report_is_within_its_overhead() {
    let Part { nonce, sealed, .. } = Part::from_bytes(&[1; Part::LEN]).unwrap();
    let dedup_tag = Some(DedupTag::new(b"secret", "notes", 1));
    let request = Request::Submit { nonce, sealed, masked: &[1; 4097], dedup_tag };
    assert!(request.encode(&Ticket([1; 32])).len() <= 4097 + REPORT_OVERHEAD);
}

#[test]
fn keys_and_terms_survive_storage_and_secrets_print_as_redacted() {
    let Batch { signing, key, signed, .. } = Batch::new();
    let restored = SigningKey::from_bytes(&*signing.to_bytes()).unwrap();
    assert_eq!(restored.public().to_string().parse(), Ok(signed.terms.helper));
    assert_eq!(BatchKey::from_bytes(&*key.to_bytes()).unwrap().public(), signed.key);
    let json = serde_json::to_string(&signed).unwrap();
    assert_eq!(serde_json::from_str::<SignedTerms>(&json).unwrap(), signed);
    assert_eq!(format!("{signing:?} {key:?}"), "SigningKey(redacted) BatchKey(redacted)");

    for bytes in [&[][..], &[1; 31], &[1; 33], &[0; 32], &[255; 32]] {
        assert!(SigningKey::from_bytes(bytes).is_none() && BatchKey::from_bytes(bytes).is_none());
    }
    // No point of the curve has x = 1.
    let mut off_curve = HelperKey([0; 33]);
    (off_curve.0[0], off_curve.0[32]) = (2, 1);
    let text = signed.terms.helper.to_string();
    for text in ["", &text[1..], &format!("{text}="), &format!(" {text}"), &off_curve.to_string()] {
        assert!(text.parse::<HelperKey>().is_err(), "{text}");
    }
}

#[test]
fn only_this_machine_has_the_local_origin() {
    for url in ["http://localhost", "https://localhost:8", "http://127.9.0.1:80", "http://[::1]"] {
        assert_eq!(origin(url), "local");
    }
    assert_eq!(origin("http://[::1]:8470"), "local");
    let others = ["https://localhost.example.org", "http://127.0.0.1.example.org", "http://[::2]"];
    for url in others.into_iter().chain(["https://example.org:8443", "http://128.0.0.1"]) {
        assert_eq!(origin(url), url);
    }
}
