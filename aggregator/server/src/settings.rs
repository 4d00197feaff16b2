//! Compares a task's settings before and after a change: what differs, whether the model's inputs
//! and outputs still mean the same, and whether users are protected less.

use std::collections::BTreeSet;

use covey_shared::data::Data;
use covey_shared::privacy::{DpGuarantee, Mechanism};
use covey_shared::task::{Calibration, Task};
use covey_shared::weights::Shape;
use covey_shared::{Code, Refusal, abridged};
use serde_json::{Value, json};

/// Keys of `[data]` that say how to read a file or which rows count, and not what a value means.
/// `unlisted = "other"` adds a category, which only another model has room for.
const OF_READING: [&str; 6] = ["delimiter", "decimal", "encoding", "missing", "unlisted", "weight"];
/// Stating one of these for the first time only writes down what was left to the clients.
const LEFT_OPEN: [&str; 4] = ["features", "classes", "fill", "schema"];

/// The noise for an epsilon is found by a search, which is exact to this factor.
const SEARCH_ERROR: f64 = 1.0 + 1e-5;
/// The cost of the same noise moves by about this much with the encoding and the cohorts' sizes.
const ROUNDING_ERROR: f64 = 1.01;

/// One key whose value differs. A key that is absent has null.
struct Difference {
    key: String,
    old: Value,
    new: Value,
}

fn differences(key: &str, old: &Value, new: &Value) -> Vec<Difference> {
    if old == new {
        return Vec::new();
    }
    let tables = [old, new].into_iter().filter_map(Value::as_object);
    let names: BTreeSet<&String> = tables.flat_map(|table| table.keys()).collect();
    if names.is_empty() || [old, new].iter().any(|side| !side.is_object() && !side.is_null()) {
        return vec![Difference { key: key.into(), old: old.clone(), new: new.clone() }];
    }
    let dot = if key.is_empty() { "" } else { "." };
    let within = |name: &String| differences(&format!("{key}{dot}{name}"), &old[name], &new[name]);
    names.into_iter().flat_map(within).collect()
}

/// Leaves a line in the log for each key that has changed.
pub fn log_changes(old: &Task, new: &Task) {
    let task = &new.name;
    for Difference { key, old, new } in differences("", &json!(old), &json!(new)) {
        let [old, new] = [old, new].map(|value| abridged(value.to_string()));
        tracing::info!(task, key = abridged(key), %old, %new, "changed a setting");
    }
}

/// The first key of `[data]` by which weights that were trained with `old` would be misread with
/// `new`. A key that a later release adds counts until it is listed above.
pub fn change_of_meaning(old: &Data, new: &Data) -> Option<String> {
    // Without classes a label was its own index, and it must stay there.
    let is_moved = |(index, name): (usize, &String)| {
        name.trim().parse::<f64>().is_ok_and(|number| number != index as f64)
    };
    if old.classes.is_none() && new.classes.iter().flatten().enumerate().any(is_moved) {
        return Some("data.classes".into());
    }
    let [old, new] = [old, new].map(|data| {
        let mut keys = json!(data);
        keys["label"] =
            json!(data.label.as_ref().map_or(&["label".into()][..], |own| own.as_slice()));
        keys
    });
    let matters = |Difference { key, old, .. }: &Difference| {
        let table = key.split('.').next().unwrap_or_default();
        !(OF_READING.contains(&table) || old.is_null() && LEFT_OPEN.contains(&table))
    };
    differences("", &old, &new).into_iter().find(matters).map(|found| format!("data.{}", found.key))
}

/// Whether a change may protect a task's users less than they have been.
#[derive(
    Clone, Copy, Default, clap::Args, serde::Serialize, serde::Deserialize, utoipa::IntoParams,
)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Weakening {
    /// Accept settings that give a task's users less privacy than they have had
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_weaker_privacy: bool,
}

impl Weakening {
    /// Takes each task with the shape of its model. Gives a warning if privacy gets weaker.
    pub fn check(
        self,
        old: (&Task, &Shape),
        new: (&Task, &Shape),
    ) -> Result<Option<String>, Refusal> {
        let Some(how) = weakening(old, new) else { return Ok(None) };
        let what = format!("this weakens the privacy of task {:?}: {how}", new.0.name);
        if self.allow_weaker_privacy {
            return Ok(Some(what));
        }
        Err(Code::Conflict.because(format!(
            "{what}. If you mean that, give --allow-weaker-privacy, or to the API \
             `?allow_weaker_privacy=true`"
        )))
    }
}

fn guarantee((task, shape): (&Task, &Shape)) -> Option<DpGuarantee> {
    let calibration = Calibration::of(task, shape).expect("the task has passed its checks");
    calibration.map(Calibration::guarantee)
}

fn weakening(old: (&Task, &Shape), new: (&Task, &Shape)) -> Option<String> {
    let is_remote = |task: &Task| task.helper.as_ref().map(|helper| helper.remote().is_some());
    let (was, is) = (is_remote(old.0), is_remote(new.0));
    let embeds = (is == Some(false) && was != is)
        .then(|| "with the helper inside it, the server could read each upload".to_owned());
    let Some(before) = guarantee(old) else { return embeds.filter(|_| was.is_some()) };
    let Some(after) = guarantee(new) else {
        return Some("it has had `[privacy]`, and its sums would have no noise".into());
    };
    let (old, new) = (old.0, new.0);
    let noise = |task: &Task| task.privacy.map(|own| (own.epsilon, own.noise_multiplier));
    let slack = if noise(old) == noise(new) { ROUNDING_ERROR } else { SEARCH_ERROR };
    let is_shared = before.mechanism == Mechanism::Distributed;
    let rises = |key: &str, from: f64, to: f64| {
        (to > from).then(|| format!("`{key}` would rise from {from} to {to}"))
    };
    let ways = [
        embeds,
        (was == Some(true) && is.is_none()).then(|| {
            "without the helper, epsilon would not hold if the server invented clients".into()
        }),
        (is_shared && after.mechanism == Mechanism::Central)
            .then(|| "the server would see each sum before it has noise".into()),
        rises("privacy.delta", before.delta, after.delta),
        rises(
            "privacy.max_participations",
            before.max_participations.into(),
            after.max_participations.into(),
        ),
        (after.cost > before.cost * slack).then(|| {
            let [from, to] = [before, after].map(DpGuarantee::epsilon);
            format!("a round would have less noise, and epsilon would go from {from:.3} to {to:.3}")
        }),
        (is_shared && new.secure.max_collusion < old.secure.max_collusion).then(|| {
            "with a lower `secure.max_collusion`, each client would add less noise".into()
        }),
    ];
    let ways = Vec::from_iter(ways.into_iter().flatten());
    (!ways.is_empty()).then(|| ways.join("; "))
}
