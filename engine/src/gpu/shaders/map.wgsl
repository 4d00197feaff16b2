// Elementwise functions and copies.

// (1 - erf(|x|)) / exp(-x²), by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7.
fn erf_tail(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    return t * (0.254829592
        + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
}

// The standard normal distribution's share below `x`, and its density there.
fn normal(x: f32) -> vec2f {
    let bell = decay(-0.5 * x * x);
    let tail = 0.5 * erf_tail(x * 0.70710678) * bell;
    return vec2f(select(1.0 - tail, tail, x < 0.0), 0.39894228 * bell);
}

// The built-in may be off by 5e-4, so these are Taylor series within an eighth of a turn.
fn sine(x: f32, quarters: f32) -> f32 {
    let turns = round(x * 0.63661977);
    let r = x - turns * 1.5703125 - turns * 4.837512969970703e-4 - turns * 7.54978995e-8;
    let q = r * r;
    let odd = r * (1.0 - q / 6.0 * (1.0 - q / 20.0 * (1.0 - q / 42.0 * (1.0 - q / 72.0))));
    let even = 1.0 - q / 2.0 * (1.0 - q / 12.0 * (1.0 - q / 30.0 * (1.0 - q / 56.0)));
    let quadrant = i32(turns + quarters);
    return select(odd, even, (quadrant & 1) != 0) * select(1.0, -1.0, (quadrant & 2) != 0);
}

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)), which keeps the digits of a small x.
fn log_one_plus(x: f32) -> f32 {
    let z = x / (2.0 + x);
    let q = z * z;
    let tail = 1.0 / 7.0 + q * (1.0 / 9.0 + q * (1.0 / 11.0 + q / 13.0));
    return 2.0 * z * (1.0 + q * (1.0 / 3.0 + q * (1.0 / 5.0 + q * tail)));
}

// The built-in is defined only above 0, and SwiftShader's gives -88 at 0.
fn logarithm(x: f32) -> f32 {
    if x == 0.0 { return minus_infinity(s.at); }
    return select(log(x), not_a_number(s.at), x < 0.0);
}

// The built-in is defined only for a positive base.
fn power(x: f32, y: f32) -> f32 {
    if y == 0.0 { return 1.0; }
    if y == 1.0 { return x; }
    if y == 2.0 { return x * x; }
    if x == 0.0 { return select(1.0 / x, 0.0, y > 0.0); }
    let size = pow(abs(x), y);
    if x > 0.0 { return size; }
    if fract(y) != 0.0 { return not_a_number(s.at); }
    return select(-size, size, fract(y * 0.5) == 0.0);
}

fn apply(x: f32, y: f32) -> f32 {
    let ordered = !is_nan(x) && !is_nan(y);
    switch s.operation {
        case 16u: { return gated(x, y); }
        case 17u: { return select(0.0, x, y <= 0.0 && !is_nan(y)); }
        case 18u: { return f32(ordered && x < y); }
        case 19u: { return f32(ordered && x <= y); }
        case 20u: { return f32(ordered && x == y); }
        default: {}
    }
    if is_nan(x) {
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
        case 7u: { return decay(x); }
        case 8u: { return logarithm(x); }
        case 9u: { return select(sqrt(x), not_a_number(s.at), x < 0.0); }
        case 10u: { return sign(x) * (1.0 - erf_tail(x) * decay(-x * x)); }
        case 11u: { return x + y; }
        case 12u: { return x - y; }
        case 13u: { return x * y; }
        case 14u: { return x / y; }
        case 15u: { return power(x, y); }
        case 21u: { return select(y, x, ordered && x > y); }
        case 22u: { return select(y, x, ordered && x < y); }
        case 23u: { return floor(x); }
        case 24u: { return round(x); }
        case 25u: { return sine(x, 0.0); }
        case 26u: { return sine(x, 1.0); }
        case 27u: { return relu(x) + log_one_plus(decay(-abs(x))); }
        case 28u: { return x * normal(x).x; }
        case 29u: { return x * dot(normal(y), vec2f(1.0, y)); }
        case 30u: { return x * (y - y * y); }
        case 31u: { return x * (1.0 - y * y); }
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

@compute @workgroup_size(THREADS)
fn copy(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item < s.at.items {
        let at = offsets(item, 0u, s.rank);
        out[s.at.out + at.y] = a[s.at.a + at.x];
    }
}
