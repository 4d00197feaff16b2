//! Gives every flag an environment variable: `--data-dir` is also `COVEY_DATA_DIR`.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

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

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn count_flags(command: &Command) -> usize {
        let flags: Vec<_> = command.get_arguments().filter(|arg| !arg.is_positional()).collect();
        for flag in &flags {
            let place = format!("{} of `{}`", flag.get_id(), command.get_name());
            let variable = flag.get_env().unwrap_or_else(|| panic!("{place} has no variable"));
            assert_ne!(variable, "COVEY_VERSION");
            let words = variable.to_str().unwrap().strip_prefix("COVEY_").unwrap();
            let words = words.replace("MODEL_VERSION", "VERSION");
            assert_eq!(Some(&*words.to_lowercase().replace('_', "-")), flag.get_long(), "{place}");
            assert!(flag.is_hide_env_values_set(), "{place}");
        }
        flags.len() + command.get_subcommands().map(count_flags).sum::<usize>()
    }

    #[test]
    fn every_flag_of_every_command_has_a_variable_whose_value_help_hides() {
        let command = with_variables(crate::cli::Cli::command());
        assert!(count_flags(&command) > 30);
        command.debug_assert();
    }
}
