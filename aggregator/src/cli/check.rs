//! `covey check`.

use std::path::PathBuf;

use anyhow::Result;
use covey_shared::CohortId;
use covey_shared::encoding::Scale;
use covey_shared::task::Task;
use indicatif::{DecimalBytes, HumanCount};
use serde::Serialize;

use super::Output;
use crate::store::shape_of;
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
    trained: Vec<Tensor<'a>>,
    statistics: Vec<Tensor<'a>>,
    frozen: Vec<Tensor<'a>>,
    warnings: Vec<String>,
    cohorts: u32,
    clients: u32,
    neighbours: u32,
    threshold: u32,
    min_survivors: u32,
    upload_bytes: usize,
    wide_upload_bytes: usize,
    download_bytes: usize,
    graph_bytes: usize,
    task: &'a Task,
}

#[derive(Serialize)]
struct Tensor<'a> {
    name: &'a str,
    shape: &'a [usize],
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let file @ TaskFile { task, graph } = &TaskFile::read(&args.task)?;
    let sizing =
        task.sizing(task.round.largest_cohort()).expect("a valid task has a graph for each size");
    let shape = shape_of(graph);
    let upload_bytes = |scale: Scale| {
        let encoding =
            scale.encoding(&shape, task.compression, CohortId([0; 16]), sizing.clients());
        encoding.layout().upload_bytes()
    };
    let listed = |statistic| {
        let parameters = graph.parameters().iter().filter(|each| each.statistic == statistic);
        parameters.map(|each| Tensor { name: &each.name, shape: &each.shape }).collect()
    };
    let frozen = graph.frozen();
    let report = Report {
        name: &task.name,
        parameters: graph.parameter_count(),
        trained: listed(false),
        statistics: listed(true),
        frozen: frozen.iter().map(|(name, shape)| Tensor { name, shape }).collect(),
        warnings: file.warnings(),
        cohorts: task.round.clients.div_ceil(sizing.clients()),
        clients: sizing.clients(),
        neighbours: sizing.neighbours(),
        threshold: sizing.threshold(),
        min_survivors: sizing.min_survivors(),
        upload_bytes: upload_bytes(Scale::SETTLED),
        wide_upload_bytes: upload_bytes(Scale::FIRST),
        download_bytes: match task.compression.download_bits {
            32 => size_of_val(graph.initial_weights()),
            bits => shape.quantize(graph.initial_weights(), bits).len(),
        },
        graph_bytes: graph.skeleton().len(),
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
        for (title, tensors) in [
            ("Trained", &self.trained),
            ("Averaged statistics", &self.statistics),
            ("Frozen", &self.frozen),
        ] {
            lines.extend(tensors.first().map(|_| format!("  {title}")));
            lines.extend(tensors.iter().map(|each| format!("    {} {:?}", each.name, each.shape)));
        }
        lines.extend([
            format!(
                "Cohort      {} clients, of which {} must finish; {} a round",
                self.clients, self.min_survivors, self.cohorts
            ),
            format!(
                "Masking     {} neighbours each, threshold {}",
                self.neighbours, self.threshold
            ),
            format!(
                "Download    {} once, and {} a round",
                bytes(self.graph_bytes),
                bytes(self.download_bytes)
            ),
            format!(
                "Upload      {} a round; {} while the scale is being found",
                bytes(self.upload_bytes),
                bytes(self.wide_upload_bytes)
            ),
        ]);
        lines.extend(self.warnings.iter().map(|warning| format!("\nWarning: {warning}")));
        lines.join("\n")
    }
}
