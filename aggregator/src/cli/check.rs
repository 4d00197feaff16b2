//! `covey check`.

use std::path::PathBuf;

use anyhow::Result;
use covey_shared::encoding::Encoding;
use covey_shared::task::Task;
use covey_shared::vector::{Layout, Width};
use indicatif::{DecimalBytes, HumanCount};
use serde::Serialize;

use super::Output;
use crate::task_file::TaskFile;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "TASK.toml")]
    task: PathBuf,
}

/// The figures are those of a full cohort.
#[derive(Serialize)]
struct Report<'a> {
    name: &'a str,
    parameters: usize,
    trained: Vec<Trained<'a>>,
    clients: u32,
    neighbours: u32,
    threshold: u32,
    min_survivors: u32,
    upload_bytes: usize,
    wide_upload_bytes: usize,
    download_bytes: usize,
    task: &'a Task,
}

#[derive(Serialize)]
struct Trained<'a> {
    name: &'a str,
    shape: &'a [usize],
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let TaskFile { task, graph } = &TaskFile::read(&args.task)?;
    let sizing = task.sizing(task.round.clients).expect("a valid task has a graph for each size");
    let wide = Encoding::first(graph.parameter_count() as u32).layout();
    let report = Report {
        name: &task.name,
        parameters: graph.parameter_count(),
        trained: graph
            .parameters()
            .iter()
            .map(|each| Trained { name: &each.name, shape: &each.shape })
            .collect(),
        clients: sizing.clients(),
        neighbours: sizing.neighbours(),
        threshold: sizing.threshold(),
        min_survivors: sizing.min_survivors(),
        upload_bytes: Layout { width: Width::Bits32, ..wide }.bytes(),
        wide_upload_bytes: wide.bytes(),
        download_bytes: size_of_val(graph.initial_weights()),
        task,
    };
    output.print(&report, || report.to_text())
}

impl Report<'_> {
    fn to_text(&self) -> String {
        let bytes = |count: usize| DecimalBytes(count as u64);
        let mut lines = vec![
            format!("Task {} is valid.", self.name),
            format!("Parameters  {}", HumanCount(self.parameters as u64)),
        ];
        lines.extend(self.trained.iter().map(|each| format!("  {} {:?}", each.name, each.shape)));
        lines.extend([
            format!(
                "Cohort      {} clients, of which {} must finish",
                self.clients, self.min_survivors
            ),
            format!(
                "Masking     {} neighbours each, threshold {}",
                self.neighbours, self.threshold
            ),
            format!("Download    {} a round", bytes(self.download_bytes)),
            format!(
                "Upload      {} a round; {} while the scale is being found",
                bytes(self.upload_bytes),
                bytes(self.wide_upload_bytes)
            ),
        ]);
        lines.join("\n")
    }
}
