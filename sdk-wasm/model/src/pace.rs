//! How many steps to take between two reports of progress.

use std::time::Duration;

pub(crate) const SLICE: Duration = Duration::from_millis(80);
const LONGEST_SLICE: Duration = Duration::from_secs(1);

pub(crate) struct Pace {
    pub steps: u64,
    on_gpu: bool,
    quickest: Duration,
}

impl Pace {
    pub fn new(on_gpu: bool) -> Self {
        Self { steps: 1, on_gpu, quickest: LONGEST_SLICE }
    }

    /// Takes the time of the last slice.
    pub fn adjust(&mut self, took: Duration) {
        self.quickest = self.quickest.min(took);
        // Word from a GPU has a delay that no slice is shorter than: in Firefox, 100 ms. Waiting
        // for it blocks nothing, so a slice may be several times as long.
        let least = if self.on_gpu { 4 * self.quickest } else { SLICE };
        let growth = least.clamp(SLICE, LONGEST_SLICE).as_secs_f64() / took.as_secs_f64().max(1e-6);
        self.steps = ((self.steps as f64 * growth.min(8.0)) as u64).max(1);
    }
}
