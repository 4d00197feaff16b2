//! Starts `covey` again as a child process, however this one was started.

use std::ffi::OsString;
use std::process::Command;
use std::sync::OnceLock;

static INTERPRETER: OnceLock<(OsString, Vec<OsString>)> = OnceLock::new();

/// Says that this process is an interpreter, and which arguments make it run `covey`.
pub fn started_by(interpreter: OsString, args: Vec<OsString>) {
    INTERPRETER.get_or_init(|| (interpreter, args));
}

pub(crate) fn again() -> std::io::Result<Command> {
    let Some((interpreter, args)) = INTERPRETER.get() else {
        return Ok(Command::new(std::env::current_exe()?));
    };
    let mut command = Command::new(interpreter);
    command.args(args);
    Ok(command)
}
