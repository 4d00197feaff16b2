//! What `covey check` says of how a task's inputs are summed: in cohorts, or in batches with a helper.

use covey_shared::task::{Period, Task};
use serde::Serialize;

use crate::output::{printable, word};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Sums {
    /// The figures are those of a full cohort.
    Cohorts { cohorts: u32, clients: u32, neighbours: u32, threshold: u32, min_survivors: u32 },
    Batches {
        /// Its URL, or "embedded".
        helper: String,
        clients: u32,
        min_reports: u32,
        max_reports: u32,
        expiry: Period,
    },
}

const EMBEDDED: &str = "embedded";

impl Sums {
    pub fn of(task: &Task) -> Self {
        let (round, (_, largest)) = (&task.round, task.largest_sum());
        if let Some(helper) = &task.helper {
            return Self::Batches {
                helper: helper.url.as_deref().unwrap_or(EMBEDDED).into(),
                clients: round.clients,
                min_reports: round.min_clients,
                max_reports: largest,
                expiry: Period(helper.expiry),
            };
        }
        let sizing = task.sizing(largest).expect("a valid task has a graph for each size");
        Self::Cohorts {
            cohorts: round.clients.div_ceil(largest),
            clients: largest,
            neighbours: sizing.neighbours(),
            threshold: sizing.threshold(),
            min_survivors: sizing.min_survivors(),
        }
    }

    pub fn to_text(&self, has_rounds: bool) -> String {
        match self {
            Self::Cohorts { cohorts, clients, neighbours, threshold, min_survivors } => {
                let each = if has_rounds { format!("; {cohorts} a round") } else { String::new() };
                let plural = if *neighbours == 1 { "" } else { "s" };
                format!(
                    "Cohort      {clients} clients, of which {min_survivors} must finish{each}\n\
                     Masking     {neighbours} neighbour{plural} each, threshold {threshold}"
                )
            }
            Self::Batches { helper, clients, min_reports, max_reports, expiry } => {
                let helper = match helper.as_str() {
                    EMBEDDED => {
                        "inside the server, whose operator could read each upload; `helper.url` \
                                 names one that another party runs"
                            .into()
                    }
                    url => printable(url),
                };
                let fewer = match min_reports < clients {
                    true => format!(", or {min_reports} at the deadline"),
                    false => String::new(),
                };
                format!(
                    "Helper      {helper}\n\
                     Batch       {clients} reports{fewer}, with room for {max_reports}; it expires after {}",
                    word(expiry)
                )
            }
        }
    }
}
