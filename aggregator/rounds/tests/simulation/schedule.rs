//! What a seed decides: the task, its devices, and how likely each kind of fault is.

use std::time::Duration;

use covey_client::DeviceState;
use covey_shared::encoding::Scale;
use covey_shared::task::Task;
use serde_json::json;

use crate::device::{Device, FAULTS, Work};
use crate::ledger::{DEADLINE, Ledger, STEP_TIMEOUT};
use crate::network::Network;
use crate::server::Server;
use crate::world::World;

/// One seed in this many has a cohort large enough for a sparse graph, which costs as much as fifty.
const SPARSE_GRAPH_EVERY: u64 = 500;
/// By then the last cohort has ended, its clients have heard so, and no timer is left.
const HORIZON: Duration = Duration::from_secs(1500);

/// The task, and the work of each of its devices.
fn random_task(seed: u64, world: &World) -> (Task, Vec<Work>) {
    let is_large = seed.is_multiple_of(SPARSE_GRAPH_EVERY);
    let kinds = ["train", "train", "train", "train", "train", "evaluate", "both", "report"];
    let kind = if is_large { "train" } else { world.pick(&kinds) };
    let (clients, cohorts) = if is_large {
        (world.pick(&[66, 70, 75, 79]), String::new())
    } else if kind == "train" && world.chance(0.25) {
        (world.pick(&[6, 7, 8]), format!("cohort_size = {}", world.pick(&[3, 4])))
    } else {
        (world.pick(&[3, 4, 4, 4, 4, 5, 5, 7]), String::new())
    };
    let some = |work| {
        // A device can count twice for a version or a window only if there is a second cohort.
        let second = if let Work::Train = work { 1 } else { clients };
        vec![work; clients + world.pick(&[0, 1, 2, second])]
    };
    let evaluates = Work::Evaluate(world.pick(&[None, None, Some(0)]));
    let devices = match kind {
        "train" => some(Work::Train),
        "evaluate" => some(evaluates),
        "both" => [some(Work::Train), some(evaluates)].concat(),
        _ => some(Work::Report),
    };

    let (step_timeout, deadline) = (STEP_TIMEOUT.as_secs(), DEADLINE.as_secs());
    let round = format!(
        "[round]\nstep_timeout = '{step_timeout}s'\ndeadline = '{deadline}s'\nclients = {clients}\n{cohorts}"
    );
    let text = if kind == "report" {
        let window = world.pick(&["", "window = '20s'", "window = '60s'"]);
        let (bins, last) = (devices.len(), devices.len() - 1);
        format!(
            "[statistics]\n{window}\n[statistics.fields.device]\ntype = 'integer'\n\
             range = [0, {last}]\nbins = {bins}\noperators = ['histogram']\n{round}"
        )
    } else {
        let (rounds, mode) = match world.pick(&[0, 1, 2, 2, 2, 2, 2, 2]) {
            0 => (3, "mode = 'async'\nmax_staleness = 1"),
            1 => (2, ""),
            _ => (1, ""),
        };
        let compression = if world.chance(0.3) { "bits = 11" } else { "" };
        format!(
            "model = 'm'\nrounds = {rounds}\n[evaluate]\nbins = 0\n[compression]\n{compression}\n\
             {round}\nmax_weight = 1\n{mode}"
        )
    };
    (Task::from_toml(&format!("name = 't'\n{text}")).unwrap(), devices)
}

/// Panics if the schedule breaks a rule.
pub fn simulate(seed: u64) -> Ledger {
    let world = World::new(seed);
    let (task, devices) = random_task(seed, &world);
    let has_windows = task.statistics.as_ref().is_some_and(|own| own.window.is_some());
    // One-hot updates fit this in 32 bits and in a narrow ring, with little rounding.
    let settled = json!({ "wide": false, "range": 1.0, "level": { "rms": 4.0, "clients": 100 } });
    let scale = world.pick(&[Scale::FIRST, serde_json::from_value(settled).unwrap()]);
    let (lanes, rate) = (devices.len(), world.pick(&[0.0, 0.01, 0.03, 0.1]));
    let server = Server::start(&world, task, lanes, scale, rate);
    let network = Network::new(world.clone(), server, rate);
    // One corrupt upload ends a cohort, so a large one would never be summed.
    let frailty = world.pick(&[0.0, 0.1, 0.2, 0.4]) * (8.0 / lanes as f64).min(1.0);
    let has_token = world.chance(0.5);

    for (index, work) in devices.into_iter().enumerate() {
        let (network, state) = (network.clone(), DeviceState::default());
        let device = Device { network, index, lanes, work, has_token, state };
        // Without tokens, only a page's lock keeps two tabs that train out of one round.
        let chance = if let Work::Train = work { 0.05 * f64::from(has_token) } else { 0.2 };
        if world.strikes(chance, "a second tab") {
            world.spawn(browse(device.clone(), None));
        }
        world.spawn(browse(device, world.chance(frailty).then(|| world.pick(&FAULTS))));
    }
    assert!(world.run(HORIZON) || has_windows, "the schedule does not end");
    let ledger = std::mem::take(&mut *world.ledger());
    ledger.close(rate == 0.0 && frailty == 0.0 && !has_windows);
    ledger
}

/// A device visits once, and may then reload the page.
async fn browse(device: Device, fault: Option<&'static str>) {
    let world = &device.network.world;
    world.sleep_up_to(STEP_TIMEOUT).await;
    device.visit(fault).await;
    let is_likely = fault.is_some() || matches!(device.work, Work::Report);
    if world.strikes(if is_likely { 0.6 } else { 0.1 }, "a reload") {
        world.sleep_up_to(world.pick(&[STEP_TIMEOUT / 5, STEP_TIMEOUT])).await;
        device.visit(None).await;
    }
}
