//! Reads `covey.Policy`, and spells the cure for a refusal in Python.

use covey_client::Error;
use covey_shared::policy::{PolicyOptions, Shortfall};
use covey_shared::secagg::Fraction;
use pyo3::prelude::*;

/// Python has checked the values.
#[derive(FromPyObject)]
pub struct Policy {
    max_epsilon: Option<f64>,
    max_delta: Option<f64>,
    min_clients: Option<u32>,
    min_collusion: Option<f64>,
    allow_exact: bool,
    allow_central: bool,
    allow_http: bool,
    allow_strings: bool,
}

impl Policy {
    pub fn pinning(self, helpers: &[String]) -> Result<PolicyOptions, Error> {
        let invalid = |error| Error::InvalidOptions(format!("`helper` is {error}"));
        let helpers = helpers.iter().map(|key| key.parse().map_err(invalid));
        Ok(PolicyOptions {
            helpers: helpers.collect::<Result<_, _>>()?,
            min_clients: self.min_clients,
            min_collusion: self.min_collusion.and_then(Fraction::new),
            max_epsilon: self.max_epsilon,
            max_delta: self.max_delta,
            allow_exact: self.allow_exact,
            allow_central: self.allow_central,
            allow_http: self.allow_http,
            allow_strings: self.allow_strings,
            ..PolicyOptions::default()
        })
    }
}

/// The keys are a page's in snake case.
pub fn consent(shortfall: &Shortfall) -> String {
    let snake = |letter: char| match letter.is_ascii_uppercase() {
        true => format!("_{}", letter.to_ascii_lowercase()),
        false => letter.into(),
    };
    let (mut arguments, mut keys) = (Vec::new(), Vec::new());
    for (key, value) in &shortfall.policy {
        let value = match value.as_str() {
            "true" => "True",
            "undefined" => "None",
            number => number,
        };
        let pair = format!("{}={value}", String::from_iter(key.chars().map(snake)));
        match *key {
            "allowTables" => return "a page or `covey join`, since Python has no tables".into(),
            "helper" => arguments.push(pair),
            _ => keys.push(pair),
        }
    }
    if !keys.is_empty() {
        arguments.push(format!("policy=covey.Policy({})", keys.join(", ")));
    }
    format!("covey.connect(url, {})", arguments.join(", "))
}
