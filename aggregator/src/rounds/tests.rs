//! Admission and sealing, on a clock that jumps.

use covey_shared::secagg::Step;
use covey_shared::secagg::client::Advertised;
use covey_shared::wire::Reply;
use covey_shared::{Code, Refusal};

use super::*;

struct Test {
    rounds: Rounds,
    now: Duration,
    overdue: Vec<String>,
}

fn ticket(client: u8) -> Ticket {
    Ticket([client; 32])
}

fn code<T>(result: Result<T, Refusal>) -> Option<Code> {
    result.err().map(|refusal| refusal.code)
}

impl Test {
    fn new(settings: &str) -> Self {
        let task = Task::from_toml(&format!("name = \"t\"\nmodel = \"m\"\n{settings}")).unwrap();
        let head = Head { version: 0, weights: Digest::of(b"w"), encoding: Encoding::first(4) };
        Self {
            rounds: Rounds::new(Arc::new(task), Digest::of(b"g"), head),
            now: Duration::ZERO,
            overdue: Vec::new(),
        }
    }

    /// Advances only at the deadlines that the state machine names, as its driver does.
    fn wait(&mut self, seconds: u64) {
        let until = self.now + Duration::from_secs(seconds);
        for _ in 0..1000 {
            if let Some(Event::Overdue { cause }) = self.rounds.advance(self.now) {
                self.overdue.push(cause);
            }
            match self.rounds.deadline().filter(|&deadline| deadline <= until) {
                Some(deadline) => self.now = self.now.max(deadline),
                None => return self.now = until,
            }
        }
        panic!("a deadline never passes");
    }

    /// The version to train on, if the client has a place.
    fn check_in(&mut self, client: u8) -> Option<u32> {
        let response = self.rounds.check_in(&ticket(client), None, self.now).unwrap();
        self.wait(0);
        if let Response::Now(Reply::Plan(plan)) = response {
            Some(plan.model.version)
        } else {
            None
        }
    }

    /// Advertises, and keeps a poll open.
    fn advertise(&mut self, client: u8, version: u32) -> Result<CohortId, Refusal> {
        let advert = Advertised::new(&mut UnwrapErr(SysRng)).1;
        let Reply::Joined { cohort, .. } =
            self.rounds.advertise(&ticket(client), version, &advert, self.now)?
        else {
            panic!("not a reply to advertise");
        };
        self.rounds.open_lobby(cohort).unwrap().poll_opened(&ticket(client));
        self.wait(0);
        Ok(cohort)
    }

    fn join(&mut self, client: u8) -> CohortId {
        let version = self.check_in(client).expect("a place");
        self.advertise(client, version).unwrap()
    }

    /// Lets time pass while these clients go on polling.
    fn poll_for(&mut self, seconds: u64, cohort: CohortId, clients: &[u8]) {
        for _ in 0..seconds {
            for &client in clients {
                self.rounds.poll(cohort, &ticket(client), Step::Advertise, self.now).unwrap();
            }
            self.wait(1);
        }
    }

    fn seated(&mut self, cohort: CohortId) -> Vec<u8> {
        let mut has_roster = |client| {
            matches!(
                self.rounds.poll(cohort, &ticket(client), Step::Advertise, self.now),
                Ok(Response::Now(Reply::Roster(..)))
            )
        };
        (0..50).filter(|&client| has_roster(client)).collect()
    }

    fn commit(&mut self) {
        let head = self.rounds.head();
        self.rounds.finish(Ok(()), Head { version: head.version + 1, ..head });
        self.wait(0);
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
fn a_crowd_is_told_to_come_back_at_different_times() {
    let mut test = Test::new("[round]\nclients = 3");
    let pauses: HashSet<Duration> = (0..40)
        .filter_map(|client| match test.rounds.check_in(&ticket(client), None, test.now).unwrap() {
            Response::Now(Reply::ComeBack(pause)) => Some(pause),
            _ => None,
        })
        .collect();
    assert!(pauses.len() > 20 && pauses.iter().all(|pause| (5..10).contains(&pause.as_secs())));
}

#[test]
fn a_late_client_gets_the_new_version_and_the_next_seat() {
    let mut test = Test::new("[round]\nclients = 3");
    test.check_in(9);
    let first = [0, 1, 2].map(|client| test.join(client))[0];
    assert_eq!(test.seated(first), [0, 1, 2]);
    assert_eq!(code(test.advertise(9, 0)), Some(Code::Late));
    test.commit();
    assert_eq!(code(test.advertise(9, 0)), Some(Code::Late));

    assert_eq!(test.check_in(9), Some(1));
    let second = [10, 11, 12].map(|client| test.join(client))[0];
    test.poll_for(5, second, &[10, 11, 12]);
    assert!(test.seated(second).is_empty());
    test.advertise(9, 1).unwrap();
    assert_eq!(test.seated(second), [9, 10, 11]);
}

#[test]
fn a_client_that_is_always_too_slow_delays_one_round_only() {
    let mut test = Test::new("[round]\nclients = 3");
    let mut delays = Vec::new();
    for round in 0..4 {
        test.check_in(49);
        let clients = [0, 1, 2].map(|client| client + 3 * round);
        let (cohort, began) = (clients.map(|client| test.join(client))[0], test.now);
        while test.seated(cohort).is_empty() {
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
            test.rounds.open_lobby(cohort).unwrap().poll_closed(&ticket(leaver), false, test.now);
        }
        test.poll_for(10, cohort, &staying[usize::from(client >= 4)..]);
        test.join(client);
    }
    test.poll_for(10, cohort, &[2, 3, 4, 5]);
    test.rounds.open_lobby(cohort).unwrap().poll_closed(&ticket(2), false, test.now);
    test.poll_for(9, cohort, &[3, 4, 5]);
    assert!(test.seated(cohort).is_empty());
    test.wait(1);
    assert_eq!(test.seated(cohort), [3, 4, 5]);
}

#[test]
fn a_deadline_without_the_minimum_is_recorded_once_and_the_round_goes_on() {
    let mut test = Test::new("[round]\ndeadline = \"20s\"");
    test.wait(1000);
    let cohort = [0, 1].map(|client| test.join(client))[0];
    test.poll_for(70, cohort, &[0, 1]);
    assert_eq!(test.overdue, ["only 2 clients had joined at the deadline, and 3 are needed"]);
    test.join(2);
    assert_eq!(test.seated(cohort), [0, 1, 2]);
}

#[test]
fn advertising_is_idempotent_and_checked() {
    let mut test = Test::new("[round]\nclients = 3");
    let advert = Advertised::new(&mut UnwrapErr(SysRng)).1;
    let send =
        |test: &mut Test, client| test.rounds.advertise(&ticket(client), 0, &advert, test.now);
    assert_eq!(code(send(&mut test, 0)), Some(Code::UnknownTicket));
    (0..2).for_each(|client| _ = test.check_in(client));
    let reply = send(&mut test, 0).unwrap();
    assert_eq!(code(test.advertise(0, 0)), Some(Code::Conflict));
    assert_eq!(code(send(&mut test, 1)), Some(Code::Conflict));

    let cohort = [1, 2].map(|client| test.join(client))[0];
    assert_eq!(test.seated(cohort), [0, 1, 2]);
    test.commit();
    assert_eq!(send(&mut test, 0), Ok(reply));
    assert_eq!(code(test.rounds.check_in(&ticket(0), None, test.now)), Some(Code::Conflict));
}
