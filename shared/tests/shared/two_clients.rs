//! A sum of two, for which the task and both clients must ask.

use covey_shared::policy::{Offer, PolicyOptions, SUM_OF_TWO, Shortfall};
use covey_shared::secagg::client::{Policy, Violation};
use covey_shared::secagg::{Abort, Sizing, Step};
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use serde_json::json;

use crate::harness::{Harness, sizing};

fn task(settings: &str) -> Task {
    let task = Task::from_toml(&format!("name = 't'\nmodel = 'm'\n{settings}"));
    task.unwrap().derive(&Shape::flat(10)).unwrap()
}

#[test]
fn two_that_agree_are_summed() {
    let mut cohort = Harness::new(2, 1);
    [Step::Share, Step::Upload, Step::Unmask].into_iter().for_each(|step| cohort.step(step, 0..2));
    assert_eq!(cohort.counted(), Ok(vec![0, 1]));
}

#[test]
fn one_of_two_is_never_unmasked() {
    assert_eq!([sizing(2, 50, 0), Sizing::new(2, 1, 1, 0)], [None; 2]);

    // Not even under a roster that allows a dropout.
    let lax = Sizing::new(2, 1, 2, 1).unwrap();
    let mut cohort = Harness::with_sizing(lax);
    cohort.step(Step::Share, 0..2);
    let input = cohort.one_hot(1);
    let unpaired = cohort.clients[1].shared.take().unwrap().mask(&[], input);
    assert_eq!(unpaired.err(), Some(Violation::TooFewNeighbours));

    cohort.step(Step::Upload, 0..1);
    let abort = Abort::TooFewClients { step: Step::Upload, clients: 1, needed: 2 };
    assert_eq!(cohort.counted(), Err(abort));
    let other = cohort.roster(1).id;
    let reveal = cohort.clients[0].uploaded.take().unwrap().unmask(&[other]);
    assert_eq!(reveal.err(), Some(Violation::TooFewNeighbours));
}

#[test]
fn a_member_of_three_reveals_nothing_for_a_sum_of_two() {
    let mut cohort = Harness::with_sizing(sizing(3, 34, 0).unwrap());
    cohort.step(Step::Share, 0..3);
    cohort.step(Step::Upload, 0..3);
    let other = cohort.roster(1).id;
    let reveal = cohort.clients[0].uploaded.take().unwrap().unmask(&[other]);
    assert_eq!(reveal.err(), Some(Violation::TooFewNeighbours));
}

#[test]
fn a_client_refuses_unless_it_asks_and_hears_what_it_would_give_away() {
    let mut cohort = Harness::new(2, 1);
    let (terms, roster) = (cohort.terms, cohort.roster(0));
    let small = || Violation::SmallCohort { clients: 2, wanted: 3 };
    assert_eq!(cohort.deal(0, &terms, &roster, &Policy::default()), Err(small()));

    let offer = |settings| Offer { sizes: Some(task(settings).round_sizes()), ..Offer::default() };
    let (two, local) = (offer("[round]\nclients = 2"), PolicyOptions::default().resolve(true));
    assert_eq!(local.violations(two), [small()]);
    let willing = PolicyOptions { min_clients: Some(2), ..PolicyOptions::default() };
    assert_eq!(willing.resolve(true).violations(two), []);

    let remote = PolicyOptions::default().resolve(false);
    let cure = |offer| Shortfall::new(&remote.violations(offer), offer, &remote).unwrap();
    for offer in [two, offer("[round]\nclients = 10\nmin_clients = 2")] {
        assert_eq!(cure(offer).flags(), "--allow-exact --min-clients 2");
        assert!(cure(offer).explain("").contains(SUM_OF_TWO));
    }
    assert!(!cure(offer("[round]\nclients = 3")).explain("").contains(SUM_OF_TWO));
}

#[test]
fn a_task_has_sums_of_two_only_where_it_says_2() {
    let fewest = |task: &Task| [task.round_sizes().least, task.evaluation_sizes().least];
    for sums in ["", "[privacy]\nepsilon = 8\n", "[helper]\n"] {
        let two = task(&format!("{sums}[round]\nclients = 2\n[evaluate]"));
        assert_eq!(fewest(&two), [2, 2], "{sums}");
        let grown = two.changed(json!({ "round": { "clients": 3 } }).as_object().unwrap());
        assert_eq!(fewest(&grown.unwrap().derive(&Shape::flat(10)).unwrap()), [3, 3], "{sums}");
    }
    assert_eq!(fewest(&task("[evaluate]\nclients = 2")), [3, 2]);
    let split = "[privacy]\nepsilon = 8\n[round]\nclients = 10\ncohort_size = 3";
    assert_eq!(fewest(&task(split)), [3, 3]);
    assert!(Task::from_toml("name = 't'\nmodel = 'm'\n[round]\ncohort_size = 2").is_err());
}
