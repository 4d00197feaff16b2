//! What a task allows, but its author probably did not mean or should know.

use covey_engine::Graph;
use covey_shared::encoding::Compression;
use covey_shared::policy::SUM_OF_TWO;
use covey_shared::privacy::Mechanism;
use covey_shared::secagg::Fraction;
use covey_shared::secagg::client::Policy;
use covey_shared::task::{Calibration, Field, Operator, Round, ServerOptimizer, Task, USUAL_BATCH};
use covey_shared::weights::Shape;

/// With fewer clients, two totals of their examples and steps can be solved for each one's.
const FEWEST_WITH_STEPS: u32 = 10;
/// An adaptive optimizer moves each weight by up to about its rate.
const WILD_RATE: f64 = 0.5;

pub fn of_model(task: &Task, graph: &Graph, shape: &Shape) -> Vec<String> {
    let mut warnings = graph.warnings().to_vec();
    warnings.extend(of_sums(task));
    warnings.extend((!task.has_graph()).then(|| of_no_graph(task, graph)).into_iter().flatten());
    let calibration = Calibration::of(task, shape).ok().flatten();
    warnings.extend(calibration.and_then(|noise| drowned(task, noise, shape)));
    let Task { round, server, data, .. } = task;
    let is_adaptive =
        !matches!(server.optimizer, ServerOptimizer::FedAvg | ServerOptimizer::Momentum);
    warnings.extend(that_hold([
        (
            !task.tables.is_empty(),
            "with `[tables]` the server learns the keys that each cohort touched. A row that one \
             client touched is that client's update, which can hint at its local parameters and \
             link its rows, and cohorts that overlap can show whose it is. Clients take part only \
             with `policy.allowTables`",
        ),
        (
            !task.tables.is_empty() && server.keep_versions.is_none(),
            "each version keeps its own copy of the shards that it changed, which may be most of a \
             table; set `server.keep_versions`",
        ),
        (
            task.privacy.is_some_and(|privacy| privacy.delta * f64::from(round.clients) >= 1.0),
            "`privacy.delta` should be far below one over the number of clients",
        ),
        (
            task.train.normalize_steps && round.min_clients < FEWEST_WITH_STEPS,
            "with `train.normalize_steps`, a small cohort's totals can give away each client's \
             number of examples; raise `round.min_clients` to 10 or more",
        ),
        (
            is_adaptive && server.learning_rate >= WILD_RATE,
            "this `server.optimizer` moves each weight by up to about `server.learning_rate` in a \
             round; leave the rate out, or try 0.01",
        ),
        (
            task.rounds.is_some_and(|rounds| rounds < task.schedule.warmup),
            "the task ends before its `schedule.warmup` does",
        ),
        (
            data.label.is_some() && data.features.is_none() && data.inputs.is_empty(),
            "without `data.features`, columns are read in the order of each client's file",
        ),
    ]));
    warnings
}

fn of_no_graph(task: &Task, graph: &Graph) -> impl Iterator<Item = String> {
    let (round, usual) = (&task.round, Round::default());
    let is_unsized = (round.clients, round.min_clients) == (usual.clients, usual.min_clients);
    let Compression { bits, keep, download_bits } = task.compression;
    let is_inexact = task.privacy.is_some() || bits.is_some() || keep < 1.0 || download_bits < 32;
    that_hold([
        (
            is_unsized && task.helper.is_none(),
            "with fewer than 10 clients, each round waits for `round.deadline`; set `round.clients` \
             to the number of organizations",
        ),
        (
            is_inexact && !graph.knows_buffers(),
            "the model's file does not say which tensors are constants, so noise or compression will \
             change those too; list them in `train.freeze`, or write the file with `covey.export`",
        ),
    ])
}

pub fn of_statistics(task: &Task) -> Vec<String> {
    let mut warnings = Vec::from_iter(of_sums(task));
    let Some(statistics) = &task.statistics else { return warnings };
    let lists_any = |field: &Field| field.has(Operator::Frequent) && field.min_clients == Some(1);
    let participations = task.privacy.map_or(0, |privacy| privacy.max_participations);
    warnings.extend(that_hold([
        (
            statistics.strings().capacity > 0,
            "with \"frequent\" the server sees every string of a cohort, even one that a single \
             client has; clients take part only with `policy.allowStrings`",
        ),
        (
            statistics.public && statistics.fields.values().any(lists_any),
            "with `statistics.public`, any client can read a string that only one other has; leave \
             out the field's `min_clients`, or raise it",
        ),
        (
            statistics.window.is_none() && participations > 3,
            &format!(
                "a client counts once in a task without `statistics.window`, and epsilon is spread \
                 over {participations} participations; lower `privacy.max_participations`"
            ),
        ),
        (
            statistics.window.is_some() && participations == 1 && task.helper.is_some(),
            "a client counts in one window and in no later one, so the windows show only new \
             visitors; `privacy.max_participations = N` covers N windows, with more noise in each",
        ),
    ]));
    warnings
}

/// For new settings within a run.
pub(crate) fn of_change(old: &Task, new: &Task) -> impl Iterator<Item = String> {
    let key = |task: &Task| task.helper.as_ref().and_then(|helper| helper.key);
    let unpinned = match (key(old), key(new)) {
        (old, new) if old == new => None,
        (_, Some(_)) => {
            Some("pages take part only if the new `helper.key` is among those that they pin")
        }
        (_, None) => Some("pages that pin the helper's key will refuse this task"),
    };
    unpinned.map(String::from).into_iter().chain(jumped_rate(old, new))
}

fn jumped_rate(old: &Task, new: &Task) -> Option<String> {
    let (before, after) = old.schedule.rounds.zip(new.schedule.rounds)?;
    (old.schedule.decay == new.schedule.decay && before != after && old.rounds != new.rounds).then(|| {
        format!(
            "the learning rate now decays over {after} rounds, and jumps to where that puts it; \
             `schedule.rounds = {before}` keeps it as it was"
        )
    })
}

fn that_hold<const N: usize>(rules: [(bool, &str); N]) -> impl Iterator<Item = String> {
    rules.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into())
}

fn drowned(Task { round, .. }: &Task, noise: Calibration, shape: &Shape) -> Option<String> {
    if let Some(most) = noise.max_parameters(round.min_clients) {
        let key = if round.min_clients < round.clients { "min_clients" } else { "clients" };
        return (shape.len() as u64 > most).then(|| {
            format!(
                "the noise will slow learning: in rounds of {} it allows about {most} trained values, \
                 and the model has {}; raise `round.{key}`, train fewer values, or use a larger epsilon",
                round.min_clients,
                shape.len()
            )
        });
    }
    let drowns = |clients| Some(noise.noise_to_signal(clients)).filter(|&ratio| ratio >= 1.0);
    let (ratio, clients, when, cure) = match drowns(round.clients) {
        Some(ratio) => (
            ratio,
            round.clients,
            "",
            "use more clients in a cohort, fewer trained values, or a larger epsilon",
        ),
        None => (
            drowns(round.min_clients)?,
            round.min_clients,
            " of a round that ends at its deadline",
            "raise `round.min_clients`",
        ),
    };
    Some(format!(
        "the noise will drown the signal{when}: it is {ratio:.1} times as long as the updates of \
         {clients} clients can sum to; {cure}"
    ))
}

fn of_sums(task: &Task) -> impl Iterator<Item = String> {
    let has_two = task.round.min_clients.min(task.evaluation_sizes().least) == 2;
    let two = has_two.then(|| {
        format!(
            "{SUM_OF_TWO}; even with a local server, a client takes part in one only with \
             `minClients: 2`, `min_clients=2` or `--min-clients 2`"
        )
    });
    two.into_iter().chain(refused_sum(task))
}

fn refused_sum(task: &Task) -> Option<String> {
    let Some(helper) = &task.helper else { return weak_cohort(task) };
    let fewest = task.round.min_clients.min(task.evaluation_batch().least);
    (helper.remote().is_some() && fewest < USUAL_BATCH).then(|| {
        format!(
            "the helper refuses a batch of {fewest} reports unless it runs with `--min-reports \
             {fewest}` or less; its default is {USUAL_BATCH}"
        )
    })
}

fn weak_cohort(task: &Task) -> Option<String> {
    let usual = Policy::default().min_collusion;
    let own = Fraction::new(task.secure.max_collusion)?;
    let mut sizes = task.round.min_clients..=task.round.clients;
    let is_weak = |&clients: &u32| task.sizing(clients).is_some_and(|own| !own.withstands(usual));
    if let Some(clients) = sizes.clone().find(is_weak) {
        return Some(format!(
            "with this `secure.max_collusion`, clients refuse a cohort of {clients} unless the app \
             lowers their `policy`"
        ));
    }
    let is_shared = task.privacy.is_some_and(|privacy| privacy.mechanism == Mechanism::Distributed);
    (is_shared && sizes.any(|clients| own.ceil_of(clients) < usual.ceil_of(clients))).then(|| {
        "with this `secure.max_collusion`, clients work out a larger epsilon than the task's, \
         unless the app lowers their `policy.minCollusion`"
            .into()
    })
}
