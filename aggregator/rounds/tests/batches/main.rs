//! The batches of a task with a helper, through the dispatch, on virtual time.

mod site;
mod world;

use std::time::Duration;

use covey_rounds::record::HelperState;
use rand::RngExt;

use self::site::{Conduct, QUICK, Site, Visit};
use self::world::{JUNK, TICK, task};

const NOISED: &str = "[helper]\n[round]\nclients = 10\n";
const EXACT: &str = "[helper]\n[privacy]\nmechanism = \"none\"\n[round]\nclients = 10\n";
const COUNT: &str =
    "[statistics.fields.x]\ntype = \"integer\"\nrange = [0, 1]\noperators = [\"sum\"]\n";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn visitors_who_come_one_by_one_each_train_on_the_latest_version() {
    for settings in [NOISED, EXACT] {
        let mut site = Site::new(settings, 0);
        site.one_by_one(30, QUICK);
        site.wait(seconds(1));
        assert_eq!(site.sums(), [(0, 10), (1, 10), (2, 10)]);
        assert_eq!((site.retrained, site.world.rows.len()), (0, 1));
    }
}

#[test]
fn a_visitor_on_an_earlier_version_counts_under_noise_and_else_trains_again() {
    for (settings, retrained) in [(NOISED, 0), (EXACT, 1)] {
        let mut site = Site::new(settings, 0);
        site.arrive(1, Visit { works: seconds(60), ..QUICK });
        site.arrive(10, QUICK);
        site.wait(seconds(30));
        site.world.restart();
        site.until_empty();
        site.one_by_one(9, QUICK);
        site.wait(seconds(1));
        assert_eq!((site.sums(), site.retrained), (vec![(0, 10), (1, 10)], retrained));
    }
}

#[test]
fn nobody_is_late_in_a_burst_of_ten_rounds() {
    for (settings, uploads) in
        [(NOISED, TICK), (NOISED, seconds(8)), (EXACT, TICK), (EXACT, seconds(8))]
    {
        let mut site = Site::new(settings, 0);
        site.arrive(100, Visit { uploads, ..QUICK });
        site.until_empty();
        assert_eq!((site.late, site.stored.len()), (0, 100));
        assert!(settings == EXACT || site.retrained == 0);
    }
}

#[test]
fn offers_that_never_upload_neither_close_nor_stall_a_batch() {
    let mut site = Site::new(NOISED, 0);
    let pester = |site: &mut Site, honest: u32| {
        for _ in 0..60 {
            site.arrive(1, Visit { conduct: Conduct::Leaves, ..QUICK });
            site.arrive(honest, QUICK);
            site.wait(seconds(1));
        }
    };
    pester(&mut site, 0);
    assert_eq!(site.sums(), []);
    pester(&mut site, 1);
    assert!(site.sums().iter().map(|(_, size)| size).sum::<usize>() >= 30, "{:?}", site.sums());
    assert_eq!(site.late, 0);
}

#[test]
fn no_batch_is_offered_beyond_the_last_round() {
    let mut site = Site::new(&format!("rounds = 2\n{NOISED}"), 0);
    site.arrive(50, QUICK);
    site.until_empty();
    site.wait(seconds(20));
    assert_eq!((site.sums().len(), site.stored.len()), (2, 20));
    assert_eq!(site.refused, ["task-ended"; 30]);
    assert!(site.world.failures.is_empty() && site.world.rows.is_empty());
}

#[test]
fn the_fewest_reports_do_after_the_deadline() {
    let mut site = Site::new(&format!("{NOISED}min_clients = 4\ndeadline = \"1m\""), 0);
    site.one_by_one(3, QUICK);
    site.wait(seconds(100));
    site.one_by_one(1, QUICK);
    site.wait(seconds(3));
    site.one_by_one(6, QUICK);
    site.wait(seconds(50));
    assert_eq!(site.sums(), [(0, 4)]);
    site.wait(seconds(10));
    assert_eq!(site.sums(), [(0, 4), (1, 6)]);
}

#[test]
fn open_batches_take_reports_while_the_helper_is_away() {
    let mut site = Site::new(NOISED, 0);
    site.one_by_one(1, QUICK);
    site.wait(seconds(1));
    site.world.is_helper_away = true;
    site.arrive(59, QUICK);
    site.wait(seconds(20));
    assert!(site.world.warnings.is_empty());
    site.wait(seconds(80));
    assert_eq!(site.world.warnings, ["reports wait: away"]);
    let batch = site.world.host.client_counts().batch.unwrap();
    assert_eq!((batch.helper, batch.waiting, site.sums()), (HelperState::Away, 40, vec![]));
    site.world.is_helper_away = false;
    site.until_empty();
    site.wait(seconds(20));
    assert_eq!(site.sums().iter().map(|(_, size)| size).sum::<usize>(), 60);
    assert_eq!(site.world.host.client_counts().batch.unwrap().helper, HelperState::Ready);
}

#[test]
fn a_batch_fills_under_its_own_settings_unless_they_protect_less() {
    for (change, sums, failures) in
        [("[train]\nlearning_rate = 0.5", vec![(0, 10)], 0), ("[privacy]\nepsilon = 1", vec![], 1)]
    {
        let mut site = Site::new(NOISED, 0);
        site.one_by_one(6, QUICK);
        site.world.task = task(&format!("{NOISED}{change}"));
        site.world.restart();
        site.one_by_one(4, QUICK);
        site.wait(seconds(20));
        assert_eq!((site.sums(), site.world.failures.len()), (sums, failures), "{change}");
    }
}

#[test]
fn a_batch_of_earlier_settings_is_given_up_once_clients_stop_answering() {
    for (change, failures) in [("", 0), ("[train]\nlearning_rate = 0.5", 1)] {
        let mut site = Site::new(NOISED, 0);
        site.one_by_one(6, QUICK);
        site.world.task = task(&format!("{NOISED}{change}"));
        site.world.restart();
        for _ in 0..21 {
            site.arrive(1, Visit { conduct: Conduct::Refuses, ..QUICK });
            site.wait(seconds(10));
        }
        assert_eq!(site.world.failures.len(), failures, "{change}");
    }
}

#[test]
fn a_stray_origin_holds_no_other_back_and_origins_are_bounded() {
    let mut site = Site::new(NOISED, 0);
    for origin in ["https://a.example", "https://b.example", "https://c.example"] {
        site.one_by_one(1, Visit { origin, ..QUICK });
    }
    site.one_by_one(21, QUICK);
    site.wait(seconds(60));
    assert_eq!(site.sums(), [(0, 10), (1, 10)]);
    site.one_by_one(1, Visit { origin: "https://d.example", ..QUICK });
    site.one_by_one(1, Visit { origin: "http://localhost:1", ..QUICK });
    assert_eq!(site.refused, ["forbidden-origin", "malformed"]);
    site.one_by_one(9, Visit { origin: "https://a.example", ..QUICK });
    site.wait(seconds(1));
    assert_eq!(site.sums()[2], (0, 10));
}

#[test]
fn a_window_keeps_its_remainder_and_draws_its_noise_once() {
    let mut site = Site::new(&format!("{NOISED}[statistics]\nwindow = \"10m\"\n{COUNT}"), 0);
    // In the first window, an early result; then 25 reports that come at once; 13 slowly; too few.
    for (visitors, apart) in [(22, 1), (25, 1), (13, 40), (9, 1)] {
        let end = site.world.time + seconds(600);
        for _ in 0..visitors {
            site.arrive(1, QUICK);
            site.wait(seconds(apart));
        }
        site.wait(end - site.world.time);
    }
    site.wait(seconds(1));
    assert_eq!(site.sums(), [(0, 10), (0, 12), (1, 25), (2, 13)]);
    assert_eq!(
        site.world.failures,
        ["a batch of 9 reports was lost: its window has ended, and it needed 10"]
    );
}

/// A seed decides the traffic, the driver's pace, the helper's outages and the changes of host.
#[test]
fn each_stored_report_counts_once_in_every_schedule() {
    for seed in 0..30 {
        let mut site = Site::new([NOISED, EXACT][seed as usize % 2], seed);
        site.world.slowness = site.world.rng.random_range(1..30);
        let has_faults = seed % 3 > 0;
        let crowd = site.world.rng.random_range(0.01..0.2);
        for _ in 0..2000 {
            let rng = &mut site.world.rng;
            let conducts = [Conduct::Leaves, Conduct::Junk];
            let conduct = conducts.get(rng.random_range(0..10)).copied().unwrap_or(Conduct::Honest);
            let (works, uploads) =
                (TICK * rng.random_range(1..200), TICK * rng.random_range(1..100));
            let [comes, restarts, flips] =
                [crowd, 0.001, 0.002].map(|share| rng.random_bool(share));
            site.arrive(comes.into(), Visit { conduct, works, uploads, ..QUICK });
            site.world.is_helper_away ^= has_faults && flips;
            if has_faults && restarts {
                site.world.restart();
            }
            site.tick();
        }
        site.world.is_helper_away = false;
        site.until_empty();
        assert!(has_faults || site.late == 0, "seed {seed}");

        // Later visitors fill what is short, oldest first.
        let mut stored = site.stored.clone();
        let waits = |site: &Site| {
            site.world
                .rows
                .iter()
                .flat_map(|row| &row.reports)
                .any(|report| stored.contains(report))
        };
        for _ in 0..200 {
            site.one_by_one(waits(&site).into(), QUICK);
            site.wait(seconds(1));
        }
        let mut counted = Vec::from_iter(site.world.sums.iter().flat_map(|(_, all)| all.clone()));
        assert!(!counted.contains(&JUNK) && site.world.failures.is_empty(), "seed {seed}");
        assert!(site.sums().iter().all(|(_, size)| (10..=20).contains(size)), "seed {seed}");
        counted.retain(|visitor| stored.contains(visitor));
        counted.sort_unstable();
        stored.sort_unstable();
        assert_eq!(counted, stored, "seed {seed}");
    }
}
