//! What `covey check` says a client will need when the server is not on its own machine.

use covey_shared::CohortId;
use covey_shared::batch::HelperKey;
use covey_shared::encoding::Scale;
use covey_shared::policy::{CohortSizes, Offer, PolicyOptions, Shortfall};
use covey_shared::secagg::client::Violation;
use covey_shared::task::{Calibration, Task};
use serde::Serialize;

use crate::consent::python_line;

/// For each kind of work that a task takes, why a client with the default policy would refuse it.
/// The client pins the helper's key, if the task has one.
#[derive(Serialize)]
#[serde(transparent)]
pub struct Elsewhere {
    needs: Vec<Needs>,
    #[serde(skip)]
    pinned: Option<HelperKey>,
    #[serde(skip)]
    has_graph: bool,
}

#[derive(Serialize)]
struct Needs {
    /// The method of the client.
    call: &'static str,
    causes: Vec<String>,
    task: String,
    /// In a task with no graph, `python` takes the place of this and of `flags`.
    page: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    python: Option<String>,
    /// `covey join` does not report.
    flags: Option<String>,
    #[serde(skip)]
    text: String,
}

impl Elsewhere {
    pub fn new(task: &Task, calibration: Option<Calibration>) -> Self {
        let offer = Offer {
            // An embedded helper gets its key when the server starts, and nobody pins it.
            helper: task.helper.as_ref().map(|helper| helper.key.unwrap_or(HelperKey([0; 33]))),
            privacy: calibration.map(Calibration::guarantee),
            is_report: task.statistics.is_some(),
            has_tables: !task.tables.is_empty(),
            has_strings: task.statistics.as_ref().is_some_and(|own| own.strings().capacity > 0),
            ..Offer::default()
        };
        let main = (if offer.is_report { "report" } else { "train" }, offer);
        let Offer { helper, privacy, .. } = offer;
        let scores =
            ("evaluate", Offer { is_evaluation: true, helper, privacy, ..Offer::default() });
        let calls = [main].into_iter().chain(task.evaluate.as_ref().map(|_| scores));
        let needs = calls.filter_map(|(call, offer)| {
            let sizes = match call {
                "train" => task.round_sizes(),
                _ => task.evaluation_sizes(),
            };
            // The cost is the same for any number of values, and the fewest will do.
            let calibration = match offer.privacy.filter(|_| offer.is_evaluation) {
                Some(guarantee) => Calibration::of_evaluation(task, guarantee, 1),
                None => calibration,
            };
            let shortfall = shortfall(task, offer, sizes, calibration)?;
            let has_graph = task.has_graph();
            let line = if has_graph { shortfall.page_line() } else { python_line(&shortfall) };
            Some(Needs {
                call,
                task: shortfall.task.join("\n"),
                flags: (has_graph && call != "report").then(|| shortfall.flags()),
                text: shortfall.explain(&line),
                page: has_graph.then(|| line.clone()),
                python: (!has_graph).then_some(line),
                causes: shortfall.causes,
            })
        });
        Self { needs: needs.collect(), pinned: pinned(task), has_graph: task.has_graph() }
    }

    pub fn to_text(&self) -> String {
        let title = "Elsewhere   A server that is not on the client's machine needs HTTPS";
        let pin = self.pinned.map(|key| {
            let lines = if self.has_graph {
                format!("connect(url, {{ helper: \"{key}\" }})\n    covey join --helper {key}")
            } else {
                format!("covey.connect(url, helper=\"{key}\")")
            };
            format!("\nClients there pin the helper, with:\n    {lines}")
        });
        if self.needs.is_empty() && pin.is_none() {
            return format!("{title}. Clients accept this task by default.");
        }
        let refusals = self.needs.iter().map(|Needs { call, text, flags, .. }| {
            let flags = flags.as_ref().map(|flags| format!("\n    covey join {flags}"));
            format!(
                "\nBy default `client.{call}` refuses there: {text}{}",
                flags.unwrap_or_default()
            )
        });
        format!(
            "{title}.{}",
            String::from_iter(pin.into_iter().chain(refusals)).replace('\n', "\n            ")
        )
    }
}

fn pinned(task: &Task) -> Option<HelperKey> {
    task.helper.as_ref()?.key
}

/// Puts every cohort that the task can seal to the client's own checks, so that a short round at
/// night is no surprise.
fn shortfall(
    task: &Task,
    offer: Offer,
    sizes: CohortSizes,
    calibration: Option<Calibration>,
) -> Option<Shortfall> {
    let helpers = Vec::from_iter(pinned(task));
    let policy = PolicyOptions { helpers, ..PolicyOptions::default() }.resolve(false);
    if task.helper.is_some() {
        let offer = Offer { sizes: Some(sizes), ..offer };
        return Shortfall::new(&policy.violations(offer), offer, &policy);
    }
    let cohorts = Vec::from_iter((sizes.least..=sizes.most).filter_map(|size| task.sizing(size)));
    let kept = cohorts.iter().filter_map(|&sizing| {
        let encoding = calibration?.encoding(Scale::FIRST, CohortId([0; 16]), sizing.clients());
        offer.privacy?.as_kept(encoding, sizing, policy.min_collusion)
    });
    let privacy = kept.chain(offer.privacy).max_by(|a, b| a.cost.total_cmp(&b.cost));
    let shortest = Some(CohortSizes { most: sizes.least, ..sizes });
    let mut violations = policy.violations(Offer { privacy, sizes: shortest, ..offer });
    let is_weak = cohorts.iter().any(|sizing| !sizing.withstands(policy.min_collusion));
    violations.extend(is_weak.then_some(Violation::WeakThreshold));
    Shortfall::new(&violations, Offer { sizes: Some(sizes), ..offer }, &policy)
}
