//! Counts the helper's work in this process. A label is an aggregator's name, which the helper's
//! operator chose, or one of a fixed few.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use cpu_time::ThreadTime;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

type Seconds = Counter<f64, AtomicU64>;
type Events = Family<[(&'static str, String); 2], Counter>;

#[derive(Default)]
pub struct Metrics {
    /// CPU time over all threads, as are the next two.
    pub opening: Seconds,
    pub masks: Seconds,
    pub noise: Seconds,
    pub keystream_bytes: Counter,
    pub(crate) expired: Counter,
    batches: Events,
    reports: Events,
}

fn count(events: &Events, aggregator: &str, event: &str, number: usize) {
    let labels = [("aggregator", aggregator.into()), ("event", event.into())];
    events.get_or_create(&labels).inc_by(number as u64);
}

/// Adds the time that this thread spends on `work`, which must stay on it.
pub(crate) fn timed<T>(seconds: &Seconds, work: impl FnOnce() -> T) -> T {
    let began = ThreadTime::now();
    let result = work();
    seconds.inc_by(began.elapsed().as_secs_f64());
    result
}

impl Metrics {
    pub(crate) fn count_batch(&self, aggregator: &str, event: &str) {
        count(&self.batches, aggregator, event, 1);
    }

    pub(crate) fn count_reports(&self, aggregator: &str, event: &str, number: usize) {
        count(&self.reports, aggregator, event, number);
    }

    /// For one scrape.
    pub fn register(&self, registry: &mut Registry) {
        let all = registry.sub_registry_with_prefix("helper");
        let cpu = Family::<[(&str, &str); 1], Seconds>::default();
        for (step, time) in
            [("open", &self.opening), ("masks", &self.masks), ("noise", &self.noise)]
        {
            cpu.get_or_create(&[("step", step)]).inc_by(time.get());
        }
        all.register("cpu_seconds", "Over all threads", cpu);
        all.register(
            "keystream_bytes",
            "Of the masks that were summed",
            self.keystream_bytes.clone(),
        );
        all.register("batches", "What has happened to batches", self.batches.clone());
        all.register("reports", "What has happened to reports", self.reports.clone());
        all.register("expired_batches", "Deleted at their expiry", self.expired.clone());
    }
}
