// Elementwise functions and reductions over strided tensors.

struct Settings {
    at: Places,
    // A `Func`, or for a reduction 0 to sum and 1 to take the maximum.
    operation: u32,
    rank: u32,
    // A reduction's kept axes come first.
    kept: u32,
    // How many values are reduced into each result.
    count: u32,
    // The length and the two strides of each axis, outermost first.
    axes: array<vec4u, 8>,
}

@group(0) @binding(0) var<uniform> s: Settings;

// The offsets in both tensors of a position among the axes `first` up to `end`.
fn offsets(position: u32, first: u32, end: u32) -> vec2u {
    var rest = position;
    var sum = vec2u();
    for (var axis = end; axis > first + 1u; axis--) {
        let entry = s.axes[axis - 1u];
        sum += rest % entry.x * entry.yz;
        rest /= entry.x;
    }
    return sum + rest * s.axes[min(first, 7u)].yz;
}

// WGSL has no literal for NaN, and leaves results outside a function's domain open. The
// uniform keeps this from being evaluated, and refused, at compile time.
fn not_a_number() -> f32 {
    return bitcast<f32>(0x7fc00000u | s.rank);
}

// Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7.
fn erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let series = 0.254829592
        + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return sign(x) * (1.0 - t * series * exp(-x * x));
}

// The built-in is defined only for a positive base.
fn power(x: f32, y: f32) -> f32 {
    if y == 0.0 { return 1.0; }
    if y == 1.0 { return x; }
    if y == 2.0 { return x * x; }
    if x == 0.0 { return select(1.0 / x, 0.0, y > 0.0); }
    let size = pow(abs(x), y);
    if x > 0.0 { return size; }
    if fract(y) != 0.0 { return not_a_number(); }
    return select(-size, size, fract(y * 0.5) == 0.0);
}

fn apply(x: f32, y: f32) -> f32 {
    if is_nan(x) && s.operation != 16u {
        return x;
    }
    switch s.operation {
        case 1u: { return -x; }
        case 2u: { return abs(x); }
        case 3u: { return sign(x); }
        case 4u: { return relu(x); }
        case 5u: { return 1.0 / (1.0 + exp(min(-x, 87.0))); }
        // Some drivers overflow inside tanh.
        case 6u: { return tanh(clamp(x, -15.0, 15.0)); }
        case 7u: { return exp(x); }
        case 8u: { return select(log(x), not_a_number(), x < 0.0); }
        case 9u: { return select(sqrt(x), not_a_number(), x < 0.0); }
        case 10u: { return erf(x); }
        case 11u: { return x + y; }
        case 12u: { return x - y; }
        case 13u: { return x * y; }
        case 14u: { return x / y; }
        case 15u: { return power(x, y); }
        case 16u: { return gated(x, y); }
        default: { return x; }
    }
}

@compute @workgroup_size(THREADS)
fn map(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item < s.at.items {
        let at = offsets(item, 0u, s.rank);
        out[s.at.out + item] = apply(a[s.at.a + at.x], b[s.at.b + at.y]);
    }
}

fn combine(x: f32, y: f32) -> f32 {
    if s.operation == 0u {
        return x + y;
    }
    return select(x, y, y > x || is_nan(y));
}

// Reduces every `step`th value of the result that starts at `base`. `first` is below the count.
fn reduce_some(base: u32, first: u32, step: u32) -> f32 {
    var total = a[base + offsets(first, s.kept, s.rank).x];
    for (var position = first + step; position < s.count; position += step) {
        total = combine(total, a[base + offsets(position, s.kept, s.rank).x]);
    }
    return total;
}

fn write_total(at: u32, total: f32) {
    if (s.at.given & HAS_SCALE) != 0u {
        out[at] += scale[s.at.scale] * total;
    } else {
        out[at] = total;
    }
}

// A thread for each result.
@compute @workgroup_size(THREADS)
fn reduce(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item < s.at.items {
        let at = offsets(item, 0u, s.kept);
        write_total(s.at.out + at.y, reduce_some(s.at.a + at.x, 0u, 1u));
    }
}

var<workgroup> partial: array<f32, THREADS>;

// A workgroup for each result, of which there are at least `THREADS` values.
@compute @workgroup_size(THREADS)
fn reduce_long(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid);
    if item >= s.at.items {
        return;
    }
    let at = offsets(item, 0u, s.kept);
    partial[lane] = reduce_some(s.at.a + at.x, lane, THREADS);
    workgroupBarrier();
    if lane == 0u {
        var total = partial[0];
        for (var other = 1u; other < THREADS; other++) {
            total = combine(total, partial[other]);
        }
        write_total(s.at.out + at.y, total);
    }
}
