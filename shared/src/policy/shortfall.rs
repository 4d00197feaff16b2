//! Why a policy refuses a task, and the two cures: a stronger task, or a weaker policy.

use super::{MAX_EPSILON, Offer};
use crate::secagg::MAX_CLIENTS;
use crate::secagg::client::{Hundredths, Policy, Violation};

/// Whoever is about to accept a sum of two is told this.
pub const SUM_OF_TWO: &str = "in a sum of two, each client learns the other's update";

#[derive(Debug, Default)]
pub struct Shortfall {
    pub causes: Vec<String>,
    /// Lines of TOML with which the task would meet the policy.
    pub task: Vec<String>,
    /// The keys and values with which a policy would accept the task.
    pub policy: Vec<(&'static str, String)>,
}

/// In [`Shortfall::policy`], the value of a key that must be left out.
const UNSET: &str = "undefined";
/// The one key there that is an option of `connect` itself.
const HELPER: &str = "helper";
const MIN_CLIENTS: &str = "minClients";

impl Shortfall {
    /// `None` if none of the violations is one of policy.
    pub fn new(violations: &[Violation], offer: Offer, policy: &Policy) -> Option<Self> {
        let mut this = Self::default();
        for violation in violations {
            if this.add_cures(violation, offer, policy).is_some() {
                this.causes.push(violation.to_string());
            }
        }
        if this.policy.iter().any(|(key, value)| *key == MIN_CLIENTS && value == "2") {
            this.causes.push(SUM_OF_TWO.into());
        }
        (!this.causes.is_empty()).then_some(this)
    }

    fn add_cures(&mut self, violation: &Violation, offer: Offer, policy: &Policy) -> Option<()> {
        let allow = |key| (key, "true".to_owned());
        match *violation {
            Violation::NoNoise => {
                if offer.helper.is_none() && policy.helpers.is_empty() {
                    self.task
                        .push("# Where few clients are online at once, also add [helper].".into());
                }
                self.add_noise(offer, policy);
                self.policy.push(allow("allowExact"));
                if policy.privacy.is_some_and(|dp_policy| dp_policy.is_stated) {
                    self.policy.push(("maxEpsilon", UNSET.into()));
                }
            }
            Violation::OtherHelper => {
                self.add_helper("which the client pins");
                self.policy.push((HELPER, UNSET.into()));
            }
            Violation::CentralNoise | Violation::UnpinnedHelper => {
                if offer.helper.is_some() {
                    self.add_helper("pin it: connect(url, { helper: \"KEY\" }), or --helper KEY");
                } else {
                    self.add_noise(offer, policy);
                    self.task.push("mechanism = \"distributed\"".into());
                }
                self.policy.push(allow("allowCentral"));
                let excess = policy.privacy?.check_epsilon(offer.privacy?);
                if let Err(Violation::LittleNoise { hundredths }) = excess {
                    self.policy.push(("maxEpsilon", Hundredths(hundredths).to_string()));
                }
            }
            Violation::LittleNoise { hundredths } => {
                // A task whose own epsilon would do has reckoned with less collusion.
                match policy.privacy?.check(offer.privacy) {
                    Ok(()) if offer.helper.is_none() => self.add_collusion(policy),
                    _ => self.add_noise(offer, policy),
                }
                self.policy.push(("maxEpsilon", Hundredths(hundredths).to_string()));
            }
            Violation::SmallCohort { clients, wanted } => {
                self.add_clients(offer, wanted);
                let fewest = offer.sizes.map_or(clients, |sizes| offer.survivors(sizes.least));
                self.policy.push((MIN_CLIENTS, fewest.min(clients).to_string()));
            }
            Violation::WeakThreshold => {
                self.add_collusion(policy);
                self.policy.push(("minCollusion", "0".into()));
            }
            Violation::SparseTables => {
                self.task.push("# no [tables]: a small table trains as a dense parameter".into());
                self.policy.push(allow("allowTables"));
            }
            Violation::Strings => {
                self.task.push("# no field with the operator \"frequent\"".into());
                self.policy.push(allow("allowStrings"));
            }
            _ => return None,
        }
        Some(())
    }

    fn add_noise(&mut self, offer: Offer, policy: &Policy) {
        if offer.is_report && offer.privacy.is_none() {
            self.task.push("[statistics]\nmax_records = 1 # the most that a client has".into());
        }
        let most = policy.privacy.map_or(MAX_EPSILON, |dp_policy| dp_policy.max_epsilon);
        let epsilon = Hundredths(((most * 100.0) as u64).max(1));
        self.task.push(format!("[privacy]\nepsilon = {epsilon}"));
        if offer.helper.is_some() && offer.privacy.is_none() {
            self.task.push("mechanism = \"helper\"".into());
        }
        // The default of `privacy.delta`.
        let delta = offer.privacy.map_or(1e-6, |guarantee| guarantee.delta);
        if let Some(dp_policy) = policy.privacy.filter(|dp_policy| dp_policy.max_delta < delta) {
            self.task.push(format!("delta = 1e-{}", (-dp_policy.max_delta.log10()).ceil() as u32));
        }
    }

    fn add_helper(&mut self, comment: &str) {
        let url = "url = \"https://…\" # a `covey helper` that another party runs";
        self.task.push(format!("[helper]\n{url}\nkey = \"KEY\" # {comment}"));
    }

    fn add_collusion(&mut self, policy: &Policy) {
        let share = Hundredths(policy.min_collusion.ceil_of(100).into());
        let lines = format!("[secure]\nmax_collusion = {share}");
        self.task.extend((!self.task.contains(&lines)).then_some(lines));
    }

    fn add_clients(&mut self, offer: Offer, wanted: u32) {
        let enough = (wanted..=MAX_CLIENTS).find(|&clients| offer.survivors(clients) >= wanted);
        let enough = enough.unwrap_or(wanted);
        let table = if offer.is_evaluation { "evaluate" } else { "round" };
        self.task.push(format!("[{table}]\nmin_clients = {enough}"));
        if offer.sizes.is_none_or(|sizes| sizes.most < enough) {
            let sum = if offer.helper.is_some() { "batch" } else { "cohort" };
            self.task.push(format!("clients = {enough} # or more, in each {sum}"));
        }
    }

    /// The cure in a page or in Node.
    pub fn page_line(&self) -> String {
        let (mut options, mut keys) = (Vec::new(), Vec::new());
        for (key, value) in &self.policy {
            if *key == HELPER { &mut options } else { &mut keys }.push(format!("{key}: {value}"));
        }
        if !keys.is_empty() {
            options.push(format!("policy: {{ {} }}", keys.join(", ")));
        }
        format!("connect(url, {{ {} }})", options.join(", "))
    }

    /// The cure for `covey join`, whose flags are the keys in kebab case.
    pub fn flags(&self) -> String {
        let kebab = |letter: char| match letter.is_ascii_uppercase() {
            true => format!("-{}", letter.to_ascii_lowercase()),
            false => letter.into(),
        };
        let flags = self.policy.iter().map(|(key, value)| {
            let name: String = key.chars().map(kebab).collect();
            match value.as_str() {
                "true" => format!("--{name}"),
                UNSET => format!("(without --{name})"),
                value => format!("--{name} {value}"),
            }
        });
        Vec::from_iter(flags).join(" ")
    }

    /// The causes and both cures. `consent` is [`Self::page_line`] or [`Self::flags`].
    pub fn explain(&self, consent: &str) -> String {
        format!(
            "{}.\nEither change the task:\n    {}\nor accept it as it is, with:\n    {consent}",
            self.causes.join("; "),
            self.task.join("\n").replace('\n', "\n    "),
        )
    }
}
