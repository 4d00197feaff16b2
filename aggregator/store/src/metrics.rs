//! Counts the store's failures in this process. The server gives the counts their names.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

#[derive(Default)]
pub struct Metrics {
    pub database_errors: Counter,
    pub blob_errors: Counter,
    pub unanswered_calls: Counter,
    pub failed_deletes: Counter,
    pub mismatch: Gauge,
}
