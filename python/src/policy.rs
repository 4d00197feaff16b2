//! Reads `covey.Policy`.

use covey_client::Error;
use covey_shared::policy::PolicyOptions;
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
