// The optimizers that keep moments or shrink the weights. `c` has a value for each `Setting`.

struct Settings {
    at: Places,
    // A `Rule`.
    rule: u32,
}

@group(0) @binding(0) var<uniform> s: Settings;

const RATE = 0u;
const MOMENTUM = 1u;
const DECAY = 2u;
const SHRINK = 3u;
const CLIP = 4u;
const FIRST_CORRECTION = 5u;
const SECOND_CORRECTION = 6u;

fn setting(which: u32) -> f32 {
    return c[s.at.c + which];
}

// From the gradient in `a` and the weights in `b`.
@compute @workgroup_size(THREADS)
fn moments(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    let g = setting(CLIP) * a[s.at.a + item] + setting(DECAY) * b[s.at.b + item];
    let at = s.at.out + item;
    if s.rule == 1u {
        out[at] = setting(MOMENTUM) * out[at] + g;
    } else {
        out[at] += 0.1 * (g - out[at]);
        out[at + s.at.items] += 0.001 * (g * g - out[at + s.at.items]);
    }
}

// From the moments in `a`.
@compute @workgroup_size(THREADS)
fn descend(grid: Grid, @builtin(local_invocation_index) lane: u32) {
    let item = group_index(grid) * THREADS + lane;
    if item >= s.at.items {
        return;
    }
    var change = 0.0;
    if s.rule == 1u {
        change = a[s.at.a + item];
    } else if s.rule == 2u {
        let size = sqrt(a[s.at.a + s.at.items + item] / setting(SECOND_CORRECTION));
        change = a[s.at.a + item] / setting(FIRST_CORRECTION) / (size + 1e-8);
    }
    out[s.at.out + item] = out[s.at.out + item] * setting(SHRINK) + setting(RATE) * change;
}
