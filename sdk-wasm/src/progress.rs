//! What a client reports to its app while it trains. None of it goes to the aggregator.

use covey_engine::Backend;

use crate::platform;

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(
    target_arch = "wasm32",
    derive(serde::Serialize),
    serde(tag = "phase", rename_all = "kebab-case")
)]
#[non_exhaustive]
pub enum Progress {
    /// Asking for a place in a round.
    Queued,
    Downloading {
        version: u32,
    },
    Training {
        step: u64,
        steps: u64,
        backend: &'static str,
    },
    /// Trained, and waiting for the cohort to fill.
    Waiting {
        joined: u32,
        needed: u32,
    },
    Sharing,
    Uploading,
    Unmasking,
    /// This client's update is in `version`. `rounds` counts such updates in this call.
    Committed {
        version: u32,
        rounds: u32,
    },
    /// The round went on without this client, which now tries the next.
    Missed {
        cause: String,
    },
}

pub(crate) fn backend_name(backend: Backend) -> &'static str {
    match backend {
        Backend::Auto => "auto",
        Backend::WebGpu => "webgpu",
        Backend::Cpu => "cpu",
    }
}

/// Reports, then yields, so that a stop asked for in the callback comes before the next request.
pub(crate) async fn report(on_progress: &mut impl FnMut(Progress), progress: Progress) {
    on_progress(progress);
    platform::yield_now().await;
}
