// Scores the logits in `a`, given the labels in `b` and the rows' shares in `c`. It writes the
// gradient of the logits, and after it each row's loss and whether it was right.

struct Settings {
    at: Places,
    classes: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

@compute @workgroup_size(THREADS)
fn cross_entropy(grid: Grid, @builtin(local_invocation_index) thread: u32) {
    let me = worker(grid, thread);
    let row = me.item;
    let logits = s.at.a + row * s.classes;
    let peak = peak_of(me, logits, s.classes);
    // WGSL does not promise that exp and log pass NaN on, so it is carried past them, in y.
    var total = vec2f();
    for (var at = me.lane; at < s.classes; at += s.at.lanes) {
        let shifted = a[logits + at] - peak.x;
        total = vec2f(total.x + decay(shifted), select(total.y, shifted, is_nan(shifted)));
    }
    total = pool(SUM, me, total);
    if !me.writes {
        return;
    }

    let label = u32(b[s.at.b + row]);
    let share = c[s.at.c + row] + total.y;
    for (var at = me.lane; at < s.classes; at += s.at.lanes) {
        let probability = decay(a[logits + at] - peak.x) / total.x;
        out[s.at.out + row * s.classes + at] = (probability - f32(at == label)) * share;
    }
    if me.lane == 0u {
        let scores = s.at.out + s.at.items * s.classes + 2u * row;
        out[scores] = log(total.x) - (a[logits + label] - peak.x) + total.y;
        out[scores + 1u] = f32(u32(peak.y) == label);
    }
}
