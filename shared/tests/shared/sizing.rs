//! Neighbours and thresholds.

use covey_shared::secagg::{Fraction, Sizing};

use crate::harness::sizing;

#[test]
fn sparse_graphs_match_exact_arithmetic() {
    // k and the least t, for (dropout, collusion) of (30%, 5%), (10%, 5%) and (10%, 20%).
    let table = [
        (100, [(28, 6), (16, 6), (32, 21)]),
        (250, [(50, 14), (30, 14), (54, 34)]),
        (1_000, [(74, 24), (40, 19), (74, 45)]),
        (10_000, [(92, 30), (46, 22), (90, 54)]),
    ];
    for (clients, expected) in table {
        let found = [(30, 5), (10, 5), (10, 20)].map(|(dropout, collusion)| {
            let sparse = sizing(clients, dropout, collusion).unwrap();
            (sparse.neighbours(), sparse.threshold())
        });
        assert_eq!(found, expected, "{clients} clients");
    }
}

#[test]
fn small_cohorts_use_the_complete_graph() {
    for (clients, threshold) in [(2, 2), (3, 3), (4, 3), (10, 7), (64, 45)] {
        assert_eq!(
            sizing(clients, 30, 5),
            Sizing::new(clients, clients - 1, threshold, clients - threshold)
        );
    }
    assert_eq!(sizing(10, 50, 5), None);
    assert_eq!([0, 1].map(|clients| sizing(clients, 0, 0)), [None; 2]);
}

#[test]
fn fractions_round_as_on_paper() {
    assert_eq!(Fraction::new(0.05).unwrap().ceil_of(60), 3);
    assert_eq!(Fraction::new(0.29).unwrap().floor_of(100), 29);
}

#[test]
fn a_sparse_graph_wraps_around() {
    assert_eq!(Sizing::new(100, 4, 2, 0).unwrap().neighbours_of(1), [0, 2, 3, 99]);
}
