//! Admission and sealing, through the dispatch, on a clock that jumps.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use covey_shared::encoding::Scale;
use covey_shared::evaluation::DedupTag;
use covey_shared::secagg::client::Advertised;
use covey_shared::secagg::{Advert, Step};
use covey_shared::task::Task;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Digest, ModelInfo, Refusal, Ticket};
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};

use crate::record::CohortStats;
use crate::{
    Call, CohortSpec, Event, Facts, Host, Now, Participation, Query, Response, RoundBase,
    RoundCounts, RoundEvent, Start, SubjectRecord, TokenSubject, unknown_cohort,
};

const CHECK_IN: Request<'_> = Request::CheckIn { schema: None, origin: None, reported: None };
const POLL: Request<'_> = Request::Poll(Step::Advertise);

struct Test {
    host: Host,
    now: Duration,
    overdue: Vec<String>,
    closed: Option<(RoundBase, RoundCounts)>,
    specs: Vec<CohortSpec>,
    running: Vec<CohortId>,
}

fn ticket(client: u8) -> Ticket {
    Ticket([client; 32])
}

fn code<T>(result: Result<T, Refusal>) -> Option<Code> {
    result.err().map(|refusal| refusal.code)
}

fn new_advert() -> Advert {
    Advertised::new(&mut UnwrapErr(SysRng)).1
}

/// The reply to a call that was not to be held.
fn reply(response: Response) -> Result<Reply, Refusal> {
    match response {
        Response::Done(reply) => reply,
        Response::Moved => Err(unknown_cohort()),
        Response::Hold(_) | Response::Read(_) => panic!("the call has no reply yet"),
    }
}

impl Test {
    fn new(settings: &str) -> Self {
        let task = Task::from_toml(&format!("name = \"t\"\nmodel = \"m\"\n{settings}")).unwrap();
        let blob = Digest::of(b"blob");
        let model = ModelInfo {
            version: 0,
            graph: blob,
            weights: blob,
            data: blob,
            quantized: false,
            tables: None,
        };
        let base = RoundBase { model, round: 0, scale: Scale::FIRST };
        let (start, rng) = (Start::Model { base, open: Vec::new() }, StdRng::seed_from_u64(1));
        let host = Host::new("id".into(), Arc::new(task), None, start, rng);
        let (now, overdue, closed, specs, running) = Default::default();
        let mut test = Self { host, now, overdue, closed, specs, running };
        test.wait(0);
        test
    }

    fn time(&self) -> Now {
        Now { steady: self.now, wall: SystemTime::UNIX_EPOCH + self.now }
    }

    /// Advances only at the deadlines that the state machine names, as its driver does.
    fn wait(&mut self, seconds: u64) {
        let until = self.now + Duration::from_secs(seconds);
        for _ in 0..1000 {
            for event in self.host.advance(self.time()) {
                match event {
                    Event::Round(RoundEvent::Stalled { cause }) => self.overdue.push(cause),
                    Event::Round(RoundEvent::Closed(base, counts)) => {
                        self.closed = Some((*base, counts));
                    }
                    Event::Sealed(spec) => {
                        self.host.placed(&spec);
                        self.running.push(spec.id);
                        self.specs.push(*spec);
                    }
                    Event::Round(RoundEvent::Ended(_)) | Event::Diverged => {}
                    Event::Opening(_) | Event::Step(_) | Event::Warning(_) => {
                        panic!("the task has no helper")
                    }
                }
            }
            match self.host.deadline(self.time()).filter(|&deadline| deadline <= until) {
                Some(deadline) => self.now = self.now.max(deadline),
                None => return self.now = until,
            }
        }
        panic!("a deadline never passes");
    }

    /// Handles a call once. `facts` are kept from one try to the next.
    fn handle(
        &mut self,
        client: u8,
        (request, cohort): (Request<'_>, Option<CohortId>),
        subject: Option<&str>,
        facts: &mut Facts,
    ) -> Response {
        let (bytes, subject) =
            (request.encode(&ticket(client)), subject.map(|name| TokenSubject(name.into())));
        let mut call = Call::decode(&bytes, request.route(), cohort, self.now).unwrap();
        (call.subject, call.facts) = (subject.as_ref(), std::mem::take(facts));
        let response = self.host.handle(&mut call, self.time());
        *facts = call.facts;
        self.wait(0);
        response
    }

    fn send(&mut self, client: u8, request: Request<'_>) -> Result<Reply, Refusal> {
        reply(self.handle(client, (request, None), None, &mut Facts::default()))
    }

    /// The version to train on, if the client has a place.
    fn check_in(&mut self, client: u8) -> Option<u32> {
        match self.send(client, CHECK_IN).unwrap() {
            Reply::Plan(plan) => Some(plan.model.version),
            _ => None,
        }
    }

    /// Advertises, and opens a poll.
    fn advertise(&mut self, client: u8, version: u32) -> Result<CohortId, Refusal> {
        let request = Request::Advertise { version, advert: Box::new(new_advert()) };
        let Reply::Joined { cohort, .. } = self.send(client, request)? else {
            panic!("not a reply to advertise");
        };
        let _ = self.handle(client, (POLL, Some(cohort)), None, &mut Facts::default());
        Ok(cohort)
    }

    fn join(&mut self, client: u8) -> CohortId {
        let version = self.check_in(client).expect("a place");
        self.advertise(client, version).unwrap()
    }

    /// One more poll, beside the one that the client keeps open.
    fn poll(&mut self, cohort: CohortId, client: u8) -> Result<Reply, Refusal> {
        let response = self.handle(client, (POLL, Some(cohort)), None, &mut Facts::default());
        self.hang_up(cohort, client, true);
        reply(response)
    }

    fn hang_up(&mut self, cohort: CohortId, client: u8, is_answered: bool) {
        let bytes = POLL.encode(&ticket(client));
        let call = Call::decode(&bytes, "poll", Some(cohort), self.now).unwrap();
        self.host.hang_up(&call, is_answered, self.now);
    }

    /// Lets time pass while these clients go on polling.
    fn poll_for(&mut self, seconds: u64, cohort: CohortId, clients: &[u8]) {
        for _ in 0..seconds {
            clients.iter().for_each(|&client| _ = self.poll(cohort, client));
            self.wait(1);
        }
    }

    fn members(&self, cohort: CohortId) -> Vec<u8> {
        let specs = self.specs.iter().filter(|spec| spec.id == cohort);
        let receipts: Vec<_> =
            specs.flat_map(|spec| &spec.members).map(|member| member.receipt).collect();
        (0..50).filter(|&client| receipts.contains(&ticket(client).receipt())).collect()
    }

    fn commit(&mut self) -> RoundCounts {
        self.running.clone().into_iter().for_each(|id| self.settle(id, true));
        let (mut base, counts) = self.closed.take().unwrap();
        (base.round, base.model.version) = (base.round + 1, base.model.version + 1);
        self.host.committed(base.model.version);
        self.host.finish(base);
        self.wait(0);
        counts
    }

    fn settle(&mut self, cohort: CohortId, is_summed: bool) {
        self.running.retain(|&id| id != cohort);
        self.host.note_running(|id| id != cohort);
        self.host.settle(cohort, &CohortStats::default(), is_summed);
        self.wait(0);
    }

    /// A check-in with a token, up to the moment that the store has nothing against its subject.
    fn ask_about(&mut self, client: u8, subject: &str) -> Facts {
        let mut facts = Facts::default();
        let response = self.handle(client, (CHECK_IN, None), Some(subject), &mut facts);
        let was_asked = matches!(response, Response::Read(Query::Subject(_)));
        Facts { subject: was_asked.then(SubjectRecord::default), ..facts }
    }

    fn check_in_with(&mut self, client: u8, subject: &str, mut facts: Facts) -> Reply {
        reply(self.handle(client, (CHECK_IN, None), Some(subject), &mut facts)).unwrap()
    }

    fn check_in_as(&mut self, client: u8, subject: &str) -> Reply {
        let facts = self.ask_about(client, subject);
        self.check_in_with(client, subject, facts)
    }
}

#[test]
fn admits_130_percent_and_passes_an_unused_place_on() {
    let mut test = Test::new("");
    assert_eq!((0..15).filter(|&client| test.check_in(client).is_some()).count(), 13);
    for _ in 0..4 {
        test.wait(4);
        (1..15).for_each(|client| _ = test.check_in(client));
    }
    assert_eq!((test.check_in(13), test.check_in(14)), (Some(0), None));
}

#[test]
fn a_place_cannot_be_held_past_the_deadline() {
    let mut test = Test::new("[round]\nclients = 3\ndeadline = \"20s\"");
    for _ in 0..5 {
        (0..5).for_each(|client| _ = test.check_in(client));
        assert_eq!(test.check_in(4), None);
        test.wait(4);
    }
    assert_eq!(test.check_in(4), Some(0));
}

#[test]
fn a_long_queue_is_told_to_come_back_at_different_times() {
    let mut test = Test::new("[round]\nclients = 3");
    let pauses: HashSet<Duration> = (0..40)
        .filter_map(|client| match test.send(client, CHECK_IN).unwrap() {
            Reply::ComeBack(pause) if !pause.is_zero() => Some(pause),
            _ => None,
        })
        .collect();
    assert!(pauses.len() > 20 && pauses.iter().all(|pause| (5..10).contains(&pause.as_secs())));
}

#[test]
fn a_late_client_gets_the_new_version_and_joins_the_next_cohort() {
    let mut test = Test::new("[round]\nclients = 3");
    test.check_in(9);
    let first = [0, 1, 2].map(|client| test.join(client))[0];
    assert_eq!(test.members(first), [0, 1, 2]);
    assert_eq!(code(test.advertise(9, 0)), Some(Code::Late));
    test.commit();
    assert_eq!(code(test.advertise(9, 0)), Some(Code::Late));

    assert_eq!(test.check_in(9), Some(1));
    let second = [10, 11, 12].map(|client| test.join(client))[0];
    test.poll_for(5, second, &[10, 11, 12]);
    assert!(test.members(second).is_empty());
    test.advertise(9, 1).unwrap();
    assert_eq!(test.members(second), [9, 10, 11]);
}

#[test]
fn a_client_that_is_always_too_slow_delays_one_round_only() {
    let mut test = Test::new("[round]\nclients = 3");
    let mut delays = Vec::new();
    for round in 0..4 {
        test.check_in(49);
        let clients = [0, 1, 2].map(|client| client + 3 * round);
        let (cohort, began) = (clients.map(|client| test.join(client))[0], test.now);
        while test.members(cohort).is_empty() {
            test.check_in(49);
            test.poll_for(1, cohort, &clients);
        }
        delays.push((test.now - began).as_secs());
        test.commit();
    }
    assert_eq!(delays, [0, 10, 0, 0]);
}

#[test]
fn visitors_who_left_while_waiting_are_not_in_the_cohort() {
    let mut test = Test::new("");
    // One arrives every 20 seconds and stays for 70, so the cohort of 10 never fills.
    let cohort = test.join(0);
    for client in 1..=5u8 {
        let staying: Vec<u8> = (client.saturating_sub(4)..client).collect();
        test.poll_for(10, cohort, &staying);
        if let Some(leaver) = client.checked_sub(4) {
            test.hang_up(cohort, leaver, false);
        }
        test.poll_for(10, cohort, &staying[usize::from(client >= 4)..]);
        test.join(client);
    }
    test.poll_for(10, cohort, &[2, 3, 4, 5]);
    test.hang_up(cohort, 2, false);
    test.poll_for(9, cohort, &[3, 4, 5]);
    assert!(test.members(cohort).is_empty());
    test.wait(1);
    assert_eq!(test.members(cohort), [3, 4, 5]);
}

#[test]
fn a_deadline_without_the_minimum_is_recorded_once_and_the_round_goes_on() {
    let mut test = Test::new("[round]\ndeadline = \"20s\"");
    test.wait(1000);
    let cohort = [0, 1].map(|client| test.join(client))[0];
    test.poll_for(70, cohort, &[0, 1]);
    assert_eq!(test.overdue, ["only 2 clients had joined at the deadline, and 3 are needed"]);
    test.join(2);
    assert_eq!(test.members(cohort), [0, 1, 2]);
}

#[test]
fn advertising_is_idempotent_and_checked() {
    let mut test = Test::new("[round]\nclients = 3");
    let advert = new_advert();
    let send = |test: &mut Test, client| {
        test.send(client, Request::Advertise { version: 0, advert: Box::new(advert) })
    };
    assert_eq!(code(send(&mut test, 0)), Some(Code::UnknownTicket));
    (0..2).for_each(|client| _ = test.check_in(client));
    let reply = send(&mut test, 0).unwrap();
    assert_eq!(code(test.advertise(0, 0)), Some(Code::Conflict));
    assert_eq!(code(send(&mut test, 1)), Some(Code::Conflict));

    let cohort = [1, 2].map(|client| test.join(client))[0];
    assert_eq!(test.members(cohort), [0, 1, 2]);
    test.commit();
    assert_eq!(send(&mut test, 0), Ok(reply));
    assert_eq!(code(test.send(0, CHECK_IN)), Some(Code::Conflict));
}

#[test]
fn a_round_is_split_evenly_and_outlives_a_failed_cohort() {
    let mut test = Test::new("[round]\nclients = 10\ncohort_size = 4");
    let ids: Vec<CohortId> = (0..10).map(|client| test.join(client)).collect();
    let members = [0, 4, 7].map(|client| test.members(ids[client]));
    assert_eq!(members, [vec![0, 1, 2, 3], vec![4, 5, 6], vec![7, 8, 9]]);
    assert_eq!(test.check_in(10), None);

    test.settle(ids[0], true);
    test.settle(ids[4], false);
    assert!(test.closed.is_none() && test.host.cohorts.running == [ids[7]]);
    test.commit();
    assert_eq!(test.check_in(10), Some(1));
}

#[test]
fn members_of_earlier_cohorts_count_among_the_places() {
    let mut test = Test::new("[round]\nclients = 10\ncohort_size = 5");
    (0..5).for_each(|client| _ = test.join(client));
    assert_eq!((5..20).filter(|&client| test.check_in(client).is_some()).count(), 8);
}

#[test]
fn at_the_deadline_a_round_closes_with_the_sums_it_has() {
    let mut test = Test::new("[round]\nclients = 9\ncohort_size = 3\ndeadline = \"20s\"");
    let ids: Vec<CohortId> = (0..5).map(|client| test.join(client)).collect();
    test.settle(ids[0], true);
    test.poll_for(19, ids[3], &[3, 4]);
    assert!(test.closed.is_none());
    test.poll_for(1, ids[3], &[3, 4]);
    assert!(test.closed.is_some() && test.overdue.is_empty());
    let left_out = test.poll(ids[3], 3);
    assert_eq!(code(left_out), Some(Code::UnknownCohort));
}

#[test]
fn a_round_whose_cohorts_all_fail_starts_again() {
    let mut test = Test::new("[round]\nclients = 6\ncohort_size = 3");
    let ids: Vec<CohortId> = (0..6).map(|client| test.join(client)).collect();
    [0, 3].into_iter().for_each(|client| test.settle(ids[client], false));
    assert!(test.closed.is_none());
    assert_eq!(test.check_in(6), Some(0));
}

#[test]
fn a_subject_has_one_place_or_cohort_at_a_time() {
    let mut test = Test::new("[round]\nclients = 6\ncohort_size = 3");
    let busy = Reply::ComeBack(Duration::from_millis(2500));
    assert!(matches!(test.check_in_as(0, "a"), Reply::Plan(_)));
    assert_eq!(test.check_in_as(9, "a"), busy);
    let cohort = [0, 1, 2].map(|client| test.join(client))[0];
    assert_eq!(test.check_in_as(9, "a"), busy);

    // What the store said before the cohort was settled may be out of date.
    let early = test.ask_about(9, "a");
    test.settle(cohort, false);
    assert_eq!(test.check_in_with(9, "a", early), Reply::ComeBack(Duration::ZERO));
    assert!(matches!(test.check_in_as(9, "a"), Reply::Plan(_)));
}

#[test]
fn a_paused_round_closes_with_the_cohorts_that_it_has_sealed() {
    let mut test = Test::new("[round]\nclients = 6\ncohort_size = 3");
    (0..5).for_each(|client| _ = test.join(client));
    test.send(4, Request::Leave { diverged: false }).unwrap();
    test.host.pause();
    let paused = |version| Reply::Closed { reason: "paused".into(), version };
    assert_eq!(test.check_in_as(7, "a"), paused(0));
    assert!(!test.host.stop());
    let RoundCounts { admitted, lost, .. } = test.commit();
    assert_eq!((admitted, lost), (5, 1));
    assert_eq!(test.check_in_as(7, "a"), paused(1));
    assert!(test.host.stop());
}

#[test]
fn an_asynchronous_round_keeps_its_slow_clients_and_takes_the_oldest_first() {
    let mut test =
        Test::new("[round]\nmode = 'async'\nclients = 3\nconcurrency = 6\nmax_staleness = 2");
    assert_eq!([8, 9].map(|client| test.check_in(client)), [Some(0); 2]);
    let first = [0, 1, 2].map(|client| test.join(client))[0];
    assert_eq!(test.members(first), [0, 1, 2]);
    test.commit();
    [3, 4, 5].into_iter().for_each(|client| _ = test.join(client));

    // While that round is summed, clients train and wait for the next.
    let third = [10, 11, 12].map(|client| test.join(client))[0];
    assert_eq!(test.check_in(9), Some(0));
    assert_eq!(test.advertise(9, 0), Ok(third));
    assert!(test.members(third).is_empty());
    test.commit();
    assert_eq!(test.members(third), [9, 10, 11]);
    assert_eq!(test.specs[2].window.as_ref().map(|window| window.weights.len()), Some(3));

    // The one that got into no cohort keeps its version. Version 0 is now too old, even in the open
    // cohort.
    assert_eq!(test.check_in(12), Some(1));
    let fourth = test.advertise(8, 0).unwrap();
    test.commit();
    assert_eq!(code(test.poll(fourth, 8)), Some(Code::Late));
    assert_eq!(code(test.advertise(8, 0)), Some(Code::Late));
    assert_eq!((test.check_in(8), test.advertise(12, 1)), (Some(3), Ok(fourth)));
}

#[test]
fn an_asynchronous_task_gives_a_finished_clients_place_to_the_next() {
    let mut test = Test::new("[round]\nmode = 'async'\nclients = 3\nconcurrency = 4");
    assert_eq!((0..6).filter(|&client| test.check_in(client).is_some()).count(), 4);
    test.advertise(0, 0).unwrap();
    assert_eq!((test.check_in(4), test.check_in(5)), (Some(0), None));
}

#[test]
fn an_asynchronous_client_may_train_for_a_deadline_in_each_round_that_it_may_be_behind() {
    let mut test =
        Test::new("[round]\nmode = 'async'\nclients = 3\ndeadline = '20s'\nmax_staleness = 2");
    test.check_in(9);
    [0, 1, 2].into_iter().for_each(|client| _ = test.join(client));
    test.commit();
    for _ in 0..15 {
        assert_eq!(test.check_in(9), Some(0));
        test.wait(4);
    }
    assert_eq!(test.check_in(9), Some(1));
}

/// A check-in to evaluate version 0, by the one device that these tests have.
fn evaluate(test: &mut Test, client: u8, facts: &mut Facts) -> Response {
    let dedup_tag = Some(DedupTag::new(b"device", "t", 0));
    let request = Request::Evaluate { schema: None, version: Some(0), dedup_tag };
    test.handle(client, (request, None), None, facts)
}

#[test]
fn an_evaluator_whose_store_fails_keeps_no_place() {
    let (mut test, mut facts) = (Test::new("[evaluate]"), Facts::default());
    assert!(matches!(
        evaluate(&mut test, 0, &mut facts),
        Response::Read(Query::Participation { .. })
    ));
    let busy = Ok(Reply::ComeBack(Duration::from_millis(2500)));
    assert_eq!(reply(evaluate(&mut test, 1, &mut Facts::default())), busy);

    facts.failure = Some(Code::Unavailable.because("the store is away"));
    assert_eq!(code(reply(evaluate(&mut test, 0, &mut facts))), Some(Code::Unavailable));
    assert!(matches!(evaluate(&mut test, 1, &mut Facts::default()), Response::Read(_)));
}

#[test]
fn the_stores_word_holds_only_for_the_place_that_it_was_asked_for() {
    let (mut test, mut early) = (Test::new("[evaluate]"), Facts::default());
    evaluate(&mut test, 0, &mut early);
    early.participation = Some(Participation::Free);
    // The device could have counted under another ticket between these two.
    test.send(0, Request::Leave { diverged: false }).unwrap();
    evaluate(&mut test, 0, &mut Facts::default());
    assert_eq!(reply(evaluate(&mut test, 0, &mut early)), Ok(Reply::ComeBack(Duration::ZERO)));
}
