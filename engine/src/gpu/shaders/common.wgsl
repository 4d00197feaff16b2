// What every shader starts with: the buffers of a call, and its place in the dispatch.

// Where each tensor starts in its buffer. Each shader's own settings follow these.
struct Places {
    a: u32,
    b: u32,
    c: u32,
    gate: u32,
    scale: u32,
    out: u32,
    // Has a bit for each input that the call gives.
    given: u32,
    // How many items of work there are. The last workgroups may have none.
    items: u32,
    // An item's team has this many threads, which lie `apart` in their workgroup.
    lanes: u32,
    apart: u32,
    // A long sum is cut into this many parts of `span` terms, which the next dispatch adds up.
    parts: u32,
    span: u32,
}

const HAS_C = 4u;
const HAS_GATE = 8u;
const HAS_SCALE = 16u;
const THREADS = 256u;

@group(0) @binding(1) var<storage, read_write> out: array<f32>;
@group(0) @binding(2) var<storage, read> a: array<f32>;
@group(0) @binding(3) var<storage, read> b: array<f32>;
@group(0) @binding(4) var<storage, read> c: array<f32>;
@group(0) @binding(5) var<storage, read> gate: array<f32>;
@group(0) @binding(6) var<storage, read> scale: array<f32>;

// A dispatch is a grid because each of its sides is limited to 65,535 workgroups.
struct Grid {
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) size: vec3u,
}

fn group_index(grid: Grid) -> u32 {
    return grid.id.y * grid.size.x + grid.id.x;
}

// A compiler may assume that floats are never NaN, so these two look at the bits.
fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn relu(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return select(x, 0.0, bits >= 0x80000000u && bits <= 0xff800000u);
}

fn gated(x: f32, by: f32) -> f32 {
    return select(x, 0.0, by <= 0.0 && !is_nan(by));
}

// WGSL has no literal for NaN, and leaves results outside a function's domain open. The
// uniform keeps this from being evaluated, and refused, at compile time.
fn not_a_number(at: Places) -> f32 {
    return bitcast<f32>(0x7fc00000u | at.given);
}

// Nor has it one for infinity.
fn minus_infinity(at: Places) -> f32 {
    return bitcast<f32>(0xff800000u | (at.given >> 31u));
}

// exp, with 0 promised for the minus infinity of a mask.
fn decay(x: f32) -> f32 {
    return select(exp(x), 0.0, bitcast<u32>(x) > bitcast<u32>(-86.0f) && !is_nan(x));
}
