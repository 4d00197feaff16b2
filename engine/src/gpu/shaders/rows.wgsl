// Softmax and normalization along rows, and their gradients. A team takes each row.

struct Settings {
    at: Places,
    // A `RowFunc`.
    operation: u32,
    len: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

// A thread's values run from `first` up to `end`, `lanes` apart.

fn softmax(me: Worker, first: u32, end: u32) {
    let peak = peak_of(me, s.at.a + me.item * s.len, s.len).x;
    // WGSL does not promise that exp passes NaN on, nor that infinity less itself is NaN.
    let is_faulty = (bitcast<u32>(peak) & 0x7f800000u) == 0x7f800000u;
    let is_blind = s.operation == 4u && bitcast<u32>(peak) == 0xff800000u;
    var total = vec2f();
    for (var at = first; at < end; at += s.at.lanes) {
        total.x += decay(a[s.at.a + at] - peak);
    }
    total = pool(SUM, me, total);
    for (var at = first; at < end; at += s.at.lanes) {
        let probability = decay(a[s.at.a + at] - peak) / total.x;
        out[s.at.out + at] = select(select(probability, not_a_number(s.at), is_faulty), 0.0, is_blind);
    }
}

// A row that is all masked has a softmax of NaN, which a model may replace with zeros. Its
// gradient is then 0, and must stay 0.
fn times(y: f32, g: f32) -> f32 {
    return select(y * g, 0.0, (bitcast<u32>(g) << 1u) == 0u);
}

fn softmax_gradient(me: Worker, first: u32, end: u32) {
    var mean = vec2f();
    for (var at = first; at < end; at += s.at.lanes) {
        mean.x += times(a[s.at.a + at], b[s.at.b + at]);
    }
    mean = pool(SUM, me, mean);
    for (var at = first; at < end; at += s.at.lanes) {
        out[s.at.out + at] = times(a[s.at.a + at], b[s.at.b + at] - mean.x);
    }
}

// After the rows come the factors by which they were scaled.
fn normalize_row(me: Worker, first: u32, end: u32) {
    var total = vec2f();
    for (var at = first; at < end; at += s.at.lanes) {
        total.x += a[s.at.a + at];
    }
    let mean = pool(SUM, me, total).x / f32(s.len);
    var squares = vec2f();
    for (var at = first; at < end; at += s.at.lanes) {
        let centred = a[s.at.a + at] - mean;
        squares.x += centred * centred;
    }
    let factor = inverseSqrt(pool(SUM, me, squares).x / f32(s.len) + b[s.at.b]);
    for (var at = first; at < end; at += s.at.lanes) {
        out[s.at.out + at] = (a[s.at.a + at] - mean) * factor;
    }
    if me.writes && me.lane == 0u {
        out[s.at.out + s.at.items * s.len + me.item] = factor;
    }
}

fn normalize_gradient(me: Worker, first: u32, end: u32) {
    var means = vec2f();
    for (var at = first; at < end; at += s.at.lanes) {
        means += b[s.at.b + at] * vec2f(1.0, a[s.at.a + at]);
    }
    means = pool(SUM, me, means) / f32(s.len);
    let factor = c[s.at.c + me.item];
    for (var at = first; at < end; at += s.at.lanes) {
        out[s.at.out + at] = (b[s.at.b + at] - means.x - a[s.at.a + at] * means.y) * factor;
    }
}

@compute @workgroup_size(THREADS)
fn rows(grid: Grid, @builtin(local_invocation_index) thread: u32) {
    let me = worker(grid, thread);
    let first = me.item * s.len + me.lane;
    let end = select(0u, (me.item + 1u) * s.len, me.writes);
    switch s.operation {
        case 0u, 4u: { softmax(me, first, end); }
        case 1u: { softmax_gradient(me, first, end); }
        case 2u: { normalize_row(me, first, end); }
        default: { normalize_gradient(me, first, end); }
    }
}
