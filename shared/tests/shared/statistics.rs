//! What a task file's `[statistics]` may say, and what a client makes of a plan.

use std::time::Duration;

use covey_shared::CohortId;
use covey_shared::statistics::{StatisticsPlan, StatisticsQuery, Strings};
use covey_shared::task::Task;
use covey_shared::wire::Reply;

const AGE: &str = "[statistics.fields.age]\noperators = [\"mean\"]\nrange = [0, 120]";
const NOISE: &str = "[privacy]\nepsilon = 1\n[statistics]\nmax_records = 5";

fn read(text: &str) -> Result<Task, String> {
    Task::from_toml(&format!("name = \"t\"\n{text}")).map_err(|error| error.to_string())
}

#[test]
fn a_fault_in_statistics_names_its_key() {
    let field = |keys: &str| format!("[statistics.fields.x]\n{keys}");
    let frequent = field("type = \"string\"\noperators = [\"frequent\"]");
    let product = field("operators = [\"product\"]\nrange = [0, 1]");
    let wide = "type = \"integer\"\noperators = [\"variance\"]\nrange = [0, 1e12]";
    let huge = "operators = [\"histogram\"]\nrange = [0, 1]\nbins = 100000\nlength = 100000";
    for (text, fault) in [
        ("[statistics]".into(), "`statistics` needs a table for each field"),
        (format!("model = \"m\"\n{AGE}"), "`model` does not apply"),
        (format!("{AGE}\n[train]\nepochs = 2"), "`train.epochs` does not apply"),
        (format!("{AGE}\n[evaluate]"), "`evaluate` does not apply"),
        (format!("{AGE}\nbin = 5"), "did you mean `statistics.fields.age.bins`?"),
        (format!("{AGE}\nbins = 5"), "`statistics.fields.age.bins` has no effect"),
        (format!("{AGE}\nby = \"city\""), "listed under [statistics.keys]"),
        (format!("{AGE}\n[statistics.keys]\ncity = [1, 1]"), "lists \"1\" twice"),
        (format!("[statistics]\nwindow = \"1500ms\"\n{AGE}"), "must be whole seconds"),
        (field("operators = [\"median\"]"), "expected one of `count`"),
        (field("operators = [\"sum\"]"), "x.range` is required"),
        (field("operators = [\"sum\"]\nrange = [nan, 1]"), "x.range` must be the least"),
        (field("operators = [\"sum\"]\nrange = [0, inf]"), "x.range` must lie between"),
        (field(wide), "needs a float"),
        (field(huge), "more than 100000 totals"),
        (format!("[privacy]\nepsilon = 1\n{AGE}"), "`statistics.max_records` is required"),
        (format!("{NOISE}\n{frequent}"), "the server sees every string"),
        (format!("{NOISE}\n{product}"), "must be above 0"),
    ] {
        let error = read(&text).unwrap_err();
        assert!(error.contains(fault), "{text}: {error}");
    }
}

#[test]
fn a_window_of_any_length_is_read_back_as_it_is_stored() {
    for seconds in (1..=366 * 86_400).step_by(99_991) {
        let task = read(&format!("[statistics]\nwindow = \"{seconds}s\"\n{AGE}")).unwrap();
        assert_eq!(
            serde_json::from_str::<Task>(&serde_json::to_string(&task).unwrap()).unwrap(),
            task
        );
    }
}

#[test]
fn the_largest_records_of_a_client_just_fit_the_clipping_norm() {
    let operators = "operators = [\"variance\", \"product\", \"quantiles\"]";
    let task =
        read(&format!("{NOISE}\n[statistics.fields.x]\n{operators}\nrange = [1, 9]\nlength = 3"));
    let query = StatisticsQuery::of(&task.unwrap().statistics.unwrap());
    let [measure] = &query.measures[..] else { panic!("it has one field") };
    // Five records of nines: count, sum, squares, logarithm and one bin, in each of three elements.
    let steps = (9.0 - 5.0) / measure.step;
    let terms = [1.0, steps, steps * steps, 3f64.ln() * 2f64.powi(40), 1.0];
    let scaled =
        terms.iter().zip(&measure.parts).map(|(term, part)| (5.0 * term * part.scale).powi(2));
    let norm = (3.0 * scaled.sum::<f64>()).sqrt();
    assert!((1.0 - 1e-9..1.0 + 1e-12).contains(&norm), "{norm}");
}

#[test]
fn keys_bind_all_of_a_plan_and_its_capacity_has_a_limit() {
    let strings = Strings { capacity: 10, bytes: 8 };
    let plan = StatisticsPlan {
        window: 7,
        query: "{}".into(),
        strings,
        heartbeat: Duration::from_secs(1),
        privacy: None,
        sizes: None,
        helper: None,
    };
    let sent =
        |plan: &StatisticsPlan| Reply::decode(&Reply::Survey(Box::new(plan.clone())).encode());
    assert_eq!(sent(&plan), Ok(Reply::Survey(Box::new(plan.clone()))));
    for other in [
        StatisticsPlan { window: 8, ..plan.clone() },
        StatisticsPlan { query: "[]".into(), ..plan.clone() },
        StatisticsPlan { strings: Strings { bytes: 9, ..strings }, ..plan.clone() },
    ] {
        assert_ne!(other.binding("t", None), plan.binding("t", None));
    }
    assert!(
        sent(&StatisticsPlan { strings: Strings { capacity: u32::MAX, bytes: 8 }, ..plan })
            .is_err()
    );
    assert!(Strings::default().table(CohortId([0; 16])).is_none());
}
