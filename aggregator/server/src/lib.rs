//! Covey's server: one node of a cluster, with its routes and what an operator can do to a task.

pub mod access;
pub mod admin;
mod clock;
mod cluster;
mod collector;
mod coordinator;
pub mod dataset;
mod helper_server;
mod http;
mod intake;
mod lock;
mod metrics;
mod node;
mod retry;
mod routing;
mod runner;
mod scorer;
mod server;
mod settings;
pub mod table;
pub mod task_file;

pub use self::cluster::Membership;
pub use self::collector::Collector;
pub use self::helper_server::{HelperLimits, HelperServer};
pub use self::http::{Access, Clients, Limits, admin_description, parse_network};
pub use self::metrics::memory;
pub use self::server::{Server, reserve_connections};
pub use self::settings::Weakening;
