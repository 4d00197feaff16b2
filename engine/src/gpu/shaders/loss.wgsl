// The loss kernels.

struct Settings {
    at: Places,
    classes: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

// Scores the logits in `a`, given the labels in `b` and the rows' shares in `c`. Both kernels
// write the gradient of the logits, and after it each row's loss and whether it was right.

// Of the classes from `first` on, `step` apart, the first with the largest logit.
fn best_of(logits: u32, first: u32, step: u32) -> u32 {
    var best = first;
    for (var at = first + step; at < s.classes; at += step) {
        best = select(best, at, a[logits + at] > a[logits + best]);
    }
    return best;
}

// WGSL does not promise that exp and log pass NaN on, so it is carried past them, in y.
fn total_of(logits: u32, peak: f32, first: u32, step: u32) -> vec2f {
    var total = vec2f();
    for (var at = first; at < s.classes; at += step) {
        let shifted = a[logits + at] - peak;
        total = vec2f(total.x + decay(shifted), select(total.y, shifted, is_nan(shifted)));
    }
    return total;
}

fn finish(row: u32, best: u32, total: vec2f, first: u32, step: u32) {
    let logits = s.at.a + row * s.classes;
    let label = u32(b[s.at.b + row]);
    let peak = a[logits + best];
    let share = c[s.at.c + row] + total.y;
    for (var at = first; at < s.classes; at += step) {
        let probability = decay(a[logits + at] - peak) / total.x;
        out[s.at.out + row * s.classes + at] = (probability - f32(at == label)) * share;
    }
    if first == 0u {
        let scores = s.at.out + s.at.items * s.classes + 2u * row;
        out[scores] = log(total.x) - (a[logits + label] - peak) + total.y;
        out[scores + 1u] = f32(best == label);
    }
}

// A thread for each row.
@compute @workgroup_size(THREADS)
fn cross_entropy(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let row = group_index(grid) * THREADS + lane;
    if row < s.at.items {
        let logits = s.at.a + row * s.classes;
        let best = best_of(logits, 0u, 1u);
        finish(row, best, total_of(logits, a[logits + best], 0u, 1u), 0u, 1u);
    }
}

var<workgroup> bests: array<u32, THREADS>;
var<workgroup> totals: array<vec2f, THREADS>;

// A workgroup for each row, which has at least `THREADS` classes.
@compute @workgroup_size(THREADS)
fn cross_entropy_long(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let row = group_index(grid);
    if row >= s.at.items {
        return;
    }
    let logits = s.at.a + row * s.classes;
    bests[lane] = best_of(logits, lane, THREADS);
    workgroupBarrier();
    var best = bests[0];
    for (var other = 1u; other < THREADS; other++) {
        let rival = bests[other];
        let wins = a[logits + rival] > a[logits + best];
        let ties = a[logits + rival] == a[logits + best] && rival < best;
        best = select(best, rival, wins || ties);
    }
    totals[lane] = total_of(logits, a[logits + best], lane, THREADS);
    workgroupBarrier();
    var total = vec2f();
    for (var other = 0u; other < THREADS; other++) {
        total += totals[other];
    }
    finish(row, best, total, lane, THREADS);
}
