// The loss kernels.

struct Settings {
    at: Places,
    classes: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

// A thread for each row. Writes the gradient of the logits in `a`, given the labels in `b` and
// the rows' shares in `c`, and after it each row's loss and whether it was right.
@compute @workgroup_size(THREADS)
fn cross_entropy(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let row = group_index(grid) * THREADS + lane;
    if row >= s.at.items {
        return;
    }
    let logits = s.at.a + row * s.classes;
    let label = u32(b[s.at.b + row]);
    var best = 0u;
    for (var at = 1u; at < s.classes; at++) {
        best = select(best, at, a[logits + at] > a[logits + best]);
    }
    let peak = a[logits + best];
    var total = 0.0;
    // WGSL does not promise that exp and log pass NaN on, so it is carried past them.
    var fault = 0.0;
    for (var at = 0u; at < s.classes; at++) {
        let shifted = a[logits + at] - peak;
        total += exp(shifted);
        fault = select(fault, shifted, is_nan(shifted));
    }
    let share = c[s.at.c + row] + fault;
    for (var at = 0u; at < s.classes; at++) {
        let probability = exp(a[logits + at] - peak) / total;
        out[s.at.out + row * s.classes + at] = (probability - f32(at == label)) * share;
    }
    let scores = s.at.out + s.at.items * s.classes + 2u * row;
    out[scores] = log(total) - (a[logits + label] - peak) + fault;
    out[scores + 1u] = f32(best == label);
}
