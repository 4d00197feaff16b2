//! Gives every flag an environment variable: `--data-dir` is also `COVEY_DATA_DIR`.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

/// It has no flag, which would show the token in the list of processes.
pub const TOKEN_VARIABLE: &str = "COVEY_ADMIN_TOKEN";

/// The secret in a variable, unless that is empty.
pub fn token(variable: &str) -> Option<String> {
    let token = std::env::var(variable).ok()?;
    Some(token.trim().to_string()).filter(|token| !token.is_empty())
}

pub fn with_variables(command: Command) -> Command {
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

fn with_variable(flag: Arg) -> Arg {
    let Some(name) = flag.get_long() else { return flag };
    // Scripts commonly have a COVEY_VERSION that names the release.
    let name = if name == "version" { "model-version" } else { name };
    let name: &str = format!("COVEY_{}", name.to_uppercase().replace('-', "_")).leak();
    // Compose files and shells give an empty variable where they mean none.
    if std::env::var_os(name).is_some_and(|value| value.is_empty()) {
        return flag.env(None);
    }
    // Secrets and database URLs are among the values, so --help shows none.
    let flag = flag.env(name).hide_env_values(true);
    match flag.get_action() {
        ArgAction::SetTrue => flag.value_parser(BoolishValueParser::new()),
        _ => flag,
    }
}
