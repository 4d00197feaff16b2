//! Times the unmasking of a real cohort on one thread, with each kernel. Prints a JSON line each.

#[allow(dead_code, reason = "the protocol's tests use the rest")]
#[path = "../../shared/tests/shared/harness.rs"]
mod harness;

use std::time::Instant;

use covey_aggregator::kernels::Kernels;
use covey_shared::secagg::Step;
use covey_shared::vector::{Layout, Width};
use harness::Harness;

const CLIENTS: usize = 100;
const SURVIVORS: usize = 90;
const LAYOUT: Layout = Layout { width: Width::Bits32, values: 1_000_000, totals: 1 };

/// Bytes of keystream a second.
fn unmask(kernels: Kernels) -> f64 {
    let mut cohort = Harness::with_layout(CLIENTS, LAYOUT, 1);
    cohort.step(Step::Share, 0..CLIENTS);
    cohort.step(Step::Upload, 0..SURVIVORS);
    cohort.step(Step::Unmask, 0..SURVIVORS);
    let recovery = cohort.ending.take().and_then(Result::ok).expect("enough clients survive");

    let mut bytes = 0;
    let began = Instant::now();
    let sum = recovery.unmask(|vector, masks| {
        bytes = masks.len() * LAYOUT.bytes();
        kernels.apply_masks(vector, masks);
    });
    let seconds = began.elapsed().as_secs_f64();
    let plain = (0..LAYOUT.values).map(|lane| if lane < SURVIVORS { -7 } else { 0 });
    assert!(sum.expect("the masks cancel").values().eq(plain), "the sum is exact");
    bytes as f64 / seconds
}

fn main() {
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global().expect("nothing has used rayon");
    for kernels in Kernels::available() {
        let mut rates = [kernels; 3].map(unmask);
        rates.sort_by(f64::total_cmp);
        println!("{}", serde_json::json!({ "kernels": kernels.name, "median_rate": rates[1] }));
    }
}
