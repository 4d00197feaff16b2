//! What a client gives to an aggregator that lies about its batches.

mod mock;

use std::sync::Arc;

use covey_client::{DeviceState, SessionResult, lock};
use covey_shared::batch::{Accepts, BatchKey, Kind, SignedTerms, SigningKey, Terms};
use covey_shared::encoding::Encoding;
use covey_shared::policy::PolicyOptions;
use covey_shared::privacy::epsilon;
use covey_shared::wire::Plan;
use futures_util::FutureExt;

use self::mock::{Answer, Mock, VALUES, encoding, helper};

fn pinned() -> PolicyOptions {
    PolicyOptions { helpers: vec![helper().public()], ..PolicyOptions::default() }
}

fn stranger() -> SigningKey {
    SigningKey::from_bytes(&[3; 32]).unwrap()
}

fn ended(rounds: u32, reason: &str) -> SessionResult {
    SessionResult { rounds, reason: reason.into(), version: 7 }
}

/// The code with which a first visit fails. It must have sent and spent nothing.
fn refusal(mock: Mock, policy: PolicyOptions) -> String {
    let (mock, device) = (Arc::new(mock), DeviceState::default());
    let error = mock.visit(&device, policy, 1).unwrap_err();
    assert_eq!(mock.uploads(), 0, "{error}");
    let mut once = Mock::default();
    once.plan.privacy.as_mut().unwrap().max_participations = 1;
    assert_eq!(Arc::new(once).visit(&device, pinned(), 1).unwrap(), ended(1, "done"));
    error.code().into()
}

#[test]
fn a_visit_is_three_requests_whatever_the_devices_clock_says() {
    let mock = Arc::new(Mock { date: Some("Sat, 08 Sep 2001 12:00:00 GMT"), ..Mock::default() });
    assert_eq!(mock.visit(&DeviceState::default(), pinned(), 1).unwrap(), ended(1, "done"));
    assert_eq!(lock(&mock.seen).routes, ["check-in", "offer", "reports"]);
    assert_eq!(mock.unmasked(), [VALUES]);
}

#[test]
fn nothing_is_spent_on_a_batch_that_has_expired_by_the_servers_clock() {
    let mock = Arc::new(Mock { date: Some("Sun, 09 Sep 2001 12:00:00 GMT"), ..Mock::default() });
    assert_eq!(mock.visit(&DeviceState::default(), pinned(), 1).unwrap(), ended(0, "max-wait"));
    assert_eq!(mock.uploads(), 0);
}

#[test]
fn an_offer_that_is_altered_after_the_helper_signed_it_is_refused() {
    let changes: [fn(&mut SignedTerms, &mut Accepts); _] = [
        |signed, _| signed.terms.protocol += 1,
        |signed, _| signed.terms.batch.0[0] ^= 1,
        |signed, _| signed.terms.origin.push('s'),
        |signed, _| signed.terms.task.push('s'),
        |signed, _| signed.terms.helper = stranger().public(),
        |signed, _| signed.terms.layout.values += 1,
        |signed, _| signed.terms.bound += 1,
        |signed, _| signed.terms.sigma += 1,
        |signed, _| signed.terms.min_reports += 1,
        |signed, _| signed.terms.max_reports += 1,
        |signed, _| signed.terms.expiry += 1,
        |signed, _| signed.terms.binding.0[0] ^= 1,
        |signed, _| signed.key = BatchKey::from_bytes(&[4; 32]).unwrap().public(),
        |signed, _| signed.signature.0[63] ^= 1,
        |signed, _| *signed = stranger().sign(signed.terms.clone(), signed.key),
        |_, accepts| accepts.kind = Kind::Evaluation,
        |_, accepts| accepts.encoding = Some(encoding(2000.0)),
        |_, accepts| accepts.plans.push(accepts.plans[0]),
    ];
    for (at, after) in changes.into_iter().enumerate() {
        assert_eq!(refusal(Mock { after, ..Mock::default() }, pinned()), "protocol", "change {at}");
    }
}

#[test]
fn terms_that_the_helper_did_sign_must_be_for_this_work() {
    let changes: [fn(&mut Terms, &mut Accepts); _] = [
        |terms, _| terms.origin = "https://other.test".into(),
        |terms, _| terms.origin = "local".into(),
        |terms, _| terms.task = "other".into(),
        |terms, _| terms.layout.values -= 1,
        |terms, _| terms.bound -= 1,
        |terms, _| terms.sigma += 1,
        |_, accepts| accepts.kind = Kind::Statistics,
        |_, accepts| accepts.newest += 1,
        |_, accepts| accepts.plans[0].0[0] ^= 1,
        // The plan promised noise.
        |terms, accepts| (terms.bound, terms.sigma, accepts.encoding) = (0, 0, None),
    ];
    for (at, before) in changes.into_iter().enumerate() {
        let code = refusal(Mock { before, ..Mock::default() }, pinned());
        assert_eq!(code, "protocol", "change {at}");
    }
}

#[test]
fn the_policy_judges_the_terms_and_not_what_the_plan_promised() {
    let few = || Mock { before: |terms, _| terms.min_reports = 19, ..Mock::default() };
    assert_eq!(refusal(few(), pinned()), "policy");
    let lenient = PolicyOptions { min_clients: Some(19), ..pinned() };
    assert_eq!(Arc::new(few()).visit(&DeviceState::default(), lenient, 1).unwrap().rounds, 1);
    assert_eq!(refusal(Mock { encoding: encoding(10.0), ..Mock::default() }, pinned()), "policy");
}

#[test]
fn a_helper_counts_only_if_it_is_pinned() {
    let with = |helpers| PolicyOptions { helpers, allow_exact: true, ..PolicyOptions::default() };
    assert_eq!(refusal(Mock::default(), PolicyOptions::default()), "policy");
    assert_eq!(refusal(Mock::default(), with(vec![stranger().public()])), "policy");
    let plan = Plan { helper: None, privacy: None, ..Mock::default().plan };
    assert_eq!(refusal(Mock { plan, ..Mock::default() }, with(vec![helper().public()])), "policy");

    let central = PolicyOptions { allow_central: true, ..PolicyOptions::default() };
    for policy in [central, with(vec![stranger().public(), helper().public()])] {
        let result = Arc::new(Mock::default()).visit(&DeviceState::default(), policy, 1);
        assert_eq!(result.unwrap().rounds, 1);
    }
}

#[test]
fn an_exact_sum_needs_consent_and_one_plan() {
    let exact = |before| {
        let sketch = encoding(1.0).sketch();
        let plain = Encoding::new(32, 1.0, 4, sketch).unwrap();
        let plan = Plan { privacy: None, ..Mock::default().plan };
        Mock { plan, encoding: plain, before, ..Mock::default() }
    };
    let consent = || PolicyOptions { allow_exact: true, ..pinned() };
    let one: fn(&mut Terms, &mut Accepts) =
        |terms, accepts| (terms.layout, accepts.encoding) = (encoding(1.0).layout(), None);
    assert_eq!(refusal(exact(one), pinned()), "policy");
    assert_eq!(
        Arc::new(exact(one)).visit(&DeviceState::default(), consent(), 1).unwrap().rounds,
        1
    );
    let two = exact(|terms, accepts| {
        (terms.layout, accepts.encoding) = (encoding(1.0).layout(), None);
        accepts.plans.push(accepts.plans[0]);
    });
    assert_eq!(refusal(two, consent()), "protocol");
}

#[test]
fn offers_that_come_again_get_no_second_report() {
    let mock = Arc::new(Mock { batch: |number| number % 2, ..Mock::default() });
    let device = DeviceState::default();
    assert_eq!(mock.visit(&device, pinned(), 5).unwrap(), ended(2, "max-wait"));
    assert_eq!(mock.visit(&device, pinned(), 5).unwrap(), ended(0, "max-wait"));
    assert_eq!(mock.unmasked(), [VALUES; 2]);
}

/// With σ = 100 a report costs ½, so n of them are a Gaussian mechanism with μ = √n. At δ = 10⁻⁶
/// that has ε = 4.9, 7.3, 9.3 and 11.0 for n = 1 to 4 (Balle and Wang 2018, theorem 8).
#[test]
fn a_server_that_always_says_late_stays_within_max_epsilon() {
    let mut mock = Mock { encoding: encoding(100.0), answer: |_| Answer::Late, ..Mock::default() };
    // Each plan alone is within the policy.
    mock.plan.privacy.as_mut().unwrap().max_participations = 3;
    let (mock, device) = (Arc::new(mock), DeviceState::default());
    assert_eq!(mock.visit(&device, pinned(), 1).unwrap(), ended(0, "cohorts-failed"));
    for _ in 0..3 {
        assert_eq!(mock.visit(&device, pinned(), 1).unwrap(), ended(0, "budget-spent"));
    }
    assert_eq!(mock.uploads(), 3);
    let nonces = |seen: &[Vec<u8>]| seen[0] != seen[1] && seen[1] != seen[2];
    assert!(nonces(&lock(&mock.seen).uploads));

    // Nor does a task that then allows many cheap reports get past what is left.
    let cheap = Arc::new(Mock { batch: |number| 100 + number, ..Mock::default() });
    let strict = PolicyOptions { max_epsilon: Some(9.0), ..pinned() };
    assert_eq!(cheap.visit(&device, strict, 1).unwrap(), ended(0, "budget-spent"));
    assert_eq!(lock(&cheap.seen).routes, ["check-in"]);
}

#[test]
fn a_report_without_an_answer_is_sent_again_as_it_was_and_paid_for_once() {
    let with = |answer| {
        let mut mock = Mock { answer, ..Mock::default() };
        mock.plan.privacy.as_mut().unwrap().max_participations = 1;
        Arc::new(mock)
    };
    let (silent, back, device) =
        (with(|_| Answer::Lost), with(|_| Answer::Accepted), DeviceState::default());
    assert_eq!(silent.visit(&device, pinned(), 1).unwrap(), ended(0, "unconfirmed"));
    assert_eq!(back.visit(&device, pinned(), 1).unwrap(), ended(1, "done"));
    assert_eq!(back.visit(&device, pinned(), 1).unwrap(), ended(0, "budget-spent"));

    let (silent, back) = (lock(&silent.seen), lock(&back.seen));
    assert_eq!(back.routes, ["reports", "check-in"]);
    assert!(silent.uploads.len() > 1 && silent.uploads.iter().all(|body| *body == back.uploads[0]));
}

/// Version 0.1.0 of the SDK knows one ledger. It counts the doubles there, and limits their sum's ε.
#[test]
fn an_earlier_release_on_the_same_device_sees_that_reports_were_paid_for() {
    let mut mock = Mock::default();
    mock.plan.privacy.as_mut().unwrap().max_participations = 2;
    let (mock, device) = (Arc::new(mock), DeviceState::default());
    assert_eq!(mock.visit(&device, pinned(), 3).unwrap(), ended(2, "budget-spent"));

    let ledger = device.read("t", "ledger").now_or_never().unwrap().unwrap().unwrap();
    let (costs, []) = ledger.as_chunks() else { panic!("it would find the ledger damaged") };
    assert_eq!(costs.len(), 2);
    let cost = costs.iter().map(|&cost| f64::from_le_bytes(cost)).sum();
    assert_eq!(epsilon(cost, 1e-6), f64::INFINITY);
}
