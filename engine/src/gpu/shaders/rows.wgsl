// Softmax and normalization along rows, and their gradients. A thread takes each row.

struct Settings {
    at: Places,
    // A `RowFunc`.
    operation: u32,
    len: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

fn softmax(first: u32, end: u32) {
    var peak = a[s.at.a + first];
    for (var at = first; at < end; at++) {
        peak = max(peak, a[s.at.a + at]);
    }
    // WGSL does not promise that exp passes NaN on, nor that infinity less itself is NaN.
    var is_faulty = (bitcast<u32>(peak) & 0x7f800000u) == 0x7f800000u;
    var is_blind = s.operation == 4u;
    var total = 0.0;
    for (var at = first; at < end; at++) {
        total += decay(a[s.at.a + at] - peak);
        is_faulty = is_faulty || is_nan(a[s.at.a + at]);
        is_blind = is_blind && bitcast<u32>(a[s.at.a + at]) == 0xff800000u;
    }
    for (var at = first; at < end; at++) {
        let probability = decay(a[s.at.a + at] - peak) / total;
        out[s.at.out + at] = select(select(probability, not_a_number(s.at), is_faulty), 0.0, is_blind);
    }
}

// A row that is all masked has a softmax of NaN, which a model may replace with zeros. Its
// gradient is then 0, and must stay 0.
fn times(y: f32, g: f32) -> f32 {
    return select(y * g, 0.0, (bitcast<u32>(g) << 1u) == 0u);
}

fn softmax_gradient(first: u32, end: u32) {
    var mean = 0.0;
    for (var at = first; at < end; at++) {
        mean += times(a[s.at.a + at], b[s.at.b + at]);
    }
    for (var at = first; at < end; at++) {
        out[s.at.out + at] = times(a[s.at.a + at], b[s.at.b + at] - mean);
    }
}

// Gives the factor by which the row was scaled.
fn normalize_row(first: u32, end: u32) -> f32 {
    var mean = 0.0;
    for (var at = first; at < end; at++) {
        mean += a[s.at.a + at];
    }
    mean /= f32(s.len);
    var squares = 0.0;
    for (var at = first; at < end; at++) {
        let centred = a[s.at.a + at] - mean;
        squares += centred * centred;
    }
    let factor = inverseSqrt(squares / f32(s.len) + b[s.at.b]);
    for (var at = first; at < end; at++) {
        out[s.at.out + at] = (a[s.at.a + at] - mean) * factor;
    }
    return factor;
}

fn normalize_gradient(first: u32, end: u32, factor: f32) {
    var means = vec2f();
    for (var at = first; at < end; at++) {
        means += b[s.at.b + at] * vec2f(1.0, a[s.at.a + at]);
    }
    means /= f32(s.len);
    for (var at = first; at < end; at++) {
        out[s.at.out + at] = (b[s.at.b + at] - means.x - a[s.at.a + at] * means.y) * factor;
    }
}

@compute @workgroup_size(THREADS)
fn rows(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let row = group_index(grid) * THREADS + lane;
    if row >= s.at.items {
        return;
    }
    let first = row * s.len;
    let end = first + s.len;
    switch s.operation {
        case 0u, 4u: { softmax(first, end); }
        case 1u: { softmax_gradient(first, end); }
        case 2u: { out[s.at.out + s.at.items * s.len + row] = normalize_row(first, end); }
        default: { normalize_gradient(first, end, c[s.at.c + row]); }
    }
}
