//! What `--piped` adds for `covey.simulate`, which runs the command as its child.
//!
//! Beside the records, standard output has three kinds of line. First comes `{"rounds", "folder"}`,
//! with the folder that a kill would leave. Last comes `{"state_dict": N}`, and N bytes of safetensors
//! follow it. Or else `{"error", "code"}` ends the output.

use std::io::{Read, Write};
use std::path::Path;

use anyhow::Result;
use covey_shared::task::Task;
use serde_json::json;
use tokio::sync::oneshot;

use crate::output::Output;

/// A call returns nothing until it has ended, so it must end.
const USUAL_ROUNDS: u32 = 10;

pub fn limit_rounds(task: &mut Task) {
    let runs_out_of_visitors = task.helper.is_some() && task.privacy.is_some();
    if task.rounds.is_none() && !runs_out_of_visitors {
        tracing::warn!("neither the call nor the task gives `rounds`, so this runs {USUAL_ROUNDS}");
        task.rounds = Some(USUAL_ROUNDS);
    }
}

pub fn print_start(task: &Task, folder: &Path) -> Result<()> {
    Output::JSON.print(&json!({ "rounds": task.rounds, "folder": folder.to_str() }), String::new)
}

pub fn print_state_dict(file: &[u8]) -> Result<()> {
    Output::JSON.print(&json!({ "state_dict": file.len() }), String::new)?;
    let mut out = std::io::stdout();
    out.write_all(file)?;
    Ok(out.flush()?)
}

pub fn print_error(error: &anyhow::Error) {
    let code = error.chain().find_map(|cause| {
        let of_engine = cause.downcast_ref::<covey_engine::Error>().cloned();
        (cause.downcast_ref().map(covey_client::Error::code))
            .or(cause.downcast_ref().map(covey_model::Error::code))
            .or(of_engine.map(|error| covey_model::Error::from(error).code()))
    });
    let message = covey_shared::abridged(format!("{error:#}"));
    let line = json!({ "error": message, "code": code.unwrap_or("invalid-options") });
    // A parent that has gone needs no answer.
    _ = Output::JSON.print(&line, String::new);
}

/// Returns when the parent writes to standard input, or has died.
pub async fn told_to_stop() {
    let (tell, told) = oneshot::channel();
    // The runtime would wait for a read on one of its own threads.
    std::thread::spawn(move || tell.send(std::io::stdin().read(&mut [0])));
    _ = told.await;
}
