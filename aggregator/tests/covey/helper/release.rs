//! A batch is released once, with enough reports, and under noise that the aggregator cannot remove.

use covey_helper::{Helper, HelperError};
use covey_shared::batch::{Part, Terms};
use covey_shared::vector::{Layout, Vector, Width};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, Executor, PgConnection, SqliteConnection};

use super::support::*;

async fn releases_enough_once(helper: &Helper) {
    let terms = Terms { min_reports: 100, max_reports: 102, ..terms(helper) };
    let signed = helper.open(&terms).await.unwrap();
    assert_eq!(helper.open(&terms).await.unwrap(), signed);
    let all = reports(&signed, 101);
    let other = helper.open(&Terms { task: "other".into(), ..terms.clone() }).await.unwrap();
    assert_ne!(other.key, signed.key);

    assert_refused(
        release(helper, &terms, &all[..99]).await,
        "100 to 102 reports, and the list has 99",
    );
    let same_nonce = seal(&signed, all[0].part.nonce, Vector::zeros(terms.layout)).part;
    let same_seed = Part { nonce: all[100].part.nonce, ..all[0].part };
    let of_other_batch = reports(&other, 1)[0].part;
    let unmasked = Part { closing: [0; 16], ..all[100].part };
    for (hundredth, cause) in [
        (all[0].part, "twice"),
        (same_nonce, "twice"),
        (same_seed, "does not open"),
        (of_other_batch, "does not open"),
        (unmasked, "does not open"),
    ] {
        let list = [parts(&all[..99]), vec![hundredth]].concat();
        assert_refused(helper.release(&terms, &list).await, cause);
    }
    let mixed = [all[0].part, same_seed, of_other_batch, unmasked, all[1].part];
    assert_eq!(helper.verify(&terms, &mixed).await.unwrap(), [true, false, false, false, true]);

    // No refusal has used the batch up. 1 + 2 + … + 101 is 5151.
    let sum = [5151, 5151, 5151, 5151, 5151, 101];
    assert_eq!(release(helper, &terms, &all).await.unwrap(), sum);
    let reversed = Vec::from_iter(all.iter().rev().cloned());
    assert_eq!(release(helper, &terms, &reversed).await.unwrap(), sum);
    assert_refused(release(helper, &terms, &all[..100]).await, "another list");
    assert_refused(helper.verify(&terms, &[]).await, "has released");
    assert_eq!(helper.open(&terms).await.unwrap(), signed);

    // Discarding the batch and opening it again does not bring its key back.
    for _ in 0..2 {
        helper.discard(&terms).await.unwrap();
    }
    assert_refused(release(helper, &terms, &all).await, "no such batch");
    assert_ne!(helper.open(&terms).await.unwrap().key, signed.key);
    assert_refused(release(helper, &terms, &all[..100]).await, "does not open");
}

#[tokio::test]
async fn a_helper_with_its_defaults_releases_100_reports_or_more_once() {
    let site = Site::sqlite().await;
    let running = site.spawn(&mut site.command(&[]));
    let helper = site.handle(&running).await;
    let too_few = Terms { min_reports: 99, ..terms(&helper) };
    assert_refused(helper.open(&too_few).await, "under 100 reports");
    releases_enough_once(&helper).await;
    let count = |name, event| {
        format!(r#"covey_helper_{name}_total{{aggregator="default",event="{event}"}}"#)
    };
    assert_eq!(running.metric(&count("batches", "released")).await, 1.0);
    assert_eq!(running.metric(&count("batches", "refused")).await, 1.0);
    assert_eq!(running.metric(&count("reports", "released")).await, 101.0);
    assert_eq!(running.metric(&count("reports", "rejected")).await, 3.0);
    assert_eq!(running.metric("covey_helper_keystream_bytes_total").await, 101.0 * 48.0);
    assert_eq!(running.metric(r#"covey_helper_held_batches{aggregator="default"}"#).await, 2.0);
}

#[tokio::test]
async fn an_embedded_helper_releases_enough_reports_once() {
    let site = Site::sqlite().await;
    releases_enough_once(&embedded(&site.store).await).await;
}

#[tokio::test]
async fn sums_are_exact_in_lanes_of_every_width() {
    let site = Site::sqlite().await;
    let helper = embedded(&site.store).await;
    for width in [Width::Narrow(5), Width::Narrow(16), Width::Bits32, Width::Bits64] {
        for (values, totals) in [(0, 2), (1, 0), (20_001, 3)] {
            let terms = Terms { layout: Layout { width, values, totals }, ..terms(&helper) };
            let reports = reports(&helper.open(&terms).await.unwrap(), 3);
            let sum = release(&helper, &terms, &reports).await.unwrap();
            assert!(sum == [vec![6; values], vec![3; totals]].concat(), "{:?}", terms.layout);
        }
    }
}

#[tokio::test]
async fn one_real_report_among_99_known_ones_is_left_under_the_whole_noise() {
    let site = Site::sqlite().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let (values, totals, sigma) = (20_000, 2_000, 1000.0);
    let layout = Layout { width: Width::Bits32, values, totals };
    let terms =
        Terms { layout, bound: 1000, sigma: sigma as u64, min_reports: 100, ..terms(&helper) };
    let reports = reports(&helper.open(&terms).await.unwrap(), 100);
    let sum = release(&helper, &terms, &reports).await.unwrap();

    // The real report is the last, and the aggregator takes away the 99 that it made.
    for (lanes, known, real) in [(&sum[..values], 4950, 100), (&sum[values..], 99, 1)] {
        let noise = Vec::from_iter(lanes.iter().map(|lane| (lane - known - real) as f64 / sigma));
        let count = noise.len() as f64;
        let mean = noise.iter().sum::<f64>() / count;
        let variance = noise.iter().map(|draw| draw * draw).sum::<f64>() / count;
        // Six standard errors, which each estimate passes with a chance under 1e-8.
        assert!(mean.abs() < 6.0 / count.sqrt(), "{mean}");
        assert!((variance - 1.0).abs() < 6.0 * (2.0 / count).sqrt(), "{variance}");
    }
    // The runs that different threads drew are not the same.
    assert_ne!(sum[..100], sum[1 << 14..][..100]);
    // So asking again and averaging gains nothing.
    assert!(release(&helper, &terms, &reports).await.unwrap() == sum);
    for step in ["open", "masks", "noise"] {
        assert!(
            running.metric(&format!(r#"covey_helper_cpu_seconds_total{{step="{step}"}}"#)).await
                > 0.0
        );
    }
}

#[track_caller]
fn the_one_answer(results: [Result<Vec<i64>, HelperError>; 2]) -> (usize, Vec<i64>) {
    let (place, sum, other) = match results {
        [Ok(sum), other] => (0, sum, other),
        [other, sum] => (1, sum.unwrap(), other),
    };
    assert_refused(other, "another list");
    (place, sum)
}

#[tokio::test]
async fn of_two_releases_at_once_only_one_list_is_answered() {
    let site = Site::sqlite().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let [terms, again] = [(); 2].map(|()| noised_terms(&helper));
    let all = reports(&helper.open(&terms).await.unwrap(), 4);
    the_one_answer(
        tokio::join!(release(&helper, &terms, &all), release(&helper, &terms, &all[1..])).into(),
    );
    let all = reports(&helper.open(&again).await.unwrap(), 4);
    let (first, second) =
        tokio::join!(release(&helper, &again, &all), release(&helper, &again, &all));
    assert_eq!(first.unwrap(), second.unwrap());
}

/// Keeps releases from writing, after they have read their batch and drawn their noise.
struct Gate(PgConnection);

impl Gate {
    async fn shut(site: &Site) -> Self {
        let mut connection =
            PgConnection::connect(site.database_url.as_ref().unwrap()).await.unwrap();
        connection.execute("BEGIN; LOCK TABLE helper_batches IN EXCLUSIVE MODE").await.unwrap();
        Self(connection)
    }

    async fn has(&mut self, waiting: i64) {
        let select = "SELECT COUNT(*) FROM pg_locks WHERE NOT granted
            AND relation = 'helper_batches'::regclass
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
        let count = async || {
            sqlx::query_scalar::<_, i64>(select).fetch_one(&mut self.0).await.unwrap() == waiting
        };
        until("the releases wait to write", count).await;
    }

    async fn open(mut self) {
        self.0.execute("COMMIT").await.unwrap();
    }
}

#[tokio::test]
async fn two_processes_on_postgresql_give_one_answer_between_them() {
    let site = Site::postgres().await;
    let both = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| site.start(&[]))).map(|starting| starting.join().unwrap())
    });
    assert_eq!(both[0].key, both[1].key);
    let (a, b) = (site.handle(&both[0]).await, site.handle(&both[1]).await);
    for is_same_list in [false, true] {
        let terms = noised_terms(&a);
        let (signed, again) = tokio::join!(a.open(&terms), b.open(&terms));
        assert_eq!(signed, again);
        let all = reports(&signed.unwrap(), 4);
        let lists = [&all[..], &all[usize::from(!is_same_list)..]];
        let mut gate = Gate::shut(&site).await;
        let let_both_go = async {
            gate.has(2).await;
            gate.open().await;
        };
        let (first, second, ()) =
            tokio::join!(release(&a, &terms, lists[0]), release(&b, &terms, lists[1]), let_both_go);
        if is_same_list {
            assert_eq!(first.unwrap(), second.unwrap());
        } else {
            let (winner, sum) = the_one_answer([first, second]);
            assert_eq!(release([&b, &a][winner], &terms, lists[winner]).await.unwrap(), sum);
        }
    }
}

#[tokio::test]
async fn a_release_under_a_key_that_was_discarded_meanwhile_is_not_answered() {
    let site = Site::postgres().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let terms = noised_terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 3);
    let mut gate = Gate::shut(&site).await;
    let open_again = async {
        gate.has(1).await;
        gate.0.execute("UPDATE helper_batches SET key = 'another'").await.unwrap();
        gate.open().await;
    };
    assert_refused(tokio::join!(release(&helper, &terms, &all), open_again).0, "no such batch");
}

/// After a release that was killed before it could commit.
async fn is_released_once_through_a_second_kill(site: &Site, terms: &Terms, all: &[Report]) {
    let running = site.start(&[]);
    let sum = release(&site.handle(&running).await, terms, &all[1..]).await.unwrap();
    drop(running);
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    assert_refused(release(&helper, terms, all).await, "another list");
    assert_eq!(release(&helper, terms, &all[1..]).await.unwrap(), sum);
}

#[tokio::test]
async fn kills_around_the_transaction_leave_one_release_on_postgresql() {
    let site = Site::postgres().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let terms = noised_terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 4);
    let mut gate = Gate::shut(&site).await;
    let kill = async {
        gate.has(1).await;
        drop(running);
    };
    assert_away(tokio::join!(release(&helper, &terms, &all), kill).0, "no answer");
    gate.open().await;
    is_released_once_through_a_second_kill(&site, &terms, &all).await;
}

async fn lock_sqlite(site: &Site) -> SqliteConnection {
    let options = SqliteConnectOptions::new().filename(site.path("helper-data/helper.sqlite"));
    let mut connection = SqliteConnection::connect_with(&options).await.unwrap();
    connection.execute("BEGIN IMMEDIATE").await.unwrap();
    connection
}

#[tokio::test]
async fn kills_around_the_transaction_leave_one_release_on_sqlite() {
    let site = Site::sqlite().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let terms = noised_terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 4);
    let lock = lock_sqlite(&site).await;
    let kill = async {
        let has_summed = async || running.metric("covey_helper_keystream_bytes_total").await > 0.0;
        until("it has summed the masks", has_summed).await;
        drop(running);
    };
    assert_away(tokio::join!(release(&helper, &terms, &all), kill).0, "");
    lock.close().await.unwrap();
    is_released_once_through_a_second_kill(&site, &terms, &all).await;
}

#[tokio::test]
async fn a_helper_that_stops_answers_the_release_under_way_and_no_other_request() {
    let site = Site::postgres().await;
    let mut running = site.start(&[]);
    let helper = site.handle(&running).await;
    let terms = terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 3);
    let mut gate = Gate::shut(&site).await;
    let stop = async {
        gate.has(1).await;
        let signal = format!("kill -TERM {}", running.child.id());
        outcome(std::process::Command::new("sh").args(["-c", &signal])).unwrap();
        let ready = async || http().get(format!("{}/readyz", running.url)).send().await.unwrap();
        until("it is not ready", async || ready().await.status() == 503).await;
        assert_away(helper.check(&terms).await, "is stopping");
        gate.open().await;
    };
    assert_eq!(tokio::join!(release(&helper, &terms, &all), stop).0.unwrap(), [6, 6, 6, 6, 6, 3]);
    until("it has ended", async || running.child.try_wait().unwrap().is_some()).await;
    assert!(running.child.wait().unwrap().success());
}

#[tokio::test]
async fn a_list_past_an_aggregators_turns_is_refused_and_its_batch_stays_open() {
    let site = Site::postgres().await;
    let running = site.start(&["--max-lists", "1", "--request-timeout", "2s"]);
    let helper = site.handle(&running).await;
    let [terms, other] = [(); 2].map(|()| terms(&helper));
    let (signed, _) = (helper.open(&terms).await.unwrap(), helper.open(&other).await.unwrap());
    let all = reports(&signed, 3);
    let mut gate = Gate::shut(&site).await;
    let ask_meanwhile = async {
        gate.has(1).await;
        assert_away(site.handle(&running).await.verify(&other, &[]).await, "--max-lists");
        gate.open().await;
    };
    // The helper soon closes an idle connection here, so each step has a new one.
    let fresh = site.handle(&running).await;
    tokio::join!(release(&fresh, &terms, &all), ask_meanwhile).0.unwrap();
    site.handle(&running).await.verify(&other, &[]).await.unwrap();
}
