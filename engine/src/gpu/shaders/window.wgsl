// The sliding-window kernels. Each thread writes one value, so none needs an atomic.

// In each pair, x runs down a plane and y across it.
struct Settings {
    at: Places,
    input: vec2u,
    output: vec2u,
    kernel: vec2u,
    stride: vec2u,
    dilation: vec2u,
    pad: vec2u,
    images: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

fn area(size: vec2u) -> u32 {
    return size.x * size.y;
}

// The position within its plane of the value at `index`.
fn point(index: u32, size: vec2u) -> vec2u {
    return vec2u(index / size.y % size.x, index % size.y);
}

fn flat(at: vec2u, size: vec2u) -> u32 {
    return at.x * size.y + at.y;
}

// Where a tap of the window at `at` lands. Before the input's start it wraps, so one comparison
// with the input's size finds the padding on both sides.
fn source(at: vec2u, tap: vec2u) -> vec2u {
    return at * s.stride + tap * s.dilation - s.pad;
}

// The reverse: the window whose tap lands at `at`, or a position past the output if none does.
fn window_of(at: vec2u, tap: vec2u) -> vec2u {
    let shift = tap * s.dilation;
    let distance = at + s.pad - shift;
    let window = distance / s.stride;
    return select(s.output, window, all(at + s.pad >= shift) && all(window * s.stride == distance));
}

@compute @workgroup_size(THREADS)
fn unfold(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let image = item / area(s.output) % s.images;
    let line = item / area(s.output) / s.images;
    let plane = line / area(s.kernel) * s.images + image;
    let at = source(point(item, s.output), point(line, s.kernel));
    var value = 0.0;
    if all(at < s.input) {
        value = a[s.at.a + plane * area(s.input) + flat(at, s.input)];
    }
    out[s.at.out + item] = value;
}

@compute @workgroup_size(THREADS)
fn fold(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let plane = item / area(s.input);
    let at = point(item, s.input);
    var line = plane / s.images * area(s.kernel) * s.images + plane % s.images;
    var sum = 0.0;
    for (var down = 0u; down < s.kernel.x; down++) {
        for (var across = 0u; across < s.kernel.y; across++) {
            let window = window_of(at, vec2u(down, across));
            if all(window < s.output) {
                sum += a[s.at.a + line * area(s.output) + flat(window, s.output)];
            }
            line += s.images;
        }
    }
    out[s.at.out + item] = sum;
}

// As in PyTorch, the first of equal maxima wins, and NaN beats everything.
@compute @workgroup_size(THREADS)
fn max_pool(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let plane = s.at.a + item / area(s.output) * area(s.input);
    let window = point(item, s.output);
    var best = minus_infinity(s.at);
    var position = -1.0;
    for (var down = 0u; down < s.kernel.x; down++) {
        for (var across = 0u; across < s.kernel.y; across++) {
            let at = source(window, vec2u(down, across));
            if all(at < s.input) {
                let value = a[plane + flat(at, s.input)];
                if position < 0.0 || is_nan(value) || (value > best && !is_nan(best)) {
                    best = value;
                    position = f32(flat(at, s.input));
                }
            }
        }
    }
    out[s.at.out + item] = best;
    out[s.at.out + s.at.items + item] = position;
}

@compute @workgroup_size(THREADS)
fn unpool(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let plane = item / area(s.input) * area(s.output);
    let at = point(item, s.input);
    // Only the windows that span this value can have chosen it.
    let reach = (s.kernel - 1u) * s.dilation;
    let first = (max(at + s.pad, reach) - reach + s.stride - 1u) / s.stride;
    let end = min((at + s.pad) / s.stride + 1u, s.output);
    var sum = 0.0;
    for (var down = first.x; down < end.x; down++) {
        for (var across = first.y; across < end.y; across++) {
            let window = plane + flat(vec2u(down, across), s.output);
            if b[s.at.b + window] == f32(flat(at, s.input)) {
                sum += a[s.at.a + window];
            }
        }
    }
    out[s.at.out + item] = sum;
}
