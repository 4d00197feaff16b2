//! `covey check`.

use std::path::PathBuf;

use anyhow::Result;
use covey_server::access::TokenArgs;
use covey_server::task_file::{Definition, TaskFile, shape_of, warnings};
use covey_shared::encoding::Scale;
use covey_shared::table::short_name;
use covey_shared::task::{Calibration, Task};
use covey_shared::{CohortId, ENCODING_REVISION};
use covey_store::empty_tables;
use indicatif::{DecimalBytes, HumanCount};
use serde::Serialize;

use super::policy::Elsewhere;
use super::privacy::Outlook;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "TASK.toml")]
    task: PathBuf,
    // They decide whom epsilon protects.
    #[command(flatten)]
    tokens: TokenArgs,
}

/// The figures are those of a full cohort.
#[derive(Serialize)]
struct Findings<'a> {
    name: &'a str,
    parameters: usize,
    trained: Vec<Tensor<'a>>,
    statistics: Vec<Tensor<'a>>,
    local: Vec<Tensor<'a>>,
    frozen: Vec<Tensor<'a>>,
    tables: Vec<Table>,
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
    #[serde(flatten)]
    privacy: Option<Outlook>,
    elsewhere: Elsewhere,
    task: &'a Task,
}

#[derive(Serialize)]
struct Tensor<'a> {
    name: &'a str,
    shape: &'a [usize],
}

#[derive(Serialize)]
struct Table {
    name: String,
    dim: usize,
    /// Those that hold its keys.
    inputs: Vec<String>,
    /// The distinct keys that a run's first uploads have room for.
    room: u32,
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let definition = Definition::read(&args.task)?;
    let has_tokens = args.tokens.load().await?.is_some();
    let TaskFile { task, graph, .. } = match &definition {
        Definition::Model(file) => &**file,
        Definition::Statistics(task) => return super::statistics::check(task, has_tokens, output),
    };
    let sizing =
        task.sizing(task.round.largest_cohort()).expect("a valid task has a graph for each size");
    let shape = shape_of(graph);
    let tables = graph.tables();
    let room = empty_tables(task, tables.iter().map(|table| table.dim)).map(|(_, room)| room);
    let upload_bytes = |scale: Scale| {
        let encoding = task.encoding(
            &shape,
            scale.with_capacity(room),
            CohortId([0; 16]),
            sizing.clients(),
            ENCODING_REVISION,
        );
        encoding.map(|encoding| encoding.layout().upload_bytes())
    };
    let listed = |statistic| {
        let parameters = graph.parameters().iter().filter(|each| each.statistic == statistic);
        parameters.map(|each| Tensor { name: &each.name, shape: &each.shape }).collect()
    };
    let on_device = graph.clone().with_local()?;
    let (mut frozen, local) =
        (on_device.frozen(), on_device.parameters().iter().filter(|each| each.local));
    frozen.retain(|(name, _)| tables.iter().all(|table| table.name != *name));
    let tables =
        tables.into_iter().zip(room.into_iter().flat_map(|room| room.keys)).map(|(table, room)| {
            let inputs = table.inputs.iter().map(|&at| graph.inputs()[at].name.clone()).collect();
            Table { name: short_name(&table.name).into(), dim: table.dim, inputs, room }
        });
    let calibration = Calibration::of(task, &shape)?;
    let report = Findings {
        name: &task.name,
        parameters: graph.parameter_count(),
        trained: listed(false),
        statistics: listed(true),
        local: local.map(|each| Tensor { name: &each.name, shape: &each.shape }).collect(),
        frozen: frozen.iter().map(|(name, shape)| Tensor { name, shape }).collect(),
        tables: tables.collect(),
        warnings: warnings::of_model(task, graph, &shape),
        cohorts: task.round.clients.div_ceil(sizing.clients()),
        clients: sizing.clients(),
        neighbours: sizing.neighbours(),
        threshold: sizing.threshold(),
        min_survivors: sizing.min_survivors(),
        upload_bytes: upload_bytes(Scale::SETTLED)?,
        wide_upload_bytes: upload_bytes(Scale::FIRST)?,
        download_bytes: match task.compression.download_bits {
            32 => size_of_val(graph.initial_weights()),
            bits => shape.quantize(graph.initial_weights(), bits).len(),
        },
        graph_bytes: graph.to_bytes().len(),
        privacy: calibration.map(|noise| Outlook::new(task, noise, has_tokens)),
        elsewhere: Elsewhere::new(task, calibration),
        task,
    };
    output.print(&report, || report.to_text())
}

impl Findings<'_> {
    fn to_text(&self) -> String {
        let bytes = |count: usize| DecimalBytes(count as u64);
        let mut lines = vec![
            format!("Task {} is valid.", self.name),
            format!("Parameters  {}", HumanCount(self.parameters as u64)),
        ];
        for (title, tensors) in [
            ("Trained", &self.trained),
            ("Averaged statistics", &self.statistics),
            ("Local to each device", &self.local),
            ("Frozen", &self.frozen),
        ] {
            lines.extend(tensors.first().map(|_| format!("  {title}")));
            lines.extend(tensors.iter().map(|each| format!("    {} {:?}", each.name, each.shape)));
        }
        lines.extend(self.tables.iter().map(|Table { name, dim, inputs, room }| {
            format!(
                "Table       {name}: rows of {dim} values, by the keys in {}. Its initializer makes them, and not \
                 the model's file.\n            Uploads start with room for {room} rows, and follow the cohorts. The download grows with the table.",
                inputs.join(" and ")
            )
        }));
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
        ]);
        let upload = format!("Upload      {} a round", bytes(self.upload_bytes));
        lines.push(match &self.privacy {
            Some(outlook) => format!("{upload}\n{}", outlook.to_text()),
            None => format!(
                "{upload}; {} while the scale is being found",
                bytes(self.wide_upload_bytes)
            ),
        });
        lines.push(self.elsewhere.to_text());
        lines.extend(self.warnings.iter().map(|warning| format!("\nWarning: {warning}")));
        lines.join("\n")
    }
}
