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
use super::sums::Sums;
use super::traffic::Traffic;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "TASK.toml")]
    task: PathBuf,
    /// Say what a site can expect if this many visitors a day contribute
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    visitors: Option<u32>,
    // They decide whom epsilon protects.
    #[command(flatten)]
    tokens: TokenArgs,
}

/// The figures are those of a full cohort or batch.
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
    #[serde(flatten)]
    sums: Sums,
    upload_bytes: usize,
    wide_upload_bytes: usize,
    download_bytes: usize,
    graph_bytes: usize,
    #[serde(flatten)]
    privacy: Option<Outlook>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic: Option<Traffic>,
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
        Definition::Statistics(task) => {
            return super::statistics::check(task, has_tokens, args.visitors, output);
        }
    };
    let shape = shape_of(graph);
    let tables = graph.tables();
    let room = empty_tables(task, tables.iter().map(|table| table.dim)).map(|(_, room)| room);
    let upload_bytes = |scale: Scale| {
        let encoding = task.encoding(
            &shape,
            scale.with_capacity(room),
            CohortId([0; 16]),
            task.largest_sum().1,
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
    if !task.has_graph() {
        let state = on_device.state(on_device.initial_weights())?.into_iter();
        frozen =
            state.filter(|one| one.parameter.is_none()).map(|one| (one.name, one.shape)).collect();
    }
    let tables =
        tables.into_iter().zip(room.into_iter().flat_map(|room| room.keys)).map(|(table, room)| {
            let inputs = table.inputs.iter().map(|&at| graph.inputs()[at].name.clone()).collect();
            Table { name: short_name(&table.name).into(), dim: table.dim, inputs, room }
        });
    let calibration = Calibration::of(task, &shape)?;
    let traffic = args.visitors.map(|visitors| Traffic::new(task, calibration, visitors));
    let mut warnings = warnings::of_model(task, graph, &shape);
    warnings.extend(traffic.iter().flat_map(|traffic| traffic.warnings.clone()));
    let report = Findings {
        name: &task.name,
        parameters: graph.parameter_count(),
        trained: listed(false),
        statistics: listed(true),
        local: local.map(|each| Tensor { name: &each.name, shape: &each.shape }).collect(),
        frozen: frozen.iter().map(|(name, shape)| Tensor { name, shape }).collect(),
        tables: tables.collect(),
        warnings,
        sums: Sums::of(task),
        upload_bytes: upload_bytes(Scale::SETTLED)?,
        wide_upload_bytes: upload_bytes(Scale::FIRST)?,
        download_bytes: match task.compression.download_bits {
            32 => size_of_val(graph.initial_weights()),
            bits => shape.quantize(graph.initial_weights(), bits).len(),
        },
        graph_bytes: graph.to_bytes().len(),
        privacy: calibration.map(|noise| Outlook::new(task, noise, has_tokens)),
        traffic,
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
        if !self.task.has_graph() {
            lines.insert(1, "It has no graph, so only Python clients can train it.".into());
        }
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
            self.sums.to_text(true),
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
        if self.task.derived.iter().any(|key| key == "server.optimizer") {
            lines.push(
                "Optimizer   Adam on the server, since the task states no learning rate".into(),
            );
        }
        lines.extend(self.traffic.as_ref().map(|traffic| traffic.to_text(self.task)));
        lines.push(self.elsewhere.to_text());
        lines.extend(self.warnings.iter().map(|warning| format!("\nWarning: {warning}")));
        lines.join("\n")
    }
}
