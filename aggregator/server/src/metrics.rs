//! Counts what this process does, for Prometheus. A label is a task's name or one of a fixed few,
//! never something that a client chose.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use covey_rounds::record::{ClientCounts, CohortStats, HelperState, RoundRecord};
use covey_shared::encoding::Precision;
use covey_store::Held;
use cpu_time::ProcessTime;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};

use crate::cluster::Cluster;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels<const N: usize> = [(&'static str, String); N];
type Counters<const N: usize> = Family<Labels<N>, Counter>;
type Times = Family<Labels<1>, Histogram>;

pub struct Metrics {
    registry: Registry,
    requests: Counters<2>,
    request_times: Times,
    pub connections: Gauge,
    pub connection_limit: Gauge,
    pub rate_limit: Gauge,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub forwarded: Counter,
    rounds: Counters<1>,
    updates: Counters<1>,
    outliers: Counters<1>,
    diverged: Counters<1>,
    cohorts: Counters<2>,
    reports: Counters<2>,
    dropouts: Counters<2>,
    upload_bytes: Counters<1>,
    unmask_times: Times,
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels<N> {
    pairs.map(|(name, value)| (name, value.into()))
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// From a millisecond to four minutes.
fn add_times(registry: &mut Registry, name: &str, help: &str) -> Times {
    let times = Times::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 10)));
    registry.register(name, help, times.clone());
    times
}

fn add_store(registry: &mut Registry) {
    let own = &*covey_store::METRICS;
    let errors = Counters::<1>::default();
    for (store, count) in [
        ("database", &own.database_errors),
        ("blobs", &own.blob_errors),
        ("unanswered", &own.unanswered_calls),
    ] {
        errors.get_or_create(&labels([("store", store)])).inc_by(count.get());
    }
    registry.register("store_errors", "Calls to storage that failed", errors);
    let (deletes, mismatch) = (own.failed_deletes.clone(), own.mismatch.clone());
    registry.register("failed_deletes", "Objects that could not be deleted", deletes);
    registry.register("store_mismatch", "1 if the database and the blobs differ", mismatch);
}

/// The present state of an aggregator's process or a helper's.
fn of_any_server(is_ready: bool) -> Registry {
    let (mut present, cpu) = (Registry::default(), ProcessTime::now().as_duration().as_secs_f64());
    present.register("process_cpu_seconds", "Over all threads", ConstCounter::new(cpu));
    for (field, name, help) in [
        ("VmRSS:", "process_resident_memory_bytes", "In use"),
        ("VmHWM:", "process_peak_resident_memory_bytes", "The most that was ever in use"),
    ] {
        if let Some(bytes) = memory(field) {
            present.register(name, help, ConstGauge::new(bytes));
        }
    }
    let all = present.sub_registry_with_prefix("covey");
    add_store(all);
    covey_helper::METRICS.register(all);
    all.register("ready", "What /readyz says", ConstGauge::new(u32::from(is_ready)));
    present
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::default();
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        registry.register("process_start_time_seconds", "Since 1970", ConstGauge::new(started));
        let all = registry.sub_registry_with_prefix("covey");
        all.register("build", "The release", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
        Self {
            requests: add(all, "http_requests", "Requests that have ended"),
            request_times: add_times(all, "http_request_duration_seconds", "Until a reply begins"),
            connections: add(all, "http_connections", "Open connections"),
            connection_limit: add(all, "connection_limit", "The present --max-connections"),
            rate_limit: add(all, "request_rate_limit", "The present --max-request-rate"),
            received_bytes: add(all, "http_received_bytes", "Read from connections"),
            sent_bytes: add(all, "http_sent_bytes", "Written to connections"),
            forwarded: add(all, "forwarded_requests", "Requests passed on to another node"),
            rounds: add(all, "rounds", "Rounds that this node committed"),
            updates: add(all, "updates", "Clients' updates in those rounds"),
            outliers: add(all, "outliers", "Updates in those rounds that gave up weight"),
            diverged: add(all, "diverged", "Clients whose training reached NaN or infinity"),
            cohorts: add(all, "cohorts", "Cohorts that this node ran to their end"),
            reports: add(all, "reports", "Reports for batches, by what became of them"),
            dropouts: add(all, "dropouts", "Clients that were lost at a step"),
            upload_bytes: add(all, "upload_bytes", "Of the masked updates that this node summed"),
            unmask_times: add_times(all, "unmask_seconds", "To remove a cohort's masks"),
            registry,
        }
    }

    pub fn count_request(&self, route: &str, status: &str, time: Duration) {
        self.requests.get_or_create(&labels([("route", route), ("status", status)])).inc();
        self.request_times.get_or_create(&labels([("route", route)])).observe(time.as_secs_f64());
    }

    pub fn count_round(&self, task: &str, record: &RoundRecord) {
        let of_task = labels([("task", task)]);
        self.rounds.get_or_create(&of_task).inc();
        self.updates.get_or_create(&of_task).inc_by(record.clients.into());
        self.count_dropouts(task, "train", record.stats.dropped_by_step.train);
        self.outliers.get_or_create(&of_task).inc_by(record.outliers.into());
        // Without noise, each was counted as it left.
        if record.precision == Precision::Noised {
            self.count_diverged(task, record.diverged);
        }
    }

    pub fn count_diverged(&self, task: &str, clients: u32) {
        self.diverged.get_or_create(&labels([("task", task)])).inc_by(clients.into());
    }

    pub fn count_cohort(&self, task: &str, stats: &CohortStats, is_summed: bool) {
        let (of_task, lost) = (labels([("task", task)]), stats.dropped_by_step);
        let outcome = if is_summed { "summed" } else { "failed" };
        self.cohorts.get_or_create(&labels([("task", task), ("outcome", outcome)])).inc();
        self.upload_bytes.get_or_create(&of_task).inc_by(stats.received_bytes);
        self.count_dropouts(task, "share", lost.share);
        self.count_dropouts(task, "upload", lost.upload);
        self.count_dropouts(task, "unmask", lost.unmask);
        if is_summed {
            self.unmask_times.get_or_create(&of_task).observe(stats.seconds.recover);
        }
    }

    /// The outcome is `stored`, `repeated`, `late` or `refused`, or later on, `rejected`.
    pub fn count_reports(&self, task: &str, outcome: &'static str, count: u32) {
        let of_outcome = labels([("task", task), ("outcome", outcome)]);
        self.reports.get_or_create(&of_outcome).inc_by(count.into());
    }

    fn count_dropouts(&self, task: &str, step: &str, count: u32) {
        self.dropouts.get_or_create(&labels([("task", task), ("step", step)])).inc_by(count.into());
    }

    /// The counts so far and the node's present state, in the OpenMetrics format. `hosted` gives the
    /// clients of the task with that id, if this node hosts it.
    pub fn encode(&self, node: &Cluster, hosted: impl Fn(&str) -> Option<ClientCounts>) -> String {
        let (view, mut present) = (node.view(), of_any_server(node.is_ready()));
        let all = present.sub_registry_with_prefix("covey");
        all.register("nodes", "Nodes with a lease", ConstGauge::new(view.nodes.len()));
        let load = ConstGauge::new(view.load(&view.me));
        all.register("cohort_members", "Clients in the cohorts that this node is running", load);
        let clients: Family<Labels<2>, Gauge> = add(all, "clients", "At the task's host");
        let [ready, waiting]: [Family<Labels<1>, Gauge>; 2] = [
            add(all, "task_helper_ready", "0 while the task's helper is away or refuses"),
            add(all, "reports_waiting", "Reports in the task's unfinished batches"),
        ];
        for (name, task) in view.tasks.iter() {
            // A counter that first appears at 1 has no increase.
            for counters in [&self.rounds, &self.diverged] {
                counters.get_or_create_owned(&labels([("task", name)]));
            }
            if task.task.helper.is_some() {
                for outcome in ["stored", "late", "rejected"] {
                    self.count_reports(name, outcome, 0);
                }
            }
            let Some(ClientCounts { queued, admitted, joined, batch, .. }) = hosted(&task.id)
            else {
                continue;
            };
            if let Some(batch) = batch {
                let of_task = labels([("task", name)]);
                ready.get_or_create(&of_task).set((batch.helper == HelperState::Ready).into());
                waiting.get_or_create(&of_task).set(batch.waiting.into());
            }
            let counts = [("queued", queued), ("admitted", admitted), ("joined", joined as usize)];
            for (state, count) in counts {
                let of_state = labels([("task", name), ("state", state)]);
                clients.get_or_create(&of_state).set(count as i64);
            }
        }
        self.encode_with(&present)
    }

    /// The same for `covey helper`.
    pub fn encode_helper(&self, is_ready: bool, held: &[Held]) -> String {
        let mut present = of_any_server(is_ready);
        let all = present.sub_registry_with_prefix("covey_helper");
        let batches: Family<Labels<1>, Gauge> = add(all, "held_batches", "Open or released");
        let bytes: Family<Labels<1>, Gauge> = add(all, "held_bytes", "Of those batches' sums");
        for held in held {
            let of_aggregator = labels([("aggregator", &held.aggregator)]);
            batches.get_or_create(&of_aggregator).set(held.batches);
            bytes.get_or_create(&of_aggregator).set(held.bytes);
        }
        self.encode_with(&present)
    }

    fn encode_with(&self, present: &Registry) -> String {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)
            .and_then(|()| encode_registry(&mut text, present))
            .and_then(|()| encode_eof(&mut text))
            .expect("a string takes any text");
        text
    }
}

/// A size in the process's status, in bytes. `None` except on Linux.
pub fn memory(field: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.split_once(field)?.1.split_whitespace().next()?;
    Some(1024 * kilobytes.parse::<u64>().ok()?)
}
