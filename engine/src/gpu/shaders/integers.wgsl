// Exact arithmetic on 64-bit integers, as in `kernels/src/integers.rs`. A thread takes each line of
// a scan, and holds an integer as its low and its high word.

struct Settings {
    at: Places,
    // An `IntFunc`.
    operation: u32,
    len: u32,
    inner: u32,
    kept: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

const ZERO = vec2u();
const ONE = vec2u(1u, 0u);
const SIGN = 0x80000000u;

fn plus(x: vec2u, y: vec2u) -> vec2u {
    let low = x.x + y.x;
    return vec2u(low, x.y + y.y + u32(low < x.x));
}

fn negated(x: vec2u, condition: bool) -> vec2u {
    return select(x, plus(~x, ONE), condition);
}

fn minus(x: vec2u, y: vec2u) -> vec2u {
    return plus(x, negated(y, true));
}

fn is_negative(x: vec2u) -> bool {
    return x.y >= SIGN;
}

fn magnitude(x: vec2u) -> vec2u {
    return negated(x, is_negative(x));
}

// Without signs.
fn is_below(x: vec2u, y: vec2u) -> bool {
    return x.y < y.y || (x.y == y.y && x.x < y.x);
}

fn is_less(x: vec2u, y: vec2u) -> bool {
    return is_below(x ^ vec2u(0u, SIGN), y ^ vec2u(0u, SIGN));
}

// To the left, by less than 64 bits.
fn shifted(x: vec2u, by: u32) -> vec2u {
    if by >= 32u {
        return vec2u(0u, x.x << (by - 32u));
    }
    return vec2u(x.x << by, (x.y << by) | ((x.x >> 1u) >> (31u - by)));
}

fn times(x: vec2u, y: vec2u) -> vec2u {
    let p = vec2u(x.x & 0xffffu, x.x >> 16u);
    let q = vec2u(y.x & 0xffffu, y.x >> 16u);
    let middle = plus(vec2u(p.x * q.y, 0u), vec2u(p.y * q.x, 0u));
    return plus(vec2u(p.x * q.x, p.y * q.y + x.x * y.y + x.y * y.x), shifted(middle, 16u));
}

// The quotient and the remainder, without signs.
fn long_division(x: vec2u, y: vec2u) -> vec4u {
    if (x.y | y.y) == 0u {
        return vec4u(x.x / y.x, 0u, x.x % y.x, 0u);
    }
    // The quotient's bits come in as the dividend's go out.
    var bits = x;
    var left = ZERO;
    for (var turn = 0; turn < 64; turn++) {
        left = shifted(left, 1u) | vec2u(bits.y >> 31u, 0u);
        bits = shifted(bits, 1u);
        if !is_below(left, y) {
            left = minus(left, y);
            bits |= ONE;
        }
    }
    return vec4u(bits, left);
}

fn power(x: vec2u, y: vec2u) -> vec2u {
    if is_negative(y) && any(magnitude(x) != ONE) {
        return ZERO;
    }
    var result = ONE;
    var base = x;
    for (var bits = y; any(bits != ZERO); bits = vec2u((bits.x >> 1u) | (bits.y << 31u), bits.y >> 1u)) {
        result = times(result, select(ONE, base, (bits.x & 1u) == 1u));
        base = times(base, base);
    }
    return result;
}

fn apply(x: vec2u, y: vec2u) -> vec2u {
    switch s.operation {
        case 0u: { return plus(x, y); }
        case 1u: { return minus(x, y); }
        case 2u: { return times(x, y); }
        case 6u: { return power(x, y); }
        case 7u: { return select(x, y, is_less(x, y)); }
        case 8u: { return select(y, x, is_less(x, y)); }
        case 9u: { return negated(vec2u(u32(any(x != y)), 0u), is_less(x, y)); }
        default: {}
    }
    let both = long_division(magnitude(x), magnitude(y));
    let differ = is_negative(x ^ y);
    if s.operation == 3u {
        return negated(both.xy, differ);
    }
    let left = negated(both.zw, is_negative(x));
    return select(left, plus(left, y), s.operation == 5u && differ && any(left != ZERO));
}

// From the bits of a float.
fn truncated(bits: u32) -> vec2u {
    let exponent = (bits >> 23u) & 255u;
    if exponent < 127u || exponent >= 190u {
        return vec2u(0u, select(0u, SIGN, exponent >= 190u));
    }
    let digits = ((bits & 0x7fffffu) | 0x800000u) >> (150u - min(exponent, 150u));
    return negated(shifted(vec2u(digits, 0u), max(exponent, 150u) - 150u), bits >= SIGN);
}

// The bits of the nearest float. WGSL's own conversion may round either way.
fn nearest(x: vec2u) -> u32 {
    if all(x == ZERO) {
        return 0u;
    }
    let size = magnitude(x);
    let zeros = select(countLeadingZeros(size.y), 32u + countLeadingZeros(size.x), size.y == 0u);
    let full = shifted(size, zeros);
    let up = (full.y & 128u) != 0u && ((full.y & 383u) | full.x) != 0u;
    return (x.y & SIGN) | (((189u - zeros) << 23u) + (full.y >> 8u) + u32(up));
}

fn place(line: u32, part: u32, len: u32, entry: u32) -> u32 {
    return part * s.at.items * len + (line / s.inner * len + entry) * s.inner + line % s.inner;
}

@compute @workgroup_size(THREADS)
fn scan(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let line = group_index(grid) * THREADS + lane;
    if line >= s.at.items {
        return;
    }
    let divides = s.operation >= 3u && s.operation <= 5u;
    var total = ZERO;
    var is_faulty = false;
    for (var entry = 0u; entry < s.len; entry++) {
        let first = a[s.at.a + place(line, 0u, s.len, entry)];
        let high = truncated(bitcast<u32>(a[s.at.a + place(line, 1u, s.len, entry)]));
        let low = truncated(bitcast<u32>(a[s.at.a + place(line, 2u, s.len, entry)]));
        let next = plus(truncated(bitcast<u32>(first)), plus(shifted(high, 20u), low));
        is_faulty = is_faulty || is_nan(first) || (divides && entry > 0u && all(next == ZERO));
        if entry == 0u {
            total = next;
        } else {
            total = apply(total, next);
        }
        if entry + s.kept >= s.len {
            let bits = nearest(total);
            let rest = minus(total, truncated(bits));
            let at = entry + s.kept - s.len;
            out[s.at.out + place(line, 0u, s.kept, at)] = select(bitcast<f32>(bits), not_a_number(s.at), is_faulty);
            out[s.at.out + place(line, 1u, s.kept, at)] = f32(bitcast<i32>((rest.x >> 20u) | (rest.y << 12u)));
            out[s.at.out + place(line, 2u, s.kept, at)] = f32(rest.x & 0xfffffu);
        }
    }
}
