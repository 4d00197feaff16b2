// Copies a batch's rows out of the data, which stays on the device.

// `a` holds `count` rows of the data from row `first` on. Other dispatches cover the rest.
struct Settings {
    at: Places,
    width: u32,
    first: u32,
    count: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;
// Bound at another offset for each step of a submission.
@group(1) @binding(0) var<storage, read> batch: array<u32>;

@compute @workgroup_size(THREADS)
fn feed(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let row = batch[item / s.width] - s.first;
    if row < s.count {
        out[item] = a[row * s.width + item % s.width];
    }
}
