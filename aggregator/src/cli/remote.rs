//! Which running server `covey task`, `covey model` and `covey table` call.

use anyhow::{Context, Result};

use super::environment::TOKEN_VARIABLE;
use crate::admin::Admin;

#[derive(clap::Args)]
pub struct Remote {
    /// The aggregator's URL. The admin token is read from COVEY_ADMIN_TOKEN
    #[arg(long, global = true, value_name = "URL", default_value = "http://127.0.0.1:8470")]
    server: String,
}

impl Remote {
    pub fn admin(&self) -> Result<Admin> {
        let token = std::env::var(TOKEN_VARIABLE).ok().with_context(|| {
            format!("set {TOKEN_VARIABLE} to the server's admin token, which `covey serve` says where to find")
        })?;
        Ok(Admin::new(&self.server, &token, None)?)
    }
}
